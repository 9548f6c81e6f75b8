//! A user's Python function, in a process that lives from one rollout to the next.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rollbook_core::{BlameInput, Record, Score, refuse, sha256};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Scorer, Session, Verdict, check_limits, sources};

/// Starts each line of a program that holds its settings.
pub const SETTINGS_LINE: &str = "# rollbook:";
const WORKER: &str = include_str!("worker.py");
/// A program may load a model of its own before its first rollout.
const LEAST_TIME_TO_START: Duration = Duration::from_secs(120);
const MAX_REPLY_BYTES: u64 = 16 << 20;

/// What a program's `# rollbook:` lines can set.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProgramSettings {
    function: String,
    python: PathBuf,
    /// Data that the program reads, which is part of its version.
    files: Vec<String>,
    max_seconds: f64,
    max_concurrency: usize,
    /// The function's keyword arguments.
    pub params: Record,
}

impl Default for ProgramSettings {
    fn default() -> Self {
        Self {
            function: "reward".into(),
            python: "python3".into(),
            files: Vec::new(),
            max_seconds: 60.0,
            max_concurrency: 1,
            params: Record::new(),
        }
    }
}

/// A Python file that defines a reward.
#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    settings: ProgramSettings,
    time_limit: Duration,
    identity: Value,
}

impl Program {
    /// Reads the program at `path`, and the modules of its own that it imports.
    pub fn new(path: &Path, mut settings: ProgramSettings) -> Result<Self> {
        if settings.python.components().count() > 1 {
            settings.python = path.with_file_name(&settings.python);
        }
        let time_limit = check_limits(settings.max_seconds, settings.max_concurrency)?;
        Ok(Self { path: path.to_owned(), identity: identity(path, &settings)?, settings, time_limit })
    }
}

/// The lines of settings are left out, so that a longer time limit is no new version.
fn identity(path: &Path, settings: &ProgramSettings) -> Result<Value> {
    let source = std::fs::read_to_string(path)?;
    let code: Vec<_> =
        source.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with(SETTINGS_LINE)).collect();
    let mut files = sources::imported_by(path, &source)?;
    for name in &settings.files {
        files.insert(name.clone(), sha256(&std::fs::read(path.with_file_name(name)).blame(name)?));
    }
    Ok(
        json!({"source": sha256(code.join("\n").as_bytes()), "function": settings.function, "files": files, "params": settings.params}),
    )
}

impl Scorer for Program {
    fn identity(&self) -> Value {
        self.identity.clone()
    }

    fn check(&self, _: Value) -> Result<()> {
        Worker::start(self).map(drop)
    }

    fn input(&self, rollout: Value) -> Result<Value> {
        Ok(rollout)
    }

    fn max_concurrency(&self) -> usize {
        self.settings.max_concurrency
    }

    fn session(&self) -> Result<Box<dyn Session>> {
        Ok(Box::new(Running { program: self.clone(), worker: None }))
    }
}

struct Running {
    program: Program,
    /// `None` before the first input, and after a crash or a hang.
    worker: Option<Worker>,
}

#[derive(Deserialize)]
struct Reply {
    rewards: Vec<Value>,
    is_per_turn: bool,
    components: Record,
    reason: Option<String>,
}

impl Session for Running {
    fn score(&mut self, input: &Value) -> Result<Verdict> {
        let mut worker = self.worker.take().map_or_else(|| Worker::start(&self.program), Ok)?;
        let reply = worker.ask(input, self.program.time_limit)?;
        self.worker = Some(worker);
        let Reply { rewards, is_per_turn, mut components, reason } = Reply::deserialize(unless_error(reply)?)?;

        let turn_count = input["turn_count"].as_u64().unwrap_or(0) as usize;
        ensure!(
            !is_per_turn || rewards.len() == turn_count,
            "it returned {} rewards for {turn_count} turns",
            rewards.len()
        );
        let number = |reward: &Value| (!reward.is_null()).then(|| reward.as_f64().unwrap_or(f64::NAN));
        let parts: Vec<_> =
            rewards.iter().enumerate().map(|(turn, reward)| (is_per_turn.then_some(turn), number(reward))).collect();
        components.retain(|_, value| !value.is_string());
        let score = Score::of_parts(&parts, turn_count).context("it scored a turn that does not exist")?;
        Ok(Verdict { score: Score { components, ..score }, reason })
    }
}

fn unless_error(reply: Value) -> Result<Value> {
    match reply["error"].as_str() {
        Some(error) => bail!("{error}"),
        None => Ok(reply),
    }
}

struct Worker {
    child: Child,
    /// Its process group, until it is stopped.
    group: Option<u32>,
    requests: Sender<String>,
    replies: Receiver<String>,
}

impl Worker {
    fn start(program: &Program) -> Result<Self> {
        let ProgramSettings { python, function, params, .. } = &program.settings;
        if identity(&program.path, &program.settings)? != program.identity {
            refuse!("it has been edited since this command began; run the command again");
        }
        let mut command = Command::new(python);
        // No bytecode is saved, since Python would take it for current after a quick edit of equal length.
        command.args(["-B", "-c", WORKER]).stdin(Stdio::piped()).stdout(Stdio::piped());
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.spawn().blame(format_args!("cannot start {}", python.display()))?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("the program has no pipes")?;

        // On a thread of their own, since a write to a program that hangs can block too.
        let ((requests, unsent), (received, replies)) = (mpsc::channel::<String>(), mpsc::channel());
        std::thread::spawn(move || {
            let mut output = BufReader::new(output);
            for request in unsent {
                let mut reply = String::new();
                let read = input
                    .write_all(request.as_bytes())
                    .and_then(|()| output.by_ref().take(MAX_REPLY_BYTES).read_line(&mut reply));
                if read.is_err() || !reply.ends_with('\n') || received.send(reply).is_err() {
                    break;
                }
            }
        });
        let mut worker = Self { group: Some(child.id()), child, requests, replies };
        let setup = json!({"path": program.path, "function": function, "params": params});
        worker
            .ask(&setup, program.time_limit.max(LEAST_TIME_TO_START))
            .and_then(unless_error)
            .blame("it cannot be loaded")?;
        Ok(worker)
    }

    fn ask(&mut self, request: &Value, time_limit: Duration) -> Result<Value> {
        self.requests.send(format!("{request}\n")).ok();
        match self.replies.recv_timeout(time_limit) {
            Ok(reply) => Ok(serde_json::from_str(&reply)?),
            Err(RecvTimeoutError::Timeout) => bail!("it took more than max_seconds = {}", time_limit.as_secs_f64()),
            Err(RecvTimeoutError::Disconnected) => bail!("its process ended ({})", self.stop()?),
        }
    }

    /// Ends the program, and whatever it started.
    fn stop(&mut self) -> std::io::Result<std::process::ExitStatus> {
        // The standard library cannot signal a group. Once the child is reaped, its id may be another's.
        if let Some(group) = self.group.take() {
            Command::new("sh").args(["-c", &format!("kill -s KILL -- -{group}")]).stderr(Stdio::null()).status().ok();
            self.child.kill()?;
        }
        self.child.wait()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop().ok();
    }
}
