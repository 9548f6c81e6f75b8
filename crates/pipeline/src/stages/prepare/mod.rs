//! `prepare`: checks everything that can be checked early, and stores the tasks and demonstrations.

mod append;
mod fork;
mod lengths;
mod revise;
mod tasks;

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{BlameInput, Split, fingerprint, refuse};
use rollbook_ingest::{Demonstration, read_demonstrations};
use rollbook_journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Event, Journal, Pin, Pins, PolicyId};
use rollbook_model::{AdapterFiles, chat_files};
use rollbook_query::Snapshot;
use rollbook_settings::is_stated;
use rollbook_store::rows::{RolloutRow, Source, TaskRow};
use rollbook_store::{Draft, EpisodeRows, Store};
use serde_json::json;

use self::fork::ForkPoint;
use self::tasks::TaskRows;
use crate::context::{Context, RECORDINGS};
use crate::curriculum::Curriculum;
use crate::file::Pipeline;
use crate::imitation::inherited_splits;
use crate::{new_policy, pins};

/// On a prepared run, this checks that the files are still those that it was prepared from, and takes in changes to its tasks.
pub(crate) fn prepare(context: &Context<'_>, journal: &mut Journal) -> Result<bool> {
    // The user's own files come before the model, whose download is slow.
    context.scripts().check(journal.store())?;
    let reward = &context.scripts().reward;
    if journal.reward_in_force() != Some(&reward.label()) {
        reward.check_for_training()?;
    }
    let is_new = !journal.is_prepared();
    let fork = if is_new { fork::find_parent(context.settings(), journal)? } else { None };
    let inputs = Inputs::read(context, journal)?;
    let pins = inputs.pins(context, journal)?;
    if is_new {
        begin_run(context, journal, &inputs, &pins, fork)?;
    }
    journal.check_pins(&pins)?;
    let has_revised = revise::revise(context, journal, &inputs.tasks)?;
    let has_appended = append::append(context, journal, &inputs.tasks)?;
    Ok(has_revised || has_appended || is_new)
}

/// What the user's files hold now.
struct Inputs {
    tasks: TaskRows,
    demonstrations: Vec<Demonstration>,
    /// `from.adapter` names this.
    adapter: Option<AdapterFiles>,
}

impl Inputs {
    fn read(context: &Context<'_>, journal: &Journal) -> Result<Self> {
        let settings = context.settings();
        let tasks = TaskRows::read(context, journal)?;
        let path = settings.sft.demonstrations.as_ref().filter(|_| journal.parent().is_none());
        let demonstrations = path.map(|path| read_demonstrations(path)).transpose()?.unwrap_or_default();
        let mut adapter = None;
        if let Some(folder) = &settings.from.adapter {
            let read = |name| std::fs::read(folder.join(name)).blame(folder.join(name).display());
            adapter = Some(AdapterFiles { config: read(ADAPTER_CONFIG)?, weights: read(ADAPTER_WEIGHTS)? });
        }
        Ok(Self { tasks, demonstrations, adapter })
    }

    fn pins(&self, context: &Context<'_>, journal: &Journal) -> Result<Pins> {
        let demonstrations = self.demonstration_rows(journal.run());
        let mut pins = pins::of_settings(&context.pipeline);
        pins.insert(Pin::TaskQuery, pins::of_task_query(&context.pipeline, journal));
        pins.insert(Pin::Demonstrations, fingerprint(json!([demonstrations.messages, demonstrations.tool_calls])));
        pins.insert(Pin::Environment, context.environment_pin(journal)?.to_owned());
        pins.insert(Pin::ModelFiles, context.model_files(journal)?.revision.clone());
        if let Some(adapter) = &self.adapter {
            pins.insert(Pin::Start, format!("the adapter {}", adapter.fingerprint()));
        }
        Ok(pins)
    }

    /// A demonstration takes the split of the task that has its id or its prompt, a held-out one first.
    fn demonstration_rows(&self, run: &str) -> EpisodeRows {
        let by_id: HashMap<_, _> = self.tasks.rows.iter().map(|task| (&task.task_id, task)).collect();
        let by_content: HashMap<_, _> = self.tasks.rows.iter().map(|task| (&task.content_hash, task)).collect();
        let mut rows = EpisodeRows::default();
        for (index, Demonstration { task_id, content_hash, episode, place }) in self.demonstrations.iter().enumerate() {
            let candidates = [by_content.get(content_hash), task_id.as_ref().and_then(|id| by_id.get(id))];
            let task = candidates.into_iter().flatten().max_by_key(|task| task.split);
            let task_id = task.map(|task| &task.task_id).or(task_id.as_ref()).unwrap_or(content_hash);
            let group_id = format!("{run}/demonstrations/g{index:04}");
            let ids = [task_id.clone(), group_id.clone(), format!("{group_id}/0")];
            let rollout = RolloutRow {
                split: task.and_then(|task| task.split),
                metadata: Some(json!({"place": place}).to_string()),
                ..RolloutRow::new(run, ids, Source::Demonstration, episode)
            };
            rows.push(rollout, episode.clone());
        }
        rows
    }
}

