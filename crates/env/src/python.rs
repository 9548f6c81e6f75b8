//! Tools that are a user's Python: a function, or a class of which each episode has its own instance.
//!
//! Workers outlive episodes. A function's call takes any that is idle. An instance keeps its worker to itself until
//! the episode ends, so that a crash or a hang reaches no other episode.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rollbook_core::{BlameInput, CallStatus, Task, ToolCall, ToolSpec, refuse, sha256};
use rollbook_remote::{Process, PythonWorker, Semaphore, Sources, Unanswered, split_reference, without_secrets};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::settings::PythonSettings;
use crate::{Allowance, Live, Outcome, Toolset};

const SCRIPT: &str = include_str!("tool_worker.py");
/// What the worker calls a tool that is no method.
const DIRECT: &str = "__call__";
/// A worker interrupts a slow call by itself, and is killed only if that has not worked after this long.
const GRACE: Duration = Duration::from_secs(2);
const TIME_TO_SET_UP: Duration = Duration::from_secs(600);

pub(crate) struct PythonTools {
    /// This is how the pipeline names it.
    reference: String,
    path: PathBuf,
    folder: PathBuf,
    settings: PythonSettings,
    /// Hashes of the file and of the modules beside it that it imports.
    pub identity: Value,
    sources: Sources,
    pub is_class: bool,
    /// Whether each tool is a method of that name.
    has_methods: bool,
    idle: Mutex<Vec<PythonWorker>>,
    semaphore: Semaphore,
}

impl PythonTools {
    /// Loads `reference`, which is the pipeline's tool `name`, and gives its tools.
    pub(crate) fn new(
        name: &str,
        reference: &str,
        settings: &PythonSettings,
        folder: &Path,
    ) -> Result<(Self, Vec<ToolSpec>)> {
        let Some((file, target)) = split_reference(reference) else {
            refuse!("`python` must be a file and a name in it, such as \"tools.py:{name}\"");
        };
        if !(1..=4096).contains(&settings.max_concurrency) || !(32..=1 << 24).contains(&settings.max_memory_mb) {
            refuse!(
                "environment.python.max_concurrency must be from 1 to 4096, and max_memory_mb from 32 to {}",
                1 << 24
            );
        }
        let path = std::path::absolute(folder.join(file))?;
        let sources = Sources::read(&path)?;
        let mut tools = Self {
            reference: format!("{file}:{}", target.unwrap_or(name)),
            identity: json!([sha256(sources.main.as_bytes()), sources.module_hashes()]),
            sources,
            path,
            folder: folder.to_owned(),
            settings: settings.clone(),
            is_class: false,
            has_methods: false,
            idle: Mutex::default(),
            semaphore: Semaphore::new(settings.max_concurrency),
        };
        let (mut worker, loaded) = tools.start_worker()?;
        let described = ask(&mut worker, &json!({"describe": true}), TIME_TO_SET_UP).blame(&tools.reference)?;
        let mut specs = Vec::<ToolSpec>::deserialize(&described["specs"])?;
        tools.is_class = loaded["is_class"] == true;
        tools.has_methods = specs.iter().all(|spec| spec.name != DIRECT);
        specs.iter_mut().filter(|spec| spec.name == DIRECT).for_each(|spec| name.clone_into(&mut spec.name));
        tools.give_back(worker);
        Ok((tools, specs))
    }

    fn start_worker(&self) -> Result<(PythonWorker, Value)> {
        let python = Process::command(std::slice::from_ref(&self.settings.interpreter), &self.folder)?;
        let name = self.reference.rsplit(':').next();
        let setup = json!({"path": self.path, "name": name, "memory": self.settings.max_memory_mb << 20, "sources": self.sources.to_json()});
        PythonWorker::start(python, SCRIPT, &setup, TIME_TO_SET_UP).context(self.reference.clone())
    }

    fn take_worker(&self) -> Result<PythonWorker> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        idle.map_or_else(|| Ok(self.start_worker()?.0), Ok)
    }

    fn give_back(&self, worker: PythonWorker) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(worker);
    }

    /// Leaves `None` in place of a worker that had to be killed.
    fn call(&self, held: &mut Option<PythonWorker>, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        let mut worker =
            held.take().with_context(|| format!("{}: its state was lost with a call that hung", self.reference))?;
        let time = allowance.end().saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let request = json!({
            "call": if self.has_methods { &call.name } else { DIRECT },
            "arguments": call.arguments,
            "seconds": time.as_secs_f64(),
            "bytes": allowance.bytes,
        });
        let reply = match worker.ask(&request, time + GRACE) {
            Ok(reply) => PythonWorker::unless_error(reply).context(self.reference.clone())?,
            Err(Unanswered::OutOfTime(_)) => return Ok(Allowance::out_of_time()),
            Err(ended) => return Err(anyhow!(ended).context(self.reference.clone())),
        };
        *held = Some(worker);
        let field = |name: &str| reply[name].as_str().map(without_secrets);
        let refused = || field("refused").map(|cause| Outcome::error(CallStatus::InvalidArguments, cause));
        let raised = || field("raised").map(Outcome::failed);
        Ok(field("text").map(Outcome::ok).or_else(refused).or_else(raised).unwrap_or_else(Allowance::out_of_time))
    }
}

fn ask(worker: &mut PythonWorker, request: &Value, time_limit: Duration) -> Result<Value> {
    PythonWorker::unless_error(worker.ask(request, time_limit)?)
}

impl Toolset for PythonTools {
    fn start<'a>(&'a self, task: &'a Task) -> Result<Box<dyn Live + 'a>> {
        if !self.is_class {
            return Ok(Box::new(self));
        }
        self.semaphore.pass(|| {
            let mut worker = self.take_worker()?;
            let reply =
                ask(&mut worker, &json!({"reset": task.input}), TIME_TO_SET_UP).context(self.reference.clone())?;
            let observation = reply["observation"].as_str().map(str::to_owned);
            Ok(Box::new(Instance { tools: self, worker: Some(worker), observation }) as Box<dyn Live>)
        })
    }
}

impl Live for &PythonTools {
    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        self.semaphore.pass(|| {
            let mut worker = Some(self.take_worker()?);
            let outcome = PythonTools::call(self, &mut worker, call, allowance);
            worker.into_iter().for_each(|worker| self.give_back(worker));
            outcome
        })
    }
}

/// One episode's instance of a class. If the episode does not finish, its worker is ended with it.
struct Instance<'a> {
    tools: &'a PythonTools,
    worker: Option<PythonWorker>,
    observation: Option<String>,
}

impl Live for Instance<'_> {
    fn observation(&self) -> Option<&str> {
        self.observation.as_deref()
    }

    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        self.tools.semaphore.pass(|| self.tools.call(&mut self.worker, call, allowance))
    }

    fn final_state(&mut self, allowance: Allowance) -> Result<Option<String>> {
        let Some(mut worker) = self.worker.take() else { return Ok(None) };
        let reference = &self.tools.reference;
        let reply = self.tools.semaphore.pass(|| ask(&mut worker, &json!({"finish": true}), allowance.time + GRACE));
        let state = without_secrets(&reply.context(reference.clone())?["state"].to_string());
        self.tools.give_back(worker);
        ensure!(
            state.len() <= allowance.bytes,
            "{reference}: its public attributes take over {} bytes; start the names of some with `_`",
            allowance.bytes
        );
        Ok((state != "{}").then_some(state))
    }
}
