//! `rescore`: runs a reward on stored rollouts, and says what it would have taught.

mod batches;
mod choice;
mod compare;
mod pairs;
mod piece;
mod report;
mod totals;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use rollbook_core::{Progress, Record, StopReason};
use rollbook_journal::{Journal, RolloutSet, Selection};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::Store;

use crate::params::with_params;
use crate::reward::{Access, Pending, Reward, Scoring};
use choice::Choices;
use totals::Totals;

pub use report::{Agreement, Comparison, Fork, HeldOut, Move, Report, Summary};

/// The batches of steps whose results are gathered at once.
const BATCHES_AT_ONCE: usize = 128;

/// What to rescore, and with what.
#[derive(Clone, Debug)]
pub struct Rescore {
    /// It is widened to whole steps, and to whole groups of imports.
    pub selection: Selection,
    /// A file, a shipped reward, or a stored `name@version`. It may be absent if `evaluation` is set.
    pub reward: Option<String>,
    /// An evaluation, named as a reward is. By default it is each run's own, which is then not stored again.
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
    /// Whether several steps can go through one query.
    keeps_groups_apart: bool,
    /// The rollouts that pass the selection's filter.
    filtered: Option<BTreeSet<String>>,
    progress: &'r dyn Progress,
}

impl Rescore {
    /// Scores the selection, and stores the scores and advantages, with one commit for each run.
    pub fn run(&self, store: &Store, progress: &dyn Progress) -> Result<Report> {
        let mut journals = self.selection.journals(store)?;
        let choices = &Choices::read(self, &journals)?;
        let method =
            &with_params(Script::find(ScriptKind::Advantage, &self.method, Path::new(""))?, &self.method_params)?;
        choices.check(store)?;
        let keeps_groups_apart =
            choices.keep_groups_apart(store)? && Snapshot::keeps_groups_apart(store, method, true)?;
        let filtered = self.selection.filtered(store, &journals)?;
        let job = Job { rescore: self, choices, method, keeps_groups_apart, filtered, progress };
        // If another writer stores some of the same rows first, those stand, and the rest are computed again.
        loop {
            let mut totals = Totals::default();
            let mut pending = Vec::from_iter(journals.iter().map(|_| Pending::default()));
            let mut runs = journals.iter_mut().zip(&mut pending).enumerate();
            let report = runs.try_for_each(|(run, (journal, pending))| job.of_run(run, journal, &mut totals, pending));
            let report = match report.and_then(|()| totals.report(choices, &method.name, !self.is_dry_run)) {
                Ok(report) => report,
                Err(error) => {
                    pending.into_iter().zip(&journals).for_each(|(pending, journal)| pending.abandon(journal));
                    return Err(error);
                }
            };
            let commits = pending.into_iter().zip(&mut journals).map(|(pending, journal)| pending.commit(journal));
            if !commits.collect::<Result<Vec<_>>>()?.contains(&false) {
                let mut changed = journals.iter().filter(|_| !self.is_dry_run);
                return changed
                    .try_for_each(|journal| note_if_outdated(journal, &choices.subject, progress))
                    .map(|()| report);
            }
        }
    }
}

impl<'r> Job<'r> {
    /// Rows go to the run's attempt as they are computed, so only a few steps are ever in memory.
    fn of_run(&self, run: usize, journal: &mut Journal, totals: &mut Totals, pending: &mut Pending<'r>) -> Result<()> {
        if !self.rescore.is_dry_run {
            journal.catch_up()?;
        }
        let mut sets = self.rescore.selection.sets(journal);
        sets.retain(|set| match set {
            // The statistics of a step that is still being sampled would not be those of the step.
            RolloutSet::Round(round) => journal.is_sampled(*round),
            RolloutSet::Demonstrations => self.filtered.is_some(),
            RolloutSet::Import(_) | RolloutSet::Reused(_) => true,
        });
        // Twice the cores, since each also waits for the store.
        let threads =
            rayon::ThreadPoolBuilder::new().num_threads(2 * std::thread::available_parallelism()?.get()).build()?;
        let mut done = 0;
        let at_once = if self.choices.are_cheap() { BATCHES_AT_ONCE } else { 1 };
        let sets = self.selected(journal, sets)?;
        let batches = batches::of(journal, &sets, self.keeps_groups_apart);
        // An import is large, and so is worked on alone.
        let kinds = batches.chunk_by(|a, b| matches!((a[0], b[0]), (RolloutSet::Round(_), RolloutSet::Round(_))));
        for some in kinds.flat_map(|batches| batches.chunks(at_once)) {
            self.progress.advance("steps and imports", done, sets.len() as u64);
            let of_batch = |journal, batch: &[RolloutSet]| {
                let mut pending = Pending::default();
                (self.of_batch(run, Scoring::of_sets(journal, batch.to_vec(), self.progress), &mut pending), pending)
            };
            let results = match some {
                [batch] if !self.rescore.is_dry_run => vec![of_batch(Access::Write(journal), batch)],
                _ => threads.install(|| {
                    some.par_iter().with_max_len(1).map(|batch| of_batch(Access::Read(journal), batch)).collect()
                }),
            };
            let (results, written): (Vec<_>, Vec<_>) = results.into_iter().unzip();
            written.into_iter().for_each(|rows| pending.append(rows));
            results.into_iter().try_for_each(|result| result.map(|result| totals.add(result)))?;
            done += some.iter().map(Vec::len).sum::<usize>() as u64;
        }
        self.progress.advance("steps and imports", 1, 1);
        Ok(())
    }

    /// Leaves out the rounds of which no rollout passes the filter.
    fn selected(&self, journal: &Journal, sets: Vec<RolloutSet>) -> Result<Vec<RolloutSet>> {
        let Some(filtered) = &self.filtered else { return Ok(sets) };
        let selected = sets.into_par_iter().map(|set| {
            let RolloutSet::Round(_) = set else { return Ok(Some(set)) };
            let snapshot = Snapshot::for_stage(journal.store(), journal.set_files(set, |_| false));
            Ok(snapshot.members()?.ids.iter().flatten().any(|id| filtered.contains(id)).then_some(set))
        });
        selected.filter_map(Result::transpose).collect()
    }
}

/// Going back to an earlier text stores no new version, so the view stays with the one that was given up.
fn note_if_outdated(journal: &Journal, reward: &Reward, progress: &dyn Progress) -> Result<()> {
    let mut versions = journal.reward_versions()?;
    versions.retain(|row| row.reward_name == reward.name && row.kind == reward.terms.kind);
    if let Some((newest, earlier)) = versions.split_last()
        && earlier.iter().any(|row| row.reward_version == reward.version)
    {
        progress.note(&format!(
            "in the run `{}`, current_rewards still shows the later {}@{}; select these scores from `rewards` by their version",
            journal.run(), reward.name, newest.reward_version
        ));
    }
    Ok(())
}
