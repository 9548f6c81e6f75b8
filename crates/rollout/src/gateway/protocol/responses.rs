//! OpenAI's Responses, in which one turn is several items: its reasoning, its text and each of its calls.

use anyhow::{Result, bail, ensure};
use rollbook_core::{BlameInput, Message, Role};
use serde_json::{Value, json};

use super::history::{History, MAX_BYTES};
use super::{
    count, list, model_of, new_id, now, read_flat_tools, read_format, read_text, read_tool_choice, refuse_keys,
    refuse_lost_history, tool_result,
};
use crate::gateway::call::{Ending, ModelAnswer, ModelCall, Refusal};
use crate::openai::read_message;

/// Gives every item of the conversation that `request` continues, and then its own.
pub(super) fn conversation(request: &Value, history: &History) -> Result<Vec<Value>, Refusal> {
    let earlier = request["previous_response_id"].as_str().map(|id| {
        history.up_to(id).ok_or_else(|| {
            Refusal::new(400, "previous_response_not_found", format_args!("no response `{id:.80}` is stored"))
        })
    });
    let mut items = earlier.transpose()?.unwrap_or_default();
    items.extend(own_items(request, history).map_err(Refusal::invalid)?);
    Ok(items)
}

fn own_items(request: &Value, history: &History) -> Result<Vec<Value>> {
    if let Some(text) = request["input"].as_str() {
        return Ok(vec![json!({"role": "user", "content": text})]);
    }
    let mut items = Vec::new();
    let mut bytes_named = 0;
    for item in list(&request["input"]) {
        let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else {
            items.push(item.clone());
            continue;
        };
        let Some(named) = history.item(id) else { bail!("no item `{id:.80}` is stored") };
        bytes_named += named.to_string().len();
        ensure!(bytes_named <= MAX_BYTES, "the items that `input` names have over {MAX_BYTES} bytes");
        items.push(named.clone());
    }
    Ok(items)
}

pub(super) fn keep(request: &Value, response: &Value, history: &mut History) {
    if request["store"] != false
        && let Some(id) = response["id"].as_str()
        && let Ok(mut items) = own_items(request, history)
    {
        items.extend_from_slice(list(&response["output"]));
        history.keep(id, request["previous_response_id"].as_str(), items);
    }
}

/// `items` is its whole [`conversation`].
pub(super) fn read(body: &Value, items: &[Value]) -> Result<ModelCall> {
    ensure!(!items.is_empty(), "`input` must be text, or a list of at least one item");
    refuse_keys(body, &["conversation", "prompt", "background"])?;
    let instructions = read_text(&body["instructions"]).blame("`instructions`")?;
    let mut messages = Vec::from_iter((!instructions.is_empty()).then(|| Message::new(Role::System, instructions)));
    for (index, item) in items.iter().enumerate() {
        add_item(&mut messages, item).blame(format!("input[{index}]"))?;
    }
    refuse_lost_history(&messages)?;
    let format = &body["text"]["format"];
    Ok(ModelCall {
        messages,
        tools: read_flat_tools(&body["tools"], "parameters")?,
        tool_choice: read_tool_choice(&body["tool_choice"]),
        schema: read_format(format, &format["schema"])?,
        max_tokens: count(&body["max_output_tokens"]),
        ..ModelCall::default()
    })
}

/// An assistant's item joins the message before it, unless that has its like already. Some agents put a turn's text after its calls.
fn add_item(messages: &mut Vec<Message>, item: &Value) -> Result<()> {
    let part = match item["type"].as_str() {
        Some("function_call_output") => tool_result(&item["call_id"], read_text(&item["output"])?),
        Some("function_call") => {
            read_message(&json!({"role": "assistant", "tool_calls": [{"function": item}]}))?.message
        }
        Some("reasoning") => {
            let written = if list(&item["content"]).is_empty() { &item["summary"] } else { &item["content"] };
            let reasoning = Some(read_text(written)?).filter(|text| !text.is_empty());
            Message { reasoning, ..Message::new(Role::Assistant, "") }
        }
        None | Some("message") => {
            read_message(&json!({"role": item["role"], "content": read_text(&item["content"])?}))?.message
        }
        Some(kind) => bail!("items of the type `{kind}` are not supported"),
    };
    let can_join = |last: &&mut Message| {
        let has_two_texts = !last.content.is_empty() && !part.content.is_empty();
        let has_two_thoughts = last.reasoning.is_some() && part.reasoning.is_some();
        last.role == Role::Assistant && part.role == Role::Assistant && !has_two_texts && !has_two_thoughts
    };
    match messages.last_mut().filter(can_join) {
        Some(last) => {
            last.content += &part.content;
            last.reasoning = last.reasoning.take().or(part.reasoning);
            last.tool_calls.extend(part.tool_calls);
        }
        None => messages.push(part),
    }
    Ok(())
}

