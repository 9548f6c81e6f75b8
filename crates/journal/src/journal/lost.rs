//! Working on without table files that have been lost or damaged.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use rollbook_core::Damaged;
use rollbook_store::File;

use super::Journal;
use crate::event::Event;
use crate::ids::RolloutSet;

/// What this process has found to be unreadable. None of it is stored, since a file can be restored.
#[derive(Default)]
pub(super) struct Lost {
    files: BTreeMap<String, Damaged>,
    sets: HashSet<RolloutSet>,
    /// All the files of those sets. With only some of them, a rollout would seem to have no reward or no calls.
    left_out: HashSet<String>,
}

fn set_of(event: &Event, file: &File) -> Option<RolloutSet> {
    let is_of_set = matches!(
        file.table(),
        Some("rollouts" | "messages" | "tool_calls" | "turns" | "routes" | "rewards" | "advantages" | "verdicts")
    );
    if let Event::Derive { set, .. } = event { Some(*set) } else { event.set() }.filter(|_| is_of_set)
}

impl Journal {
    /// Does `work`. If that meets damage, it finds every unreadable file, and does `work` again knowing them.
    pub fn despite_losses<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        match work(self) {
            Err(error) if error.is::<Damaged>() && self.find_lost()? => work(self),
            outcome => outcome,
        }
    }

    /// Reads every table file of the run and its ancestors, and says whether it found new losses.
    pub fn find_lost(&mut self) -> Result<bool> {
        let known = self.lost.files.len();
        let commits = self.events.iter().zip(self.log.commits());
        let files =
            commits.flat_map(|(event, commit)| commit.files.iter().map(move |file| (set_of(event, file), file)));
        for (set, file) in files.clone().filter(|(_, file)| file.table().is_some()) {
            if let Err(error) = self.store.read(file) {
                self.lost.files.insert(file.path.clone(), error.downcast()?);
                self.lost.sets.extend(set);
            }
        }
        let of_lost_sets = files.filter(|(set, _)| set.is_some_and(|set| self.lost.sets.contains(&set)));
        self.lost.left_out =
            of_lost_sets.map(|(_, file)| file.path.clone()).chain(self.lost.files.keys().cloned()).collect();
        let has_parent_lost = self.parent.as_mut().map_or(Ok(false), |parent| parent.find_lost())?;
        Ok(has_parent_lost || self.lost.files.len() > known)
    }

    pub fn losses(&self) -> impl ExactSizeIterator<Item = &Damaged> {
        self.lost.files.values()
    }

    pub fn is_lost(&self, set: RolloutSet) -> bool {
        self.lost.sets.contains(&set)
    }

    /// This is for those who look back over a run, and can do without a part of it.
    pub fn without_lost(&self, mut files: Vec<File>) -> Vec<File> {
        files.retain(|file| !self.lost.left_out.contains(&file.path));
        files
    }
}
