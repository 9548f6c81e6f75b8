//! `sft`: cross-entropy on the assistant's tokens in demonstrations and stored rollouts.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_core::{Episode, Message, Phase, Rng, Split, list_counts, refuse};
use rollbook_journal::{Event, Journal, PolicyId};
use rollbook_query::Snapshot;
use rollbook_store::EpisodeRows;
use rollbook_store::rows::{BatchRow, RolloutRow};
use rollbook_train::{Example, Objective, Schedule};

use crate::context::Context;
use crate::imitation::{self, inherited_splits};
use crate::learner::LazyLearner;
use crate::{metrics, new_policy, pins};

const NOT_DRAWN: &str = "not_drawn";

pub(crate) fn sft(context: &Context<'_>, journal: &mut Journal, learner: &mut LazyLearner) -> Result<bool> {
    let pinned = pins::of_warm_up(&context.pipeline).to_string();
    journal.check_warm_up(&pinned, |then| pins::is_same_warm_up(then, &pinned))?;
    if !journal.awaits_warm_up() {
        return Ok(false);
    }

    let settings = context.settings();
    let steps = settings.sft.steps;
    let schedule = Schedule { peak: settings.sft.learning_rate, warmup: settings.sft.warmup_steps, total: Some(steps) };
    let mut offered = Offered::read(context, journal)?;
    let mut order = Rng::epochs(settings.seed, "demonstrations", offered.usable.len());
    let learner = learner.for_update(context, journal, PolicyId::BASE)?;
    let mut metric_rows = Vec::new();
    for step in 1..=steps {
        if context.stop.is_flagged() {
            return Ok(false);
        }
        context.progress.advance("warm-up steps", step as u64 - 1, steps as u64);
        let examples = offered.next_batch(context, journal, &mut order)?;
        let rate = schedule.rate(step);
        let update = learner.update(
            &examples,
            Objective::CrossEntropy,
            settings.optimizer.micro_batch_tokens,
            settings.adamw(rate),
        )?;
        metric_rows.extend(metrics::rows(
            &context.pipeline,
            Phase::Sft,
            step,
            metrics::of_update(&examples, &update, rate),
        ));
    }
    context.progress.advance("warm-up steps", steps as u64, steps as u64);

    let mut draft = Event::Sft { settings: pinned }.draft()?;
    new_policy::add(context, journal, learner, PolicyId::SFT, &mut draft)?;
    draft.add_rows(&offered.rows)?;
    draft.add_rows(&metric_rows)?;
    if journal.commit(&draft)? {
        let left_out = offered.left_out();
        if !left_out.is_empty() {
            context.progress.note(&format!("sft: of {} rollouts, left out {left_out}", offered.rows.len()));
        }
        let losses = Vec::from_iter(metric_rows.iter().filter(|row| row.name == metrics::LOSS).map(|row| row.value));
        if let Some((first, last)) = losses.first().zip(losses.last()) {
            context.progress.note(&format!("sft: loss {first:.3} at first, {last:.3} at last"));
        }
    }
    Ok(true)
}

/// Every rollout that is offered to the warm-up.
#[derive(Default)]
struct Offered {
    rows: Vec<BatchRow>,
    ids: HashSet<String>,
    usable: Vec<Usable>,
}

/// A rollout that may be trained on.
struct Usable {
    row: usize,
    episode: Episode,
}

