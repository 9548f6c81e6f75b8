//! Rescoring one set, piece by piece.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use rollbook_core::Split;
use rollbook_journal::RolloutSet;
use rollbook_store::rows::AdvantageRow;

use super::Job;
use super::compare::{Brief, Judged, Side, groups};
use super::totals::Totals;
use crate::reward::{Pending, Reward, Scores, Scoring};

/// An import of more rollouts than this is scored in pieces of whole groups.
const PIECE: usize = 1 << 16;

/// Puts the groups that have a selected member into pieces of about [`PIECE`] rollouts, which keep their order.
fn pieces(all: Vec<Brief>, is_selected: impl Fn(&Brief) -> bool) -> Vec<Vec<Brief>> {
    let mut places = vec![None; all.len()];
    let mut sizes = Vec::new();
    for group in groups(Vec::from_iter(all.iter().enumerate()), |(_, brief)| &brief.group_id) {
        if group.iter().any(|(_, brief)| is_selected(brief)) {
            match sizes.last_mut().filter(|size| **size + group.len() <= PIECE) {
                Some(size) => *size += group.len(),
                None => sizes.push(group.len()),
            }
            group.iter().for_each(|&(index, _)| places[index] = Some(sizes.len() - 1));
        }
    }
    let mut pieces = Vec::from_iter(sizes.into_iter().map(Vec::with_capacity));
    all.into_iter()
        .zip(places)
        .filter_map(|(brief, place)| Some((brief, place?)))
        .for_each(|(brief, place)| pieces[place].push(brief));
    pieces
}

/// What one reward says of a piece.
struct Judgement<'r> {
    scores: Scores<'r>,
    advantages: Vec<AdvantageRow>,
}

impl<'r> Job<'r> {
    pub(super) fn of_set(&self, run: usize, mut scoring: Scoring<'_>, pending: &mut Pending<'r>) -> Result<Totals> {
        let journal = &scoring.journal;
        let mut totals = Totals::default();
        let all: Vec<Brief> =
            journal
                .store()
                .columns(&journal.set_files(scoring.set, |_| false), "rollouts", &Brief::COLUMNS, |_| true)?;
        let whole = all.len();
        let is_selected = |brief: &Brief| self.filtered.as_ref().is_none_or(|ids| ids.contains(&brief.rollout_id));
        let pieces = match scoring.set {
            RolloutSet::Round(_) => Vec::from_iter(all.iter().any(is_selected).then_some(all)),
            _ => pieces(all, is_selected),
        };
        for piece in pieces {
            scoring.only = (piece.len() < whole)
                .then(|| Arc::new(BTreeSet::from_iter(piece.iter().map(|brief| brief.rollout_id.clone()))));
            totals.add(self.of_piece(run, &mut scoring, &piece, pending)?);
        }
        Ok(totals)
    }

    fn of_piece(
        &self,
        run: usize,
        scoring: &mut Scoring<'_>,
        piece: &[Brief],
        pending: &mut Pending<'r>,
    ) -> Result<Totals> {
        let choices = self.choices;
        let method = self.method;
        let set = scoring.set;
        let is_held_out = matches!(set, RolloutSet::Round(round) if round.split != Split::Train);
        let has_advantages = choices.is_training() && !is_held_out && set != RolloutSet::Demonstrations;
        let mut judge = |reward| -> Result<Judgement<'r>> {
            let scores = scoring.scores(reward)?;
            let advantages = if has_advantages { scoring.advantages(&scores, method)? } else { Vec::new() };
            Ok(Judgement { scores, advantages })
        };
        let new = judge(&choices.subject)?;
        let old = choices.against.as_ref().map(judge).transpose()?;
        let evaluation = choices.evaluation_of(run).map(|evaluation| scoring.scores(evaluation)).transpose()?;
        if !self.rescore.is_dry_run {
            pending.add_scores(scoring, &new.scores)?;
            if let Some(named) = evaluation.as_ref().filter(|_| choices.evaluation.is_some()) {
                pending.add_scores(scoring, named)?;
            }
            pending.add_advantages(scoring, &choices.subject, method, &new.advantages)?;
            pending.write(&scoring.journal)?;
        }

        let old_label = choices.against.as_ref().map(Reward::label);
        let trained_step = set
            .training_step()
            .filter(|&step| old_label.is_some() && scoring.journal.reward_of(step) == old_label.as_deref());
        let new = sides(&new.scores, &new.advantages);
        let old = old.as_ref().map(|old| sides(&old.scores, &old.advantages)).unwrap_or_default();
        let evaluation = evaluation.as_ref().map(|scores| sides(scores, &[])).unwrap_or_default();
        let judged = Vec::from_iter(piece.iter().map(|rollout| {
            let id = rollout.rollout_id.as_str();
            Judged {
                rollout,
                has_advantages,
                new: new.get(id).copied(),
                old: old.get(id).copied(),
                evaluation: evaluation.get(id).copied(),
            }
        }));
        Ok(Totals::of(choices, &judged, scoring.journal.run(), set, trained_step))
    }
}

/// A rollout with an advantage for each turn is compared by their mean.
fn sides<'a>(scores: &'a Scores<'_>, advantages: &[AdvantageRow]) -> HashMap<&'a str, Side> {
    let sides = scores.rows.iter().enumerate().map(|(index, row)| {
        (
            &*row.rollout_id,
            Side { reward: row.reward, missing: row.missing_reason, advantage: None, is_new: index >= scores.stored },
        )
    });
    let mut sides: HashMap<_, _> = sides.collect();
    for turns in advantages.chunk_by(|a, b| a.rollout_id == b.rollout_id) {
        let values = || turns.iter().filter_map(|row| row.advantage);
        let mean = values().reduce(|a, b| a + b).map(|sum| sum / values().count() as f64);
        sides.get_mut(&*turns[0].rollout_id).into_iter().for_each(|side| side.advantage = mean);
    }
    sides
}
