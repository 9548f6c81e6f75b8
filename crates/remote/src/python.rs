//! A user's Python file, in a process that lives from one request to the next.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rollbook_core::BlameInput;
use serde_json::{Value, json};

use crate::guard::Guard;
use crate::without_secrets;

const WORKER: &str = include_str!("rollbook_worker.py");
/// A file may load a model of its own when it is imported.
const LEAST_TIME_TO_START: Duration = Duration::from_secs(120);
const TIME_TO_END: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: u64 = 512 << 20;

/// The file and the name in `tools.py:calculator`, or a file alone. `None` if `text` names no Python file.
pub fn split_reference(text: &str) -> Option<(&str, Option<&str>)> {
    let is_python = |file: &str| file.to_lowercase().ends_with(".py");
    match text.rsplit_once(':') {
        Some((file, name)) if is_python(file) => Some((file, Some(name))),
        _ => is_python(text).then_some((text, None)),
    }
}

/// Why a worker gave no reply. It is of no further use.
#[derive(Debug)]
pub enum Unanswered {
    /// It took longer than this.
    OutOfTime(Duration),
    /// Its process is gone.
    Ended(Option<ExitStatus>),
}

impl std::fmt::Display for Unanswered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::OutOfTime(limit) => write!(f, "it took more than max_seconds = {}", limit.as_secs_f64()),
            Self::Ended(Some(status)) => write!(f, "its process ended ({status})"),
            Self::Ended(None) => f.write_str("its process ended"),
        }
    }
}

impl std::error::Error for Unanswered {}

/// A Python process that answers each line of JSON with one. Dropping it ends the process, and whatever that started.
pub struct PythonWorker {
    child: Child,
    /// It is `None` once the process has been stopped.
    guard: Option<Guard>,
    requests: Sender<String>,
    replies: Receiver<Value>,
}

impl PythonWorker {
    /// Runs `script` in the interpreter that `python` starts. The script defines `serve(setup)`, which gives the
    /// first reply and the function that answers all later requests. That reply comes with the worker.
    pub fn start(mut python: Command, script: &str, setup: &Value, time_limit: Duration) -> Result<(Self, Value)> {
        // No bytecode is saved, since Python would take it for current after a quick edit of equal length.
        python.args(["-B", "-c", WORKER]).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut guard = Guard::new(None)?;
        let mut child = python.spawn().blame(format_args!("cannot start {}", python.get_program().display()))?;
        guard.watch(&child)?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("the program has no pipes")?;

        // On a thread of their own, since a write to a program that hangs can block too.
        let (requests, unsent) = mpsc::channel::<String>();
        let (received, replies) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            let mut output = BufReader::new(output);
            for request in unsent {
                let mut line = String::new();
                input.write_all(request.as_bytes()).ok()?;
                output.by_ref().take(MAX_REPLY_BYTES).read_line(&mut line).ok()?;
                received.send(serde_json::from_str(&line).ok()?).ok()?;
            }
            Some(())
        })?;
        let mut worker = Self { guard: Some(guard), child, requests, replies };
        let first = worker.ask(&json!({"script": script, "setup": setup}), time_limit.max(LEAST_TIME_TO_START));
        let first = first.map_err(Into::into).and_then(Self::unless_error).blame("it cannot be loaded")?;
        Ok((worker, first))
    }

    /// The reply to `request`. If the script raised an exception, it is `{"error": …}`.
    pub fn ask(&mut self, request: &Value, time_limit: Duration) -> Result<Value, Unanswered> {
        self.requests.send(format!("{request}\n")).ok();
        match self.replies.recv_timeout(time_limit) {
            Ok(reply) => Ok(reply),
            Err(RecvTimeoutError::Timeout) => Err(Unanswered::OutOfTime(time_limit)),
            Err(RecvTimeoutError::Disconnected) => Err(Unanswered::Ended(self.own_exit())),
        }
    }

    /// Fails if `reply` reports an exception.
    pub fn unless_error(reply: Value) -> Result<Value> {
        match reply["error"].as_str() {
            Some(error) => bail!("{}", without_secrets(error)),
            None => Ok(reply),
        }
    }

    /// Python closes its pipes a moment before it ends, and killing it then would hide why it ended.
    fn own_exit(&mut self) -> Option<ExitStatus> {
        let started = Instant::now();
        while started.elapsed() < TIME_TO_END && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(5));
        }
        let status = self.child.try_wait().ok().flatten();
        self.stop();
        status
    }

    fn stop(&mut self) {
        self.guard = None;
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

impl Drop for PythonWorker {
    fn drop(&mut self) {
        self.stop();
    }
}
