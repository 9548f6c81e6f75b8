//! `prepare`: checks everything that can be checked early, and stores the tasks and demonstrations.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{BlameInput, Split, fingerprint, refuse};
use rollbook_ingest::{Demonstration, read_demonstrations};
use rollbook_journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Event, Point};
use rollbook_model::{AdapterFiles, chat_files};
use rollbook_rollout::SamplerKind;
use rollbook_store::rows::{RolloutRow, Source, TaskRow};
use rollbook_store::{Draft, EpisodeRows};
use serde_json::json;

use super::inherit::inherited_splits;
use super::task_rows::TaskRows;
use crate::resources::{ENVIRONMENT_PIN, FROM_PIN, MODEL_PIN, RECORDINGS};
use crate::run::Run;

impl Run<'_> {
    /// On a prepared run, this checks that the files are still those that it was prepared from, and adds new tasks.
    pub(crate) fn prepare(&mut self) -> Result<bool> {
        // The user's own files come before the model, whose download is slow.
        self.pipeline.scripts.check(&self.store)?;
        let is_new = self.ledger.pins().is_none();
        let fork = if is_new { self.find_parent()? } else { None };
        let TaskRows { tasks, answers, notes: task_notes } = self.task_rows()?;
        let is_fork = self.ledger.parent.is_some();
        let path = self.settings().sft.demonstrations.as_ref().filter(|_| !is_fork);
        let demonstrations = path.map(|path| read_demonstrations(path)).transpose()?.unwrap_or_default();
        let (rows, adapter) = (self.demonstration_rows(&demonstrations, &tasks), self.outside_adapter()?);

        let mut pins = self.setting_pins();
        let query = self.pipeline.scripts.tasks.as_ref().map(|query| json!([query.text, self.task_settings()]));
        let found = [
            ("tasks.query, or how its rows are read,", query.map_or("none".to_owned(), fingerprint)),
            ("the demonstrations", fingerprint(json!([rows.messages, rows.tool_calls]))),
            (ENVIRONMENT_PIN, self.environment()?.fingerprint().to_owned()),
            (MODEL_PIN, self.model_files()?.revision.clone()),
        ];
        found.iter().try_for_each(|(name, now)| self.check_pin(name, now))?;
        pins.extend(found.map(|(name, value)| (name.to_owned(), value)));
        pins.extend(
            adapter.as_ref().map(|files| (FROM_PIN.to_owned(), format!("the adapter {}", files.fingerprint()))),
        );

        if is_new {
            self.check_lengths(&tasks, &demonstrations)?;
            self.choose(1, &tasks)?;
            let notes = self.environment()?.check(&Vec::from_iter(tasks.iter().map(TaskRow::task)))?;
            task_notes.iter().chain(&notes).for_each(|note| self.progress.note(&format!("prepare: {note}")));
            if let Some(name) = self.fixed_model() {
                self.progress.note(&format!(
                    "prepare: {name} is a fixed policy, so this run samples and scores, and trains nothing"
                ));
            }
            let mut kept = pins.clone();
            kept.entry(FROM_PIN.to_owned()).or_insert("the base model".to_owned());
            let has_warm_up = !is_fork
                && self.fixed_model().is_none()
                && (!demonstrations.is_empty() || self.pipeline.scripts.sft.is_some());
            let origin = fork.map(|(step, policy)| self.origin(step, policy, &pins, &tasks)).transpose()?;
            let mut draft =
                Event::Prepare { pins: kept, has_warm_up, origin, limits: self.settings().limits() }.draft(None)?;
            fork.iter().try_for_each(|&(_, policy)| self.inherit_optimizer(policy, &mut draft))?;
            draft.add_rows(&tasks)?;
            draft.add_rows(&answers)?;
            draft.add_rows(&inherited_splits(&self.store, &tasks, "source = 'imported'")?)?;
            rows.write(&mut draft)?;
            self.add_base(&mut draft, adapter)?;
            if self.ledger.commit(&draft)? {
                let [train, val, test] = [Split::Train, Split::Val, Split::Test]
                    .map(|split| tasks.iter().filter(|task| task.split == Some(split)).count());
                self.progress.note(&format!(
                    "prepare: {train} train, {val} val and {test} test tasks; {} demonstrations",
                    demonstrations.len()
                ));
            }
            self.ledger.refuse_if_imported()?;
        }
        pins.iter().try_for_each(|(name, now)| self.check_pin(name, now))?;
        Ok(self.append(&tasks, &answers)? || is_new)
    }

    /// The tokenizer and template are kept, so that tokens can be decoded and a policy exported with no model.
    fn add_base(&self, draft: &mut Draft, adapter: Option<AdapterFiles>) -> Result<()> {
        let files = self.model_files()?;
        for name in chat_files().filter(|name| files.folder.join(name).exists()) {
            draft.add_policy_file(format!("{}/{name}", Point::BASE), std::fs::read(files.folder.join(name))?);
        }
        if let Some((adapter, folder)) = adapter.zip(self.settings().from.adapter.as_ref()) {
            let adopted = adapter.adopt(&files.config, self.settings().seed, &self.base_model()?, self.hub_revision()?);
            let AdapterFiles { config, weights } = adopted.blame(folder.display())?;
            draft.add_policy_file(format!("{}/{ADAPTER_CONFIG}", Point::BASE), config);
            draft.add_policy_file(format!("{}/{ADAPTER_WEIGHTS}", Point::BASE), weights);
        }
        if self.pipeline.scripts.replay.is_some() {
            draft.add_policy_file(
                format!("{}/{RECORDINGS}", Point::BASE),
                serde_json::to_vec(self.queried_recordings()?)?,
            );
        }
        if self.ledger.parent.is_none() {
            draft.add_rows(&[self.policy_row(Point::BASE)?])?;
        }
        Ok(())
    }

    fn outside_adapter(&self) -> Result<Option<AdapterFiles>> {
        let Some(folder) = &self.settings().from.adapter else { return Ok(None) };
        let read = |name| std::fs::read(folder.join(name)).blame(folder.join(name).display());
        Ok(Some(AdapterFiles { config: read(ADAPTER_CONFIG)?, weights: read(ADAPTER_WEIGHTS)? }))
    }

    /// A demonstration takes the split of the task that has its id or its prompt, a held-out one first.
    fn demonstration_rows(&self, demonstrations: &[Demonstration], tasks: &[TaskRow]) -> EpisodeRows {
        let by_id: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
        let by_content: HashMap<_, _> = tasks.iter().map(|task| (&task.content_hash, task)).collect();
        let (run, mut rows) = (&self.pipeline.name, EpisodeRows::default());
        for (index, Demonstration { task_id, content_hash, episode, place }) in demonstrations.iter().enumerate() {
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

    /// A prompt that fills a budget would end every episode before its first token.
    pub(super) fn check_lengths(&self, tasks: &[TaskRow], demonstrations: &[Demonstration]) -> Result<()> {
        // Neither is shown what the template would write here.
        if self.settings().sampler.kind == SamplerKind::Chat || self.pipeline.has_agent() && demonstrations.is_empty() {
            return Ok(());
        }
        let (chat, context_length) = (self.chat()?, self.model_files()?.config.context_length);
        let budget = self.settings().rollout.max_tokens_per_episode;
        for task in tasks.iter().map(TaskRow::task) {
            let task_id = &task.task_id;
            let length = chat.context(&task.opening()).blame(format!("the task `{task_id}`"))?.ids.len();
            if length >= budget.min(context_length) {
                refuse!(
                    "the task `{task_id}` opens with {length} tokens, which leaves no room: rollout.max_tokens_per_episode is {budget}, and the model reads {context_length}"
                );
            }
        }
        for Demonstration { episode, place, .. } in demonstrations {
            let sequences = self.to_imitate(episode).blame(place)?;
            if let Some(length) =
                sequences.iter().map(|sequence| sequence.ids.len()).find(|&length| length > context_length)
            {
                refuse!("{place}: the conversation has {length} tokens, and the model reads {context_length}");
            }
        }
        Ok(())
    }
}
