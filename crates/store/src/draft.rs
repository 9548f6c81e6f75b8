//! The outputs of one piece of work, before they are committed.

use anyhow::Result;
use arrow::array::RecordBatch;
use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use crate::encoding::encode;
use crate::file::{Bounds, File};
use crate::table::{Row, to_batch};

/// Outputs that become visible together or not at all.
#[derive(Clone)]
pub struct Draft {
    pub(crate) work: Vec<String>,
    pub(crate) event: Value,
    pub(crate) outputs: Vec<(Output, Bytes, Bounds)>,
    /// Outputs that are already in an attempt, in the parts that they were written in.
    pub(crate) parts: Vec<Vec<File>>,
    pub(crate) removes: Vec<String>,
}

#[derive(Clone)]
pub(crate) enum Output {
    Table(&'static str),
    /// A path under the run's folder of policies.
    Policy(String),
}

impl Draft {
    /// `work` and `more_work` name what this completes; a run completes each name once. `work` also
    /// names the table files, so it holds only letters, digits and `-`. `event` is kept in the
    /// marker for the caller to read back.
    pub fn new(work: String, more_work: impl IntoIterator<Item = String>, event: &impl Serialize) -> Result<Self> {
        Ok(Self {
            work: [work].into_iter().chain(more_work).collect(),
            event: serde_json::to_value(event)?,
            outputs: Vec::new(),
            parts: Vec::new(),
            removes: Vec::new(),
        })
    }

    /// Has it complete further work.
    pub fn add_work(&mut self, work: String) {
        self.work.push(work);
    }

    /// Replaces the event, for work whose outcome is known only at its end.
    pub fn set_event(&mut self, event: &impl Serialize) -> Result<()> {
        self.event = serde_json::to_value(event)?;
        Ok(())
    }

    /// Adds all the rows for one table of this draft, or of its present part.
    pub fn add_rows<R: Row>(&mut self, rows: &[R]) -> Result<()> {
        self.add_batch(R::TABLE, &to_batch(rows)?)
    }

    /// The same, for rows that have the table's Arrow schema.
    #[doc(hidden)]
    pub fn add_batch(&mut self, table: &'static str, rows: &RecordBatch) -> Result<()> {
        let is_repeat = self.outputs.iter().any(|(output, ..)| matches!(output, Output::Table(own) if *own == table));
        anyhow::ensure!(!is_repeat, "a draft has one file for the table {table}");
        if rows.num_rows() > 0 {
            self.outputs.push((Output::Table(table), encode(rows)?, Bounds::of(rows)));
        }
        Ok(())
    }

    /// Adds a file that is published as `policies/<run>/<path>`.
    pub fn add_policy_file(&mut self, path: String, bytes: Vec<u8>) {
        self.outputs.push((Output::Policy(path), bytes.into(), Bounds::default()));
    }

    /// Deletes a policy's file, once the draft is committed. Tables are append-only.
    pub fn remove_policy_file(&mut self, file: &File) {
        self.removes.extend(file.table().is_none().then(|| file.path.clone()));
    }

    /// Names come from the work and not from the attempt, so that equal runs give equal stores.
    pub(crate) fn published_path(&self, run: &str, output: &Output) -> String {
        match output {
            Output::Table(table) => match self.parts.len() {
                0 => format!("tables/{table}/{run}/{}.parquet", self.work[0]),
                part => format!("tables/{table}/{run}/{}_{part:06}.parquet", self.work[0]),
            },
            Output::Policy(path) => format!("policies/{run}/{path}"),
        }
    }
}
