//! Runs one of rollbook's own commands within limits. The engine cannot stop or count all that a query does, such as one huge text.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::refuse;
use rollbook_remote::{Process, Semaphore};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

const MAX_MEMORY_BYTES: u64 = 3 << 30;
const MAX_OUTPUT_BYTES: u64 = 32 << 20;
const AT_ONCE: usize = 2;
const POLL: Duration = Duration::from_millis(20);

pub(crate) struct Printed {
    pub output: String,
    pub warnings: String,
}

pub(crate) struct Bounded {
    store: OsString,
    max_time: Duration,
    semaphore: Semaphore,
}

impl Bounded {
    pub(crate) fn new(store: PathBuf, max_time: Duration) -> Self {
        // The command runs in a folder of its own. A URL is no path, and stays as it is.
        let store = store.canonicalize().unwrap_or(store).into();
        Self { store, max_time, semaphore: Semaphore::new(AT_ONCE) }
    }

    /// Gives what the command prints. It reads `input`, in a folder that is empty but for `file`, which is a name and a text.
    pub(crate) fn run(&self, arguments: &[String], input: &str, file: Option<(&str, &str)>) -> Result<Printed> {
        let folder = tempfile::tempdir()?;
        file.map_or(Ok(()), |(name, text)| std::fs::write(folder.path().join(name), text))?;
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let mut stdout = tempfile::tempfile()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).arg("--store").arg(&self.store).current_dir(folder.path());
        command.env_remove("RUST_LOG").stdin(stdin).stdout(stdout.try_clone()?);
        let warnings = self.semaphore.pass(|| self.watch(Process::start(&mut command)?, &stdout))?;
        let mut output = String::new();
        stdout.rewind()?;
        stdout.read_to_string(&mut output)?;
        Ok(Printed { output, warnings })
    }

    /// Gives the process's warnings.
    fn watch(&self, mut process: Process, stdout: &File) -> Result<String> {
        let started = Instant::now();
        let pid = Pid::from_u32(process.child.id());
        let mut system = System::new();
        loop {
            let status = process.child.try_wait()?;
            system.refresh_processes_specifics(
                ProcessesToUpdate::Some(&[pid]),
                true,
                ProcessRefreshKind::nothing().with_memory(),
            );
            let memory = system.process(pid).map_or(0, sysinfo::Process::memory);
            let excess = match status {
                _ if stdout.metadata()?.len() > MAX_OUTPUT_BYTES => {
                    format!("gives over {} MiB", MAX_OUTPUT_BYTES >> 20)
                }
                Some(status) if status.success() => return Ok(process.last_words()),
                Some(_) => refuse!("{}", process.last_words().trim_start_matches("error: ")),
                None if memory > MAX_MEMORY_BYTES => format!("needs over {} GiB of memory", MAX_MEMORY_BYTES >> 30),
                None if started.elapsed() > self.max_time => {
                    format!("takes over {} seconds", self.max_time.as_secs_f64())
                }
                None => {
                    std::thread::sleep(POLL);
                    continue;
                }
            };
            refuse!("this {excess}, which is the viewer's limit; run it from the command line");
        }
    }
}
