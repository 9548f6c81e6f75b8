//! Rescoring a batch of rounds, or an import piece by piece.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{AsArray, StringArray};
use rollbook_core::Split;
use rollbook_journal::RolloutSet;
use rollbook_query::Pieces;

use super::Job;
use super::compare::{Judged, Side};
use super::totals::Totals;
use crate::reward::{Pending, Scoring};

/// An import of more rollouts than this is scored in pieces of whole groups.
const PIECE: usize = 1 << 16;

/// Puts the groups that have a selected member into pieces of about [`PIECE`] rollouts, in the order of their ids.
fn pieces(group_ids: &StringArray, is_selected: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
    let mut groups = HashMap::<&str, Vec<usize>>::new();
    group_ids.iter().flatten().enumerate().for_each(|(place, id)| groups.entry(id).or_default().push(place));
    let mut groups = Vec::from_iter(groups.into_iter().filter(|(_, places)| places.iter().copied().any(&is_selected)));
    groups.sort_unstable();
    let mut pieces: Vec<Vec<usize>> = Vec::new();
    for (_, places) in groups {
        match pieces.last_mut().filter(|piece| piece.len() + places.len() <= PIECE) {
            Some(piece) => piece.extend(places),
            None => pieces.push(places),
        }
    }
    pieces
}

impl<'r> Job<'r> {
    pub(super) fn of_batch(&self, run: usize, mut scoring: Scoring<'_>, pending: &mut Pending<'r>) -> Result<Totals> {
        if let RolloutSet::Round(_) = scoring.set() {
            return self.of_piece(run, &mut scoring, pending);
        }
        let all = scoring.snapshot.columns("rollouts", &["rollout_id", "task_id", "group_id"])?;
        let [ids, task_ids, group_ids] = [0, 1, 2].map(|column| all.column(column).as_string::<i32>());
        let pieces =
            pieces(group_ids, |place| self.filtered.as_ref().is_none_or(|chosen| chosen.contains(ids.value(place))));
        let index = (pieces.len() > 1).then(|| {
            let mut index = Pieces::with_capacity(pieces.iter().map(Vec::len).sum());
            for (piece, places) in pieces.iter().enumerate() {
                places.iter().for_each(|&place| index.add(piece, ids.value(place), task_ids.value(place)));
            }
            Arc::new(index)
        });
        let mut totals = Totals::default();
        for (piece, places) in pieces.iter().enumerate() {
            if places.len() < all.num_rows() {
                let only = BTreeSet::from_iter(places.iter().map(|&place| ids.value(place).to_owned()));
                scoring.narrow(Arc::new(only), index.as_ref().map(|index| (index, piece)))?;
            }
            totals.add(self.of_piece(run, &mut scoring, pending)?);
        }
        Ok(totals)
    }

    fn of_piece(&self, run: usize, scoring: &mut Scoring<'_>, pending: &mut Pending<'r>) -> Result<Totals> {
        let Self { choices, method, .. } = *self;
        let set = scoring.set();
        let is_held_out = matches!(set, RolloutSet::Round(round) if round.split != Split::Train);
        let has_advantages = choices.is_training() && !is_held_out && set != RolloutSet::Demonstrations;
        let mut judge = |reward, has_advantages: bool| -> Result<Side<'r>> {
            let scores = scoring.scores(reward)?;
            let advantages = has_advantages.then(|| scoring.advantages(&scores, method)).transpose()?;
            Ok(Side { scores, advantages })
        };
        let judged = Judged {
            new: judge(&choices.subject, has_advantages)?,
            old: choices.against.as_ref().map(|against| judge(against, has_advantages)).transpose()?,
            evaluation: choices.evaluation_of(run).map(|evaluation| judge(evaluation, false)).transpose()?,
        };
        if !self.rescore.is_dry_run {
            pending.add_scores(scoring, &judged.new.scores)?;
            if let Some(named) = judged.evaluation.as_ref().filter(|_| choices.evaluation.is_some()) {
                pending.add_scores(scoring, &named.scores)?;
            }
            if let Some(advantages) = &judged.new.advantages {
                pending.add_advantages(scoring, &choices.subject, method, advantages)?;
            }
            pending.write(&scoring.journal)?;
        }
        judged.totals(choices, scoring)
    }
}
