//! OpenAI's chat completions.

use anyhow::{Result, ensure};
use rollbook_core::BlameInput;
use serde_json::{Value, json};

use super::{count, list, model_of, new_id, now, read_format, read_stops, read_tool_choice};
use crate::gateway::call::{Ending, ModelAnswer, ModelCall};
use crate::openai::{read_message, read_tools, write_message};

pub(super) fn read(body: &Value) -> Result<ModelCall> {
    let listed = list(&body["messages"]);
    ensure!(!listed.is_empty(), "`messages` must be a list of at least one");
    ensure!(body["n"].as_u64().is_none_or(|count| count == 1), "`n` must be 1");
    let numbered = listed.iter().enumerate();
    let messages =
        numbered.map(|(index, message)| Ok(read_message(message).blame(format!("messages[{index}]"))?.message));
    let format = &body["response_format"];
    Ok(ModelCall {
        messages: messages.collect::<Result<_>>()?,
        tools: read_tools(&body["tools"])?,
        tool_choice: read_tool_choice(&body["tool_choice"]),
        schema: read_format(format, &format["json_schema"]["schema"])?,
        max_tokens: count(&body["max_completion_tokens"]).or(count(&body["max_tokens"])),
        stops: read_stops(&body["stop"]),
        ..ModelCall::default()
    })
}

pub(super) fn write(answer: &ModelAnswer, request: &Value) -> Value {
    let mut message = write_message(&answer.message, answer.call_ids.iter().cloned());
    if let Some(reasoning) = &answer.message.reasoning {
        message["reasoning_content"] = reasoning.as_str().into();
    }
    let finish = match answer.ending {
        Ending::CutOff => "length",
        _ if answer.call_ids.is_empty() => "stop",
        _ => "tool_calls",
    };
    json!({
        "id": new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": now(),
        "model": model_of(request),
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": null}],
        "usage": {
            "prompt_tokens": answer.input_tokens,
            "completion_tokens": answer.output_tokens,
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    })
}

pub(super) fn events(mut completion: Value, with_usage: bool) -> String {
    let mut choice = completion["choices"][0].take();
    let usage = completion["usage"].take();
    let mut delta = choice["message"].take();
    let calls = delta.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.enumerate().for_each(|(index, call)| call["index"] = index.into());
    completion["object"] = "chat.completion.chunk".into();
    let chunks = [
        (json!([{"index": 0, "delta": delta, "finish_reason": null}]), Value::Null),
        (json!([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]), Value::Null),
    ];
    let events = chunks.into_iter().chain(with_usage.then(|| (json!([]), usage))).map(|(choices, usage)| {
        (completion["choices"], completion["usage"]) = (choices, usage);
        format!("data: {completion}\n\n")
    });
    events.chain(["data: [DONE]\n\n".to_owned()]).collect()
}
