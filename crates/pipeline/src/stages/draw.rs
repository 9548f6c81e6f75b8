//! The choice of a step's tasks. It is committed before any is sampled, so that all workers agree on it.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{DrawRow, TaskRow};
use rollbook_store::{Draft, File};

use crate::event::{Event, Limits};
use crate::ledger::Ledger;
use crate::round::{Lot, Round};
use crate::run::Run;

/// Tasks by id, each with its epoch.
pub(super) type Drawn = Vec<(String, Option<usize>)>;

/// `first` is the number of the first task's group.
pub(super) fn rows(run: &str, step: usize, first: usize, tasks: &Drawn) -> impl Iterator<Item = DrawRow> {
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
    pub(super) fn draws(&self) -> impl Iterator<Item = (usize, &String)> {
        self.events().iter().filter_map(|event| match event {
            Event::Draw { step, tasks, .. } | Event::Fill { step, tasks, .. } => Some((*step, tasks)),
            _ => None,
        })
    }

    /// The task of each group that the step has so far.
    pub(super) fn drawn(&self, step: usize) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for (_, tasks) in self.draws().filter(|(own, _)| *own == step) {
            ids.extend(serde_json::from_str::<Drawn>(tasks)?.into_iter().map(|(task_id, _)| task_id));
        }
        Ok(ids)
    }

    pub(crate) fn draw_draft(&self, step: usize, tasks: &Drawn, limits: Limits, is_open: bool) -> Result<Draft> {
        let mut draft = Event::Draw { step, tasks: serde_json::to_string(tasks)?, limits, is_open }.draft(None)?;
        draft.add_rows(&Vec::from_iter(rows(self.run(), step, 0, tasks)))?;
        Ok(draft)
    }

    /// The draws up to `last`, with those that a fork inherits. They come from the log, to open no file.
    fn draw_rows(&self, last: usize) -> Result<Vec<DrawRow>> {
        let inherited = self.parent.as_ref().zip(self.origin()).map(|(parent, origin)| {
            parent.draw_rows(origin.reused_steps.iter().copied().fold(origin.step, usize::max))
        });
        let mut all = inherited.transpose()?.unwrap_or_default();
        let mut groups = HashMap::<_, usize>::new();
        for (step, tasks) in self.draws().filter(|(step, _)| *step <= last) {
            let tasks: Drawn = serde_json::from_str(tasks)?;
            let earlier = groups.entry(step).or_default();
            all.extend(rows(self.run(), step, *earlier, &tasks));
            *earlier += tasks.len();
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
            let drawn = self.ledger.drawn(step)?;
            if !drawn.is_empty() {
                return Ok(drawn);
            }
            let is_open = self.settings().rollout.fullness().is_some();
            let draft =
                self.ledger.draw_draft(step, &self.choose(step, &self.tasks()?)?, self.settings().limits(), is_open)?;
            self.ledger.commit(&draft)?;
        }
    }

    /// The tasks that can be drawn.
    fn pool(&self, tasks: &[TaskRow]) -> Result<Vec<TaskRow>> {
        let mut pool = Vec::from_iter(tasks.iter().filter(|task| task.split == Some(Split::Train)).cloned());
        if let Some(condition) = &self.settings().curriculum.only {
            let script = Script::new("curriculum.only", &format!("select task_id from tasks where {condition}"));
            let kept =
                Snapshot::for_stage(&self.store, Vec::new()).with_rows(&pool)?.query(&script)?.read::<(String,)>()?;
            let kept: HashSet<_> = kept.into_iter().map(|(task_id,)| task_id).collect();
            pool.retain(|task| kept.contains(&task.task_id));
            if pool.is_empty() {
                refuse!("curriculum.only: no training task meets it");
            }
        }
        Ok(pool)
    }

    /// How many times over the training tasks have been drawn, up to `step`.
    pub(super) fn epoch(&self, step: usize) -> Result<f64> {
        let pool = self.pool(&self.tasks()?)?.len();
        Ok(self.ledger.draw_rows(step)?.len() as f64 / pool as f64)
    }

    /// The step's first tasks. Too few rows of the curriculum are repeated.
    pub(super) fn choose(&self, step: usize, tasks: &[TaskRow]) -> Result<Drawn> {
        let count = self.settings().rollout.tasks_per_step;
        Ok(self.run_curriculum(step, tasks, count, step - 1)?.into_iter().cycle().take(count).collect())
    }

    /// `count` more tasks for a step that has `drawn`, and as far as possible other ones. The curriculum sees every
    /// draw so far, and is asked for enough rows that it may ignore them and start as it did before.
    pub(super) fn choose_more(&self, step: usize, drawn: &[String], count: usize) -> Result<Drawn> {
        let mut offered = self.run_curriculum(step, &self.tasks()?, drawn.len() + count, usize::MAX)?;
        let drawn: HashSet<_> = drawn.iter().collect();
        offered.sort_by_key(|(task_id, _)| drawn.contains(task_id));
        Ok(offered.into_iter().cycle().take(count).collect())
    }

    /// The curriculum sees only training tasks, the steps that are trained, and the draws up to `last_draw`.
    fn run_curriculum(&self, step: usize, tasks: &[TaskRow], count: usize, last_draw: usize) -> Result<Drawn> {
        let (settings, scripts, ledger) = (self.settings(), &self.pipeline.scripts, &self.ledger);
        let pool = self.pool(tasks)?;
        let mut params = scripts.curriculum.params.clone();
        let given = [("seed", settings.seed.to_string().into()), ("step", step.into()), ("count", count.into())];
        params.extend(given.map(|(name, value)| (name.to_owned(), value)));
        let script = Script { params, ..scripts.curriculum.clone() };

        let history = ledger.history(ledger.trained_steps(), &scripts.reward.key());
        let snapshot =
            Snapshot::for_stage(&self.store, history).with_rows(&pool)?.with_rows(&ledger.draw_rows(last_draw)?)?;
        let (drawn, known) =
            (snapshot.draws(&script, count)?, HashSet::<_>::from_iter(pool.iter().map(|task| &task.task_id)));
        match drawn.iter().find(|(task_id, _)| !known.contains(task_id)) {
            Some((task_id, _)) => refuse!("{}: it draws `{task_id}`, which is no training task", script.place),
            None if drawn.is_empty() => refuse!("{}: it draws no task for step {step}", script.place),
            None => Ok(drawn),
        }
    }
}
