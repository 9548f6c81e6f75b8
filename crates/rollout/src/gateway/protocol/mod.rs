//! The three protocols that agents speak. An adapter reads a request's body, and writes an answer whole or as events.

mod chat;
mod history;
mod messages;
mod responses;

use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use rollbook_core::{Message, Role, ToolSpec};
use serde_json::{Value, json};

pub(super) use self::history::History;
use super::call::{AskedSampling, DEFAULT_MODEL, ModelAnswer, ModelCall, Refusal, ToolChoice};
use super::contract::show_schema;
use crate::openai::CALL_ID;

const MAX_STOPS: usize = 64;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Protocol {
    /// OpenAI's chat completions.
    Chat,
    /// OpenAI's Responses.
    Responses,
    /// Anthropic's Messages.
    Messages,
}

impl Protocol {
    pub(super) fn read(self, body: &Value, history: &History) -> Result<ModelCall, Refusal> {
        let call = match self {
            Self::Chat => chat::read(body),
            Self::Responses => responses::read(body, &responses::conversation(body, history)?),
            Self::Messages => messages::read(body, &messages::conversation(body, history)?),
        };
        call.and_then(|call| complete(call, body)).map_err(Refusal::invalid)
    }

    /// The answer is also kept in `history`, if a later request may name it.
    pub(super) fn write(self, answer: &ModelAnswer, request: &Value, history: &mut History) -> Value {
        match self {
            Self::Chat => chat::write(answer, request),
            Self::Responses => {
                let response = responses::write(answer, request);
                responses::keep(request, &response, history);
                response
            }
            Self::Messages => {
                let message = messages::write(answer, request);
                messages::keep(request, &message, history);
                message
            }
        }
    }

    /// Writes a whole answer as server-sent events.
    pub(super) fn events(self, written: Value, request: &Value) -> String {
        let named = |events: Vec<Value>| {
            let name = |event: &Value| event["type"].as_str().unwrap_or_default().to_owned();
            events.iter().map(|event| format!("event: {}\ndata: {event}\n\n", name(event))).collect()
        };
        match self {
            Self::Chat => chat::events(written, request["stream_options"]["include_usage"] == true),
            Self::Responses => named(responses::events(&written)),
            Self::Messages => named(messages::events(&written)),
        }
    }

    pub(super) fn token_count(self, count: usize) -> Value {
        match self {
            Self::Messages => json!({"input_tokens": count}),
            Self::Chat | Self::Responses => json!({"object": "response.input_tokens", "input_tokens": count}),
        }
    }

    pub(super) fn error(self, refusal: &Refusal) -> Value {
        match self {
            Self::Messages => messages::error(refusal),
            Self::Chat | Self::Responses => {
                let kind = if refusal.status < 500 { "invalid_request_error" } else { "server_error" };
                json!({"error": {"message": refusal.message, "type": kind, "code": refusal.code}})
            }
        }
    }
}

/// Adds what all three spell alike, and applies what a call asks of its reply.
fn complete(mut call: ModelCall, body: &Value) -> Result<ModelCall> {
    ensure!(call.max_tokens != Some(0), "the limit on tokens must be at least 1");
    call.model = model_of(body).to_owned();
    ensure!(call.model.len() <= MAX_NAME_BYTES, "`model` can have {MAX_NAME_BYTES} bytes");
    call.sampling = AskedSampling {
        temperature: body["temperature"].as_f64(),
        top_p: body["top_p"].as_f64(),
        top_k: body["top_k"].as_i64(),
        seed: body["seed"].as_i64(),
    };
    if call.tool_choice == ToolChoice::None {
        call.tools.clear();
    }
    if let Some(schema) = &call.schema {
        show_schema(&mut call.messages, schema);
    }
    Ok(call)
}

/// Each of `keys` would change the conversation, so it cannot be ignored.
fn refuse_keys(body: &Value, keys: &[&str]) -> Result<()> {
    for key in keys {
        let is_unset = matches!(body[key], Value::Null | Value::Bool(false)) || body[key] == json!([]);
        ensure!(is_unset, "`{key}` is not supported");
    }
    Ok(())
}

/// A client that leaves its history to the server, in a way that is not known here, would train the policy without it.
fn refuse_lost_history(messages: &[Message]) -> Result<()> {
    let mut before_any_turn = messages.iter().take_while(|message| message.role != Role::Assistant);
    ensure!(before_any_turn.all(|message| message.role != Role::Tool), "a tool's result follows no call");
    Ok(())
}

fn model_of(request: &Value) -> &str {
    request["model"].as_str().filter(|name| !name.is_empty()).unwrap_or(DEFAULT_MODEL)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64().map(|count| count as usize)
}

/// Reads one text, or a list of them.
fn read_stops(given: &Value) -> Vec<String> {
    let stops = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice).iter().filter_map(Value::as_str);
    stops.filter(|stop| !stop.is_empty()).take(MAX_STOPS).map(str::to_owned).collect()
}

/// Reads a text, or a list of parts that are all text.
fn read_text(content: &Value) -> Result<String> {
    let parts = match content {
        Value::Null => return Ok(String::new()),
        Value::String(text) => return Ok(text.clone()),
        Value::Array(parts) => parts,
        _ => bail!("content must be text, or a list of parts"),
    };
    let texts = parts.iter().map(|part| match part["text"].as_str().or(part["refusal"].as_str()) {
        Some(text) => Ok(text),
        None => bail!("only text content is supported, and a part has the type {}", part["type"]),
    });
    Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
}

/// Reads tools that have their name at the top, and their schema under `schema_key`.
fn read_flat_tools(tools: &Value, schema_key: &str) -> Result<Vec<ToolSpec>> {
    let specs = list(tools).iter().map(|tool| {
        let is_function = tool["type"] == "function" || tool[schema_key].is_object();
        let Some(name) = tool["name"].as_str().filter(|_| is_function) else {
            bail!("each of `tools` must be a function that the agent runs, and one has the type {}", tool["type"])
        };
        let schema = tool.get(schema_key).filter(|schema| !schema.is_null());
        Ok(ToolSpec {
            name: name.to_owned(),
            description: tool["description"].as_str().unwrap_or_default().to_owned(),
            parameters: schema.cloned().unwrap_or(json!({"type": "object", "properties": {}})),
        })
    });
    specs.collect()
}

fn read_tool_choice(choice: &Value) -> ToolChoice {
    if let Some(name) = choice["name"].as_str().or(choice["function"]["name"].as_str()) {
        return ToolChoice::Named(name.to_owned());
    }
    match choice.as_str().or(choice["type"].as_str()) {
        Some("none") => ToolChoice::None,
        Some("required" | "any") => ToolChoice::Any,
        _ => ToolChoice::Auto,
    }
}

/// Gives the schema that a requested format comes to. `schema` is where the protocol keeps one.
fn read_format(format: &Value, schema: &Value) -> Result<Option<Value>> {
    match format["type"].as_str() {
        None | Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") if schema.is_object() => Ok(Some(schema.clone())),
        Some(kind) => bail!("the format `{kind}` must be text, json_object, or json_schema with a `schema`"),
    }
}

fn tool_result(call_id: &Value, text: String) -> Message {
    let mut result = Message::new(Role::Tool, text);
    result.metadata.insert(CALL_ID.to_owned(), call_id.clone());
    result
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", uuid::Uuid::new_v4().simple())
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
