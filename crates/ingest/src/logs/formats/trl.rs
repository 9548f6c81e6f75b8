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
const NOT_REWARDS: [&str; 5] = ["id", "step", "advantage", "task_id", "group_id"];

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let has = |key: &str| record.get(key).is_some();
    has("prompt") && has("completion") && has("step") && !["example_id", "metrics", "is_completed"].into_iter().any(has)
}

pub(super) fn read(fields: &mut Record) -> Result<Stated> {
    let prompt = take(fields, &["prompt"]).map(as_messages).unwrap_or("".into());
    let completion = take(fields, &["completion"]).map(as_messages).unwrap_or("".into());
    let plain = Stated::plain(fields);
    // The functions come first, and give floats or nothing. A file that another program has saved may have lost those types.
    let is_function = |(name, value): &(&String, &Value)| {
        value.is_f64()
            || value.is_null()
            || value.is_number() && ["reward", "score"].iter().any(|word| name.contains(word))
    };
    let columns = fields.iter().filter(|(name, _)| !NOT_REWARDS.contains(&name.as_str()));
    // A column named like an answer is a function only if it is the first, since there is always one.
    let leading = columns.clone().skip_while(|column| !is_function(column)).enumerate();
    let leading = leading
        .take_while(|(place, column)| is_function(column) && (*place == 0 || !ANSWERS.contains(&column.0.as_str())));
    let functions = numbers(leading.map(|(_, column)| column));
    let answers = Vec::from_iter(ANSWERS.iter().copied().filter(|name| !functions.contains_key(*name)));
    let components = numbers(columns.filter(|(name, _)| !answers.contains(&name.as_str())));
    let sum = functions.values().filter_map(Value::as_f64).reduce(|sum, part| sum + part).map(Value::from);
    // TRL itself always logs the advantage. In another's file, a `reward` is the total.
    let reward = plain.reward.clone().filter(|_| !fields.contains_key("advantage")).or(sum).or(plain.reward.clone());

    let expected = first(fields, &answers).cloned();
    let task_id =
        first(fields, &["task_id", "id"]).cloned().map_or_else(|| task_hash(&prompt, expected.as_ref()), Ok)?;
    let messages = match (prompt, completion) {
        (Value::String(prompt), Value::String(completion)) => flat_text::messages(&prompt, &completion),
        (prompt, completion) => {
            [part(prompt, "user").blame("`prompt`")?, part(completion, "assistant").blame("`completion`")?].concat()
        }
    };
    Ok(Stated { messages, task_id: Some(task_id), expected, reward, components, error: None, ..plain })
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
