//! What each format's writer puts where. A module takes the conversation out of an item, and leaves the other fields in it.

pub(super) mod art;
mod chat;
pub(super) mod inspect;
pub(super) mod langfuse;
pub(super) mod otel;
pub(super) mod prime_rl;
pub(super) mod responses;
pub(super) mod trl;
pub(super) mod verifiers;
mod verifiers_trace;
pub(super) mod verl;

use anyhow::Result;
use rollbook_core::{Record, StopReason, refuse};
use serde_json::Value;

use super::path_hints::PathHints;
use super::{Format, Layout, LogFile};
use crate::fields::{first, into_text, nested};
use crate::tasks::named_split;

/// Where an item comes from.
pub(super) struct Source<'a> {
    pub file: &'a LogFile,
    pub hints: &'a PathHints,
    pub layout: &'a Layout,
    /// The fields that surround the file's records.
    pub envelope: &'a Record,
    pub line: usize,
}

/// What a log states of one rollout.
#[derive(Default)]
pub(super) struct Stated {
    /// The writer's id for the rollout, where it writes one rollout more than once.
    pub id: Option<String>,
    pub messages: Vec<Value>,
    pub task_id: Option<Value>,
    /// With the expected answer, this tells two tasks with one id apart.
    pub input: Record,
    /// The first user message belongs to that input.
    pub is_prompt_the_input: bool,
    pub expected: Option<Value>,
    pub family: Option<String>,
    pub split: Option<rollbook_core::Split>,
    /// Only its folder says that it is held out, so an equal record elsewhere is another rollout.
    pub is_split_in_path: bool,
    pub reward: Option<Value>,
    pub is_score_invalid: bool,
    pub components: Record,
    pub advantage: Option<f64>,
    pub step: Option<usize>,
    pub is_step_in_path: bool,
    pub group: Option<Value>,
    pub ending: Option<StopReason>,
    pub error: Option<Value>,
}

impl Stated {
    /// Reads the fields of the plain format, which a record of any format may have.
    fn plain(fields: &Record) -> Self {
        // Beside `env_index`, a step is one of the environment's.
        let step = first(fields, &["step", "global_step"]).filter(|_| !fields.contains_key("env_index"));
        Self {
            task_id: first(fields, &["task_id"]).cloned(),
            expected: first(fields, &["expected"]).cloned(),
            family: text(fields, &["family", "data_source"]),
            split: text(fields, &["split"]).and_then(|name| named_split(&name).ok()),
            reward: first(fields, &["reward"]).cloned(),
            components: numbers_within(first(fields, &["components", "reward_components"])),
            advantage: first(fields, &["advantage"]).and_then(Value::as_f64),
            step: step.and_then(whole_number),
            group: first(fields, &["group_id"]).and_then(|id| match (id, text(fields, &["task_id"])) {
                // Groups are often numbered anew for each task, or in each file.
                (Value::Number(number), Some(task)) => Some(format!("{task}/{number}").into()),
                _ => (id.is_string() || id.is_number()).then(|| id.clone()),
            }),
            error: first(fields, &["error"]).cloned(),
            ..Self::default()
        }
    }

    /// Takes the step from the file's path, unless the record has one.
    fn or_step_in_path(self, step: Option<usize>) -> Self {
        Self { is_step_in_path: self.step.is_none() && step.is_some(), step: self.step.or(step), ..self }
    }
}

/// What one record holds.
pub(super) enum Split {
    /// An item for each rollout.
    Rollouts(Vec<Value>),
    /// The same, of a record that is a whole log.
    Log { header: Record, items: Vec<Value> },
    /// Parts of rollouts, each after the id of its trace.
    Spans(Vec<(String, Value)>),
}

pub(super) fn split(format: Format, record: Value, line: usize) -> Split {
    let Value::Object(record) = record else { return Split::Rollouts(vec![record]) };
    match format {
        Format::OpenAi => Split::Rollouts(chat::choices(record)),
        Format::Verifiers | Format::PrimeRl => Split::Rollouts(verifiers_trace::traces(record)),
        Format::Art => Split::Rollouts(art::trajectories(record, line)),
        Format::Inspect => inspect::samples(record),
        Format::OpenTelemetry => Split::Spans(otel::spans(record)),
        Format::Langfuse => langfuse::traces(record),
        _ => Split::Rollouts(vec![record.into()]),
    }
}