impl Offered {
    /// Reads the run's demonstrations, and then what `sft.query` selects. No query can let in a held-out rollout.
    fn read(context: &Context<'_>, journal: &Journal) -> Result<Self> {
        let store = journal.store();
        let mut offered = Self::default();
        EpisodeRows::visit(
            store,
            &journal.prepared_files(),
            |_| true,
            |rollout, episode| {
                offered.add(journal.run(), rollout, episode, false);
                Ok(())
            },
        )?;
        let Some(query) = &context.scripts().sft else { return Ok(offered) };

        let snapshot = Snapshot::of_store(store)?;
        let chosen = snapshot.selection(query)?;
        if chosen.is_empty() {
            refuse!("{}: it selects no rollout", query.place);
        }
        let splits = inherited_splits(&snapshot, &context.tasks(journal)?, "true")?.into_iter();
        let held_out: HashSet<_> = splits.filter(|row| row.split != Split::Train).map(|row| row.rollout_id).collect();
        let is_chosen = |rollout: &RolloutRow| chosen.contains(&rollout.rollout_id);
        EpisodeRows::visit(store, snapshot.files(), is_chosen, |rollout, episode| {
            let is_held_out_here = held_out.contains(&rollout.rollout_id);
            offered.add(journal.run(), rollout, episode, is_held_out_here);
            Ok(())
        })?;
        if let Some(unknown) = chosen.iter().find(|id| !offered.ids.contains(*id)) {
            refuse!("{}: it selects `{unknown}`, which is no rollout", query.place);
        }
        Ok(offered)
    }

    fn add(&mut self, run: &str, rollout: RolloutRow, episode: Episode, is_held_out_here: bool) {
        if !self.ids.insert(rollout.rollout_id.clone()) {
            return;
        }
        let reasons = [
            ("held_out", rollout.split > Some(Split::Train) || is_held_out_here),
            ("failure", rollout.stop_reason.is_failure()),
            ("malformed_call", episode.policy_calls().any(|call| call.well_formed().is_none())),
            ("no_tokens", !episode.messages.iter().any(Message::is_imitated)),
        ];
        let reason = reasons.into_iter().find_map(|(reason, holds)| holds.then_some(reason));
        if reason.is_none() {
            self.usable.push(Usable { row: self.rows.len(), episode });
        }
        let excluded_reason = Some(reason.unwrap_or(NOT_DRAWN).to_owned());
        self.rows.push(BatchRow { excluded_reason, ..BatchRow::undecided(run, 0, &rollout.rollout_id) });
    }

    /// Only what is drawn is tokenized, since logs can be far larger than a warm-up.
    fn next_batch(
        &mut self,
        context: &Context<'_>,
        journal: &Journal,
        order: &mut impl Iterator<Item = usize>,
    ) -> Result<Vec<Example>> {
        let context_length = context.model_files(journal)?.config.context_length;
        let mut examples = Vec::new();
        let mut drawn = 0;
        let mut misses_in_a_row = 0;
        while drawn < context.settings().sft.batch_size {
            // Two epochs in a row hold every rollout, wherever in the first they begin.
            let Some(index) = order.next().filter(|_| misses_in_a_row < 2 * self.usable.len()) else {
                refuse!("there is nothing to warm up on; of {} rollouts: {}", self.rows.len(), self.left_out());
            };
            let Usable { row, episode } = &self.usable[index];
            let is_far_too_long = context.chat(journal)?.is_far_longer_than(&episode.messages, context_length)?;
            let reason = match (!is_far_too_long).then(|| imitation::sequences(context, journal, episode)) {
                None => Some("too_long"),
                Some(Err(_)) => Some("unrenderable"),
                Some(Ok(sequences)) if sequences.iter().any(|sequence| sequence.ids.len() > context_length) => {
                    Some("too_long")
                }
                Some(Ok(sequences)) => {
                    examples.extend(sequences.into_iter().map(|sequence| Example::new(sequence, 1.0, *row, 0.0)));
                    drawn += 1;
                    None
                }
            };
            misses_in_a_row = if reason.is_some() { misses_in_a_row + 1 } else { 0 };
            self.rows[*row].excluded_reason = reason.map(str::to_owned);
        }
        Ok(examples)
    }

    fn left_out(&self) -> String {
        list_counts(
            self.rows.iter().filter_map(|row| row.excluded_reason.as_deref()).filter(|&reason| reason != NOT_DRAWN),
        )
    }
}
