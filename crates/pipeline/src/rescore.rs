//! `rescore`: runs a reward on stored rollouts, and says what it would have taught.

mod choice;
mod compare;
mod pairs;
mod report;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use anyhow::Result;
use rollbook_core::{Record, Split, StopReason, refuse};
use rollbook_query::{Script, ScriptKind};
use rollbook_store::Store;
use rollbook_store::rows::{AdvantageRow, RolloutRow};

use crate::event::Event;
use crate::ledger::Ledger;
use crate::params::with_params;
use crate::progress::Progress;
use crate::reward::{Keep, Reward, Scores, Scoring};
use crate::round::Lot;
use crate::selection::Selection;
use choice::Choices;
use compare::{Judged, Side};
pub use report::{Agreement, Comparison, Fork, HeldOut, Move, Report, Summary};

/// What to rescore, and with what.
#[derive(Clone, Debug)]
pub struct Rescore {
    /// It is widened to whole steps, and to whole groups of imports.
    pub selection: Selection,
    /// A file, a shipped reward, or a stored `name@version`. It may be absent if `evaluation` is set.
    pub reward: Option<String>,
    /// The same. By default each run's own, which is then not stored again.
    pub evaluation: Option<String>,
    /// The parameters of the reward, or else of the evaluation.
    pub params: Record,
    /// What to compare it with. A name means a stored reward before a shipped one.
    pub against: Option<String>,
    /// A shipped advantage method, or a `.sql` file.
    pub method: String,
    /// The method's parameters.
    pub method_params: Record,
    /// The stop reasons that get no reward.
    pub abstain_on: Vec<StopReason>,
    /// Give null to a rollout that a program or a model fails on.
    pub skip_failed: bool,
    /// Store nothing.
    pub is_dry_run: bool,
}

/// The selected part of one lot.
struct Piece {
    ledger: usize,
    lot: Lot,
    only: Option<BTreeSet<String>>,
    rollouts: Vec<RolloutRow>,
}

/// What is stored for a piece, once every piece has been computed.
struct Computed<'r> {
    scores: Vec<Scores<'r>>,
    advantages: Vec<AdvantageRow>,
}

impl Rescore {
    /// Scores the selection, and stores the scores and advantages.
    pub fn run(&self, store: &Store, progress: &dyn Progress) -> Result<Report> {
        let mut ledgers = self.selection.ledgers(store)?;
        let choices = Choices::read(self, &ledgers)?;
        let method =
            with_params(Script::find(ScriptKind::Advantage, &self.method, Path::new(""))?, &self.method_params)?;
        choices.check(store)?;
        let pieces = self.pieces(store, &ledgers)?;
        let keep = if self.is_dry_run { Keep::Nothing } else { Keep::Verdicts };

        let (mut judged, mut computed) = (Vec::new(), Vec::new());
        for (index, piece) in pieces.iter().enumerate() {
            progress.advance("steps and imports", index as u64, pieces.len() as u64);
            let mut scoring = Scoring {
                ledger: &mut ledgers[piece.ledger],
                lot: piece.lot,
                only: piece.only.as_ref(),
                keep,
                progress,
            };
            computed.push(piece.compute(&mut scoring, &choices, &method, &mut judged)?);
        }
        progress.advance("steps and imports", 1, 1);
        let report = Report::new(&choices, &method.name, &judged, !self.is_dry_run)?;

        if !self.is_dry_run {
            ledgers.iter_mut().try_for_each(Ledger::catch_up)?;
            for (piece, Computed { scores, advantages }) in pieces.iter().zip(computed) {
                let mut scoring = Scoring::new(&mut ledgers[piece.ledger], piece.lot, progress);
                scores.iter().try_for_each(|scores| scoring.keep_scores(scores))?;
                scoring.keep_advantages(&choices.subject, &method, &advantages)?;
            }
            ledgers.iter().try_for_each(|ledger| note_if_outdated(ledger, &choices.subject, progress))?;
        }
        Ok(report)
    }

