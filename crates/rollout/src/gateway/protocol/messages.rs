//! Anthropic's Messages, in which a message is a list of blocks, and the user's holds the results of tools.

use anyhow::{Result, bail, ensure};
use rollbook_core::{BlameInput, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::history::History;
use super::{
    count, list, model_of, new_id, read_flat_tools, read_format, read_stops, read_text, read_tool_choice, refuse_keys,
    refuse_lost_history, tool_result,
};
use crate::gateway::call::{Ending, IS_ERROR, ModelAnswer, ModelCall, Refusal};

/// Clients send a thought back only if it is signed.
const SIGNATURE: &str = "rollbook";
/// On this error, clients send the whole conversation again.
const THREAD_NOT_FOUND: &str = "thread_not_found";

fn previous_message(request: &Value) -> Option<&str> {
    request["thread"]["previous_message_id"].as_str()
}

/// Only the request that begins a thread has these.
fn standing_fields(request: &Value) -> Value {
    json!({"system": request["system"], "tools": request["tools"]})
}

/// Gives the [`standing_fields`] of the thread that `request` belongs to, and then each of its messages.
pub(super) fn conversation(request: &Value, history: &History) -> Result<Vec<Value>, Refusal> {
    let mut items = match previous_message(request) {
        None => vec![standing_fields(request)],
        Some(id) => history
            .up_to(id)
            .ok_or_else(|| Refusal::new(404, THREAD_NOT_FOUND, format_args!("no message `{id:.80}` is stored")))?,
    };
    items.extend_from_slice(list(&request["messages"]));
    Ok(items)
}

pub(super) fn keep(request: &Value, message: &Value, history: &mut History) {
    let Some(id) = message["id"].as_str().filter(|_| request["thread"].is_object()) else { return };
    let previous = previous_message(request);
    let mut items = Vec::from_iter(previous.is_none().then(|| standing_fields(request)));
    items.extend_from_slice(list(&request["messages"]));
    items.push(json!({"role": "assistant", "content": message["content"]}));
    history.keep(id, previous, items);
}

/// `items` is its whole [`conversation`].
pub(super) fn read(body: &Value, items: &[Value]) -> Result<ModelCall> {
    let [standing, listed @ ..] = items else { bail!("the thread is empty") };
    ensure!(!listed.is_empty(), "`messages` must be a list of at least one");
    refuse_keys(body, &["prefill", "compaction", "mcp_servers"])?;
    let system = read_text(&standing["system"]).blame("`system`")?;
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::new(Role::System, system)));
    for (index, message) in listed.iter().enumerate() {
        messages.extend(read_message(message).blame(format!("messages[{index}]"))?);
    }
    ensure!(
        messages.last().is_some_and(|last| last.role != Role::Assistant),
        "the last message must be the user's; an answer cannot be begun for the policy"
    );
    refuse_lost_history(&messages)?;
    let format = body["output_config"].get("format").unwrap_or(&body["output_format"]);
    Ok(ModelCall {
        messages,
        tools: read_flat_tools(&standing["tools"], "input_schema")?,
        tool_choice: read_tool_choice(&body["tool_choice"]),
        schema: read_format(format, &format["schema"])?,
        max_tokens: count(&body["max_tokens"]),
        stops: read_stops(&body["stop_sequences"]),
        ..ModelCall::default()
    })
}

/// Each result of a tool becomes a message of its own, ahead of what the user says.
fn read_message(message: &Value) -> Result<Vec<Message>> {
    let role = serde_json::from_value(message["role"].clone()).blame("`role`")?;
    let Some(blocks) = message["content"].as_array() else {
        return Ok(vec![Message::new(role, read_text(&message["content"])?)]);
    };
    let mut results = Vec::new();
    let mut own = Message::new(role, "");
    let mut texts = Vec::new();
    for block in blocks {
        match block["type"].as_str() {
            Some("text") => texts.extend(block["text"].as_str()),
            Some("thinking") => {
                own.reasoning = block["thinking"].as_str().filter(|text| !text.is_empty()).map(Into::into)
            }
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let (Some(name), Some(arguments)) = (block["name"].as_str(), block["input"].as_object()) else {
                    bail!("a `tool_use` needs a `name`, and an object as its `input`")
                };
                own.tool_calls.push(ToolCall { name: name.to_owned(), arguments: arguments.clone() });
            }
            Some("tool_result") => {
                let mut result = tool_result(&block["tool_use_id"], read_text(&block["content"])?);
                result.metadata.extend((block["is_error"] == true).then(|| (IS_ERROR.to_owned(), true.into())));
                results.push(result);
            }
            _ => bail!("only text content is supported, and a block has the type {}", block["type"]),
        }
    }
    own.content = texts.join("\n");
    if results.is_empty() || !texts.is_empty() {
        results.push(own);
    }
    Ok(results)
}

pub(super) fn write(answer: &ModelAnswer, request: &Value) -> Value {
    let Message { content, reasoning, tool_calls, .. } = &answer.message;
    let mut blocks = Vec::new();
    blocks.extend(reasoning.iter().map(|text| json!({"type": "thinking", "thinking": text, "signature": SIGNATURE})));
    // Agents read the first block of a reply without looking whether there is one.
    if !content.is_empty() || tool_calls.is_empty() {
        blocks.push(json!({"type": "text", "text": content}));
    }
    for (call, id) in tool_calls.iter().zip(&answer.call_ids) {
        blocks.push(json!({"type": "tool_use", "id": id, "name": call.name, "input": call.arguments}));
    }
    let (stop_reason, stop_sequence) = match &answer.ending {
        Ending::CutOff => ("max_tokens", None),
        _ if !tool_calls.is_empty() => ("tool_use", None),
        Ending::At(stop) => ("stop_sequence", Some(stop)),
        Ending::Whole => ("end_turn", None),
    };
    json!({
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": model_of(request),
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": stop_sequence,
        "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
    })
}

pub(super) fn events(message: &Value) -> Vec<Value> {
    let mut begun = message.clone();
    begun["content"] = json!([]);
    begun["stop_reason"] = Value::Null;
    begun["stop_sequence"] = Value::Null;
    begun["usage"]["output_tokens"] = 0.into();
    let mut events = vec![json!({"type": "message_start", "message": begun})];
    for (index, block) in list(&message["content"]).iter().enumerate() {
        let mut empty = block.clone();
        let deltas = match block["type"].as_str() {
            Some("thinking") => {
                empty["thinking"] = "".into();
                empty["signature"] = "".into();
                vec![
                    json!({"type": "thinking_delta", "thinking": block["thinking"]}),
                    json!({"type": "signature_delta", "signature": SIGNATURE}),
                ]
            }
            Some("tool_use") => {
                empty["input"] = json!({});
                vec![json!({"type": "input_json_delta", "partial_json": block["input"].to_string()})]
            }
            _ => {
                empty["text"] = "".into();
                vec![json!({"type": "text_delta", "text": block["text"]})]
            }
        };
        events.push(json!({"type": "content_block_start", "index": index, "content_block": empty}));
        events
            .extend(deltas.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})));
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let ending = json!({"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]});
    events.push(json!({"type": "message_delta", "delta": ending, "usage": message["usage"]}));
    events.push(json!({"type": "message_stop"}));
    events
}

pub(super) fn error(refusal: &Refusal) -> Value {
    let kind = match refusal.status {
        401 => "authentication_error",
        404 => "not_found_error",
        413 => "request_too_large",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": refusal.message, "details": {"error_code": refusal.code}}})
}
