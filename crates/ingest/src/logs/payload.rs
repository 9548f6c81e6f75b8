//! Finds the messages in what a tracer recorded as the input or the output of a model, which can be a whole request or response.

use serde_json::{Value, json};

use crate::fields::{into_text, nested};

/// The fields of a request or a response that hold its messages.
const LISTS: [&str; 6] = ["messages", "contents", "output", "input", "prompt", "args"];
const INSTRUCTIONS: [&str; 4] = ["/system", "/instructions", "/config/system_instruction", "/system_instruction"];
const MAX_DEPTH: usize = 8;

/// Whatever is not in the form of messages becomes the text of one, from `role`.
pub(super) fn messages(payload: Value, role: &str) -> Vec<Value> {
    // Some exports put JSON text in quotes once more.
    let payload =
        payload.as_str().filter(|text| text.starts_with('"')).and_then(|text| text.parse().ok()).unwrap_or(payload);
    match payload {
        Value::Null => Vec::new(),
        other => within(nested(other.clone()), role, 0).unwrap_or_else(|| of_text(into_text(other), role)),
    }
}

fn is_message(item: &Value) -> bool {
    let is_item = item["type"].as_str().is_some_and(|kind| {
        ["reasoning", "human", "ai", "system", "tool", "constructor"].contains(&kind) || kind.contains("_call")
    });
    is_item || [&item["role"], &item["message"]["role"], &item["content"]["role"]].iter().any(|role| role.is_string())
}

fn within(mut value: Value, role: &str, depth: usize) -> Option<Vec<Value>> {
    if depth > MAX_DEPTH {
        return None;
    }
    if let Some(choice) = ["/choices/0", "/candidates/0"].iter().find_map(|pointer| value.pointer(pointer)) {
        return within(choice.clone(), role, depth + 1);
    }
    match &mut value {
        Value::String(text) if depth > 0 => Some(of_text(std::mem::take(text), role)),
        Value::Array(items) if items.iter().all(is_message) => Some(std::mem::take(items)),
        Value::Array(items) if items.iter().all(|item| item.get("toolName").is_some()) => {
            Some(vec![json!({"role": role, "tool_calls": items})])
        }
        Value::Array(items) if items.len() == 1 && (depth > 0 || items[0].is_array()) => {
            within(items.pop()?, role, depth + 1)
        }
        Value::Object(_) => {
            if is_message(&value) {
                return Some(vec![value]);
            }
            // A reply that is an object with a field such as `output` is the model's own JSON, unless that holds messages.
            let holds_messages = |inner: &Value| role == "user" || inner.is_array() || inner.is_object();
            let key = LISTS.into_iter().find(|key| !value[key].is_null() && holds_messages(&value[key]))?;
            let mut messages = within(value[key].take(), role, depth + 1)?;
            let instructions = INSTRUCTIONS
                .iter()
                .find_map(|pointer| value.pointer(pointer))
                .filter(|text| role == "user" && text.is_string());
            messages.splice(..0, instructions.map(|text| json!({"role": "system", "content": text})));
            if let (Some(reason), Some(Value::Object(last))) =
                (value.pointer("/incomplete_details/reason"), messages.last_mut())
            {
                last.insert("finish_reason".into(), reason.clone());
            }
            Some(messages)
        }
        _ => None,
    }
}

/// Some tracers write a prompt as lines of `role: text`.
fn of_text(text: String, role: &str) -> Vec<Value> {
    fn header(line: &str) -> Option<(&str, &str)> {
        line.split_once(": ").filter(|(role, _)| ["system", "developer", "user", "assistant", "tool"].contains(role))
    }
    if role != "user" || header(&text).is_none() {
        return vec![json!({"role": role, "content": text})];
    }
    let mut turns: Vec<(&str, String)> = Vec::new();
    for line in text.lines() {
        match (header(line), turns.last_mut()) {
            (None, Some((_, content))) => content.extend(["\n", line]),
            (header, _) => turns.extend(header.map(|(role, start)| (role, start.to_owned()))),
        }
    }
    turns.into_iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}
