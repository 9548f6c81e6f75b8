//! The part of `prepare` that lets new tasks join a run.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_journal::Event;
use rollbook_store::rows::{AnswerRow, TaskRow};

use crate::run::Run;

const TIME_TO_SETTLE: Duration = Duration::from_secs(60);

/// The first of `old` that `new` lacks or has changed, and which of the two.
pub(super) fn first_change(old: &[TaskRow], new: &[TaskRow]) -> Option<String> {
    let new: HashMap<_, _> = new.iter().map(|task| (&task.task_id, task)).collect();
    old.iter().find_map(|then| match new.get(&then.task_id) {
        None => Some(format!("the task `{}` is gone", then.task_id)),
        Some(&now) => (TaskRow { run_id: then.run_id.clone(), split: then.split, ..now.clone() } != *then)
            .then(|| format!("the task `{}` is not as it was", then.task_id)),
    })
}

impl Run<'_> {
    /// Half a line of CSV can read as a whole one, and a task that has joined cannot be corrected.
    fn half_written_file(&self) -> Option<&PathBuf> {
        let tasks = &self.settings().tasks;
        [&tasks.path, &tasks.val_path, &tasks.test_path].into_iter().flatten().find(|path| {
            let age = path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
            path.extension().is_some_and(|end| end.eq_ignore_ascii_case("csv") || end.eq_ignore_ascii_case("tsv"))
                && age.is_some_and(|age| age < TIME_TO_SETTLE)
                && std::fs::read(path).is_ok_and(|bytes| !bytes.ends_with(b"\n"))
        })
    }

    /// Stores those of `tasks` that the run lacks. A prompt that it has keeps its split, whatever `tasks` says.
    pub(super) fn append(&mut self, tasks: &[TaskRow], answers: &[AnswerRow]) -> Result<bool> {
        loop {
            let stored = self.tasks()?;
            if let Some(change) = first_change(&stored, tasks) {
                refuse!(
                    "the tasks or their prompts changed since the run `{}` began: {change}. Tasks can only be added; \
                     change it back, or start a new run with `--set name=...`",
                    self.pipeline.name
                );
            }
            let splits: HashMap<_, _> = stored.iter().map(|task| (&task.content_hash, task.split)).collect();
            let split = |task: &TaskRow| splits.get(&task.content_hash).copied().unwrap_or(task.split);
            if let Some(task) = tasks.iter().find(|task| split(task) != task.split) {
                self.progress.note(&format!(
                    "prepare: the files would now move some tasks, such as `{}`, to another split; they stay where they were",
                    task.task_id
                ));
            }
            let known: std::collections::HashSet<_> = stored.iter().map(|task| &task.task_id).collect();
            let new = tasks.iter().filter(|task| !known.contains(&task.task_id));
            let new = Vec::from_iter(new.map(|task| TaskRow { split: split(task), ..task.clone() }));
            if new.is_empty() {
                return Ok(false);
            }
            if let Some(path) = self.half_written_file() {
                self.progress.note(&format!(
                    "prepare: {} has just changed, and ends within a line; its new tasks will join later",
                    path.display()
                ));
                return Ok(false);
            }
            self.check_lengths(&new, &[])?;
            self.choose(self.ledger.trained_steps() + 1, &[&stored[..], &new].concat())?;
            self.environment()?.check(&Vec::from_iter(tasks.iter().map(TaskRow::task)))?;
            let number = 1 + self.ledger.events().iter().filter(|event| matches!(event, Event::Append { .. })).count();
            let mut draft = Event::Append { number }.draft(None)?;
            draft.add_rows(&new)?;
            draft.add_rows(&Vec::from_iter(answers.iter().filter(|row| !known.contains(&row.task_id)).cloned()))?;
            if self.ledger.commit(&draft)? {
                let trained = new.iter().filter(|task| task.split == Some(Split::Train)).count();
                self.progress.note(&format!(
                    "prepare: {trained} train and {} held-out tasks joined; evaluations keep to the first tasks, to stay comparable",
                    new.len() - trained
                ));
                return Ok(true);
            }
        }
    }
}
