//! OpenAI's chat format, as it goes over the wire.

use anyhow::{Result, bail, ensure};
use rollbook_chat::{Malformed, Reply};
use rollbook_core::{BlameInput, Message, Role, ToolCall, ToolSpec};
use serde_json::{Value, json};

/// Where a tool's message keeps the id of its call.
pub(crate) const CALL_ID: &str = "tool_call_id";

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A call whose arguments cannot be read stays in the text, as it does when the policy writes one.
pub(crate) fn read_message(value: &Value) -> Result<Reply> {
    let role = match value["role"].as_str() {
        Some("developer") => Role::System,
        _ => serde_json::from_value(value["role"].clone()).blame("`role`")?,
    };
    let mut parts = Vec::from_iter(value["content"].as_str());
    for part in list(&value["content"]) {
        let Some(text) = part["text"].as_str().or(part["refusal"].as_str()) else {
            bail!("only text content is supported")
        };
        parts.push(text);
    }
    ensure!(
        matches!(value["content"], Value::Null | Value::String(_) | Value::Array(_)),
        "`content` must be text, or a list of parts"
    );
    let mut message = Message::new(role, parts.join("\n"));
    let mut calls = Vec::new();
    message.reasoning = value["reasoning_content"]
        .as_str()
        .or(value["reasoning"].as_str())
        .filter(|text| !text.is_empty())
        .map(str::to_owned);
    message.metadata.extend(value.get(CALL_ID).map(|id| (CALL_ID.to_owned(), id.clone())));
    for function in list(&value["tool_calls"]).iter().map(|call| &call["function"]) {
        let Some(name) = function["name"].as_str() else { bail!("a tool call has no name") };
        let text = function["arguments"].as_str().map_or_else(|| function["arguments"].to_string(), str::to_owned);
        let call = serde_json::from_str(if text.trim().is_empty() { "{}" } else { &text });
        let call = call.map(|arguments| ToolCall { name: name.to_owned(), arguments });
        let call = call
            .map_err(|_| Malformed { text: function.to_string(), cause: "the arguments must be a JSON object".into() });
        match &call {
            Ok(call) => message.tool_calls.push(call.clone()),
            Err(malformed) => message.content += &malformed.text,
        }
        calls.push(call);
    }
    Ok(Reply { message, calls })
}

pub(crate) fn read_tools(tools: &Value) -> Result<Vec<ToolSpec>> {
    let specs = list(tools).iter().map(|tool| {
        let Some(name) = tool["function"]["name"].as_str() else {
            bail!("each of `tools` must be a function with a name")
        };
        Ok(ToolSpec {
            name: name.to_owned(),
            description: tool["function"]["description"].as_str().unwrap_or_default().to_owned(),
            parameters: tool["function"]
                .get("parameters")
                .cloned()
                .unwrap_or(json!({"type": "object", "properties": {}})),
        })
    });
    specs.collect()
}

/// `ids` gives one for each of its calls.
pub(crate) fn write_message(message: &Message, ids: impl Iterator<Item = String>) -> Value {
    let mut written = json!({"role": message.role, "content": message.content});
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().zip(ids).map(|(call, id)| {
            let arguments = Value::from(call.arguments.clone()).to_string();
            json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
        });
        written["tool_calls"] = calls.collect();
        written["content"] = Some(message.content.as_str()).filter(|text| !text.is_empty()).into();
    }
    written
}

/// Results answer calls in order. Those at the indices `strays` have no call, and follow the others as the user's.
pub(crate) fn write_messages(messages: &[Message], strays: &[usize]) -> Vec<Value> {
    let mut written = Vec::new();
    let mut held = Vec::new();
    let mut open = 0..0;
    for (index, message) in messages.iter().enumerate() {
        // Some servers take only ids of nine letters and digits.
        let id = |number| format!("call{number:05}");
        if message.role != Role::Tool {
            written.append(&mut held);
            open = open.end..open.end + message.tool_calls.len();
            written.push(write_message(message, open.clone().map(id)));
        } else if !strays.contains(&index)
            && let Some(number) = open.next()
        {
            written.push(json!({"role": "tool", "content": message.content, CALL_ID: id(number)}));
        } else {
            held.push(json!({"role": "user", "content": message.content}));
        }
    }
    [written, held].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_of_a_malformed_call_takes_no_other_calls_id() -> Result<()> {
        let calls = ["{", "{}"].map(|arguments| json!({"function": {"name": "look", "arguments": arguments}}));
        let turn = read_message(&json!({"role": "assistant", "tool_calls": calls}))?.message;
        let written =
            write_messages(&[turn, Message::new(Role::Tool, "malformed"), Message::new(Role::Tool, "clear")], &[1]);
        let expected = [
            json!({"role": "tool", "content": "clear", CALL_ID: "call00000"}),
            json!({"role": "user", "content": "malformed"}),
        ];
        assert_eq!(written[1..], expected);
        Ok(())
    }
}
