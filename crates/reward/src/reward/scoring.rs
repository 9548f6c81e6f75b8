//! The scores and advantages of one set. Computing and keeping them are separate, so that a dry run, or
//! a mistake that shows only in a later set, stores nothing.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result};
use rollbook_core::{Missing, Progress};
use rollbook_journal::{Journal, RolloutSet};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{AdvantageRow, RewardRow, VerdictRow};
use serde_json::Value;

use super::{How, Pending, Reward};

/// Only a writer stores a program's or a model's verdicts as they come. Readers can work side by side.
pub enum Access<'a> {
    Read(&'a Journal),
    Write(&'a mut Journal),
}

impl Deref for Access<'_> {
    type Target = Journal;

    fn deref(&self) -> &Journal {
        match self {
            Self::Read(journal) => journal,
            Self::Write(journal) => journal,
        }
    }
}

pub struct Scoring<'a> {
    pub journal: Access<'a>,
    pub set: RolloutSet,
    /// Whole groups of the set; `None` for all of it.
    pub only: Option<Arc<BTreeSet<String>>>,
    pub progress: &'a dyn Progress,
}

/// What one reward says of a set.
pub struct Scores<'r> {
    pub reward: &'r Reward,
    pub rows: Vec<RewardRow>,
    /// How many of the rows were in the store.
    pub stored: usize,
    pub used: Vec<Scores<'r>>,
}

impl Scores<'_> {
    /// Whether a program or a model gave no score to some rollouts, and under half of all have one. Asking again may do better.
    pub fn is_outage(&self) -> bool {
        self.has_scorer_failed() && 2 * self.rows.iter().filter(|row| row.reward.is_some()).count() < self.rows.len()
    }

    fn has_scorer_failed(&self) -> bool {
        let has_failed =
            |row: &RewardRow| matches!(row.missing_reason, Some(Missing::ScorerFailed | Missing::Unreadable));
        self.rows[self.stored..].iter().any(has_failed) || self.used.iter().any(Self::has_scorer_failed)
    }
}

impl<'a> Scoring<'a> {
    /// Works on a whole set, as the stages do it.
    pub fn new(journal: &'a mut Journal, set: RolloutSet, progress: &'a dyn Progress) -> Self {
        Self { journal: Access::Write(journal), set, only: None, progress }
    }

    pub(super) fn covers(&self, rollout_id: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(rollout_id))
    }

    /// Its rollouts, with what has been computed from them under the keys that `select` picks.
    pub fn snapshot(&self, select: impl Fn(&str) -> bool) -> Result<Snapshot> {
        Snapshot::for_stage(self.journal.store(), self.journal.set_files(self.set, select)).narrowed(self.only.clone())
    }

    /// Stored scores stand, and only the rest are computed.
    pub fn scores<'r>(&mut self, reward: &'r Reward) -> Result<Scores<'r>> {
        let mut rows = self.journal.derived(self.set, &reward.key(), |row: &RewardRow| self.covers(&row.rollout_id))?;
        let stored = rows.len();
        let mut used = Vec::new();
        let computed = match &reward.how {
            How::Stored => Vec::new(),
            _ if stored > 0 && stored == self.snapshot(|_| false)?.rollouts()?.len() => Vec::new(),
            How::Scorer(asked) => self.ask(reward, asked).context(reward.place.clone())?,
            How::Sql(script) => {
                used = reward.uses.iter().map(|used| self.scores(used)).collect::<Result<_>>()?;
                self.snapshot_for(reward, &used)?.score(script, &reward.terms.abstain_on)?
            }
        };
        let done: HashSet<_> = rows.iter().map(|row| row.rollout_id.clone()).collect();
        let new = computed.into_iter().filter(|(id, _)| !done.contains(id));
        rows.extend(new.map(|(id, score)| reward.row(self.journal.run(), id, score)));
        Ok(Scores { reward, rows, stored, used })
    }

    /// A reward sees only what it uses, so that its version decides its scores, whatever else has been stored.
    fn snapshot_for(&mut self, reward: &Reward, used: &[Scores<'_>]) -> Result<Snapshot> {
        let mut verdicts = Vec::new();
        let run_id = self.journal.sampler_of(self.set).to_owned();
        for Scores { reward: used, .. } in used.iter().filter(|_| reward.text.to_lowercase().contains("verdicts")) {
            if let How::Scorer(asked) = &used.how {
                // They outlive a renaming of its file.
                let named = |row| VerdictRow { run_id: run_id.clone(), reward_name: used.name.clone(), ..row };
                verdicts.extend(self.verdicts(used, asked)?.into_iter().map(named));
            }
        }
        let rewards = Vec::from_iter(used.iter().flat_map(|scores| self.beside_rollouts(scores).into_owned()));
        self.snapshot(|_| false)?.with_rewards(&rewards)?.with_rows(&verdicts)
    }

    /// Gives the rows as SQL is shown them. It may join on `run_id`, and a fork's first rollouts are its parent's.
    fn beside_rollouts<'s>(&self, scores: &'s Scores<'_>) -> Cow<'s, [RewardRow]> {
        match self.journal.sampler_of(self.set) {
            run if run == self.journal.run() => Cow::Borrowed(&scores.rows),
            run => scores.rows.iter().map(|row| RewardRow { run_id: run.to_owned(), ..row.clone() }).collect(),
        }
    }

    pub fn advantages(&self, scores: &Scores<'_>, method: &Script) -> Result<Vec<AdvantageRow>> {
        let mut advantages =
            self.snapshot(|_| false)?.with_rewards(&self.beside_rollouts(scores))?.advantages(method)?;
        // Only a reward that cannot be run leaves any rollout without a row.
        if matches!(scores.reward.how, How::Stored) {
            let scored: HashSet<_> = scores.rows.iter().map(|row| &row.rollout_id).collect();
            advantages.retain(|advantage| scored.contains(&advantage.rollout_id));
        }
        let method_version = method.version(&Value::Null);
        let rows = advantages.into_iter().map(|advantage| AdvantageRow {
            run_id: self.journal.run().to_owned(),
            rollout_id: advantage.rollout_id,
            turn: advantage.turn,
            reward_name: scores.reward.name.clone(),
            reward_version: scores.reward.version.clone(),
            method: method.name.clone(),
            method_version: method_version.clone(),
            advantage: advantage.value,
        });
        Ok(rows.collect())
    }

    /// Commits what `gather` finds missing from the store, whoever else is doing the same. A reader keeps nothing.
    pub fn keep<'r>(&mut self, gather: impl Fn(&Self, &mut Pending<'r>) -> Result<()>) -> Result<()> {
        loop {
            let mut pending = Pending::default();
            gather(self, &mut pending)?;
            let Access::Write(journal) = &mut self.journal else { return Ok(()) };
            if pending.commit(journal)? {
                return Ok(());
            }
        }
    }
}
