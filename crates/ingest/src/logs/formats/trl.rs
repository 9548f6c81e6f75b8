//! TRL's `log_completions`: the step, the prompt and the completion, then each reward function, further columns and the advantage.
//!
//! The total is not logged, and nor are the functions' weights. So the score is their plain sum.

use anyhow::Result;
use rollbook_core::{BlameInput, Record};
use serde_json::{Value, json};

use super::{Stated, numbers, task_hash};
use crate::fields::{first, nested, take};
use crate::logs::flat_text;
use crate::message::list;

/// What people call the column of the right answer.
const ANSWERS: &[&str] = &["solution", "answer", "ground_truth", "expected", "golden_answer", "target", "label"];
const NOT_REWARDS: [&str; 4] = ["step", "advantage", "task_id", "group_id"];

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let has = |key: &str| record.get(key).is_some();
    has("prompt") && has("completion") && has("step") && !["example_id", "metrics", "is_completed"].into_iter().any(has)
}

pub(super) fn read(fields: &mut Record) -> Result<Stated> {
    let prompt = take(fields, &["prompt"]).map(as_messages).unwrap_or("".into());
    let completion = take(fields, &["completion"]).map(as_messages).unwrap_or("".into());
    let plain = Stated::plain(fields);
    let expected = first(fields, ANSWERS).cloned();
    let task_id = plain.task_id.clone().map_or_else(|| task_hash(&prompt, expected.as_ref()), Ok)?;
    let messages = match (prompt, completion) {
        (Value::String(prompt), Value::String(completion)) => flat_text::messages(&prompt, &completion),
        (prompt, completion) => {
            [part(prompt, "user").blame("`prompt`")?, part(completion, "assistant").blame("`completion`")?].concat()
        }
    };

    let columns =
        fields.iter().filter(|(name, _)| !NOT_REWARDS.contains(&name.as_str()) && !ANSWERS.contains(&name.as_str()));
    // The functions come first, and give floats or nothing. A file that another program has saved may have lost those types.
    let is_function = |(name, value): &(&String, &Value)| {
        value.is_f64() || value.is_null() || value.is_number() && name.contains("reward")
    };
    let functions = numbers(columns.clone().take_while(is_function));
    let components = numbers(columns.clone());
    let summed =
        if columns.clone().next().is_some_and(|column| is_function(&column)) { &functions } else { &components };
    let reward = summed.values().filter_map(Value::as_f64).reduce(|sum, part| sum + part);
    Ok(Stated { messages, task_id: Some(task_id), expected, reward: reward.map(Value::from), components, ..plain })
}

/// Messages may have been saved as text. Other text stays as it is, even if it is JSON.
fn as_messages(value: Value) -> Value {
    let inner = value.as_str().filter(|text| text.starts_with("[{")).map(|text| nested(text.into()));
    inner.filter(|inner| inner[0].get("role").is_some()).unwrap_or(value)
}

/// Gives the messages of a prompt or a completion, which is a list of them or the text of one.
pub(super) fn part(value: Value, role: &str) -> Result<Vec<Value>> {
    match as_messages(value) {
        Value::String(text) => Ok(vec![json!({"role": role, "content": text})]),
        messages => list(messages),
    }
}
