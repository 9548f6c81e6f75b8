//! `rescore`: runs a reward on stored rollouts, and says what it would have taught.

mod choice;
mod compare;
mod pairs;
mod piece;
mod report;
mod tally;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use rollbook_core::{Progress, Record, StopReason};
use rollbook_journal::{Ledger, Lot, Selection};
use rollbook_query::{Script, ScriptKind};
use rollbook_store::Store;

use crate::params::with_params;
use crate::reward::{Access, Pending, Reward, Scoring};
use choice::Choices;
use tally::Tally;

pub use report::{Agreement, Comparison, Fork, HeldOut, Move, Report, Summary};

/// Steps whose results are gathered at once.
const STEPS_AT_ONCE: usize = 128;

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

/// One try at a rescoring.
struct Job<'r> {
    rescore: &'r Rescore,
    choices: &'r Choices,
    method: &'r Script,
    /// The rollouts that pass the selection's filter.
    filtered: Option<BTreeSet<String>>,
    progress: &'r dyn Progress,
}

impl Rescore {
    /// Scores the selection, and stores the scores and advantages, with one commit for each run.
    pub fn run(&self, store: &Store, progress: &dyn Progress) -> Result<Report> {
        let mut ledgers = self.selection.ledgers(store)?;
        let choices = &Choices::read(self, &ledgers)?;
        let method =
            &with_params(Script::find(ScriptKind::Advantage, &self.method, Path::new(""))?, &self.method_params)?;
        choices.check(store)?;
        let job = Job { rescore: self, choices, method, filtered: self.selection.filtered(store)?, progress };
        // If another writer stores some of the same rows first, those stand, and the rest are computed again.
        loop {
            let (mut tally, mut pending) =
                (Tally::default(), Vec::from_iter(ledgers.iter().map(|_| Pending::default())));
            let mut runs = ledgers.iter_mut().zip(&mut pending).enumerate();
            let report = runs.try_for_each(|(run, (ledger, pending))| job.of_run(run, ledger, &mut tally, pending));
            let report = match report.and_then(|()| tally.report(choices, &method.name, !self.is_dry_run)) {
                Ok(report) => report,
                Err(error) => {
                    pending.into_iter().zip(&ledgers).for_each(|(pending, ledger)| pending.abandon(ledger));
                    return Err(error);
                }
            };
            let commits = pending.into_iter().zip(&mut ledgers).map(|(pending, ledger)| pending.commit(ledger));
            if !commits.collect::<Result<Vec<_>>>()?.contains(&false) {
                let mut changed = ledgers.iter().filter(|_| !self.is_dry_run);
                return changed
                    .try_for_each(|ledger| note_if_outdated(ledger, &choices.subject, progress))
                    .map(|()| report);
            }
        }
    }
}

impl<'r> Job<'r> {
    /// Rows go to the run's attempt as they are computed, so only a few steps are ever in memory.
    fn of_run(&self, run: usize, ledger: &mut Ledger, tally: &mut Tally, pending: &mut Pending<'r>) -> Result<()> {
        if !self.rescore.is_dry_run {
            ledger.catch_up()?;
        }
        let mut lots = self.rescore.selection.lots(ledger);
        lots.retain(|lot| match lot {
            // The statistics of a step that is still being sampled would not be those of the step.
            Lot::Round(round) => ledger.is_sampled(*round),
            Lot::Demonstrations => self.filtered.is_some(),
            Lot::Import(_) => true,
        });
        // Twice the cores, since each also waits for the store.
        let threads =
            rayon::ThreadPoolBuilder::new().num_threads(2 * std::thread::available_parallelism()?.get()).build()?;
        let (mut done, at_once) = (0, if self.choices.are_cheap() { STEPS_AT_ONCE } else { 1 });
        // An import is large, and so is worked on alone.
        let kinds = lots.chunk_by(|a, b| matches!((a, b), (Lot::Round(_), Lot::Round(_))));
        for some in kinds.flat_map(|lots| lots.chunks(at_once)) {
            self.progress.advance("steps and imports", done, lots.len() as u64);
            let of_lot = |ledger, lot| {
                let mut pending = Pending::default();
                (self.of_lot(run, Scoring { ledger, lot, only: None, progress: self.progress }, &mut pending), pending)
            };
            let results = match *some {
                [lot] if !self.rescore.is_dry_run => vec![of_lot(Access::Write(ledger), lot)],
                _ => threads.install(|| some.par_iter().map(|&lot| of_lot(Access::Read(ledger), lot)).collect()),
            };
            let (tallies, written): (Vec<_>, Vec<_>) = results.into_iter().unzip();
            written.into_iter().for_each(|own| pending.append(own));
            tallies.into_iter().try_for_each(|own| own.map(|own| tally.add(own)))?;
            done += some.len() as u64;
        }
        self.progress.advance("steps and imports", 1, 1);
        Ok(())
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