    fn pieces(&self, store: &Store, ledgers: &[Ledger]) -> Result<Vec<Piece>> {
        let (filtered, mut pieces) = (self.selection.filtered(store)?, Vec::new());
        for (index, ledger) in ledgers.iter().enumerate() {
            for lot in self.selection.lots(ledger) {
                let is_wanted = match lot {
                    // The statistics of a step that is still being sampled would not be those of the step.
                    Lot::Round(round) => ledger.is_sampled(round),
                    Lot::Demonstrations => filtered.is_some(),
                    Lot::Import(_) => true,
                };
                let mut rollouts: Vec<RolloutRow> =
                    if is_wanted { store.rows(&ledger.lot_files(lot, |_| false))? } else { Vec::new() };
                let chosen =
                    rollouts.iter().filter(|row| filtered.as_ref().is_none_or(|ids| ids.contains(&row.rollout_id)));
                let (groups, whole): (HashSet<_>, _) =
                    (chosen.map(|row| row.group_id.clone()).collect(), rollouts.len());
                rollouts.retain(|row| {
                    !groups.is_empty() && (matches!(lot, Lot::Round(_)) || groups.contains(&row.group_id))
                });
                if !rollouts.is_empty() {
                    let only =
                        (rollouts.len() < whole).then(|| rollouts.iter().map(|row| row.rollout_id.clone()).collect());
                    // Only ids are needed from here on, and every piece is held at once.
                    rollouts.iter_mut().for_each(|row| (row.final_text, row.metadata) = (None, None));
                    pieces.push(Piece { ledger: index, lot, only, rollouts });
                }
            }
        }
        if pieces.is_empty() {
            refuse!("the selection holds no rollout; `rollbook status` lists the runs and their steps");
        }
        Ok(pieces)
    }
}

impl Piece {
    fn compute<'a, 'r>(
        &'a self,
        scoring: &mut Scoring<'_>,
        choices: &'r Choices,
        method: &Script,
        judged: &mut Vec<Judged<'a>>,
    ) -> Result<Computed<'r>> {
        let is_held_out = matches!(self.lot, Lot::Round(round) if round.split != Split::Train);
        let has_advantages = choices.is_training() && !is_held_out && self.lot != Lot::Demonstrations;
        let mut judge = |reward| -> Result<_> {
            let scores = scoring.scores(reward)?;
            let advantages = if has_advantages { scoring.advantages(&scores, method)? } else { Vec::new() };
            Ok((scores, advantages))
        };
        let (new, old) = (judge(&choices.subject)?, choices.against.as_ref().map(&mut judge).transpose()?);
        let evaluation = choices.evaluation_of(self.ledger).map(|evaluation| scoring.scores(evaluation)).transpose()?;

        let step =
            if let Lot::Round(round) = self.lot { Some(round.point.step).filter(|_| !is_held_out) } else { None };
        let trained_on = |event: &Event| match (event, &choices.against) {
            (Event::Train { step: own, reward, .. }, Some(against)) => {
                Some(*own) == step && reward.starts_with(&format!("{}@", against.name))
            }
            _ => false,
        };
        let trained_step = step.filter(|_| scoring.ledger.events().iter().any(trained_on));
        let [mut new_sides, mut old_sides] = [Some(&new), old.as_ref()]
            .map(|found| found.map_or_else(HashMap::new, |(scores, advantages)| sides(scores, advantages)));
        let mut verdicts = evaluation.as_ref().map_or_else(HashMap::new, |scores| sides(scores, &[]));
        judged.extend(self.rollouts.iter().map(|rollout| {
            let [new, old, evaluation] =
                [&mut new_sides, &mut old_sides, &mut verdicts].map(|sides| sides.remove(&rollout.rollout_id));
            Judged { rollout, has_advantages, trained_step, new, old, evaluation }
        }));
        let (scores, advantages) = new;
        Ok(Computed {
            scores: [Some(scores), evaluation.filter(|_| choices.evaluation.is_some())].into_iter().flatten().collect(),
            advantages,
        })
    }
}

/// Going back to an earlier text stores no new version, so the view stays with the one that was given up.
fn note_if_outdated(ledger: &Ledger, reward: &Reward, progress: &dyn Progress) -> Result<()> {
    let mut versions = ledger.reward_versions()?;
    versions.retain(|row| row.reward_name == reward.name && row.kind == reward.terms.kind);
    if let Some((newest, earlier)) = versions.split_last()
        && earlier.iter().any(|row| row.reward_version == reward.version)
    {
        progress.note(&format!(
            "in the run `{}`, current_rewards still shows the later {}@{}; select these scores from `rewards` by their version",
            ledger.run(), reward.name, newest.reward_version
        ));
    }
    Ok(())
}

/// A rollout with an advantage for each turn is compared by their mean.
fn sides(scores: &Scores<'_>, advantages: &[AdvantageRow]) -> HashMap<String, Side> {
    let mut sums: HashMap<_, (f64, f64)> = HashMap::new();
    for (id, advantage) in advantages.iter().filter_map(|row| Some((&row.rollout_id, row.advantage?))) {
        let (sum, count) = sums.entry(id).or_default();
        (*sum, *count) = (*sum + advantage, *count + 1.0);
    }
    let sides = scores.rows.iter().enumerate().map(|(index, row)| {
        let (advantage, is_new) = (sums.get(&row.rollout_id).map(|(sum, count)| sum / count), index >= scores.stored);
        (row.rollout_id.clone(), Side { reward: row.reward, missing: row.missing_reason, advantage, is_new })
    });
    sides.collect()
}