pub(super) fn write(answer: &ModelAnswer, request: &Value) -> Value {
    let Message { content, reasoning, tool_calls, .. } = &answer.message;
    let is_cut_off = answer.ending == Ending::CutOff;
    let status = if is_cut_off { "incomplete" } else { "completed" };
    let mut output = Vec::new();
    if let Some(text) = reasoning {
        let parts = json!([{"type": "reasoning_text", "text": text}]);
        output.push(json!({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": parts}));
    }
    if !content.is_empty() || tool_calls.is_empty() {
        let parts = json!([{"type": "output_text", "text": content, "annotations": [], "logprobs": []}]);
        let id = new_id("msg_");
        output.push(json!({"type": "message", "id": id, "role": "assistant", "status": status, "content": parts}));
    }
    for (call, id) in tool_calls.iter().zip(&answer.call_ids) {
        output.push(json!({
            "type": "function_call",
            "id": new_id("fc_"),
            "call_id": id,
            "name": call.name,
            "arguments": json!(call.arguments).to_string(),
            "status": "completed",
        }));
    }
    let asked = |key: &str, usual: Value| Some(request[key].clone()).filter(|given| !given.is_null()).unwrap_or(usual);
    json!({
        "id": new_id("resp_"),
        "object": "response",
        "created_at": now(),
        "model": model_of(request),
        "status": status,
        "error": null,
        "incomplete_details": is_cut_off.then(|| json!({"reason": "max_output_tokens"})),
        "output": output,
        "instructions": request["instructions"],
        "previous_response_id": request["previous_response_id"],
        "parallel_tool_calls": true,
        "tool_choice": asked("tool_choice", json!("auto")),
        "tools": asked("tools", json!([])),
        "text": asked("text", json!({"format": {"type": "text"}})),
        "usage": {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    })
}

pub(super) fn events(response: &Value) -> Vec<Value> {
    let mut begun = response.clone();
    begun["status"] = "in_progress".into();
    begun["output"] = json!([]);
    begun["usage"] = Value::Null;
    begun["incomplete_details"] = Value::Null;
    let mut events = vec![
        json!({"type": "response.created", "response": begun}),
        json!({"type": "response.in_progress", "response": begun}),
    ];
    for (index, item) in list(&response["output"]).iter().enumerate() {
        events.extend(item_events(item).into_iter().map(|mut event| {
            event["output_index"] = index.into();
            event
        }));
    }
    let ending = if response["status"] == "completed" { "response.completed" } else { "response.incomplete" };
    events.push(json!({"type": ending, "response": response}));
    for (number, event) in events.iter_mut().enumerate() {
        event["sequence_number"] = number.into();
    }
    events
}

fn item_events(item: &Value) -> Vec<Value> {
    let mut empty = item.clone();
    empty["status"] = "in_progress".into();
    let id = &item["id"];
    let filling = if item["type"] == "function_call" {
        empty["arguments"] = "".into();
        let arguments = &item["arguments"];
        vec![
            json!({"type": "response.function_call_arguments.delta", "item_id": id, "delta": arguments}),
            json!({"type": "response.function_call_arguments.done", "item_id": id, "name": item["name"], "arguments": arguments}),
        ]
    } else {
        empty["content"] = json!([]);
        let part = &item["content"][0];
        let mut empty_part = part.clone();
        empty_part["text"] = "".into();
        let kind = part["type"].as_str().unwrap_or_default();
        let event = |name: &str, key: &str, value: &Value| json!({"type": format!("response.{name}"), "item_id": id, "content_index": 0, "logprobs": [], key: value});
        vec![
            event("content_part.added", "part", &empty_part),
            event(&format!("{kind}.delta"), "delta", &part["text"]),
            event(&format!("{kind}.done"), "text", &part["text"]),
            event("content_part.done", "part", part),
        ]
    };
    let added = json!({"type": "response.output_item.added", "item": empty});
    let done = json!({"type": "response.output_item.done", "item": item});
    [vec![added], filling, vec![done]].concat()
}
