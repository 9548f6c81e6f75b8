//! The training tasks that have been dropped or corrected.

use std::collections::BTreeSet;

use super::Journal;
use crate::event::Event;
use crate::ids::RolloutSet;

impl Journal {
    pub fn dropped_tasks(&self) -> BTreeSet<&String> {
        let mut all = BTreeSet::new();
        for event in &self.events {
            if let Event::Revise { dropped, restored, .. } = event {
                all.extend(dropped);
                restored.iter().for_each(|task_id| _ = all.remove(task_id));
            }
        }
        all
    }

    /// Counts how often the tasks have been revised.
    pub fn revisions(&self) -> usize {
        self.events.iter().filter(|event| matches!(event, Event::Revise { .. })).count()
    }

    /// Gives the tasks that were dropped or corrected after `step` was drawn and before it was trained.
    pub fn withdrawn_tasks(&self, step: usize) -> BTreeSet<&String> {
        let at_draw = if self.reused_steps(step).is_empty() { self.revisions_at_draw(step) } else { Some(0) };
        let Some(at_draw) = at_draw else { return BTreeSet::new() };
        let meanwhile = at_draw + 1..=self.revisions_at_training(step);
        let changed = self.events.iter().filter_map(|event| match event {
            Event::Revise { number, dropped, corrected, .. } if meanwhile.contains(number) => {
                Some(dropped.iter().chain(corrected))
            }
            _ => None,
        });
        changed.flatten().collect()
    }

    /// Whether no task has been changed since `step` was drawn.
    pub fn is_drawn_from_present_tasks(&self, step: usize) -> bool {
        self.revisions_at_draw(step).is_none_or(|then| then == self.revisions())
    }

    /// A step that has been trained keeps the tasks as they were then, so that a reward's version decides its scores.
    pub(super) fn sees_correction(&self, set: RolloutSet, index: usize) -> bool {
        let Event::Revise { number, .. } = self.events[index] else { return false };
        set.training_step().is_some_and(|step| number <= self.revisions_at_training(step))
    }

    fn revisions_at_draw(&self, step: usize) -> Option<usize> {
        self.events.iter().rev().find_map(|event| match *event {
            Event::Draw { step: drawn, revisions, .. } if drawn == step => Some(revisions),
            _ => None,
        })
    }

    /// A step that is still waiting will know every revision.
    fn revisions_at_training(&self, step: usize) -> usize {
        let known = self.events.iter().rev().find_map(|event| match *event {
            Event::Train { step: trained, revisions, .. } if trained == step => Some(revisions),
            _ => None,
        });
        known.unwrap_or(usize::MAX)
    }
}
