//! The choice of a step's tasks. It is committed before any is sampled, so that all workers agree on it.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{DrawRow, TaskRow};
use rollbook_store::{Draft, File};

use crate::event::{Event, Limits};
use crate::ledger::Ledger;
use crate::round::{Lot, Round};
use crate::run::Run;

type Drawn = Vec<(String, Option<usize>)>;

fn rows(run: &str, step: usize, tasks: &Drawn) -> impl Iterator<Item = DrawRow> {
    tasks.iter().enumerate().map(move |(group, (task_id, epoch))| DrawRow {
        run_id: run.to_owned(),
        step,
        group_id: Round::of_step(step).group_id(run, group),
        task_id: task_id.clone(),
        epoch: *epoch,
    })
}

impl Ledger {
    fn draws(&self) -> impl Iterator<Item = (usize, &String)> {
        self.events().iter().filter_map(|event| match event {
            Event::Draw { step, tasks, .. } => Some((*step, tasks)),
            _ => None,
        })
    }

    pub(crate) fn draw_draft(&self, step: usize, tasks: &Drawn, limits: Limits) -> Result<Draft> {
        let mut draft = Event::Draw { step, tasks: serde_json::to_string(tasks)?, limits }.draft(None)?;
        draft.add_rows(&Vec::from_iter(rows(self.run(), step, tasks)))?;
        Ok(draft)
    }

    /// The draws up to `last`, with those that a fork inherits. They come from the log, to open no file.
    fn draw_rows(&self, last: usize) -> Result<Vec<DrawRow>> {
        let inherited = self.parent.as_ref().zip(self.origin()).map(|(parent, origin)| {
            parent.draw_rows(origin.reused_steps.iter().copied().fold(origin.step, usize::max))
        });
        let mut all = inherited.transpose()?.unwrap_or_default();
        for (step, tasks) in self.draws().filter(|(step, _)| *step <= last) {
            all.extend(rows(self.run(), step, &serde_json::from_str(tasks)?));
        }
        Ok(all)
    }

    /// The training rollouts up to `last`, with what `key` has computed from them.
    fn history(&self, last: usize, key: &str) -> Vec<File> {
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
}

impl Run<'_> {
    /// The task of each of the step's groups, which is drawn now unless it has been.
    pub(super) fn draw(&mut self, step: usize) -> Result<Vec<String>> {
        loop {
            if let Some((_, tasks)) = self.ledger.draws().find(|(own, _)| *own == step) {
                return Ok(serde_json::from_str::<Drawn>(tasks)?.into_iter().map(|(task_id, _)| task_id).collect());
            }
            let draft = self.ledger.draw_draft(step, &self.choose(step, &self.tasks()?)?, self.settings().limits())?;
            self.ledger.commit(&draft)?;
        }
    }

    /// How many times over the training tasks have been drawn, up to `step`.
    pub(super) fn epoch(&self, step: usize) -> Result<f64> {
        let pool = self.tasks()?.iter().filter(|task| task.split == Some(Split::Train)).count();
        Ok(self.ledger.draw_rows(step)?.len() as f64 / pool as f64)
    }

    /// Runs the curriculum, which sees only training tasks and the steps that are trained. Too few rows are repeated.
    pub(super) fn choose(&self, step: usize, tasks: &[TaskRow]) -> Result<Drawn> {
        let (settings, scripts, ledger) = (self.settings(), &self.pipeline.scripts, &self.ledger);
        let pool = Vec::from_iter(tasks.iter().filter(|task| task.split == Some(Split::Train)).cloned());
        let (count, mut params) = (settings.rollout.tasks_per_step, scripts.curriculum.params.clone());
        let given = [("seed", settings.seed.to_string().into()), ("step", step.into()), ("count", count.into())];
        params.extend(given.map(|(name, value)| (name.to_owned(), value)));
        let script = Script { params, ..scripts.curriculum.clone() };

        let history = ledger.history(ledger.trained_steps(), &scripts.reward.key());
        let snapshot =
            Snapshot::for_stage(&self.store, history).with_rows(&pool)?.with_rows(&ledger.draw_rows(step - 1)?)?;
        let (drawn, known) =
            (snapshot.draws(&script, count)?, HashSet::<_>::from_iter(pool.iter().map(|task| &task.task_id)));
        match drawn.iter().find(|(task_id, _)| !known.contains(task_id)) {
            Some((task_id, _)) => refuse!("{}: it draws `{task_id}`, which is no training task", script.place),
            None if drawn.is_empty() => refuse!("{}: it draws no task for step {step}", script.place),
            None => Ok(drawn.into_iter().cycle().take(count).collect()),
        }
    }
}
