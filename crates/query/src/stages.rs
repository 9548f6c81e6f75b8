//! Runs a stage's script, and holds its result to that stage's contract.

use std::collections::HashMap;

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Float64Type};
use rollbook_core::{Record, StopReason, refuse};
use rollbook_store::rows::RolloutRow;

use crate::script::Script;
use crate::snapshot::Snapshot;

/// One rollout's score.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// The rollout.
    pub rollout_id: String,
    /// A finite number, or why there is none. A missing reward is never 0.
    pub reward: Result<f64, Missing>,
    /// The query's further numeric columns.
    pub components: Record,
}

/// Why a rollout has no reward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The sampler or the environment failed.
    Failure,
    /// The reward abstains on the rollout's stop reason.
    StopReason,
    /// The query gave no row for it.
    Omitted,
    /// The query gave null.
    Null,
    /// The query gave NaN or an infinity.
    NotFinite,
}

impl Missing {
    /// The word for it in `rewards.missing_reason`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Failure => "failure",
            Self::StopReason => "stop_reason",
            Self::Omitted => "omitted",
            Self::Null => "null",
            Self::NotFinite => "not_finite",
        }
    }
}

impl Snapshot {
    /// One score for every rollout, whatever the script returns.
    pub fn score(&self, script: &Script, abstain_on: &[StopReason]) -> Result<Vec<Score>> {
        self.run(script, |result| {
            let rewards = result.numbers("reward")?;
            let mut components = result.numeric_columns()?;
            components.retain(|(name, _)| name != "reward");
            let scores = self.match_rows(result)?.into_iter().map(|(rollout, row)| {
                let reward = match row.map(|row| rewards[row]) {
                    _ if rollout.stop_reason.is_failure() => Err(Missing::Failure),
                    _ if abstain_on.contains(&rollout.stop_reason) => Err(Missing::StopReason),
                    None => Err(Missing::Omitted),
                    Some(None) => Err(Missing::Null),
                    Some(Some(reward)) if !reward.is_finite() => Err(Missing::NotFinite),
                    Some(Some(reward)) => Ok(reward),
                };
                let components =
                    components.iter().filter_map(|(name, values)| Some((name.clone(), values[row?].into())));
                Score { rollout_id: rollout.rollout_id, reward, components: components.collect() }
            });
            Ok(scores.collect())
        })
    }

    /// The id and advantage of every rollout. The snapshot must hold one reward version.
    pub fn advantages(&self, script: &Script) -> Result<Vec<(String, Option<f64>)>> {
        self.run(script, |result| {
            let advantages = result.numbers("advantage")?;
            let rows =
                self.match_rows(result)?.into_iter().map(|(rollout, row)| match row.and_then(|row| advantages[row]) {
                    Some(advantage) if !advantage.is_finite() => {
                        refuse!("the advantage of {} is {advantage}", rollout.rollout_id)
                    }
                    advantage => Ok((rollout.rollout_id, advantage)),
                });
            rows.collect()
        })
    }

    /// Why each rollout that the script leaves out is left out. One that it gives no row for is `filtered`.
    pub fn exclusions(&self, script: &Script) -> Result<HashMap<String, String>> {
        self.run(script, |result| {
            let reasons = result.texts("excluded_reason")?;
            let reason = |row: Option<usize>| row.map_or(Some("filtered".to_owned()), |row| reasons[row].clone());
            Ok(self
                .match_rows(result)?
                .into_iter()
                .filter_map(|(rollout, row)| Some((rollout.rollout_id, reason(row)?)))
                .collect())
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

    fn run<T>(&self, script: &Script, read: impl FnOnce(&Columns) -> Result<T>) -> Result<T> {
        let result =
            self.query(&script.text).and_then(|rows| read(&Columns(concat_batches(&rows.schema, &rows.batches)?)));
        result.with_context(|| script.place.clone())
    }

    /// Each of the snapshot's rollouts, with the index of its row in `result` if it has one.
    fn match_rows(&self, result: &Columns) -> Result<Vec<(RolloutRow, Option<usize>)>> {
        let mut rows = HashMap::new();
        for (row, id) in result.texts("rollout_id")?.into_iter().enumerate() {
            let id = id.unwrap_or_else(|| "null".to_owned());
            if rows.contains_key(&id) {
                refuse!("it gave more than one row for the rollout {id}; a join may be repeating rows");
            }
            rows.insert(id, row);
        }
        let rollouts: Vec<RolloutRow> = self.store.rows(&self.files)?;
        let matched = rollouts.into_iter().map(|rollout| (rows.remove(&rollout.rollout_id), rollout));
        let matched = matched.map(|(row, rollout)| (rollout, row)).collect();
        match rows.into_keys().min() {
            Some(id) => refuse!("it gave a row for `{id}`, which is not among the rollouts that it was given"),
            None => Ok(matched),
        }
    }
}

/// A query's whole result.
struct Columns(RecordBatch);

/// Booleans count, as 0 and 1.
fn is_numeric(kind: &DataType) -> bool {
    kind.is_numeric() || matches!(kind, DataType::Boolean | DataType::Null)
}

impl Columns {
    fn column(&self, name: &str) -> Result<&ArrayRef> {
        let names: Vec<_> = self.0.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
        match self.0.column_by_name(name) {
            Some(column) => Ok(column),
            None => refuse!("it must return a column named `{name}`, and returns only: {}", names.join(", ")),
        }
    }

    fn numbers(&self, name: &str) -> Result<Vec<Option<f64>>> {
        let column = self.column(name)?;
        if !is_numeric(column.data_type()) {
            refuse!("its column `{name}` must be a number, and is {}", column.data_type());
        }
        Ok(cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().iter().collect())
    }

    fn texts(&self, name: &str) -> Result<Vec<Option<String>>> {
        Ok(cast(self.column(name)?, &DataType::Utf8)?
            .as_string::<i32>()
            .iter()
            .map(|text| text.map(str::to_owned))
            .collect())
    }

    fn numeric_columns(&self) -> Result<Vec<(String, Vec<Option<f64>>)>> {
        let fields = self.0.schema_ref().fields().iter().filter(|field| is_numeric(field.data_type()));
        fields.map(|field| Ok((field.name().clone(), self.numbers(field.name())?))).collect()
    }
}
