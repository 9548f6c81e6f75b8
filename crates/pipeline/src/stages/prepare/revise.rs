//! Lets training tasks be dropped and corrected. Held-out tasks cannot be, since every policy has been compared on them.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use rollbook_core::{Record, Split, refuse};
use rollbook_journal::{Event, Journal, NeedsFork, describe_revision};
use rollbook_store::rows::{CorrectionRow, TaskRow};
use serde_json::{Value, json};

use super::append::half_written_file;
use super::lengths;
use super::tasks::{TaskRows, first_change, is_same};
use crate::context::Context;
use crate::curriculum::Curriculum;

/// Brings the run's training tasks in line with `tasks`, apart from new ones.
pub(super) fn revise(context: &Context<'_>, journal: &mut Journal, tasks: &TaskRows) -> Result<bool> {
    let in_files: HashMap<_, _> = tasks.rows.iter().map(|task| (&task.task_id, task)).collect();
    loop {
        let stored = context.tasks(journal)?;
        let (training, held_out): (Vec<_>, Vec<_>) = stored.iter().partition(|task| task.split == Some(Split::Train));
        if let Some(change) = first_change(held_out.iter().copied(), &tasks.rows) {
            let change = format!(
                "the held-out tasks or their prompts changed since the run `{}` began: {change}",
                journal.run()
            );
            return Err(NeedsFork { change, voids_policies: false }.into());
        }

        let dropped_before = journal.dropped_tasks();
        let ids_where = |was_dropped: bool| {
            let is_picked =
                |id: &&String| dropped_before.contains(id) == was_dropped && in_files.contains_key(id) == was_dropped;
            Vec::from_iter(training.iter().map(|task| &task.task_id).filter(is_picked).cloned())
        };
        let dropped = ids_where(false);
        let restored = ids_where(true);
        let pairs = training.iter().filter_map(|&then| Some((then, *in_files.get(&then.task_id)?)));
        let changed = Vec::from_iter(pairs.filter(|(then, now)| !is_same(then, now)));
        if dropped.is_empty() && restored.is_empty() && changed.is_empty() {
            return Ok(false);
        }
        if let Some(path) = half_written_file(&context.settings().tasks) {
            let path = path.display();
            refuse!(
                "{path} has just changed, and ends within a line; if it is whole, end it with a line break, or wait a minute"
            );
        }
        check(context, journal, tasks, &held_out, &Vec::from_iter(changed.iter().map(|&(_, now)| now.clone())))?;

        let number = journal.revisions() + 1;
        let corrected = Vec::from_iter(changed.iter().map(|(then, _)| then.task_id.clone()));
        let note = format!("prepare: {}", describe_revision(&dropped, &restored, &corrected));
        let mut draft = Event::Revise { number, dropped, restored, corrected }.draft()?;
        let answers: HashMap<_, _> = tasks.answers.iter().map(|row| (&row.task_id, &row.columns)).collect();
        let rows = changed.into_iter().map(|(then, now)| {
            let TaskRow { run_id, task_id, family, system, prompt, input, expected, content_hash, .. } = now.clone();
            let answer_columns = answers.get(&task_id).map(|&columns| columns.clone());
            let after_step = journal.trained_steps();
            let was = earlier_values(then, now).to_string();
            CorrectionRow {
                run_id,
                task_id,
                number,
                after_step,
                family,
                system,
                prompt,
                input,
                expected,
                content_hash,
                answer_columns,
                was,
            }
        });
        draft.add_rows(&Vec::from_iter(rows))?;
        if journal.commit(&draft)? {
            context.progress.note(&note);
            return Ok(true);
        }
    }
}

/// Holds corrected tasks to all that new ones are held to.
fn check(
    context: &Context<'_>,
    journal: &Journal,
    tasks: &TaskRows,
    held_out: &[&TaskRow],
    corrected: &[TaskRow],
) -> Result<()> {
    let held_out: HashSet<_> = held_out.iter().map(|task| &task.content_hash).collect();
    if let Some(task) = corrected.iter().find(|task| held_out.contains(&task.content_hash)) {
        refuse!("the training task `{}` now has the prompt of a held-out one", task.task_id);
    }
    lengths::check(context, journal, corrected, &[])?;
    Curriculum::new(&context.pipeline, journal, &tasks.rows)?;
    context.environment(journal)?.check(&Vec::from_iter(tasks.rows.iter().map(TaskRow::task))).map(drop)
}

fn earlier_values(then: &TaskRow, now: &TaskRow) -> Value {
    let now = json!(TaskRow { split: then.split, content_hash: then.content_hash.clone(), ..now.clone() });
    let mut then: Record = serde_json::from_value(json!(then)).unwrap_or_default();
    then.retain(|column, value| now[column] != *value);
    then.into()
}
