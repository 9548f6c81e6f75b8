//! Which tasks an RL step gets, as the curriculum's SQL chooses them.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_journal::{DrawnTasks, Journal};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::TaskRow;

use crate::file::Pipeline;

/// The tasks of a run that can be drawn, and the query that draws them.
pub(crate) struct Curriculum<'a> {
    pipeline: &'a Pipeline,
    journal: &'a Journal,
    pool: Vec<TaskRow>,
}

impl<'a> Curriculum<'a> {
    /// Keeps those of `tasks` that are for training, have not been dropped, and meet `curriculum.only`.
    pub(crate) fn new(pipeline: &'a Pipeline, journal: &'a Journal, tasks: &[TaskRow]) -> Result<Self> {
        let dropped = journal.dropped_tasks();
        let is_in_pool = |task: &&TaskRow| task.split == Some(Split::Train) && !dropped.contains(&task.task_id);
        let mut pool = Vec::from_iter(tasks.iter().filter(is_in_pool).cloned());
        if let Some(condition) = &pipeline.settings.curriculum.only {
            let script = Script::new("curriculum.only", &format!("select task_id from tasks where {condition}"));
            let snapshot = Snapshot::for_stage(journal.store(), Vec::new()).with_rows(&pool)?;
            let kept: HashSet<_> =
                snapshot.query(&script)?.read()?.into_iter().map(|(task_id,): (String,)| task_id).collect();
            pool.retain(|task| kept.contains(&task.task_id));
            if pool.is_empty() {
                refuse!("curriculum.only: no training task meets it");
            }
        }
        Ok(Self { pipeline, journal, pool })
    }

    /// Says how many times over the tasks have been drawn, up to `step`.
    pub(crate) fn epoch(&self, step: usize) -> Result<f64> {
        Ok(self.journal.draw_rows(step)?.len() as f64 / self.pool.len() as f64)
    }

    /// Chooses a step's first tasks. If the query gives too few, they are repeated.
    pub(crate) fn first_tasks(&self, step: usize) -> Result<DrawnTasks> {
        let count = self.pipeline.settings.rollout.tasks_per_step;
        Ok(self.query(step, count, step - 1)?.into_iter().cycle().take(count).collect())
    }

    /// Chooses `count` more tasks for a step that has `drawn`, and as far as possible other ones. The query sees
    /// every draw so far, and is asked for enough rows that it may ignore them and start as it did before.
    pub(crate) fn further_tasks(&self, step: usize, drawn: &[String], count: usize) -> Result<DrawnTasks> {
        let mut offered = self.query(step, drawn.len() + count, usize::MAX)?;
        let drawn: HashSet<_> = drawn.iter().collect();
        offered.sort_by_key(|(task_id, _)| drawn.contains(task_id));
        Ok(offered.into_iter().cycle().take(count).collect())
    }

    /// The query sees only the pool, the steps that are trained, and the draws up to the step `last_draw`.
    fn query(&self, step: usize, count: usize, last_draw: usize) -> Result<DrawnTasks> {
        let Self { pipeline, journal, pool } = self;
        let mut script = pipeline.scripts.curriculum.clone();
        script.params.insert("seed".to_owned(), pipeline.settings.seed.to_string().into());
        script.params.insert("step".to_owned(), step.into());
        script.params.insert("count".to_owned(), count.into());

        let history = journal.history(journal.trained_steps(), &pipeline.scripts.reward.key());
        let snapshot =
            Snapshot::for_stage(journal.store(), history).with_rows(pool)?.with_rows(&journal.draw_rows(last_draw)?)?;
        let drawn = snapshot.draws(&script, count)?;
        let known: HashSet<_> = pool.iter().map(|task| &task.task_id).collect();
        match drawn.iter().find(|(task_id, _)| !known.contains(task_id)) {
            Some((task_id, _)) => refuse!("{}: it draws `{task_id}`, which is no training task", script.place),
            None if drawn.is_empty() => refuse!("{}: it draws no task for step {step}", script.place),
            None => Ok(drawn),
        }
    }
}
