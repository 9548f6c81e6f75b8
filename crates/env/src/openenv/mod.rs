//! An OpenEnv environment. Each episode has a session, which is reset for its task, and each action is one step.
//!
//! An action is a call of one of the environment's own tools, a call of the tool `step`, or a reply. An action that
//! does not fit its schema is the policy's mistake. Any other error, and silence, mean that the environment is broken.

mod server;
mod socket;
mod text;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rollbook_core::{BlameInput, CallStatus, Progress, Record, Rng, Task, ToolCall, ToolSpec, refuse};
use serde_json::{Value, json};

use self::server::{Connection, Server, complaint};
use crate::settings::OpenEnvSettings;
use crate::{Allowance, Live, MadeTasks, Outcome, Step, Toolset};

const MAX_SEEDS: usize = 1_000_000;
const TIME_TO_LIST_TOOLS: Duration = Duration::from_secs(120);

pub(crate) struct OpenEnv {
    server: Server,
    settings: OpenEnvSettings,
    /// The JSON Schema of an action.
    action: Value,
    /// The run's, from which a task with no seed gets one.
    seed: u64,
}

impl OpenEnv {
    /// Asks the server what its actions are, and gives those as tools.
    pub(crate) fn new(settings: &OpenEnvSettings, folder: &Path, seed: u64) -> Result<(Self, Vec<ToolSpec>)> {
        if let Some(count) = settings.seeds.filter(|count| !(3..=MAX_SEEDS).contains(count)) {
            refuse!("seeds is {count}, and must be from 3 to {MAX_SEEDS}");
        } else if settings.seeds.is_some() && settings.reset.contains_key("seed") {
            refuse!("`reset` has a seed, so all of `seeds` would be one task");
        }
        let server = Server::new(settings, folder)?;
        let schemas = server.schemas()?;
        let action = schemas["action"].clone();
        if !action.is_object() {
            refuse!("its /schema describes no `action`, so this is no OpenEnv server");
        }
        let has_own_tools = text::is_tool_call(&action);
        // The observation of a reset need not be of the type that a tool's is.
        for field in settings.observation.iter().flatten().filter(|_| !has_own_tools) {
            if schemas["reset_observation"]["properties"].get(field).is_none() {
                text::check_field(&schemas["observation"], field, "observation")?;
            }
        }
        let environment = Self { server, settings: settings.clone(), action, seed };
        let specs = match &settings.reply {
            Some(field) => text::check_field(&environment.action, field, "reply").map(|()| Vec::new())?,
            None if has_own_tools => environment.list_tools()?,
            None => vec![text::step_tool(&environment.action)],
        };
        Ok((environment, specs))
    }

    fn list_tools(&self) -> Result<Vec<ToolSpec>> {
        let (mut connection, _) = self.server.reset(&self.reset_arguments(&Task::default())?)?;
        let request = json!({"type": "step", "data": {"type": "list_tools"}});
        let reply =
            connection.ask(request, Instant::now() + TIME_TO_LIST_TOOLS)?.context("it did not list its tools")?;
        let tools = text::listed_tools(&reply["data"]["observation"]);
        if tools.is_empty() {
            refuse!("it lists no tools: {}", complaint(&reply));
        }
        Ok(tools)
    }

    /// The seed belongs to the task and not to the episode, so that a group's rollouts face the same problem.
    fn reset_arguments(&self, task: &Task) -> Result<Record> {
        let drawn = Rng::new(self.seed, format_args!("openenv/{}", task.task_id)).bits() >> 33;
        let mut arguments = Record::from_iter([("seed".to_owned(), drawn.into())]);
        arguments.extend(self.settings.reset.clone());
        // A CSV cell holds a number or an object as text.
        let column = |name: &str| match task.input.get(name) {
            Some(Value::String(text)) => Some(serde_json::from_str(text).unwrap_or(Value::Null)),
            other => other.cloned(),
        };
        match column("seed") {
            Some(seed) if seed.is_i64() => _ = arguments.insert("seed".to_owned(), seed),
            Some(_) => refuse!("its `seed` must be a whole number"),
            None => {}
        }
        match column("reset") {
            Some(Value::Object(own)) => arguments.extend(own),
            Some(_) => refuse!("its `reset` must be a JSON object"),
            None => {}
        }
        Ok(arguments)
    }

    fn begin(&self, task: &Task) -> Result<Episode<'_>> {
        let (connection, first) = self.server.reset(&self.reset_arguments(task)?)?;
        if first["done"] == true {
            bail!("the OpenEnv server says that the episode is done as soon as it is reset");
        }
        let opening = text::observation(&first["observation"], self.settings.observation.as_deref());
        Ok(Episode { environment: self, connection, opening, steps: Vec::new(), is_closed: false })
    }

    /// Fails if a task's columns cannot be used. Otherwise says whether the environment heeds its seed.
    pub(crate) fn check(&self, tasks: &[Task]) -> Result<Option<String>> {
        for task in tasks {
            self.reset_arguments(task).blame(format_args!("the task `{}`", task.task_id))?;
        }
        let Some(task) = tasks.first() else { return Ok(None) };
        let first = self.begin(task)?.opening;
        let second = self.begin(task)?.opening;
        Ok((first != second).then(|| {
            "warning: the OpenEnv server opens differently for one seed, so a group's rollouts will face different problems"
                .to_owned()
        }))
    }

    /// Resets the environment with each seed. The opening is the task's prompt, so copies of a problem share a split.
    pub(crate) fn seeded_tasks(&self, progress: &dyn Progress) -> Result<MadeTasks> {
        let count = self.settings.seeds.unwrap_or(0);
        let mut records = Vec::new();
        for seed in 0..count {
            progress.advance("tasks from seeds", seed as u64, count as u64);
            let task_id = format!("seed-{seed:06}");
            let input = Record::from_iter([("seed".to_owned(), seed.into())]);
            let task = Task { task_id, input, ..Task::default() };
            let opening = self.begin(&task).with_context(|| format!("the seed {seed}"))?.opening;
            if opening.trim().is_empty() {
                refuse!("the OpenEnv server opens with nothing to show for the seed {seed}; give it a file of tasks");
            }
            let mut record = task.input;
            record.extend([("task_id".to_owned(), task.task_id.into()), ("prompt".to_owned(), opening.into())]);
            records.push(record);
        }
        progress.advance("tasks from seeds", 1, 1);

        // In a game, the opening is the rules, and what differs is hidden.
        let distinct = HashSet::<_>::from_iter(records.iter().map(|record| &record["prompt"])).len();
        let mut notes = Vec::new();
        if distinct * 10 <= count || distinct == 1 {
            notes.push(format!(
                "warning: {count} seeds give only {distinct} different openings, so tasks are told apart by their seeds, and a held-out one may repeat one that is trained on"
            ));
            for record in &mut records {
                let opening = record["prompt"].as_str().unwrap_or_default();
                record["prompt"] = format!("{opening}\n\n(seed {})", record["seed"]).into();
            }
        }
        Ok(MadeTasks { records, notes })
    }
}

