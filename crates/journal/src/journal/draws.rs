//! The tasks that each step has drawn.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_store::rows::DrawRow;
use rollbook_store::{Draft, File};

use super::Journal;
use crate::event::{Event, Limits};
use crate::ids::{RolloutSet, Round};

/// Tasks by id, each with its epoch.
pub type DrawnTasks = Vec<(String, Option<usize>)>;

/// `first` is the number of the first task's group.
fn new_draw_rows(run: &str, step: usize, first: usize, tasks: &DrawnTasks) -> impl Iterator<Item = DrawRow> {
    (first..).zip(tasks).map(move |(group, (task_id, epoch))| DrawRow {
        run_id: run.to_owned(),
        step,
        group_id: Round::of_step(step).group_id(run, group),
        task_id: task_id.clone(),
        epoch: *epoch,
    })
}

impl Journal {
    /// Gives each step's draw, and each of its fills.
    fn draws(&self) -> impl Iterator<Item = (usize, &String)> {
        self.events().iter().filter_map(|event| match event {
            Event::Draw { step, tasks, .. } | Event::Fill { step, tasks, .. } => Some((*step, tasks)),
            _ => None,
        })
    }

    /// Gives the task of each group that the step has so far.
    pub fn drawn(&self, step: usize) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for (_, tasks) in self.draws().filter(|(drawn_for, _)| *drawn_for == step) {
            ids.extend(serde_json::from_str::<DrawnTasks>(tasks)?.into_iter().map(|(task_id, _)| task_id));
        }
        Ok(ids)
    }

    pub fn draw_draft(&self, step: usize, tasks: &DrawnTasks, limits: Limits, is_open: bool) -> Result<Draft> {
        let revisions = self.revisions();
        let mut draft =
            Event::Draw { step, tasks: serde_json::to_string(tasks)?, limits, revisions, is_open }.draft()?;
        draft.add_rows(&Vec::from_iter(new_draw_rows(self.run(), step, 0, tasks)))?;
        Ok(draft)
    }

    /// Lists the draws up to `last`, with those that a fork inherits. They come from the log, to open no file.
    pub fn draw_rows(&self, last: usize) -> Result<Vec<DrawRow>> {
        let inherited = self.parent.as_ref().zip(self.origin()).map(|(parent, origin)| {
            parent.draw_rows(origin.reused_steps.iter().copied().fold(origin.step, usize::max))
        });
        let mut all = inherited.transpose()?.unwrap_or_default();
        let mut groups = HashMap::<_, usize>::new();
        for (step, tasks) in self.draws().filter(|(step, _)| *step <= last) {
            let tasks: DrawnTasks = serde_json::from_str(tasks)?;
            let earlier = groups.entry(step).or_default();
            all.extend(new_draw_rows(self.run(), step, *earlier, &tasks));
            *earlier += tasks.len();
        }
        Ok(all)
    }

    /// Gives the training rollouts up to `last`, with what `key` has computed from them.
    pub fn history(&self, last: usize, key: &str) -> Vec<File> {
        let is_past = |set: RolloutSet| set.training_step().is_some_and(|step| step <= last);
        let mut files = self.files(|event| match event {
            Event::Derive { set, key: derived_by, .. } => derived_by == key && is_past(*set),
            _ => event.set().is_some_and(is_past),
        });
        files.retain(|file| file.table() != Some("reward_versions"));
        let definitions =
            self.files(|event| matches!(event, Event::Derive { key: derived_by, .. } if derived_by == key));
        files.extend(definitions.into_iter().filter(|file| file.table() == Some("reward_versions")));
        let parent = self.parent.as_ref().zip(self.origin());
        files.extend(parent.into_iter().flat_map(|(parent, origin)| parent.history(origin.step.min(last), key)));
        files.sort_by(|a, b| a.path.cmp(&b.path));
        self.without_lost(files)
    }

    /// Whether the step is open, and every group that it has drawn is stored.
    pub fn awaits_fill(&self, step: usize) -> Result<bool> {
        Ok(self.unfilled_steps.contains(&step)
            && self.stored_groups(Round::of_step(step)).len() >= self.drawn(step)?.len())
    }

    /// Counts the commits that have drawn tasks for the step.
    pub fn draw_count(&self, step: usize) -> usize {
        self.draws().filter(|(drawn_for, _)| *drawn_for == step).count()
    }

    /// Makes the fill that adds `tasks` to a step from the group `first` on. With no task, it closes the step.
    pub fn fill_draft(&self, step: usize, number: usize, first: usize, tasks: &DrawnTasks) -> Result<Draft> {
        let mut draft =
            Event::Fill { step, number, tasks: serde_json::to_string(tasks)?, is_open: !tasks.is_empty() }.draft()?;
        draft.add_rows(&Vec::from_iter(new_draw_rows(self.run(), step, first, tasks)))?;
        Ok(draft)
    }
}
