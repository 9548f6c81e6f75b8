//! A user's Python function, in a process that lives from one rollout to the next.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rollbook_core::{BlameInput, Record, Score, refuse, sha256};
use rollbook_remote::{PythonWorker, Sources};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Form, Scorer, Session, Verdict, check_limits};

/// Starts each line of a program that holds its settings.
pub const SETTINGS_LINE: &str = "# rollbook:";
const SCRIPT: &str = include_str!("reward_worker.py");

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

impl ProgramSettings {
    /// Makes the program call `function`.
    pub fn with_function(self, function: &str) -> Self {
        Self { function: function.to_owned(), ..self }
    }
}

/// A Python file that defines a reward.
#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    settings: ProgramSettings,
    time_limit: Duration,
    identity: Value,
    sources: Arc<Sources>,
    form: Arc<OnceLock<Form>>,
    /// The worker that was started to check it, until a session takes that over.
    spare: Arc<Mutex<Option<PythonWorker>>>,
}

impl Program {
    /// Reads the program at `path`, and the modules of its own that it imports.
    pub fn new(path: &Path, mut settings: ProgramSettings) -> Result<Self> {
        if settings.python.components().count() > 1 {
            settings.python = path.with_file_name(&settings.python);
        }
        let time_limit = check_limits(settings.max_seconds, settings.max_concurrency)?;
        let sources = Arc::new(Sources::read(path)?);
        let identity = identity(path, &sources, &settings)?;
        Ok(Self {
            path: path.to_owned(),
            identity,
            sources,
            settings,
            time_limit,
            form: Arc::default(),
            spare: Arc::default(),
        })
    }

    /// The program reads its data itself, so a verdict is kept only if that is still what its version stands for.
    /// A file is hashed again only if its time or size is not the one in `seen`.
    fn check_data(&self, seen: &mut HashMap<String, (SystemTime, u64)>) -> Result<()> {
        for name in &self.settings.files {
            let path = self.path.with_file_name(name);
            let stamp = path.metadata().and_then(|file| Ok((file.modified()?, file.len()))).blame(path.display())?;
            if seen.get(name) != Some(&stamp)
                && self.identity["files"][name] != sha256(&std::fs::read(&path).blame(path.display())?)
            {
                refuse!(
                    "its data, {}, has been edited since this command began; run the command again",
                    path.display()
                );
            }
            seen.insert(name.clone(), stamp);
        }
        Ok(())
    }

    /// The spare worker, or else a new one.
    fn worker(&self) -> Result<PythonWorker> {
        if let Some(spare) = self.spare.lock().unwrap_or_else(PoisonError::into_inner).take() {
            return Ok(spare);
        }
        let ProgramSettings { python, function, params, .. } = &self.settings;
        let setup =
            json!({"path": self.path, "function": function, "params": params, "sources": self.sources.to_json()});
        let (worker, reply) = PythonWorker::start(Command::new(python), SCRIPT, &setup, self.time_limit)?;
        self.form.set(Form::deserialize(&reply["form"])?).ok();
        Ok(worker)
    }
}

/// The lines of settings are left out, so that a longer time limit is no new version.
fn identity(path: &Path, sources: &Sources, settings: &ProgramSettings) -> Result<Value> {
    let code: Vec<_> =
        sources.main.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with(SETTINGS_LINE)).collect();
    let mut files = sources.module_hashes();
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
        self.form().map(drop)
    }

    fn form(&self) -> Result<Form> {
        if self.form.get().is_none() {
            let worker = self.worker()?;
            *self.spare.lock().unwrap_or_else(PoisonError::into_inner) = Some(worker);
        }
        self.form.get().copied().context("the program did not say how it is called")
    }

    fn input(&self, rollout: Value) -> Result<Value> {
        Ok(rollout)
    }

    fn max_concurrency(&self) -> usize {
        self.settings.max_concurrency
    }

    fn session(&self) -> Result<Box<dyn Session>> {
        Ok(Box::new(Running { program: self.clone(), worker: None, data_seen: HashMap::new() }))
    }
}

struct Running {
    program: Program,
    /// `None` before the first input, and after a crash or a hang.
    worker: Option<PythonWorker>,
    data_seen: HashMap<String, (SystemTime, u64)>,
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
        self.score_each(input)?.pop().context("it gave no verdict")
    }

    fn score_each(&mut self, input: &Value) -> Result<Vec<Verdict>> {
        let mut worker = self.worker.take().map_or_else(|| self.program.worker(), Ok)?;
        let reply = worker.ask(input, self.program.time_limit)?;
        self.worker = Some(worker);
        self.program.check_data(&mut self.data_seen)?;
        let replies = Vec::<Reply>::deserialize(&PythonWorker::unless_error(reply)?["verdicts"])?;
        let rollouts = input.as_array().map_or(std::slice::from_ref(input), Vec::as_slice);
        replies.into_iter().zip(rollouts).map(|(reply, rollout)| reply.into_verdict(rollout)).collect()
    }
}

impl Reply {
    fn into_verdict(self, rollout: &Value) -> Result<Verdict> {
        let Self { rewards, is_per_turn, mut components, reason } = self;
        let turn_count = rollout["turn_count"].as_u64().unwrap_or(0) as usize;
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
