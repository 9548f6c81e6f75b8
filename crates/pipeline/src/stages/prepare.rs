//! `prepare`: checks everything that can be checked early, and stores the tasks and demonstrations.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{BlameInput, Sequence, Split, fingerprint, refuse};
use rollbook_ingest::{Demonstration, read_demonstrations, read_tasks};
use rollbook_store::EpisodeRows;
use rollbook_store::rows::{RolloutRow, Source, TaskRow};
use serde_json::{Value, json};

use crate::ledger::Event;
use crate::resources::{ENVIRONMENT_PIN, MODEL_PIN};
use crate::round::Point;
use crate::run::Run;

impl Run<'_> {
    /// On a prepared run, this only checks that the files are still those that it was prepared from.
    pub(crate) fn prepare(&mut self) -> Result<bool> {
        // The user's own files come before the model, whose download is slow.
        self.pipeline.scripts.check(&self.store)?;
        let tasks = self.read_task_rows()?;
        let settings = self.settings();
        let demonstrations = settings
            .sft
            .demonstrations
            .as_ref()
            .map(|path| read_demonstrations(path, settings.tasks.system.as_deref()));
        let demonstrations = demonstrations.transpose()?.unwrap_or_default();
        let rows = self.demonstration_rows(&demonstrations, &tasks);

        let mut pins = self.setting_pins();
        let found = [
            (
                "the tasks or their prompts",
                fingerprint(tasks.iter().map(|task| Value::from(fingerprint(json!(task)))).collect()),
            ),
            ("the demonstrations", fingerprint(json!([rows.messages, rows.tool_calls]))),
            (ENVIRONMENT_PIN, self.environment()?.fingerprint().to_owned()),
            (MODEL_PIN, self.model_files()?.revision.clone()),
        ];
        // In this order, since a new system prompt changes the demonstrations too.
        found.iter().try_for_each(|(name, now)| self.check_pin(name, now))?;
        pins.extend(found.map(|(name, value)| (name.to_owned(), value)));

        let is_new = self.ledger.pins().is_none();
        if is_new {
            self.check_lengths(&tasks, &demonstrations)?;
            let mut draft =
                Event::Prepare { pins: pins.clone(), has_warm_up: !demonstrations.is_empty() }.draft(None)?;
            draft.add_rows(&tasks)?;
            draft.add_rows(&[self.policy_row(Point::BASE)?])?;
            rows.write(&mut draft)?;
            if self.ledger.commit(&draft)? {
                let [train, val, test] = [Split::Train, Split::Val, Split::Test]
                    .map(|split| tasks.iter().filter(|task| task.split == split).count());
                self.progress.note(&format!(
                    "prepare: {train} train, {val} val and {test} test tasks; {} demonstrations",
                    demonstrations.len()
                ));
            }
        }
        pins.iter().try_for_each(|(name, now)| self.check_pin(name, now))?;
        Ok(is_new)
    }

    /// In the order of their ids, so that the order of a file's rows changes nothing.
    fn read_task_rows(&self) -> Result<Vec<TaskRow>> {
        let settings = self.settings();
        let rows = read_tasks(&settings.tasks, settings.seed)?.into_iter().map(|task| TaskRow {
            run_id: self.pipeline.name.clone(),
            task_id: task.task_id,
            split: task.split,
            family: task.family,
            system: settings.tasks.system.clone(),
            prompt: task.prompt,
            input: Value::from(task.input).to_string(),
            expected: task.expected.to_string(),
            content_hash: task.content_hash,
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by(|a, b| a.task_id.cmp(&b.task_id));
        Ok(rows)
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
                split: task.map(|task| task.split),
                metadata: Some(json!({"place": place}).to_string()),
                ..RolloutRow::new(run, ids, Source::Demonstration, episode)
            };
            rows.push(rollout, episode.clone());
        }
        rows
    }

    /// A prompt that fills a budget would end every episode before its first token.
    fn check_lengths(&self, tasks: &[TaskRow], demonstrations: &[Demonstration]) -> Result<()> {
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
            let sequences =
                chat.demonstrate(&episode.messages).and_then(|turns| Sequence::from_turns(&turns)).blame(place)?;
            if let Some(length) =
                sequences.iter().map(|sequence| sequence.ids.len()).find(|&length| length > context_length)
            {
                refuse!("{place}: the conversation has {length} tokens, and the model reads {context_length}");
            }
        }
        Ok(())
    }
}
