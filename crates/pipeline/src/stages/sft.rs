//! `sft`: cross-entropy on the assistant's tokens in the demonstrations.

use anyhow::Result;
use rollbook_core::{Phase, Rng, Sequence, Split, refuse};
use rollbook_store::EpisodeRows;
use rollbook_train::{Example, Objective, Schedule};
use serde_json::{Value, json};

use super::update_metrics;
use crate::ledger::Event;
use crate::round::Point;
use crate::run::Run;

impl Run<'_> {
    pub(crate) fn sft(&mut self) -> Result<bool> {
        let settings = self.sft_settings().to_string();
        for event in self.ledger.events() {
            if let Event::Sft { settings: then } = event
                && *then != settings
            {
                return Err(self.changed("[sft]", then, &settings));
            }
        }
        if !self.ledger.awaits_warm_up() {
            return Ok(false);
        }

        // Each usable demonstration, as the index of its row in `batches` and its sequences.
        let (mut batches, mut usable) = (Vec::new(), Vec::new());
        for (rollout, episode) in EpisodeRows::read(&self.store, &self.ledger.prepared_files())?.into_episodes()? {
            let is_held_out = rollout.split.is_some_and(|split| split != Split::Train);
            if !is_held_out {
                usable.push((batches.len(), Sequence::from_turns(&self.chat()?.demonstrate(&episode.messages)?)?));
            }
            let mut row = self.batch_row(0, &rollout.rollout_id);
            row.excluded_reason = Some(if is_held_out { "held_out" } else { "not_drawn" }.to_owned());
            batches.push(row);
        }
        if usable.is_empty() {
            refuse!("every demonstration is of a held-out task, so there is nothing to warm up on");
        } else if usable.len() < batches.len() {
            self.progress
                .note(&format!("sft: leaving out {} demonstrations of held-out tasks", batches.len() - usable.len()));
        }

        let sft = &self.settings().sft;
        let schedule = Schedule { peak: sft.learning_rate, warmup: sft.warmup_steps, total: Some(sft.steps) };
        let mut order = Rng::epochs(self.settings().seed, "demonstrations", usable.len(), 0);
        let mut learner = self.learner(Point::BASE, false)?;
        let mut metrics = Vec::new();
        for step in 1..=sft.steps {
            self.progress.advance("warm-up steps", step as u64 - 1, sft.steps as u64);
            let mut examples = Vec::new();
            for (row, sequences) in order.by_ref().take(sft.batch_size).map(|index| &usable[index]) {
                batches[*row].excluded_reason = None;
                examples.extend(sequences.iter().map(|sequence| Example {
                    sequence: sequence.clone(),
                    temperature: 1.0,
                    advantage: 0.0,
                }));
            }
            let adamw = self.adamw(schedule.rate(step));
            let update = learner.update(
                &examples,
                Objective::CrossEntropy,
                self.settings().optimizer.micro_batch_tokens,
                adamw,
            )?;
            metrics.extend(
                self.metric_rows(
                    Point { phase: Phase::Sft, step },
                    update_metrics::of_update(&examples, &update, adamw),
                ),
            );
        }
        self.progress.advance("warm-up steps", sft.steps as u64, sft.steps as u64);

        let mut draft = Event::Sft { settings }.draft(None)?;
        self.add_policy(&mut draft, Point::SFT, learner.as_ref())?;
        drop(learner);
        draft.add_rows(&batches)?;
        draft.add_rows(&metrics)?;
        if self.ledger.commit(&draft)? {
            let losses: Vec<_> =
                metrics.iter().filter(|row| row.name == update_metrics::LOSS).map(|row| row.value).collect();
            self.progress.note(&format!(
                "sft: loss {:.3} at first, {:.3} at last",
                losses[0],
                losses[losses.len() - 1]
            ));
        }
        Ok(true)
    }

    /// Without the file's path, which differs with the working folder; its content is pinned.
    pub(super) fn sft_settings(&self) -> Value {
        let sft = &self.settings().sft;
        json!({"steps": sft.steps, "batch_size": sft.batch_size, "learning_rate": sft.learning_rate, "warmup_steps": sft.warmup_steps})
    }
}
