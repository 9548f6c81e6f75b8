//! Tasks as their corrections have left them. Tables are append-only, so a corrected task keeps its first row too.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::Split;

use crate::rows::{AnswerRow, CorrectionRow, TaskRow};
use crate::{File, Store};

impl CorrectionRow {
    /// Only training tasks can be corrected.
    fn task(self) -> TaskRow {
        let Self { run_id, task_id, family, system, prompt, input, expected, content_hash, .. } = self;
        TaskRow { run_id, task_id, split: Some(Split::Train), family, system, prompt, input, expected, content_hash }
    }
}

/// In each of these, `files` are those of one run.
#[doc(hidden)]
impl Store {
    pub fn tasks(&self, files: &[File]) -> Result<Vec<TaskRow>> {
        let mut latest = self.latest_corrections(files)?;
        let corrected = |task: TaskRow| latest.remove(&task.task_id).map_or(task, CorrectionRow::task);
        Ok(self.rows(files)?.into_iter().map(corrected).collect())
    }

    /// Gives every task in every form that it has had.
    pub fn task_history(&self, files: &[File]) -> Result<Vec<TaskRow>> {
        Ok(self.rows(files)?.into_iter().chain(self.rows(files)?.into_iter().map(CorrectionRow::task)).collect())
    }

    pub fn answers(&self, files: &[File]) -> Result<Vec<AnswerRow>> {
        let latest = self.latest_corrections(files)?;
        let mut answers = self.rows_where(files, |row: &AnswerRow| !latest.contains_key(&row.task_id))?;
        answers.extend(latest.into_values().filter_map(|CorrectionRow { run_id, task_id, answer_columns, .. }| {
            Some(AnswerRow { run_id, task_id, columns: answer_columns? })
        }));
        Ok(answers)
    }

    fn latest_corrections(&self, files: &[File]) -> Result<HashMap<String, CorrectionRow>> {
        let mut corrections: Vec<CorrectionRow> = self.rows(files)?;
        corrections.sort_by_key(|row| row.number);
        Ok(corrections.into_iter().map(|row| (row.task_id.clone(), row)).collect())
    }
}
