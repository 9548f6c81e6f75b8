//! The items of OpenAI's Responses API as chat messages. There, the reasoning, text and calls of one turn are separate items.

use rollbook_core::Record;
use serde_json::{Value, json};

use crate::fields::{first, take};

/// Chat messages pass through as they are.
pub(crate) fn into_messages(items: Vec<Value>) -> Vec<Value> {
    let kind_of = |item: &Value| item["type"].as_str().unwrap_or_default().to_owned();
    let is_item = |item: &Value| item.get("role").is_none() && is_part_of_turn(&kind_of(item));
    if !items.iter().any(|item| is_item(item) || kind_of(item).ends_with("_call_output")) {
        return items;
    }
    let mut messages = Vec::new();
    let mut turn = Record::new();
    for item in items {
        let kind = kind_of(&item);
        let is_reply = item["role"] == "assistant";
        let is_part = is_reply || is_item(&item);
        let starts_turn = (is_reply || kind == "reasoning") && turn.contains_key("content");
        if !is_part || starts_turn {
            close(&mut turn, &mut messages);
        }
        match item {
            Value::Object(item) if is_reply => turn.extend(item),
            Value::Object(item) if is_part && kind == "reasoning" => add_reasoning(&mut turn, item),
            Value::Object(item) if is_part => {
                if let Some(result) = add_call(&mut turn, item, &kind) {
                    close(&mut turn, &mut messages);
                    messages.push(result);
                }
            }
            Value::Object(mut item) if kind.ends_with("_call_output") => {
                item.shift_remove("type");
                item.insert("role".into(), "tool".into());
                messages.push(item.into());
            }
            other => messages.push(other),
        }
    }
    close(&mut turn, &mut messages);
    messages
}

fn is_part_of_turn(kind: &str) -> bool {
    kind == "reasoning" || kind.ends_with("_call") || kind == "mcp_list_tools"
}

fn close(turn: &mut Record, messages: &mut Vec<Value>) {
    if !turn.is_empty() {
        turn.shift_remove("type");
        turn.insert("role".into(), "assistant".into());
        messages.push(std::mem::take(turn).into());
    }
}

fn add_reasoning(turn: &mut Record, mut item: Record) {
    let blocks = [take(&mut item, &["summary"]), take(&mut item, &["content"])];
    let blocks = blocks.iter().flatten().filter_map(Value::as_array).flatten();
    let earlier = turn.get("reasoning_content").and_then(Value::as_str);
    let texts = Vec::from_iter(earlier.into_iter().chain(blocks.filter_map(|block| block["text"].as_str())));
    item.insert("reasoning_content".into(), texts.join("\n").into());
    turn.extend(item.into_iter().filter(|(_, value)| !value.is_null()));
}

/// Gives the result too, if the provider ran the tool itself.
fn add_call(turn: &mut Record, mut item: Record, kind: &str) -> Option<Value> {
    if !kind.ends_with("_call") {
        turn.insert(kind.into(), item.into());
        return None;
    }
    let id = take(&mut item, &["call_id", "id"]);
    let name = take(&mut item, &["name"]).unwrap_or(kind.trim_end_matches("_call").into());
    // A custom or hosted tool has one input under a name of its own.
    let input =
        ["input", "action", "code", "queries"].into_iter().find_map(|key| Some(json!({key: take(&mut item, &[key])?})));
    let call = json!({"id": id, "name": name, "arguments": take(&mut item, &["arguments"]).or(input)});
    let output = take(&mut item, &["output", "outputs", "results", "result"]);
    let error = take(&mut item, &["error"]);
    let is_hosted =
        !["function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call"].contains(&kind);
    let status = first(&item, &["status"]).filter(|_| is_hosted);
    let has_run =
        output.is_some() || error.is_some() || status.is_some_and(|status| status == "completed" || status == "failed");
    let result = has_run
        .then(|| json!({"role": "tool", "tool_call_id": id, "content": output, "error": error, "status": status}));
    turn.extend(item);
    if let Value::Array(calls) = turn.entry("tool_calls").or_insert(json!([])) {
        calls.push(call);
    }
    result
}
