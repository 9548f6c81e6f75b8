//! An environment of the verifiers library. It owns its loop, so it is played as an outside agent, which `worker.py` is.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{BlameInput, Record, refuse, sections};
use rollbook_env::MadeTasks;
use rollbook_remote::Process;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::agent::{Agent, AgentSettings, Kind};

const WORKER: &str = include_str!("worker.py");
/// A taskset may download its data.
const TIME_TO_LOAD: Duration = Duration::from_secs(3600);
const POLL: Duration = Duration::from_millis(10);

/// Where the programs of a verifiers environment run. All are on this machine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Runtime {
    Subprocess,
    Docker,
    Podman,
    Apptainer,
}

sections! {
    /// An installed [verifiers environment](standards.md#verifiers), which brings the tasks, the loop and the reward.
    pub VerifiersSettings {
        /// The id of its taskset, which is a package or a module beside the pipeline file. It must be set.
        taskset: String = String::new(),
        /// The Python that has it, such as `.venv/bin/python`.
        interpreter: String = "python3".into(),
        /// Where its programs run: `subprocess`, `docker`, `podman` or `apptainer`.
        runtime: Runtime = Runtime::Subprocess,
        /// Take only this many of its tasks, from the first. One that has no end needs this.
        max_tasks: Option<usize> = None,
        /// The role to train, if it has several.
        role: Option<String> = None,
        /// Its own settings, as under `[env]` in a file of verifiers'.
        config: Record = Record::new(),
    }
}

/// A verifiers environment, with what it needs of its pipeline.
pub struct Verifiers<'a> {
    /// The pipeline's `[verifiers]`.
    pub settings: &'a VerifiersSettings,
    /// Where the worker runs.
    pub folder: &'a Path,
    /// Python's random numbers have this seed while the tasks load.
    pub seed: u64,
}

impl Verifiers<'_> {
    /// Gives what identifies it: its settings and the taskset's code.
    pub fn identity(&self) -> Result<Value> {
        let VerifiersSettings { taskset, runtime, max_tasks, role, config, .. } = self.settings;
        Ok(json!([taskset, runtime, max_tasks, role, config, self.ask::<Value>("identity")?]))
    }

    /// Gives a row for each task, with its own fields.
    pub fn tasks(&self) -> Result<MadeTasks> {
        self.ask("tasks")
    }

    /// Starts the gateway. Only what `gateway` says of the gateway and of other models is used.
    pub fn agent(&self, gateway: &AgentSettings) -> Result<Agent> {
        let settings = AgentSettings {
            command: self.command(),
            persistent: true,
            background: false,
            policy_models: vec!["default".to_owned()],
            ..gateway.clone()
        };
        Agent::of_kind(Kind::Verifiers, &settings, self.folder)
    }

    fn command(&self) -> Vec<String> {
        let mut settings = json!(self.settings);
        settings["seed"] = self.seed.into();
        [&self.settings.interpreter, "-B", "-c", WORKER, &settings.to_string()].map(str::to_owned).into()
    }

    /// The answer comes in a file, since a taskset may print anything.
    fn ask<T: DeserializeOwned>(&self, question: &str) -> Result<T> {
        let answer = tempfile::NamedTempFile::new()?;
        let mut command = Process::command(&self.command(), self.folder)?;
        command.arg(question).arg(answer.path()).stdin(Stdio::null()).stdout(Stdio::null());
        let mut process = Process::start(&mut command).blame("verifiers.interpreter")?;
        let started = Instant::now();
        while process.child.try_wait()?.is_none() && started.elapsed() < TIME_TO_LOAD {
            std::thread::sleep(POLL);
        }
        if !process.child.try_wait()?.is_some_and(|status| status.success()) {
            refuse!("the verifiers environment `{}` did not load: {}", self.settings.taskset, process.last_words());
        }
        Ok(serde_json::from_slice(&std::fs::read(answer.path())?)?)
    }
}
