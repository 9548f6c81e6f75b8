//! The rollouts of a run set by set, with what has been computed from them.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::Result;
use rollbook_store::rows::RewardVersionRow;
use rollbook_store::{File, Row};

use super::Journal;
use crate::event::{Derived, Event};
use crate::ids::{RolloutSet, Round};
use crate::labels::imported_key;

impl Journal {
    /// Lists every set, in the order in which they were begun.
    pub fn sets(&self) -> Vec<RolloutSet> {
        let mut seen = std::collections::HashSet::new();
        self.events.iter().filter_map(Event::set).filter(|set| seen.insert(*set)).collect()
    }

    pub(super) fn indices(&self, set: Option<RolloutSet>) -> impl Iterator<Item = usize> {
        self.by_set.get(&set).into_iter().flatten().copied()
    }

    /// Gives the run's tasks and tokenizer, the set's rollouts, and what has been computed from them under
    /// the keys that `select` picks.
    pub fn set_files(&self, of: RolloutSet, select: impl Fn(&str) -> bool) -> Vec<File> {
        let mut files = self.own_files(of, &select);
        if let Some((parent, set)) = self.source_of(of) {
            files
                .retain(|file| matches!(file.table(), Some("rewards" | "reward_versions" | "advantages" | "verdicts")));
            files.extend(
                parent.own_files(set, &|key| select(key) && self.parts(of, key) == 0 && parent.has_whole(set, key)),
            );
        }
        // In the order of their names, which unlike that of their commits does not depend on timing.
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files
    }

    /// Gives the run that sampled a reused set, and its name for the set.
    fn source_of(&self, set: RolloutSet) -> Option<(&Self, RolloutSet)> {
        let RolloutSet::Reused(step) = set else { return None };
        Some((self.parent()?, RolloutSet::Round(Round::of_step(step))))
    }

    /// Names the run that a set's rollouts belong to.
    pub fn sampler_of(&self, set: RolloutSet) -> &str {
        self.source_of(set).map_or(self, |(parent, _)| parent).run()
    }

    /// Whether the set has the scores or advantages that `key` computes. A fork takes its parent's, where there are any.
    pub fn has_whole(&self, of: RolloutSet, wanted: &str) -> bool {
        let is_wanted = |index: usize| matches!(&self.events[index], Event::Derive { what, key, .. } if key == wanted && *what != Derived::Verdicts);
        self.indices(Some(of)).any(is_wanted)
            || self.source_of(of).is_some_and(|(parent, set)| parent.has_whole(set, wanted))
    }

    /// Lists the keys that have computed `wanted` for a set.
    pub(crate) fn keys(&self, of: RolloutSet, wanted: Derived) -> Vec<&String> {
        let own = self.indices(Some(of)).filter_map(|index| match &self.events[index] {
            Event::Derive { what, key, .. } if *what == wanted => Some(key),
            _ => None,
        });
        own.chain(self.source_of(of).into_iter().flat_map(|(parent, set)| parent.keys(set, wanted))).collect()
    }

    fn own_files(&self, of: RolloutSet, select: &dyn Fn(&str) -> bool) -> Vec<File> {
        static IMPORTED: LazyLock<String> = LazyLock::new(imported_key);
        let mut files = Vec::new();
        let has_imported = select(&IMPORTED);
        for index in BTreeSet::from_iter(self.indices(Some(of)).chain(self.indices(None))) {
            let event = &self.events[index];
            let commit = &self.log.commits()[index];
            let is_wanted = |file: &&File| match (event, file.table()) {
                // A version's definition came with its first scores, which may be another set's.
                (Event::Derive { set, key, .. }, table) => {
                    (*set == of || table == Some("reward_versions")) && select(key)
                }
                (Event::Import { .. }, Some("reward_versions")) => has_imported,
                (_, Some("rewards")) => event.set() == Some(of) && has_imported,
                (_, Some("rollouts" | "messages" | "tool_calls" | "turns" | "routes")) => event.set() == Some(of),
                (_, Some("corrections")) => self.sees_correction(of, index),
                (_, table) => matches!(table, Some("tasks" | "answers")) || file.tokenizer_of().is_some(),
            };
            files.extend(commit.files.iter().filter(is_wanted).cloned());
        }
        files
    }

    /// Reads the rows of one table that `key` has computed for a set, as far as `keep` picks them.
    pub fn derived<R: Row>(&self, set: RolloutSet, key: &str, keep: impl Fn(&R) -> bool) -> Result<Vec<R>> {
        self.store.rows_where(&self.set_files(set, |derived_by| derived_by == key), keep)
    }

    /// Counts the commits that hold what `key` has computed for a set.
    pub fn parts(&self, of: RolloutSet, wanted: &str) -> usize {
        let is_part = |&index: &usize| matches!(&self.events[index], Event::Derive { key, .. } if key == wanted);
        self.indices(Some(of)).filter(is_part).count()
    }

    /// Reads every version of a reward or an evaluation that the run has, oldest first.
    pub fn reward_versions(&self) -> Result<Vec<RewardVersionRow>> {
        let files = self.indices(None).flat_map(|index| self.log.commits()[index].files.clone());
        self.store.rows(&self.without_lost(files.collect()))
    }
}
