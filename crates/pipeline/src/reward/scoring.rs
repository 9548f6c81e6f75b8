//! The scores and advantages of one lot. Computing and keeping them are separate, so that a dry run, or
//! a mistake that shows only in a later lot, stores nothing.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{AdvantageRow, RewardKind, RewardRow};
use rollbook_store::{Draft, Row};
use serde_json::Value;

use super::{How, Reward};
use crate::event::{Derived, Event};
use crate::ledger::Ledger;
use crate::progress::Progress;
use crate::round::Lot;

/// Whether verdicts are stored as they come.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Verdicts,
    Nothing,
}

pub(crate) struct Scoring<'a> {
    pub ledger: &'a mut Ledger,
    pub lot: Lot,
    /// Whole groups of the lot; `None` for all of it.
    pub only: Option<&'a BTreeSet<String>>,
    pub keep: Keep,
    pub progress: &'a dyn Progress,
}

/// What one reward says of a lot.
pub(crate) struct Scores<'r> {
    pub reward: &'r Reward,
    pub rows: Vec<RewardRow>,
    /// How many of the rows were in the store.
    pub stored: usize,
    used: Vec<Scores<'r>>,
}

impl<'a> Scoring<'a> {
    /// Of a whole lot, as the stages do it.
    pub(crate) fn new(ledger: &'a mut Ledger, lot: Lot, progress: &'a dyn Progress) -> Self {
        Self { ledger, lot, only: None, keep: Keep::Verdicts, progress }
    }

    /// Its rollouts, with what has been computed from them under the keys that `select` picks.
    pub(crate) fn snapshot(&self, select: impl Fn(&str) -> bool) -> Snapshot {
        Snapshot::for_stage(self.ledger.store(), self.ledger.lot_files(self.lot, select)).narrowed(self.only.cloned())
    }

    /// Stored scores stand, and only the rest are computed.
    pub(crate) fn scores<'r>(&mut self, reward: &'r Reward) -> Result<Scores<'r>> {
        let mut rows: Vec<RewardRow> = self.ledger.derived(self.lot, &reward.key())?;
        rows.retain(|row| self.only.is_none_or(|only| only.contains(&row.rollout_id)));
        let (stored, mut used) = (rows.len(), Vec::new());
        let computed = match &reward.how {
            How::Stored => Vec::new(),
            _ if stored > 0 && stored == self.snapshot(|_| false).rollouts()?.len() => Vec::new(),
            How::Scorer(asked) => self.ask(reward, asked).context(reward.place.clone())?,
            How::Sql(script) => {
                used = reward.uses.iter().map(|used| self.scores(used)).collect::<Result<_>>()?;
                self.snapshot_for(reward, &used)?.score(script, &reward.terms.abstain_on)?
            }
        };
        let done: HashSet<_> = rows.iter().map(|row| row.rollout_id.clone()).collect();
        let new = computed.into_iter().filter(|(id, _)| !done.contains(id));
        rows.extend(new.map(|(id, score)| reward.row(self.ledger.run(), id, score)));
        Ok(Scores { reward, rows, stored, used })
    }

    /// An evaluation sees only what it uses, so that it cannot come to depend on what it audits.
    fn snapshot_for(&mut self, reward: &Reward, used: &[Scores<'_>]) -> Result<Snapshot> {
        let mut verdicts = Vec::new();
        for Scores { reward: used, .. } in used.iter().filter(|_| reward.text.to_lowercase().contains("verdicts")) {
            if let How::Scorer(asked) = &used.how {
                verdicts.extend(self.verdicts(used, asked)?);
            }
        }
        let rewards = used.iter().flat_map(|scores| scores.rows.clone()).collect();
        self.snapshot(|_| reward.terms.kind == RewardKind::Training).with_rewards(rewards).with_rows(&verdicts)
    }

    pub(crate) fn advantages(&self, scores: &Scores<'_>, method: &Script) -> Result<Vec<AdvantageRow>> {
        let scored: HashSet<_> = scores.rows.iter().map(|row| &row.rollout_id).collect();
        let advantages = self.snapshot(|_| false).with_rewards(scores.rows.clone()).advantages(method)?;
        let method_version = method.version(&Value::Null);
        let rows = advantages.into_iter().filter(|own| scored.contains(&own.rollout_id)).map(|own| AdvantageRow {
            run_id: self.ledger.run().to_owned(),
            rollout_id: own.rollout_id,
            turn: own.turn,
            reward_name: scores.reward.name.clone(),
            reward_version: scores.reward.version.clone(),
            method: method.name.clone(),
            method_version: method_version.clone(),
            advantage: own.value,
        });
        Ok(rows.collect())
    }

    pub(crate) fn keep_scores(&mut self, scores: &Scores<'_>) -> Result<()> {
        scores.used.iter().try_for_each(|used| self.keep_scores(used))?;
        let reward = scores.reward;
        self.keep_rows(Derived::Scores, &reward.key(), &scores.rows, |row| &row.rollout_id, &|ledger, event| {
            // The first scores of a version bring its text along, and claim its place among those of its name.
            if ledger.events().iter().any(|event| matches!(event, Event::Derive { key, .. } if *key == reward.key())) {
                return event.draft(None);
            }
            let earlier = ledger.reward_versions()?;
            let mut draft = event.draft(Some(format!("version-{}", earlier.len())))?;
            draft.add_rows(&[reward.definition(ledger.run(), &earlier)])?;
            Ok(draft)
        })
    }

    pub(crate) fn keep_advantages(&mut self, reward: &Reward, method: &Script, rows: &[AdvantageRow]) -> Result<()> {
        self.keep_rows(Derived::Advantages, &reward.advantage_key(method), rows, |row| &row.rollout_id, &|_, event| {
            event.draft(None)
        })
    }

    /// Commits those of `rows` whose rollouts have none under `key`, whoever else is doing the same.
    pub(super) fn keep_rows<R: Row + Clone>(
        &mut self,
        what: Derived,
        key: &str,
        rows: &[R],
        id: fn(&R) -> &String,
        draft: &dyn Fn(&Ledger, Event) -> Result<Draft>,
    ) -> Result<()> {
        loop {
            let stored: Vec<R> = self.ledger.derived(self.lot, key)?;
            let stored: HashSet<_> = stored.iter().map(id).collect();
            let new: Vec<R> = rows.iter().filter(|row| !stored.contains(id(row))).cloned().collect();
            if new.is_empty() {
                return Ok(());
            }
            let mut draft = draft(self.ledger, self.ledger.next_part(what, self.lot, key))?;
            draft.add_rows(&new)?;
            if self.ledger.commit(&draft)? {
                return Ok(());
            }
        }
    }
}
