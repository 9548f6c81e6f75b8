//! The choice of a step's tasks. It is committed before any is sampled, so that all workers agree on it.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_journal::Drawn;
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::TaskRow;

use crate::run::Run;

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
