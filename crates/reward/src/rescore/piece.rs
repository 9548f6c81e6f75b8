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
use crate::reward::{Pending, Scores, Scoring};

/// An import of more rollouts than this is scored in pieces of whole groups.
const PIECE: usize = 1 << 16;

/// Puts the groups that have a selected member into sets of about [`PIECE`] rollouts, which keep their order.
fn pieces(all: Vec<Brief>, is_selected: impl Fn(&Brief) -> bool) -> Vec<Vec<Brief>> {
    let (mut places, mut sizes) = (vec![None; all.len()], Vec::new());
    for group in groups(Vec::from_iter(all.iter().enumerate()), |(_, own)| &own.group_id) {
        if group.iter().any(|(_, own)| is_selected(own)) {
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
        .filter_map(|(own, place)| Some((own, place?)))
        .for_each(|(own, place)| pieces[place].push(own));
    pieces
}

impl<'r> Job<'r> {
    pub(super) fn of_set(&self, run: usize, mut scoring: Scoring<'_>, pending: &mut Pending<'r>) -> Result<Totals> {
        let (journal, mut totals) = (&scoring.journal, Totals::default());
        let all: Vec<Brief> =
            journal
                .store()
                .columns(&journal.set_files(scoring.set, |_| false), "rollouts", &Brief::COLUMNS, |_| true)?;
        let (whole, is_selected) =
            (all.len(), |own: &Brief| self.filtered.as_ref().is_none_or(|ids| ids.contains(&own.rollout_id)));
        let pieces = match scoring.set {
            RolloutSet::Round(_) => Vec::from_iter(all.iter().any(is_selected).then_some(all)),
            _ => pieces(all, is_selected),
        };
        for piece in pieces {
            scoring.only = (piece.len() < whole)
                .then(|| Arc::new(BTreeSet::from_iter(piece.iter().map(|own| own.rollout_id.clone()))));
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
        let (choices, method, set) = (self.choices, self.method, scoring.set);
        let is_held_out = matches!(set, RolloutSet::Round(round) if round.split != Split::Train);
        let has_advantages = choices.is_training() && !is_held_out && set != RolloutSet::Demonstrations;
        let mut judge = |reward| -> Result<_> {
            let scores = scoring.scores(reward)?;
            let advantages = if has_advantages { scoring.advantages(&scores, method)? } else { Vec::new() };
            Ok((scores, advantages))
        };
        let (new, old) = (judge(&choices.subject)?, choices.against.as_ref().map(&mut judge).transpose()?);
        let evaluation = choices.evaluation_of(run).map(|evaluation| scoring.scores(evaluation)).transpose()?;
        if !self.rescore.is_dry_run {
            let named = evaluation.iter().filter(|_| choices.evaluation.is_some());
            [&new.0].into_iter().chain(named).try_for_each(|scores| pending.add_scores(scoring, scores))?;
            pending.add_advantages(scoring, &choices.subject, method, &new.1)?;
            pending.write(&scoring.journal)?;
        }

        let step =
            if let RolloutSet::Round(round) = set { Some(round.policy.step).filter(|_| !is_held_out) } else { None };
        let trained_step = step.filter(|&step| {
            choices
                .against
                .as_ref()
                .is_some_and(|against| scoring.journal.reward_of(step) == Some(against.label().as_str()))
        });
        let all = [
            Some((&new.0, &new.1[..])),
            old.as_ref().map(|old| (&old.0, &old.1[..])),
            evaluation.as_ref().map(|scores| (scores, &[][..])),
        ];
        let all = all.map(|found| found.map_or_else(HashMap::new, |(scores, advantages)| sides(scores, advantages)));
        let judged = Vec::from_iter(piece.iter().map(|rollout| {
            let [new, old, evaluation] = all.each_ref().map(|sides| sides.get(&*rollout.rollout_id).copied());
            Judged { rollout, has_advantages, new, old, evaluation }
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
