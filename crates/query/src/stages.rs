//! Runs a stage's script, and holds its result to that stage's contract.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Float64Type};
use rollbook_core::{BlameInput, Missing, Record, Score, StopReason, refuse};

use crate::script::Script;
use crate::snapshot::{Member, Snapshot};

/// What a method says of a rollout, or of one of its turns.
#[derive(Clone, Debug, PartialEq)]
pub struct Advantage {
    /// The rollout.
    pub rollout_id: String,
    /// `None` for the whole episode.
    pub turn: Option<usize>,
    /// `None` if it has none.
    pub value: Option<f64>,
}

impl Snapshot {
    /// One score for every rollout, by its id, whatever the script returns.
    pub fn score(&self, script: &Script, abstain_on: &[StopReason]) -> Result<Vec<(String, Score)>> {
        self.run(script, |result| {
            let rewards = result.numbers("reward")?;
            let turns = result.whole_numbers("turn")?;
            let mut components = result.numeric_columns()?;
            components.retain(|(name, _)| name != "reward" && name != "turn");
            let named = result
                .0
                .column_by_name("components")
                .map(|_| result.texts("components"))
                .transpose()?
                .unwrap_or_default();
            let scores = self.match_rows(result, &turns)?.into_iter().map(|(rollout, rows)| {
                let parts: Vec<_> = rows.iter().map(|&row| (turns[row], rewards[row])).collect();
                let Some(score) = Score::of_parts(&parts, rollout.turn_count) else {
                    refuse!(
                        "it gave a row for a turn that the rollout {} does not have; turns count from 0",
                        rollout.rollout_id
                    );
                };
                let omitted = rows.is_empty().then_some(Missing::Omitted);
                let score = Missing::for_ending(rollout.stop_reason, abstain_on)
                    .or(omitted)
                    .map_or(score, |why| Err(why).into());
                let sum = |values: &[Option<f64>]| rows.iter().filter_map(|&row| values[row]).reduce(|a, b| a + b);
                let components = components
                    .iter()
                    .filter(|_| !rows.is_empty())
                    .map(|(name, values)| (name.clone(), sum(values).into()));
                let mut components: Record = components.collect();
                for text in rows.iter().filter_map(|&row| named.get(row)?.as_deref()) {
                    components.extend(
                        serde_json::from_str::<Record>(text)
                            .blame("its column `components` must hold a JSON object")?,
                    );
                }
                Ok((rollout.rollout_id, Score { components, ..score }))
            });
            scores.collect()
        })
    }

    /// The rollouts that the script names in its column `rollout_id`.
    pub fn selection(&self, script: &Script) -> Result<BTreeSet<String>> {
        self.run(script, |result| Ok(result.texts("rollout_id")?.into_iter().flatten().collect()))
    }

    /// For every rollout, one advantage or else one for each turn. The snapshot must hold one reward version.
    pub fn advantages(&self, script: &Script) -> Result<Vec<Advantage>> {
        self.run(script, |result| {
let values = result.numbers("advantage")?;
let turns = result.whole_numbers("turn")?;
let mut advantages = Vec::new();
            for (Member { rollout_id, turn_count, .. }, mut rows) in self.match_rows(result, &turns)? {
                rows.sort_by_key(|&row| turns[row]);
                let own = Vec::from_iter(rows.iter().map(|&row| turns[row]));
                if !matches!(own[..], [] | [None]) && own.into_iter().ne((0..turn_count).map(Some)) {
                    refuse!("the rollout {rollout_id} needs either one row with no turn, or one for each of its {turn_count} turns, from 0");
                }
                if let Some(value) = rows.iter().filter_map(|&row| values[row]).find(|value| !value.is_finite()) {
                    refuse!("the advantage of {rollout_id} is {value}");
                }
                let parts = rows.iter().map(|&row| (turns[row], values[row])).chain(rows.is_empty().then_some((None, None)));
                advantages.extend(parts.map(|(turn, value)| Advantage { rollout_id: rollout_id.clone(), turn, value }));
            }
            Ok(advantages)
        })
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
            let reason =
                |rows: Vec<usize>| rows.first().map_or(Some("filtered".to_owned()), |&row| reasons[row].clone());
            Ok(self
                .match_rows(result, &[])?
                .into_iter()
                .filter_map(|(rollout, rows)| Some((rollout.rollout_id, reason(rows)?)))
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
        let rows = self.query(script)?;
        read(&Columns(concat_batches(&rows.schema, &rows.batches)?)).with_context(|| script.place.clone())
    }

    /// Each of the snapshot's rollouts, with the indices of its rows in `result`: at most one for each of `turns`.
    fn match_rows(&self, result: &Columns, turns: &[Option<usize>]) -> Result<Vec<(Member, Vec<usize>)>> {
        let ids = cast(result.column("rollout_id")?, &DataType::Utf8)?;
        let turn_of = |row: usize| turns.get(row).copied().flatten();
        let mut rows = HashMap::<_, Vec<_>>::with_capacity(ids.len());
        let mut seen = HashSet::new();
        for (row, id) in ids.as_string::<i32>().iter().enumerate() {
            let id = id.unwrap_or("null");
            let turn = turn_of(row);
            let own = rows.entry(id).or_default();
            // Most rollouts have one row, and need no second table.
            if own.first().is_some_and(|&first| turn_of(first) == turn || !seen.insert((id, turn))) {
                let turn = turn.map_or(String::new(), |turn| format!("turn {turn} of "));
                refuse!("it gave more than one row for {turn}the rollout {id}; a join may be repeating rows");
            }
            own.push(row);
        }
        let matched = self.rollouts()?.into_iter().map(|rollout| {
            let own = rows.remove(rollout.rollout_id.as_str()).unwrap_or_default();
            (rollout, own)
        });
        let matched = matched.collect();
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

    /// A column that may be absent.
    fn whole_numbers(&self, name: &str) -> Result<Vec<Option<usize>>> {
        if self.0.column_by_name(name).is_none() {
            return Ok(vec![None; self.0.num_rows()]);
        }
        let whole = |value: f64| match value >= 0.0 && value.fract() == 0.0 {
            true => Ok(value as usize),
            false => refuse!("its column `{name}` must count from 0, and holds {value}"),
        };
        self.numbers(name)?.into_iter().map(|value| value.map(whole).transpose()).collect()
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
