//! A user's program that listens on a loopback port, and is started again if it has died.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::Process;

const TIME_TO_LISTEN: Duration = Duration::from_secs(120);
const TIME_TO_END: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// A port, and the process that listens there. Dropping it ends the process.
pub struct LocalServer {
    port: u16,
    process: Mutex<Option<Process>>,
}

impl LocalServer {
    /// Chooses a free port, and starts nothing.
    pub fn new() -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        Ok(Self { port, process: Mutex::default() })
    }

    /// The program finds this in `$PORT`.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Gives its address.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    fn process(&self) -> MutexGuard<'_, Option<Process>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Unless it is running, starts `command` and waits for it to listen. Errors call it `name`.
    pub fn wake(&self, name: &str, command: impl FnOnce() -> Result<Command>) -> Result<()> {
        let mut running = self.process();
        if running.as_mut().is_some_and(|running| matches!(running.child.try_wait(), Ok(None))) {
            return Ok(());
        }
        *running = None;
        let mut command = command()?;
        command.env("PORT", self.port.to_string()).stdin(Stdio::null()).stdout(Stdio::null());
        let mut process = Process::start(&mut command)?;
        let started = Instant::now();
        while TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).is_err() {
            if process.child.try_wait()?.is_some() || started.elapsed() > TIME_TO_LISTEN {
                bail!("{name} did not listen on $PORT: {}", process.last_words());
            }
            std::thread::sleep(POLL);
        }
        *running = Some(process);
        Ok(())
    }

    /// Fails if it was started, and has ended.
    pub fn check_alive(&self, name: &str) -> Result<()> {
        if let Some(process) = &mut *self.process()
            && let Some(status) = process.child.try_wait()?
        {
            bail!("{name} ended with {status}: {}", process.last_words());
        }
        Ok(())
    }

    /// Gives the id of the process that was started last.
    #[doc(hidden)]
    pub fn process_id(&self) -> Option<u32> {
        self.process().as_ref().map(|process| process.child.id())
    }

    /// Waits a moment for that process to end. A dying one drops its connections first, so it seems to be running.
    #[doc(hidden)]
    pub fn ends_soon(&self, process_id: u32) -> bool {
        let is_running =
            |process: &mut Process| process.child.id() == process_id && matches!(process.child.try_wait(), Ok(None));
        let started = Instant::now();
        while self.process().as_mut().is_some_and(is_running) {
            if started.elapsed() > TIME_TO_END {
                return false;
            }
            std::thread::sleep(POLL);
        }
        true
    }

    /// Gives the end of its standard error.
    pub fn last_words(&self) -> String {
        self.process().as_ref().map(Process::last_words).unwrap_or_default()
    }
}
