//! Puts together every tool that a pipeline declares.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rollbook_core::{BlameInput, Progress, Task, ToolSpec, did_you_mean, fingerprint, refuse};
use serde_json::{Value, json};

use crate::code::Sandbox;
use crate::gather::{CODE, Gathered, SQL, gather};
use crate::openenv::OpenEnv;
use crate::replay::Recordings;
use crate::settings::{EnvironmentSettings, ToolSettings};
use crate::sql_text::keep_code;
use crate::sql_tools::SqlTools;
use crate::user::User;
use crate::validate::Validators;
use crate::{MadeTasks, Rows, Toolset, recording_file, specs};

/// What an environment needs beyond its settings.
pub struct Inputs<'a> {
    /// Faults derive from this.
    pub seed: u64,
    /// Where commands run.
    pub folder: &'a Path,
    /// Reads a file that must have some columns.
    pub read: &'a dyn Fn(&Path, &[&str]) -> Result<Rows>,
    /// The rows of `replay.query`.
    pub queried: Rows,
    /// All that identifies an outside agent, if there is one. It runs its own tools.
    pub agent: Option<Value>,
}

pub(crate) struct Tool {
    pub settings: ToolSettings,
    /// The toolset that runs it live.
    pub toolset: Option<usize>,
    pub is_replayed: bool,
}

/// Every tool of a pipeline, with its data.
pub struct Environment {
    sessionless_servers: Vec<String>,
    specs: Vec<ToolSpec>,
    /// Each of `specs` has one tool.
    pub(crate) tools: Vec<Tool>,
    pub(crate) toolsets: Vec<Box<dyn Toolset>>,
    /// The first of those.
    pub(crate) sql: Arc<SqlTools>,
    pub(crate) validators: Validators,
    pub(crate) recordings: Recordings,
    pub(crate) user: Option<User>,
    /// It is one of `toolsets` too.
    openenv: Option<Arc<OpenEnv>>,
    /// Whether each task's column `prompt` stands for what the OpenEnv environment opens with.
    pub(crate) has_seeded_tasks: bool,
    pub(crate) seed: u64,
    pub(crate) call_time: Duration,
    pub(crate) result_bytes: usize,
    task_columns: BTreeSet<String>,
    fingerprint: String,
    verbatim_fingerprint: String,
}

