//! verifiers' results up to its release 0.1, with a prompt and a completion. Later ones are traces.

use anyhow::Result;
use rollbook_core::{BlameInput, Record, StopReason};
use serde_json::{Value, json};

use super::trl::part;
use super::{Source, Stated, chat, numbers_within, verifiers_trace};
use crate::fields::{first, is_error, take};
use crate::logs::ending::stop_reason;

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let is_result = record.get("completion").is_some() && (!record["prompt"].is_null() || is_error(&record["error"]));
    is_result || verifiers_trace::wrote(record)
}

pub(super) fn read(fields: &mut Record, source: &Source<'_>) -> Result<Stated> {
    if fields.get("nodes").is_some_and(Value::is_array) && !fields.contains_key("completion") {
        return verifiers_trace::read(fields);
    }
    let plain = Stated::plain(fields);
    // `has_error` says less than the error itself, and a natural end does not undo a cut.
    let condition = first(fields, &["stop_condition"]).and_then(stop_reason);
    let has_error = plain.error.as_ref().is_some_and(is_error);
    let limit = condition.filter(|&reason| reason != StopReason::Completed && !(has_error && reason.is_failure()));
    Ok(Stated {
        task_id: first(fields, &["example_id", "id"]).cloned(),
        is_prompt_the_input: true,
        expected: first(fields, &["answer"]).cloned(),
        components: numbers_within(fields.get("metrics")),
        ending: limit.or(chat::flagged_ending(fields).or(condition).filter(|_| !has_error)),
        messages: match &source.layout.messages_at {
            Some(path) => chat::messages(fields, &[path])?,
            None => messages(fields)?,
        },
        ..plain
    })
}

fn messages(fields: &mut Record) -> Result<Vec<Value>> {
    let mut read = |name: &str, role| {
        take(fields, &[name]).map_or(Ok(Vec::new()), |value| part(value, role)).blame(format_args!("`{name}`"))
    };
    let prompt = read("prompt", "user")?;
    let mut completion = read("completion", "assistant")?;
    // A saved `trajectory` has the tokens of each model call.
    let mut replies: Vec<_> = completion.iter_mut().filter(|message| message["role"] == "assistant").collect();
    if let Some(Value::Array(steps)) =
        fields.get_mut("trajectory").filter(|steps| steps.as_array().map(Vec::len) == Some(replies.len()))
    {
        for (reply, step) in replies.iter_mut().zip(steps.iter_mut().filter_map(Value::as_object_mut)) {
            reply["tokens"] = take(step, &["tokens"]).unwrap_or(json!({}));
        }
    }
    Ok([prompt, completion].concat())
}
