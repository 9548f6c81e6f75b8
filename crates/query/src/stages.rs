//! Runs a stage's script, and holds its result to that stage's contract.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use arrow::compute::concat_batches;
use rollbook_core::refuse;

use crate::result::Columns;
use crate::script::Script;
use crate::snapshot::Snapshot;

impl Snapshot {
    /// The rollouts that the script names in its column `rollout_id`.
    pub fn selection(&self, script: &Script) -> Result<BTreeSet<String>> {
        self.run(script, |result| Ok(result.texts("rollout_id")?.into_iter().flatten().collect()))
    }

    /// The first `count` rows of a curriculum, as tasks and their epochs.
    pub fn draws(&self, script: &Script, count: usize) -> Result<Vec<(String, Option<usize>)>> {
        self.run(script, |result| {
            let rows = result.texts("task_id")?.into_iter().zip(result.whole_numbers("epoch")?);
            Ok(rows.filter_map(|(task_id, epoch)| Some((task_id?, epoch))).take(count).collect())
        })
    }

    /// Why each rollout that the script leaves out is left out. One that it gives no row for is `filtered`.
    pub fn exclusions(&self, script: &Script) -> Result<HashMap<String, String>> {
        self.run(script, |result| {
            let reasons = result.texts("excluded_reason")?;
            let members = self.members()?;
            let matched = members.match_rows(result, &[])?;
            let excluded = (0..members.count()).filter_map(|place| {
                let reason = matched.of(place).first().map_or(Some("filtered".to_owned()), |&row| reasons[row].clone());
                Some((members.ids.value(place).to_owned(), reason?))
            });
            Ok(excluded.collect())
        })
    }

    /// The numeric columns of the script's one row, by name, leaving out those that have no value.
    /// The `required` columns must exist.
    pub fn metrics(&self, script: &Script, required: &[&str]) -> Result<Vec<(String, f64)>> {
        self.run(script, |result| {
            required.iter().try_for_each(|name| result.numbers(name).map(drop))?;
            if result.0.num_rows() > 1 {
                refuse!("it gave {} rows, where metrics are the columns of one row", result.0.num_rows());
            }
            let values =
                result.numeric_columns()?.into_iter().filter_map(|(name, values)| Some((name, (*values.first()?)?)));
            Ok(values.filter(|(_, value)| value.is_finite()).collect())
        })
    }

    pub(crate) fn run<T>(&self, script: &Script, read: impl FnOnce(&Columns) -> Result<T>) -> Result<T> {
        let rows = self.query(script)?;
        read(&Columns(concat_batches(&rows.schema, &rows.batches)?)).with_context(|| script.place.clone())
    }
}