/// Makes a run's first commit.
fn begin_run(
    context: &Context<'_>,
    journal: &mut Journal,
    inputs: &Inputs,
    pins: &Pins,
    fork: Option<ForkPoint>,
) -> Result<()> {
    let settings = context.settings();
    let tasks = &inputs.tasks.rows;
    let note = |line: &str| context.progress.note(&format!("prepare: {line}"));
    lengths::check(context, journal, tasks, &inputs.demonstrations)?;
    Curriculum::new(&context.pipeline, journal, tasks)?.first_tasks(1)?;
    for server in context.environment(journal)?.sessionless_servers() {
        let Pipeline { path, overrides, .. } = &context.pipeline;
        let cause = format!(
            "the MCP server `{server}` keeps no sessions, so episodes would share any state that it has; if it has none, set stateful = false"
        );
        if is_stated(path, overrides, &["environment", "mcp", server, "stateful"])? {
            refuse!("{cause}");
        }
        note(&format!("warning: {cause}"));
    }
    let environment_notes = context.environment(journal)?.check(&Vec::from_iter(tasks.iter().map(TaskRow::task)))?;
    inputs.tasks.notes.iter().chain(&environment_notes).for_each(|line| note(line));
    if let Some(name) = settings.fixed_model() {
        note(&format!("{name} is a fixed policy, so this run samples and scores, and trains nothing"));
    }

    let mut stored_pins = pins.clone();
    stored_pins.entry(Pin::Start).or_insert("the base model".to_owned());
    let has_examples = !inputs.demonstrations.is_empty() || context.scripts().sft.is_some();
    let has_warm_up = has_examples && journal.parent().is_none() && settings.fixed_model().is_none();
    let origin = fork.map(|fork| fork::origin(settings, journal, fork, pins, tasks, context.progress)).transpose()?;
    let mut draft = Event::Prepare { pins: stored_pins, has_warm_up, origin, limits: settings.limits() }.draft()?;
    if let Some(fork) = fork.filter(|_| settings.from.optimizer) {
        fork::inherit_optimizer(journal, fork.policy, &mut draft)?;
    }
    draft.add_rows(tasks)?;
    draft.add_rows(&inputs.tasks.answers)?;
    draft.add_rows(&inherited_splits(&imports(journal.store())?, tasks, "source = 'imported'")?)?;
    inputs.demonstration_rows(journal.run()).write(&mut draft)?;
    add_base_policy(context, journal, inputs.adapter.as_ref(), &mut draft)?;
    if journal.commit(&draft)? {
        let count = |split| tasks.iter().filter(|task| task.split == Some(split)).count();
        let counts =
            format!("{} train, {} val and {} test tasks", count(Split::Train), count(Split::Val), count(Split::Test));
        note(&format!("{counts}; {} demonstrations", inputs.demonstrations.len()));
    }
    journal.refuse_if_imported()
}

/// Only the imported runs are read, so that damage to any other cannot keep a new run from starting.
fn imports(store: &Store) -> Result<Snapshot> {
    let mut logs = store.survey()?.logs;
    logs.retain(|log| log.files().any(|file| file.table() == Some("imports")));
    Snapshot::of_logs(store, &logs)
}

/// The tokenizer and template are kept, so that tokens can be decoded and a policy exported with no model.
fn add_base_policy(
    context: &Context<'_>,
    journal: &Journal,
    adapter: Option<&AdapterFiles>,
    draft: &mut Draft,
) -> Result<()> {
    let files = context.model_files(journal)?;
    let mut add = |name: &str, bytes| draft.add_policy_file(format!("{}/{name}", PolicyId::BASE), bytes);
    for name in chat_files().filter(|name| files.folder.join(name).exists()) {
        add(name, std::fs::read(files.folder.join(name))?);
    }
    if let Some((adapter, folder)) = adapter.zip(context.settings().from.adapter.as_ref()) {
        if adapter.covers_experts() && !context.settings().model.lora_experts {
            refuse!("{}: the adapter covers experts; set model.lora_experts = true", folder.display());
        }
        let revision = new_policy::hub_revision(context, journal)?;
        let adopted = adapter.adopt(&files.config, context.settings().seed, &context.pipeline.base_model()?, revision);
        let AdapterFiles { config, weights } = adopted.blame(folder.display())?;
        add(ADAPTER_CONFIG, config);
        add(ADAPTER_WEIGHTS, weights);
    }
    if context.scripts().replay.is_some() {
        add(RECORDINGS, serde_json::to_vec(context.recordings(journal)?)?);
    }
    if journal.parent().is_none() {
        draft.add_rows(&[new_policy::row(context, journal, PolicyId::BASE)?])?;
    }
    Ok(())
}
