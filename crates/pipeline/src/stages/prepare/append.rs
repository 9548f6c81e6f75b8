//! Lets new tasks join a run.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rollbook_core::Split;
use rollbook_ingest::TaskSettings;
use rollbook_journal::{Event, Journal};
use rollbook_store::rows::TaskRow;

use super::lengths;
use super::tasks::TaskRows;
use crate::context::Context;
use crate::curriculum::Curriculum;

const TIME_TO_SETTLE: Duration = Duration::from_secs(60);

/// Stores those of `tasks` that the run lacks. A prompt that it has keeps its split, whatever `tasks` says.
pub(super) fn append(context: &Context<'_>, journal: &mut Journal, tasks: &TaskRows) -> Result<bool> {
    let note = |line: String| context.progress.note(&format!("prepare: {line}"));
    loop {
        let stored = context.tasks(journal)?;
        let history = journal.store().task_history(&journal.prepared_files())?;
        let splits: HashMap<_, _> = history.iter().map(|task| (&task.content_hash, task.split)).collect();
        let split = |task: &TaskRow| splits.get(&task.content_hash).copied().unwrap_or(task.split);
        if let Some(TaskRow { task_id, .. }) = tasks.rows.iter().find(|task| split(task) != task.split) {
            note(format!(
                "the files would now move some tasks, such as `{task_id}`, to another split; they stay where they were"
            ));
        }
        let known: HashSet<_> = stored.iter().map(|task| &task.task_id).collect();
        let new = tasks.rows.iter().filter(|task| !known.contains(&task.task_id));
        let new = Vec::from_iter(new.map(|task| TaskRow { split: split(task), ..task.clone() }));
        if new.is_empty() {
            return Ok(false);
        }
        if let Some(path) = half_written_file(&context.settings().tasks) {
            note(format!("{} has just changed, and ends within a line; its new tasks will join later", path.display()));
            return Ok(false);
        }

        lengths::check(context, journal, &new, &[])?;
        Curriculum::new(&context.pipeline, journal, &[&stored[..], &new].concat())?
            .first_tasks(journal.trained_steps() + 1)?;
        context.environment(journal)?.check(&Vec::from_iter(tasks.rows.iter().map(TaskRow::task)))?;
        let number = 1 + journal.events().iter().filter(|event| matches!(event, Event::Append { .. })).count();
        let mut draft = Event::Append { number }.draft()?;
        draft.add_rows(&new)?;
        draft.add_rows(&Vec::from_iter(tasks.answers.iter().filter(|row| !known.contains(&row.task_id)).cloned()))?;
        if journal.commit(&draft)? {
            let trained = new.iter().filter(|task| task.split == Some(Split::Train)).count();
            let held_out = new.len() - trained;
            note(format!(
                "{trained} train and {held_out} held-out tasks joined; evaluations keep to the first tasks, to stay comparable"
            ));
            return Ok(true);
        }
    }
}

/// Half a line of CSV can read as a whole one.
pub(super) fn half_written_file(tasks: &TaskSettings) -> Option<&PathBuf> {
    [&tasks.path, &tasks.val_path, &tasks.test_path].into_iter().flatten().find(|path| {
        let age = path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
        path.extension().is_some_and(|end| end.eq_ignore_ascii_case("csv") || end.eq_ignore_ascii_case("tsv"))
            && age.is_some_and(|age| age < TIME_TO_SETTLE)
            && std::fs::read(path).is_ok_and(|bytes| !bytes.ends_with(b"\n"))
    })
}
