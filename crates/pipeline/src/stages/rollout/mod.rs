//! `rollout`: draws the tasks of one RL step, and samples a group of rollouts for each.

mod fill;

use std::collections::HashMap;

use anyhow::{Context as _, Result};
use rollbook_journal::{Journal, Limits, Round};

use crate::context::Context;
use crate::curriculum::Curriculum;
use crate::learner::LazyLearner;
use crate::worker::{Plan, Worker};

/// Works on the first step that lacks rollouts, and is at most `max_steps_ahead` of the trainer.
pub(crate) fn rollout(
    context: &Context<'_>,
    journal: &mut Journal,
    learner: &mut LazyLearner,
    worker: &mut Worker,
    max_steps_ahead: usize,
) -> Result<bool> {
    let limits = Limits { max_steps_off_policy: max_steps_ahead, ..context.settings().limits() };
    for step in journal.open_steps(limits) {
        let mut has_worked = false;
        loop {
            let task_ids = draw_tasks(context, journal, step)?;
            let plan = plan(context, journal, step, &task_ids)?;
            has_worked |= worker.sample(context, journal, learner, &plan)?;
            let has_grown = journal.drawn(step)?.len() > task_ids.len();
            if context.stop.is_due() || !(has_grown || fill::fill(context, journal, step)?) {
                break;
            }
            has_worked = true;
        }
        if has_worked {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives the task of each group that the step has so far. The choice is committed first, so that all workers agree on it.
fn draw_tasks(context: &Context<'_>, journal: &mut Journal, step: usize) -> Result<Vec<String>> {
    let settings = context.settings();
    while journal.drawn(step)?.is_empty() {
        let tasks = Curriculum::new(&context.pipeline, journal, &context.tasks(journal)?)?.first_tasks(step)?;
        let is_open = settings.rollout.fullness().is_some();
        journal.commit(&journal.draw_draft(step, &tasks, settings.limits(), is_open)?)?;
    }
    journal.drawn(step)
}

fn plan(context: &Context<'_>, journal: &Journal, step: usize, task_ids: &[String]) -> Result<Plan> {
    let tasks = context.tasks(journal)?;
    let tasks: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
    let task = |id| tasks.get(id).map(|row| row.task()).with_context(|| format!("the task `{id}` is not stored"));
    let settings = &context.settings().rollout;
    Ok(Plan {
        round: Round::of_step(step),
        policy: journal.latest_policy(),
        tasks: task_ids.iter().map(task).collect::<Result<_>>()?,
        group_size: settings.group_size,
        sampling: settings.sampling(),
    })
}
