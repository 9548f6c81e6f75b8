//! From a reward's result to one score for each rollout, in the columns of the table `rewards`.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, Float64Builder, ListBuilder, RecordBatch, StringArray, StringBuilder};
use rollbook_core::{BlameInput, Missing, Record, Score, StopReason, refuse};
use rollbook_store::Table;
use rollbook_store::rows::{from_json_column, to_json_column};
use serde::Deserialize;

use crate::result::Columns;
use crate::script::Script;
use crate::snapshot::Snapshot;

const COLUMNS: [&str; 5] = ["rollout_id", "reward", "missing_reason", "turn_rewards", "components"];

#[derive(Deserialize)]
struct ScoreRow {
    rollout_id: String,
    reward: Option<f64>,
    missing_reason: Option<Missing>,
    turn_rewards: Option<Vec<f64>>,
    components: Option<String>,
}

impl Snapshot {
    /// One score for every rollout, by its id, whatever the script returns.
    pub fn score(&self, script: &Script, abstain_on: &[StopReason]) -> Result<Vec<(String, Score)>> {
        let rows: Vec<ScoreRow> = serde_arrow::from_record_batch(&self.score_columns(script, abstain_on)?)?;
        let scores =
            rows.into_iter().map(|ScoreRow { rollout_id, reward, missing_reason, turn_rewards, components }| {
                let reward = reward.ok_or(missing_reason.unwrap_or(Missing::Null));
                Ok((rollout_id, Score { reward, turn_rewards, components: from_json_column(components.as_deref())? }))
            });
        scores.collect()
    }

    /// The same, with a row for each of its members in turn.
    #[doc(hidden)]
    pub fn score_columns(&self, script: &Script, abstain_on: &[StopReason]) -> Result<RecordBatch> {
        self.run(script, |result| {
            let given = result.numbers("reward")?;
            let turns = result.whole_numbers("turn")?;
            let mut components = Components::new(result)?;
            let members = self.members()?;
            let matched = members.match_rows(result, &turns)?;
            let mut rewards = Float64Builder::with_capacity(members.count());
            let mut reasons = StringBuilder::new();
            let mut turn_rewards = ListBuilder::new(Float64Builder::new());
            for place in 0..members.count() {
                let rows = matched.of(place);
                let score = match *rows {
                    [] => Some(Err(Missing::Omitted).into()),
                    // As in a sum, −0 becomes 0.
                    [row] if turns[row].is_none() => Some(Score::of(given[row].map(|reward| reward + 0.0))),
                    _ => {
                        let parts = Vec::from_iter(rows.iter().map(|&row| (turns[row], given[row])));
                        Score::of_parts(&parts, members.turn_count(place))
                    }
                };
                let Some(score) = score else {
                    let id = members.ids.value(place);
                    refuse!("it gave a row for a turn that the rollout {id} does not have; turns count from 0");
                };
                let reward = Missing::for_ending(members.stop_reason(place)?, abstain_on).map_or(score.reward, Err);
                rewards.append_option(reward.ok());
                match reward {
                    Ok(_) => reasons.append_null(),
                    Err(reason) => write!(reasons, "{reason}").map(|()| reasons.append_value(""))?,
                }
                turn_rewards
                    .append_option(score.turn_rewards.filter(|_| reward.is_ok()).map(|all| all.into_iter().map(Some)));
                components.append(rows)?;
            }
            let columns: [ArrayRef; 5] = [
                Arc::new(members.ids.clone()),
                Arc::new(rewards.finish()),
                Arc::new(reasons.finish()),
                Arc::new(turn_rewards.finish()),
                Arc::new(components.texts.finish()),
            ];
            Ok(RecordBatch::try_new(Table::named("rewards")?.schema_of(&COLUMNS)?, columns.into())?)
        })
    }
}

/// Writes each rollout's further numbers as JSON.
struct Components {
    numbers: Vec<NumberColumn>,
    /// The result's own column of JSON objects.
    named: Option<StringArray>,
    texts: StringBuilder,
    json: Vec<u8>,
}

struct NumberColumn {
    name: String,
    quoted_name: String,
    values: Vec<Option<f64>>,
}

impl NumberColumn {
    fn sum(&self, rows: &[usize]) -> Option<f64> {
        rows.iter().filter_map(|&row| self.values[row]).reduce(|a, b| a + b)
    }
}

impl Components {
    fn new(result: &Columns) -> Result<Self> {
        let numbers = result.numeric_columns()?.into_iter().filter(|(name, _)| name != "reward" && name != "turn");
        let numbers =
            numbers.map(|(name, values)| Ok(NumberColumn { quoted_name: serde_json::to_string(&name)?, name, values }));
        let named = result.0.column_by_name("components").map(|_| result.text_column("components")).transpose()?;
        Ok(Self { numbers: numbers.collect::<Result<_>>()?, named, texts: StringBuilder::new(), json: Vec::new() })
    }

    /// `rows` are those of one rollout.
    fn append(&mut self, rows: &[usize]) -> Result<()> {
        if rows.is_empty() || self.numbers.is_empty() && self.named.is_none() {
            self.texts.append_null();
        } else if let Some(named) = &self.named {
            let mut all =
                Record::from_iter(self.numbers.iter().map(|column| (column.name.clone(), column.sum(rows).into())));
            for &row in rows.iter().filter(|&&row| named.is_valid(row)) {
                let own = serde_json::from_str::<Record>(named.value(row));
                all.extend(own.blame("its column `components` must hold a JSON object")?);
            }
            self.texts.append_option(to_json_column(all));
        } else {
            self.json.clear();
            for column in &self.numbers {
                self.json.push(if self.json.is_empty() { b'{' } else { b',' });
                self.json.extend(column.quoted_name.as_bytes());
                self.json.push(b':');
                serde_json::to_writer(&mut self.json, &column.sum(rows))?;
            }
            self.json.push(b'}');
            self.texts.append_value(str::from_utf8(&self.json)?);
        }
        Ok(())
    }
}
