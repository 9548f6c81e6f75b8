//! A request to OpenAI's Responses API with its response, as NeMo Gym and others log them.

use anyhow::Result;
use rollbook_core::{BlameInput, Record, StopReason};
use serde_json::{Value, json};

use super::trl::part;
use super::{Stated, chat, into_items, numbers, text};
use crate::fields::{first, is_error, take_at};
use crate::logs::ending::stop_reason;

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let has_items = |list: &Value| list[0].get("type").or(list[0].get("role")).is_some();
    let has_failed = record["request"].get("input").is_some() && is_error(&record["response"]["error"]);
    let is_bare = record["object"] == "response" || record.get("input").is_some() && has_items(&record["output"]);
    record["response"]["output"].is_array() || is_bare || has_failed
}

pub(super) fn read(fields: &mut Record) -> Result<Stated> {
    let mut take_first = |paths: &[&str]| paths.iter().find_map(|path| take_at(fields, path));
    let instructions = take_first(&[
        "responses_create_params.instructions",
        "request.instructions",
        "instructions",
        "response.instructions",
    ]);
    let input = take_first(&["responses_create_params.input", "request.input", "input"]);
    let mut output = into_items(take_first(&["response.output", "output"]));
    let mut messages =
        Vec::from_iter(instructions.filter(Value::is_string).map(|text| json!({"role": "system", "content": text})));
    messages.extend(input.map(|input| part(input, "user")).transpose().blame("its input")?.into_iter().flatten());
    // Some agents list the whole state after each transition.
    if output.last().is_some_and(Value::is_array) {
        let last = into_items(output.pop());
        output.retain(|earlier| !earlier.as_array().is_some_and(|earlier| last.starts_with(earlier)));
        fields.extend((!output.is_empty()).then(|| ("other_conversations".to_owned(), output.into())));
        output = last;
    }
    messages.extend(output);

    let reason =
        first(fields, &["response.incomplete_details.reason", "incomplete_details.reason"]).and_then(stop_reason);
    let status = text(fields, &["response.status", "status"]);
    let of_status = match status.as_deref() {
        Some("incomplete") => Some(StopReason::TurnTokenLimit),
        Some("failed" | "cancelled") => Some(StopReason::SamplerError),
        _ => None,
    };
    // In a gymnasium's sense, an episode is truncated when it runs out of steps.
    let is_out_of_steps = fields.contains_key("terminated") && fields.get("truncated").is_some_and(|mark| mark == true);
    let is_component =
        |name: &str| name != "reward" && ["reward", "score", "accuracy"].iter().any(|word| name.contains(word));
    Ok(Stated {
        messages,
        task_id: first(fields, &["_ng_task_index", "task_id"]).cloned(),
        is_prompt_the_input: true,
        expected: first(fields, &["expected", "expected_answer", "ground_truth", "answer"]).cloned(),
        family: text(fields, &["family", "agent_ref.name"]),
        components: numbers(fields.iter().filter(|(name, _)| is_component(name))),
        ending: reason
            .or(of_status)
            .or(is_out_of_steps.then_some(StopReason::TurnLimit))
            .or(chat::flagged_ending(fields)),
        error: first(fields, &["response.error", "error"]).cloned(),
        ..Stated::plain(fields)
    })
}