impl Toolset for Arc<OpenEnv> {
    fn start<'a>(&'a self, task: &'a Task) -> Result<Box<dyn Live + 'a>> {
        Ok(Box::new(self.begin(task)?))
    }
}

struct Episode<'a> {
    environment: &'a OpenEnv,
    connection: Connection<'a>,
    opening: String,
    steps: Vec<Step>,
    /// Whether the server has hung up, or has a step outstanding.
    is_closed: bool,
}

impl Episode<'_> {
    fn step(&mut self, action: Value, allowance: Allowance) -> Result<Outcome> {
        let settings = &self.environment.settings;
        let Some(reply) = self.connection.ask(json!({"type": "step", "data": action}), allowance.end())? else {
            // The step may yet happen, so the episode cannot go on.
            if Instant::now() < allowance.deadline {
                bail!("the OpenEnv server took more than max_call_seconds = {}", allowance.time.as_secs_f64());
            }
            self.is_closed = true;
            return Ok(Allowance::out_of_time());
        };
        let data = &reply["data"];
        match (reply["type"].as_str(), data["code"].as_str()) {
            (Some("observation"), _) => {}
            (_, Some("VALIDATION_ERROR")) if is_about(&reply, &action) => {
                return Ok(Outcome::error(CallStatus::InvalidArguments, complaint(&reply)));
            }
            // The server fails to write the error that an action's own validator raises, and hangs up.
            (_, Some("SESSION_ERROR")) if complaint(&reply).contains("Unable to serialize unknown type") => {
                self.is_closed = true;
                self.steps.push(Step { reward: 0.0, is_done: true });
                return Ok(Outcome::error(CallStatus::InvalidArguments, "the action is not valid"));
            }
            (_, Some("EXECUTION_ERROR")) if settings.tell_errors => return Ok(Outcome::failed(complaint(&reply))),
            _ => bail!("the OpenEnv server failed on a step: {}", complaint(&reply)),
        }
        let reward = match &data["reward"] {
            Value::Null => Some(0.0),
            given => given.as_f64().or(given.as_bool().map(f64::from)),
        };
        let reward = reward.with_context(|| format!("the OpenEnv server gave the reward {}", data["reward"]))?;
        self.steps.push(Step { reward, is_done: data["done"] == true });
        let observation = &data["observation"];
        text::tool_outcome(observation)
            .unwrap_or_else(|| Ok(Outcome::ok(text::observation(observation, settings.observation.as_deref()))))
    }
}

/// Whether an error of validation is about the action. The server words one in its own observation in the same way.
fn is_about(error: &Value, action: &Value) -> bool {
    let mut details = error["data"]["errors"].as_array().into_iter().flatten();
    details.all(|detail| {
        let field = detail["loc"][0].as_str().and_then(|field| action.get(field));
        detail["input"] == *action || field.is_some_and(|field| holds(field, &detail["input"]))
    })
}

fn holds(whole: &Value, part: &Value) -> bool {
    whole == part
        || whole.as_array().is_some_and(|items| items.iter().any(|item| holds(item, part)))
        || whole.as_object().is_some_and(|fields| fields.values().any(|field| holds(field, part)))
}

impl Live for Episode<'_> {
    fn opening(&self) -> Option<&str> {
        Some(&self.opening)
    }

    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        let action = if text::is_tool_call(&self.environment.action) {
            json!({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
        } else {
            call.arguments.clone().into()
        };
        self.step(action, allowance)
    }

    fn hear(&mut self, reply: &str, allowance: Allowance) -> Result<Option<Outcome>> {
        let environment = self.environment;
        let Some(field) = &environment.settings.reply else { return Ok(None) };
        self.step(text::action_from_reply(&environment.action, field, reply).into(), allowance).map(Some)
    }

    fn steps(&self) -> Option<&[Step]> {
        Some(&self.steps)
    }

    fn final_state(&mut self, allowance: Allowance) -> Result<Option<String>> {
        if self.is_closed {
            return Ok(None);
        }
        let reply = self.connection.ask(json!({"type": "state"}), allowance.end())?;
        let reply = reply.context("the OpenEnv server did not give its state in time")?;
        let Some(mut state) = reply["data"].as_object().filter(|_| reply["type"] == "state").cloned() else {
            return Ok(None);
        };
        // It is random, and would make equal states differ.
        state.shift_remove("episode_id");
        let state = Value::from(state).to_string();
        Ok((state.len() <= allowance.bytes).then_some(state))
    }
}