impl Environment {
    /// Loads and checks everything, so that a mistake shows before any episode.
    pub fn new(settings: &EnvironmentSettings, mut inputs: Inputs<'_>) -> Result<Self> {
        if !(0.001..=86_400.0).contains(&settings.max_call_seconds)
            || !(1..=1 << 26).contains(&settings.max_result_bytes)
        {
            refuse!(
                "environment.max_call_seconds must be from 0.001 to 86400, and max_result_bytes from 1 to {}",
                1 << 26
            );
        }
        let Gathered { specs, mut tools, others, python_files, sessionless_servers, openenv } =
            gather(settings, &inputs)?;
        let of = |toolset| {
            Vec::from_iter(
                specs
                    .iter()
                    .zip(&tools)
                    .filter(|(_, tool)| tool.toolset == Some(toolset))
                    .map(|(spec, tool)| (spec, &tool.settings)),
            )
        };
        let sql = Arc::new(SqlTools::new(settings, &of(SQL), &inputs)?);
        let languages: HashMap<_, _> =
            of(CODE).into_iter().filter_map(|(spec, tool)| Some((spec.name.clone(), tool.run?))).collect();
        let sandbox = Sandbox::new(&settings.sandbox, languages, inputs.folder.to_owned())?;

        let recordings = recordings(settings, &specs, &tools, &mut inputs)?;
        let recorded = recordings.tools();
        for (spec, tool) in specs.iter().zip(&mut tools) {
            // A replayed write would change nothing, and a recorded read would answer from another episode's state.
            let has_state = match tool.toolset {
                Some(SQL) => sql.has_state(),
                Some(CODE) | None => false,
                Some(other) => others[other - CODE - 1].has_state,
            };
            let is_recorded = recordings.is_recording() && (!has_state || tool.settings.key.is_some());
            tool.is_replayed = (recorded.contains(&spec.name) || is_recorded) && !sql.writers.contains(&spec.name);
            let other = tool.toolset.and_then(|toolset| others.get(toolset.checked_sub(CODE + 1)?));
            tool.is_replayed &= tool.settings.key.is_some() || !other.is_some_and(|other| other.gives_rewards);
            if tool.toolset.is_none() && inputs.agent.is_none() && recorded.is_empty() {
                refuse!(
                    "nothing can answer the tool `{}`: give it `python`, `sql` or `run`, or set environment.replay",
                    spec.name
                );
            }
            tool.is_replayed |= tool.toolset.is_none();
        }
        let user = User::new(&settings.user).blame("environment.user")?;
        if user.is_some() && settings.openenv.reply.is_some() {
            refuse!("environment.user and environment.openenv.reply would both answer the policy; set one of them");
        }
        if inputs.agent.is_some()
            && (user.is_some()
                || openenv.is_some()
                || !recorded.is_empty()
                || tools.iter().any(|tool| tool.toolset.is_some()))
        {
            refuse!(
                "an outside agent runs its own tools and user; beside [agent], [environment] can only describe tools, for the warm-up"
            );
        }

        let is_validated = settings.validate.unwrap_or(true);
        let crate::settings::UserSettings { script, model, prompt, stop, temperature, max_tokens, .. } = &settings.user;
        let mut identity = json!({
            "specs": specs,
            "tools": settings.tools,
            "fixtures": sql.hashes,
            "database": [settings.setup, settings.task_setup, settings.final_state],
            "servers": Value::from_iter(settings.mcp.values().map(|server| json!([server.stateful, rollbook_remote::files_named(&server.command, inputs.folder)]))),
            "validate": is_validated,
            "recordings": [recordings.identity(), settings.replay.key],
            "user": [script, model, prompt, stop, temperature, max_tokens],
            "agent": inputs.agent,
        });
        // Only where they apply, so that the runs of earlier releases keep their fingerprints.
        if !python_files.is_empty() {
            identity["python"] = python_files.into();
        }
        if openenv.is_some() {
            let crate::settings::OpenEnvSettings { command, seeds, reset, reply, observation, tell_errors, .. } =
                &settings.openenv;
            let files = rollbook_remote::files_named(command, inputs.folder);
            identity["openenv"] = json!([files, seeds, reset, reply, observation, tell_errors]);
        }
        if let Some(template) = &settings.database {
            identity["task_database"] = template.as_str().into();
        }
        let verbatim_fingerprint = fingerprint(identity.clone());
        let tools_sql =
            identity["tools"].as_object_mut().into_iter().flatten().filter_map(|(_, tool)| tool.get_mut("sql"));
        tools_sql.for_each(keep_code);
        for part in identity["database"].as_array_mut().into_iter().flatten() {
            keep_code(part);
            part.as_object_mut().into_iter().flatten().for_each(|(_, query)| keep_code(query));
        }
        let own: [Box<dyn Toolset>; 2] = [Box::new(sql.clone()), Box::new(sandbox)];
        Ok(Self {
            sessionless_servers,
            validators: Validators::new(&specs, is_validated)?,
            task_columns: sql.task_columns.clone(),
            toolsets: own.into_iter().chain(others.into_iter().map(|other| other.toolset)).collect(),
            sql,
            specs,
            tools,
            recordings,
            user,
            openenv,
            has_seeded_tasks: settings.openenv.seeds.is_some(),
            seed: inputs.seed,
            call_time: Duration::from_secs_f64(settings.max_call_seconds),
            result_bytes: settings.max_result_bytes,
            fingerprint: fingerprint(identity),
            verbatim_fingerprint,
        })
    }

    /// What the model is told about each tool.
    pub fn tools(&self) -> &[ToolSpec] {
        &self.specs
    }

    /// Identifies the tools and their data.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The fingerprint as release d311aea took it, with the comments and spacing of SQL.
    #[doc(hidden)]
    pub fn verbatim_fingerprint(&self) -> &str {
        &self.verbatim_fingerprint
    }

    /// Names the MCP servers that are taken to have state, and keep no sessions.
    #[doc(hidden)]
    pub fn sessionless_servers(&self) -> &[String] {
        &self.sessionless_servers
    }

    /// Whether it is an OpenEnv environment, which gives rewards and says when an episode is done.
    #[doc(hidden)]
    pub fn gives_rewards(&self) -> bool {
        self.openenv.is_some()
    }

    /// Gives the tasks of `openenv.seeds`, if that is set.
    #[doc(hidden)]
    pub fn seeded_tasks(&self, progress: &dyn Progress) -> Result<Option<MadeTasks>> {
        self.openenv
            .as_ref()
            .filter(|_| self.has_seeded_tasks)
            .map(|openenv| openenv.seeded_tasks(progress))
            .transpose()
    }

