//! Runs the agent's Python in a sandbox: a new one for each call.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rollbook_core::{BlameInput, Task, ToolCall, refuse};
use rollbook_remote::{Process, Semaphore};

use crate::settings::{Language, SandboxSettings};
use crate::{Allowance, Live, Outcome, Toolset, validate};

const PRELUDE: &str = include_str!("sandboxed.py");
/// The system's programs, read-only, and one small folder in memory. No network, no other process and no variable.
const BUBBLEWRAP: &str = "bwrap --unshare-all --cap-drop ALL --die-with-parent --new-session --clearenv \
    --setenv PATH /usr/local/bin:/usr/bin:/bin --setenv PYTHONHASHSEED 0 --setenv HOME /work --setenv OMP_NUM_THREADS 1 \
    --ro-bind /usr /usr --ro-bind-try /bin /bin --ro-bind-try /lib /lib --ro-bind-try /lib64 /lib64 \
    --dev /dev --remount-ro /dev --size 67108864 --tmpfs /work --remount-ro / --chdir /work";
/// The first start may have to fetch an image.
const TIME_TO_PROVE: Duration = Duration::from_secs(300);
/// Of the output of code that fails, the end is shown.
const MAX_ERROR_BYTES: usize = 2000;

pub(crate) struct Sandbox {
    words: Vec<String>,
    folder: PathBuf,
    memory: usize,
    languages: HashMap<String, Language>,
    semaphore: Semaphore,
}

impl Sandbox {
    /// If a tool needs it, this refuses unless the sandbox really runs a program.
    pub(crate) fn new(
        settings: &SandboxSettings,
        languages: HashMap<String, Language>,
        folder: PathBuf,
    ) -> Result<Self> {
        if !(32..=1 << 20).contains(&settings.max_memory_mb) {
            refuse!("environment.sandbox.max_memory_mb must be from 32 to {}", 1 << 20);
        }
        let default = || BUBBLEWRAP.split_whitespace().map(str::to_owned).collect();
        let words = if settings.command.is_empty() { default() } else { settings.command.clone() };
        let sandbox =
            Self { words, folder, memory: settings.max_memory_mb << 20, languages, semaphore: Semaphore::per_core() };
        if sandbox.languages.is_empty() {
            return Ok(sandbox);
        }
        let allowance = Allowance { time: TIME_TO_PROVE, deadline: Instant::now() + TIME_TO_PROVE, bytes: 1 << 10 };
        let proof = sandbox.run(Language::Arithmetic, "6 * 7", allowance).and_then(|told| match told.text.as_str() {
            "42" => Ok(()),
            text => bail!("a trial gave {text}"),
        });
        proof.blame(
            "the agent's code is never run without a sandbox, and there is none that works; install bubblewrap and \
             the system's python3, or set environment.sandbox.command",
        )?;
        Ok(sandbox)
    }

    fn run(&self, language: Language, source: &str, allowance: Allowance) -> Result<Outcome> {
        let mut command = Process::command(&self.words, &self.folder)?;
        let end = allowance.end();
        let limits = [self.memory as u64, allowance.time.as_secs() + 2].map(|limit| limit.to_string());
        command.args(["python3", "-s", "-X", "utf8", "-c", PRELUDE, language.argument()]).args(limits);
        let mut process = Process::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (mut input, output) =
            process.child.stdin.take().zip(process.child.stdout.take()).context("it has no pipes")?;

        let (sender, printed) = mpsc::channel();
        let source = source.to_owned();
        std::thread::spawn(move || {
            let mut bytes = Vec::new();
            input.write_all(source.as_bytes()).map(|()| drop(input)).ok();
            output.take(allowance.bytes as u64 + 2).read_to_end(&mut bytes).ok();
            sender.send(bytes).ok();
        });
        let Ok(bytes) = printed.recv_timeout(end.saturating_duration_since(Instant::now())) else {
            return Ok(Allowance::out_of_time());
        };
        if bytes.len() > allowance.bytes + 1 {
            return Ok(allowance.too_long());
        }
        let status = loop {
            match process.child.try_wait()? {
                Some(status) => break status,
                None if Instant::now() >= end => return Ok(Allowance::out_of_time()),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        let Some(text) = bytes.strip_prefix(b"\0").map(String::from_utf8_lossy) else {
            bail!("the sandbox did not start ({status}): {}", process.last_words());
        };
        Ok(match text.trim_end() {
            text if status.success() => Outcome::ok(text),
            "" => Outcome::failed(status),
            text => Outcome::failed(&text[text.ceil_char_boundary(text.len().saturating_sub(MAX_ERROR_BYTES))..]),
        })
    }
}

impl Toolset for Sandbox {
    fn start<'a>(&'a self, _: &'a Task) -> Result<Box<dyn Live + 'a>> {
        Ok(Box::new(self))
    }
}

impl Live for &Sandbox {
    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        let language = self.languages[&call.name];
        validate::source(call, language)
            .map_or_else(Ok, |source| self.semaphore.pass(|| self.run(language, source, allowance)))
    }
}