pub(super) fn read(format: Format, fields: &mut Record, source: &Source<'_>) -> Result<Stated> {
    match format {
        Format::Verifiers => verifiers::read(fields, source),
        _ if source.layout.messages_at.is_some() => chat::read(format, fields, source),
        Format::Verl => verl::read(fields, source),
        Format::Trl => trl::read(fields),
        Format::PrimeRl => prime_rl::read(fields, source),
        Format::Art => art::read(fields, source),
        Format::Responses => responses::read(fields),
        Format::Inspect => inspect::read(fields, source),
        Format::OpenTelemetry => otel::read(fields),
        Format::Langfuse => langfuse::read(fields),
        _ => chat::read(format, fields, source),
    }
}

/// Takes the rows out of a table that W&B or pandas has saved as `columns` and `data`.
pub(super) fn rows_of_table(record: &mut Value) -> Option<Vec<Value>> {
    let names = record.get("columns")?.as_array()?.iter().map(|name| name.as_str().map(str::to_owned));
    let names: Vec<String> = names.collect::<Option<_>>()?;
    let is_table = record.get("messages").is_none();
    let rows = record.get_mut("data")?.as_array_mut().filter(|rows| is_table && rows.iter().all(Value::is_array))?;
    let row = |cells: &mut Value| {
        names.iter().cloned().zip(cells.as_array_mut().map(std::mem::take).unwrap_or_default()).collect()
    };
    Some(rows.iter_mut().map(row).collect())
}

/// Reads a score. The letters are Inspect's grades: correct, partly correct, incorrect and no answer.
pub(super) fn number(value: Option<&Value>) -> Result<Option<f64>> {
    let Some(value) = value.filter(|value| !value.is_null() && *value != "") else { return Ok(None) };
    let of_text = |text: &str| match text.trim() {
        "C" => Some(1.0),
        "P" => Some(0.5),
        "I" | "N" => Some(0.0),
        word if ["true", "yes"].contains(&&*word.to_lowercase()) => Some(1.0),
        word if ["false", "no"].contains(&&*word.to_lowercase()) => Some(0.0),
        digits => digits.parse().ok(),
    };
    match value.as_f64().or(value.as_bool().map(f64::from)).or_else(|| of_text(value.as_str()?)) {
        Some(number) => Ok(Some(number)),
        None => refuse!("{} is not a number", value.to_string().chars().take(60).collect::<String>()),
    }
}

pub(super) fn whole_number(value: &Value) -> Option<usize> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(&number)).then_some(number as usize)
}

fn text(fields: &Record, paths: &[&str]) -> Option<String> {
    first(fields, paths).filter(|value| value.is_string() || value.is_number()).cloned().map(into_text)
}

/// Gives the fields that are numbers or truth values, all as numbers.
fn numbers<'a>(fields: impl IntoIterator<Item = (&'a String, &'a Value)>) -> Record {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    fields.into_iter().filter_map(|(name, value)| Some((name.clone(), number(value)?.into()))).collect()
}

fn numbers_within(object: Option<&Value>) -> Record {
    numbers(&into_record(object.cloned()))
}

/// Gives an object's fields, also if it was saved as text. Anything else has none.
fn into_record(value: Option<Value>) -> Record {
    match value.map(nested) {
        Some(Value::Object(fields)) => fields,
        _ => Record::new(),
    }
}

/// Gives a list's items likewise.
fn into_items(value: Option<Value>) -> Vec<Value> {
    match value.map(nested) {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    }
}

/// Names a task by what was asked and what was expected, for a trainer that logs no id.
fn task_hash(prompt: &Value, expected: Option<&Value>) -> Result<Value> {
    Ok(crate::json::fingerprint(&serde_json::json!([prompt, expected]))?.into())
}