    /// Fails if some task cannot be set up. Otherwise gives what its user should know before training on them.
    pub fn check(&self, tasks: &[Task]) -> Result<Vec<String>> {
        let script = if let Some(User::Scripted(column)) = &self.user { Some(column) } else { None };
        let of_own_databases = self.sql.check(tasks)?;
        for column in self.task_columns.iter().chain(&of_own_databases).chain(script) {
            if tasks.iter().all(|task| !task.input.contains_key(column)) {
                let present = tasks.iter().take(1).flat_map(|task| task.input.keys()).map(String::as_str);
                refuse!(
                    "[environment] reads the column `{column}`, which no task has{}",
                    did_you_mean(column, present)
                );
            }
        }
        for (user, task) in self.user.iter().flat_map(|user| tasks.iter().map(move |task| (user, task))) {
            user.check(task).blame(format!("the task `{}`", task.task_id))?;
        }
        let mut notes = Vec::new();
        if let Some(openenv) = &self.openenv {
            notes.extend(openenv.check(tasks)?);
        }
        let mut strangers = self.recordings.tasks();
        let recorded = self.recordings.tools();
        notes.extend(self.recordings.conflicts.iter().map(|(count, example)| {
            format!("{count} recordings conflict with earlier ones, and the first that is no error is used: {example}")
        }));
        tasks.iter().for_each(|task| _ = strangers.remove(&task.task_id));
        notes.extend(
            strangers.first().map(|id| {
                format!("{} tasks that have recordings are not in this run, such as `{id}`", strangers.len())
            }),
        );
        let unknown = recorded.iter().filter(|name| self.specs.iter().all(|spec| spec.name != **name));
        notes.extend(unknown.map(|name| format!("`{name}` has recordings, and is not among the tools")));
        let silent =
            self.specs.iter().zip(&self.tools).filter(|(spec, tool)| {
                tool.toolset.is_none() && !recorded.is_empty() && !recorded.contains(&spec.name)
            });
        notes
            .extend(silent.map(|(spec, _)| format!("`{}` has no recording, so every call of it is a miss", spec.name)));
        let unrecorded =
            self.specs.iter().zip(&self.tools).filter(|(_, tool)| self.recordings.is_recording() && !tool.is_replayed);
        notes.extend(unrecorded.map(|(spec, _)| {
            format!("`{}` is not recorded, since its answers depend on an episode's state", spec.name)
        }));
        Ok(notes)
    }
}

fn recordings(
    settings: &EnvironmentSettings,
    specs: &[ToolSpec],
    tools: &[Tool],
    inputs: &mut Inputs<'_>,
) -> Result<Recordings> {
    let replay = &settings.replay;
    let mut keys = HashMap::new();
    for (spec, tool) in specs.iter().zip(tools) {
        let arguments = specs::arguments(spec);
        if let Some(name) = tool.settings.key.iter().flatten().find(|name| !arguments.contains(&name.as_str())) {
            refuse!(
                "environment.tools.{}.key: `{name}` is not among its parameters{}",
                spec.name,
                did_you_mean(name, arguments)
            );
        }
        // A tool that has none of the general key arguments would give one answer to every call.
        let general = replay.key.as_ref().filter(|key| key.iter().any(|name| arguments.contains(&name.as_str())));
        keys.extend(tool.settings.key.as_ref().or(general).map(|key| (spec.name.clone(), key.clone())));
    }
    let recorder = match replay.path.as_ref().filter(|path| path.extension().is_some_and(|end| end == "jsonl")) {
        None if replay.record => refuse!("environment.replay.record needs a `path` that ends in .jsonl"),
        path => path.filter(|_| replay.record).map(|path| (path.clone(), replay.record_per_task)),
    };
    if let Some((path, _)) = recorder.as_ref().filter(|(path, _)| path.exists()) {
        recording_file::append(path, "").blame(path.display())?;
    }
    let is_there = |path: &&std::path::PathBuf| !replay.record || path.metadata().is_ok_and(|file| file.len() > 0);
    let mut rows =
        replay.path.as_ref().filter(is_there).map_or(Ok(Vec::new()), |path| (inputs.read)(path, &["arguments"]))?;
    rows.append(&mut inputs.queried);
    Recordings::new(rows, keys, recorder)
}
