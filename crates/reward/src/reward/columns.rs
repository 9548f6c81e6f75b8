//! Scores and advantages as Arrow batches, in the schemas of their tables.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringArray, UInt64Array};
use arrow::compute::take;
use rollbook_core::Missing;
use rollbook_query::{AdvantageColumns, Members, Rows, Script};
use rollbook_store::Table;
use rollbook_store::rows::RewardRow;
use serde_json::{Value, json};

use super::Reward;

/// What one reward says of some rollouts.
pub struct Scores<'r> {
    pub reward: &'r Reward,
    /// Rows of `rewards`.
    pub(crate) batch: RecordBatch,
    /// Each row's rollout, by its place among the members.
    pub(crate) places: Vec<usize>,
    /// How many of the first rows were in the store. The others are in the order of their places.
    pub(crate) stored: usize,
    pub(crate) used: Vec<Scores<'r>>,
}

/// What one method makes of those.
pub struct Advantages {
    /// Rows of `advantages`.
    pub(crate) batch: RecordBatch,
    pub columns: AdvantageColumns,
}

impl Scores<'_> {
    pub fn rows(&self) -> Result<Vec<RewardRow>> {
        Rows::of_batch(self.batch.clone()).read()
    }

    pub(crate) fn values(&self) -> &Float64Array {
        self.batch["reward"].as_primitive()
    }

    pub(crate) fn missing_reasons(&self) -> &StringArray {
        self.batch["missing_reason"].as_string()
    }

    /// Whether a program or a model gave no score to some rollouts, and under half of all have one. Asking again may do better.
    pub fn is_outage(&self) -> bool {
        self.has_scorer_failed() && 2 * self.values().iter().flatten().count() < self.places.len()
    }

    fn has_scorer_failed(&self) -> bool {
        let failures = [Missing::ScorerFailed, Missing::Unreadable].map(|reason| reason.to_string());
        let mut reasons = self.missing_reasons().iter().skip(self.stored).flatten();
        reasons.any(|reason| failures.iter().any(|failure| failure == reason))
            || self.used.iter().any(Self::has_scorer_failed)
    }
}

/// Gives rows of `table`. A column is one of `texts` in every row, or else it is taken from `given`.
pub(super) fn rows_of(table: &str, given: &RecordBatch, texts: &[(&str, &str)]) -> Result<RecordBatch> {
    let schema = Table::named(table)?.schema();
    let columns = schema.fields().iter().map(|field| match texts.iter().find(|(name, _)| name == field.name()) {
        Some((_, text)) => Arc::new(StringArray::new_repeated(text, given.num_rows())),
        None => given[field.name()].clone(),
    });
    Ok(RecordBatch::try_new(schema.clone(), columns.collect())?)
}

pub(crate) fn indices(places: impl IntoIterator<Item = Option<usize>>) -> UInt64Array {
    places.into_iter().map(|place| place.map(|place| place as u64)).collect()
}

impl Reward {
    /// Adds to `scores` the columns that say whose they are.
    pub(super) fn reward_rows(&self, run: &str, scores: &RecordBatch) -> Result<RecordBatch> {
        let kind = json!(self.terms.kind);
        let kind = kind.as_str().unwrap_or_default();
        rows_of(
            "rewards",
            scores,
            &[("run_id", run), ("reward_name", &self.name), ("reward_version", &self.version), ("kind", kind)],
        )
    }

    pub(super) fn advantage_rows(
        &self,
        run: &str,
        method: &Script,
        members: &Members,
        columns: AdvantageColumns,
    ) -> Result<Advantages> {
        let turns = Int64Array::from_iter(columns.turns.iter().map(|turn| turn.map(|turn| turn as i64)));
        let given = RecordBatch::try_from_iter([
            ("rollout_id", take(&members.ids, &indices(columns.places.iter().copied().map(Some)), None)?),
            ("turn", Arc::new(turns) as ArrayRef),
            ("advantage", Arc::new(Float64Array::from_iter(&columns.values))),
        ])?;
        let texts = [
            ("run_id", run),
            ("reward_name", &self.name),
            ("reward_version", &self.version),
            ("method", &method.name),
            ("method_version", &method.version(&Value::Null)),
        ];
        Ok(Advantages { batch: rows_of("advantages", &given, &texts)?, columns })
    }
}
