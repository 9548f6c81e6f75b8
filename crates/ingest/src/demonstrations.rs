//! Demonstrations: conversations in OpenAI's chat format, one to a record.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{
    BlameInput, Call, CallStatus, Episode, Message, Record, Role, StopReason, ToolCall, content_hash, refuse,
};
use serde::Deserialize;
use serde_json::Value;

use crate::records::{read_records, spelling};
use crate::tasks::text;

/// One conversation to imitate.
#[derive(Clone, Debug)]
pub struct Demonstration {
    /// The task that it says it attempts.
    pub task_id: Option<String>,
    /// Of its first user message, to compare with tasks.
    pub content_hash: String,
    /// The conversation. It has no tokens, since those depend on the model.
    pub episode: Episode,
    /// Where it stands in its file.
    pub place: String,
}

#[derive(Deserialize)]
struct SavedMessage {
    role: Role,
    content: Option<Content>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<SavedCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`content` must be text, or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    text: String,
}

#[derive(Deserialize)]
struct SavedCall {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    arguments: Value,
}

/// Reads a file of `{"messages": [...]}`. A conversation with no system message is given `system`.
pub fn read_demonstrations(path: &Path, system: Option<&str>) -> Result<Vec<Demonstration>> {
    let records = read_records(path, &["messages"])?.into_iter().map(|(place, record)| {
        let episode = episode(&record, system).blame(&place)?;
        let first = episode.messages.iter().find(|message| message.role != Role::System);
        let Some(prompt) = first.filter(|message| message.role == Role::User) else {
            refuse!("{place}: the conversation must open with a user message");
        };
        Ok(Demonstration {
            task_id: spelling(&record, "task_id").and_then(|column| text(&record, column).ok()),
            content_hash: content_hash(&prompt.content),
            episode,
            place,
        })
    });
    records.collect()
}

/// OpenAI's format, and CSV, hold nested JSON as text.
fn unpack<T: serde::de::DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    value.as_str().map_or_else(|| T::deserialize(value), serde_json::from_str)
}

fn episode(record: &Record, system: Option<&str>) -> Result<Episode> {
    let saved: Vec<Value> = unpack(record.get("messages").unwrap_or(&Value::Null)).blame("`messages`")?;
    let (mut messages, mut calls, mut turns) = (Vec::new(), Vec::<Call>::new(), 0);
    // The id and the index in `calls` of each call of the latest turn that has no result yet.
    let mut open: Vec<(Option<String>, usize)> = Vec::new();
    for (number, mut saved) in (1..).zip(saved) {
        if let Some(Value::String(role)) = saved.get_mut("role") {
            // `developer` is OpenAI's newer word for the system role.
            *role = role.trim().to_lowercase().replace("developer", "system");
        }
        let saved = SavedMessage::deserialize(saved).blame(format!("message {number}"))?;
        let content = match saved.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => parts.into_iter().map(|part| part.text).collect(),
            None => String::new(),
        };
        let mut message = Message { reasoning: saved.reasoning_content, ..Message::new(saved.role, content) };
        if message.role == Role::Assistant {
            open.clear();
            for (call_index, SavedCall { id, function }) in saved.tool_calls.into_iter().flatten().enumerate() {
                let arguments: Record = unpack(&function.arguments)
                    .blame(format!("message {number}: the arguments of `{}`", function.name))?;
                let (name, text) = (Some(function.name.clone()), serde_json::to_string(&arguments)?);
                open.push((id, calls.len()));
                calls.push(Call {
                    turn: turns,
                    call_index,
                    name,
                    arguments: text,
                    result: None,
                    status: CallStatus::Unanswered,
                    seconds: None,
                });
                message.tool_calls.push(ToolCall { name: function.name, arguments });
            }
            turns += 1;
        } else if message.role == Role::Tool {
            let is_answered = |(id, _): &(Option<String>, usize)| {
                id.is_none() || saved.tool_call_id.is_none() || *id == saved.tool_call_id
            };
            let Some(answered) = open.iter().position(is_answered) else {
                refuse!("message {number} is a tool result that answers no call");
            };
            let (_, index) = open.remove(answered);
            let call = &mut calls[index];
            (call.result, call.status) = (Some(message.content.clone()), CallStatus::Ok);
            // Templates drop the ids, so a result goes before those of the turn's later calls.
            let later = calls[index + 1..].iter().filter(|call| call.result.is_some()).count();
            messages.insert(messages.len() - later, message);
            continue;
        }
        messages.push(message);
    }
    if turns == 0 {
        refuse!("the conversation has no assistant message to learn from");
    }
    if let Some(system) = system.filter(|_| messages[0].role != Role::System) {
        messages.insert(0, Message::new(Role::System, system));
    }
    let is_complete = messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    let stop_reason = if is_complete { StopReason::Completed } else { StopReason::TurnLimit };
    Ok(Episode { messages, calls, turns: Vec::new(), stop_reason, error: None, seconds: None })
}
