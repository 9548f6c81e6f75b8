//! `sft`: cross-entropy on the assistant's tokens in demonstrations and stored rollouts.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_core::{Episode, Message, Phase, Rng, Sequence, Split, refuse};
use rollbook_journal::{Event, Point};
use rollbook_query::Snapshot;
use rollbook_store::EpisodeRows;
use rollbook_store::rows::{BatchRow, RolloutRow};
use rollbook_train::{Example, Objective, Schedule};
use serde_json::{Value, json};

use super::inherit::inherited_splits;
use super::{tally, update_metrics};
use crate::run::Run;

const NOT_DRAWN: &str = "not_drawn";

/// Every rollout that is offered to the warm-up.
#[derive(Default)]
struct Offered {
    rows: Vec<BatchRow>,
    /// Those that may be trained on, each with the index of its row.
    usable: Vec<(usize, Episode)>,
}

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

        let Offered { rows: mut batches, usable } = self.offered()?;
        let sft = &self.settings().sft;
        let schedule = Schedule { peak: sft.learning_rate, warmup: sft.warmup_steps, total: Some(sft.steps) };
        let mut order = Rng::epochs(self.settings().seed, "demonstrations", usable.len());
        let mut learner = self.learner(Point::BASE, true)?;
        let (mut metrics, context_length) = (Vec::new(), self.model_files()?.config.context_length);
        for step in 1..=sft.steps {
            if self.stop.is_flagged() {
                return Ok(false);
            }
            self.progress.advance("warm-up steps", step as u64 - 1, sft.steps as u64);
            let mut examples = Vec::new();
            let (mut drawn, mut misses) = (0, 0);
            while drawn < sft.batch_size {
                // Two epochs in a row hold every rollout, wherever in the first they begin.
                let Some((row, episode)) =
                    order.next().filter(|_| misses < 2 * usable.len()).map(|index| &usable[index])
                else {
                    refuse!("there is nothing to warm up on; of {} rollouts: {}", batches.len(), left_out(&batches));
                };
                // Only what is drawn is tokenized, since logs can be far larger than a warm-up.
                let sequences = self.to_imitate(episode).map_err(|_| "unrenderable").and_then(|sequences| {
                    let is_short = sequences.iter().all(|sequence| sequence.ids.len() <= context_length);
                    if is_short { Ok(sequences) } else { Err("too_long") }
                });
                batches[*row].excluded_reason = sequences.as_ref().err().map(|&reason| reason.to_owned());
                (drawn, misses) = if sequences.is_ok() { (drawn + 1, 0) } else { (drawn, misses + 1) };
                let example = |sequence| Example::new(sequence, 1.0, *row, 0.0);
                examples.extend(sequences.into_iter().flatten().map(example));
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
            let left_out = left_out(&batches);
            if !left_out.is_empty() {
                self.progress.note(&format!("sft: of {} rollouts, left out {left_out}", batches.len()));
            }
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

    /// The tokens of an episode as this model would have sampled them.
    pub(super) fn to_imitate(&self, episode: &Episode) -> Result<Vec<Sequence>> {
        Sequence::from_turns(&self.chat()?.demonstrate(&episode.to_imitate(self.settings().tasks.system.as_deref()))?)
    }

    /// The run's demonstrations, and then what `sft.query` selects. No query can let in a held-out rollout.
    fn offered(&self) -> Result<Offered> {
        let (mut offered, mut seen) = (Offered::default(), HashSet::new());
        let mut offer = |held_out: &HashSet<String>, rollout: RolloutRow, episode: Episode| {
            let reasons = [
                ("held_out", rollout.split > Some(Split::Train) || held_out.contains(&rollout.rollout_id)),
                ("failure", rollout.stop_reason.is_failure()),
                ("malformed_call", episode.policy_calls().any(|call| call.well_formed().is_none())),
                ("no_tokens", !episode.messages.iter().any(Message::is_imitated)),
            ];
            let reason = reasons.into_iter().find_map(|(reason, holds)| holds.then_some(reason));
            if seen.insert(rollout.rollout_id.clone()) {
                offered.usable.extend(reason.is_none().then_some((offered.rows.len(), episode)));
                let excluded_reason = Some(reason.unwrap_or(NOT_DRAWN).to_owned());
                offered.rows.push(BatchRow { excluded_reason, ..self.batch_row(0, &rollout.rollout_id) });
            }
            Ok(())
        };
        let own = self.ledger.prepared_files();
        EpisodeRows::visit(&self.store, &own, |_| true, |rollout, episode| offer(&HashSet::new(), rollout, episode))?;
        if let Some(query) = &self.pipeline.scripts.sft {
            let snapshot = Snapshot::of_store(&self.store)?;
            let chosen = snapshot.selection(query)?;
            if chosen.is_empty() {
                refuse!("{}: it selects no rollout", query.place);
            }
            let splits = inherited_splits(&self.store, &self.tasks()?, "true")?.into_iter();
            let held_out = splits.filter(|row| row.split != Split::Train).map(|row| row.rollout_id).collect();
            let is_chosen = |rollout: &RolloutRow| chosen.contains(&rollout.rollout_id);
            EpisodeRows::visit(&self.store, snapshot.files(), is_chosen, |rollout, episode| {
                offer(&held_out, rollout, episode)
            })?;
            if let Some(unknown) = chosen.iter().find(|id| !seen.contains(*id)) {
                refuse!("{}: it selects `{unknown}`, which is no rollout", query.place);
            }
        }
        Ok(offered)
    }

    /// Without the file's path, which differs with the working folder; its content is pinned.
    pub(super) fn sft_settings(&self) -> Value {
        let sft = &self.settings().sft;
        let query = self.pipeline.scripts.sft.as_ref().map(|query| &query.text);
        json!({"query": query, "steps": sft.steps, "batch_size": sft.batch_size, "learning_rate": sft.learning_rate, "warmup_steps": sft.warmup_steps})
    }
}

fn left_out(rows: &[BatchRow]) -> String {
    tally(rows.iter().filter_map(|row| row.excluded_reason.as_deref()).filter(|&reason| reason != NOT_DRAWN))
}
