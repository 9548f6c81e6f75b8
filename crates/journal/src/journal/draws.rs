//! The tasks that each step has drawn.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::Split;
use rollbook_store::rows::DrawRow;
use rollbook_store::{Draft, File};

use super::Ledger;
use crate::event::{Event, Limits};
use crate::ids::{Lot, Round};

/// Tasks by id, each with its epoch.
pub type Drawn = Vec<(String, Option<usize>)>;

/// `first` is the number of the first task's group.
pub fn new_draw_rows(run: &str, step: usize, first: usize, tasks: &Drawn) -> impl Iterator<Item = DrawRow> {
    (first..).zip(tasks).map(move |(group, (task_id, epoch))| DrawRow {
        run_id: run.to_owned(),
        step,
        group_id: Round::of_step(step).group_id(run, group),
        task_id: task_id.clone(),
        epoch: *epoch,
    })
}

impl Ledger {
    /// Each step's draw, and each of its fills.
    pub fn draws(&self) -> impl Iterator<Item = (usize, &String)> {
        self.events().iter().filter_map(|event| match event {
            Event::Draw { step, tasks, .. } | Event::Fill { step, tasks, .. } => Some((*step, tasks)),
            _ => None,
        })
    }

    /// The task of each group that the step has so far.
    pub fn drawn(&self, step: usize) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for (_, tasks) in self.draws().filter(|(own, _)| *own == step) {
            ids.extend(serde_json::from_str::<Drawn>(tasks)?.into_iter().map(|(task_id, _)| task_id));
        }
        Ok(ids)
    }

    pub fn draw_draft(&self, step: usize, tasks: &Drawn, limits: Limits, is_open: bool) -> Result<Draft> {
        let mut draft = Event::Draw { step, tasks: serde_json::to_string(tasks)?, limits, is_open }.draft(None)?;
        draft.add_rows(&Vec::from_iter(new_draw_rows(self.run(), step, 0, tasks)))?;
        Ok(draft)
    }

    /// The draws up to `last`, with those that a fork inherits. They come from the log, to open no file.
    pub fn draw_rows(&self, last: usize) -> Result<Vec<DrawRow>> {
        let inherited = self.parent.as_ref().zip(self.origin()).map(|(parent, origin)| {
            parent.draw_rows(origin.reused_steps.iter().copied().fold(origin.step, usize::max))
        });
        let mut all = inherited.transpose()?.unwrap_or_default();
        let mut groups = HashMap::<_, usize>::new();
        for (step, tasks) in self.draws().filter(|(step, _)| *step <= last) {
            let tasks: Drawn = serde_json::from_str(tasks)?;
            let earlier = groups.entry(step).or_default();
            all.extend(new_draw_rows(self.run(), step, *earlier, &tasks));
            *earlier += tasks.len();
        }
        Ok(all)
    }

    /// The training rollouts up to `last`, with what `key` has computed from them.
    pub fn history(&self, last: usize, key: &str) -> Vec<File> {
        let is_past = |lot| matches!(lot, Lot::Round(round) if round.split == Split::Train && round.point.step <= last);
        let mut files = self.files(|event| match event {
            Event::Derive { lot, key: own, .. } => own == key && is_past(*lot),
            _ => event.lot().is_some_and(is_past),
        });
        files.retain(|file| file.table() != Some("reward_versions"));
        let definitions = self.files(|event| matches!(event, Event::Derive { key: own, .. } if own == key));
        files.extend(definitions.into_iter().filter(|file| file.table() == Some("reward_versions")));
        let parent = self.parent.as_ref().zip(self.origin());
        files.extend(parent.into_iter().flat_map(|(parent, origin)| parent.history(origin.step.min(last), key)));
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files
    }

    /// Whether the step is open, and every group that it has drawn is stored.
    pub fn awaits_fill(&self, step: usize) -> Result<bool> {
        Ok(self.is_unfilled(step) && self.groups(Round::of_step(step)).0.len() >= self.drawn(step)?.len())
    }
}
