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

    /// Gives the tasks that were dropped or corrected after `step` was drawn and before it was trained.
    pub fn withdrawn_tasks(&self, step: usize) -> BTreeSet<&String> {
        let is_draw = |event: &&Event| matches!(event, Event::Draw { step: drawn, .. } if *drawn == step);
        let is_reused = !self.reused_steps(step).is_empty();
        let waiting = self.events[..self.training_index(step)].iter().skip_while(|event| !is_reused && !is_draw(event));
        let changed = waiting.filter_map(|event| match event {
            Event::Revise { dropped, corrected, .. } => Some(dropped.iter().chain(corrected)),
            _ => None,
        });
        changed.flatten().collect()
    }

    /// Whether no task has been changed since `step` was drawn.
    pub fn is_drawn_from_present_tasks(&self, step: usize) -> bool {
        let mut since =
            self.events.iter().skip_while(|event| !matches!(event, Event::Draw { step: drawn, .. } if *drawn == step));
        !since.any(|event| matches!(event, Event::Revise { .. }))
    }

    /// A step that has been trained keeps the tasks as they were then, so that a reward's version decides its scores.
    pub(super) fn sees_correction(&self, set: RolloutSet, index: usize) -> bool {
        set.training_step().is_some_and(|step| index < self.training_index(step))
    }

    /// Gives the index of the event that trains `step`, or else the number of events.
    fn training_index(&self, step: usize) -> usize {
        let trains = |event: &Event| matches!(event, Event::Train { step: trained, .. } if *trained == step);
        self.events.iter().rposition(trains).unwrap_or(self.events.len())
    }
}
