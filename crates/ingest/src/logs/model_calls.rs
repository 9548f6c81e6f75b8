//! Pieces a conversation together from the calls of models and tools that a trace records.
//!
//! Most calls repeat the conversation so far, and some hold only what is new. A call that opens otherwise belongs to
//! another conversation, such as that of a second agent. The one with the most calls is the rollout.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anyhow::{Result, anyhow};
use rollbook_core::{CallStatus, Episode, Message, Record, Role};
use serde_json::{Value, json};

use crate::conversation;
use crate::fields::nested;

/// A piece of traced work. It called a model if it has input or output.
#[derive(Default)]
pub(super) struct Span {
    pub id: String,
    pub parent: Option<String>,
    /// It sorts as the times do.
    pub start: String,
    pub input: Vec<Value>,
    pub output: Vec<Value>,
    pub tool: Option<ToolRun>,
    pub error: Option<String>,
}

pub(super) struct ToolRun {
    pub name: String,
    pub call_id: Option<String>,
    pub result: Option<Value>,
}

#[derive(Default)]
pub(super) struct Conversation {
    pub messages: Vec<Value>,
    /// Why its last call of the model failed.
    pub error: Option<Value>,
    model_calls: usize,
}

/// A trace of work that involved no model, or whose tracer recorded no content.
#[derive(Debug)]
pub(super) struct NoMessages;

impl fmt::Display for NoMessages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the trace records no model's messages")
    }
}

impl Span {
    fn calls_model(&self) -> bool {
        !self.input.is_empty() || !self.output.is_empty()
    }

    /// Counts what it has of a prompt, a reply and calls.
    fn detail(&self) -> usize {
        usize::from(!self.input.is_empty()) + usize::from(!self.output.is_empty()) + usize::from(self.has_calls())
    }

    fn has_calls(&self) -> bool {
        conversation::episode([&self.input[..], &self.output].concat()).is_ok_and(|episode| !episode.calls.is_empty())
    }
}

/// Leaves the other conversations in `fields`.
pub(super) fn conversation(mut spans: Vec<Span>, fields: &mut Record) -> Result<Conversation> {
    spans.sort_by(|a, b| a.start.cmp(&b.start));
    for span in &mut spans {
        span.input = tidy(std::mem::take(&mut span.input));
    }
    let repeated = repeated(&spans);
    let failure =
        spans.iter().find(|span| span.parent.is_none() && span.tool.is_none()).and_then(|root| root.error.clone());
    let mut conversations: Vec<Conversation> = Vec::new();
    let mut by_opening = HashMap::new();
    let mut by_question = HashMap::new();
    let mut latest = 0;
    let mut tools = Vec::new();
    for mut span in spans.into_iter().filter(|span| !repeated.contains(&span.id)) {
        if let Some(tool) = span.tool.take() {
            tools.push((tool, span.error));
        } else if span.calls_model() {
            let opening = opening(&span.input);
            let is_whole = !opening.is_empty() || conversations.is_empty();
            if is_whole {
                // A system message can change between calls, as when it has the time in it.
                let question = opening.last().cloned();
                let continued = by_question.get(&question).copied().filter(|_| replies(&span.input) > 0);
                latest = *by_opening.entry(opening).or_insert(continued.unwrap_or(conversations.len()));
                by_question.insert(question, latest);
                conversations.resize_with(conversations.len().max(latest + 1), Conversation::default);
            }
            conversations[latest].add(span, is_whole, fields);
        }
    }
    // Of equals, the first is the one that was asked.
    let main = (0..conversations.len())
        .rev()
        .max_by_key(|&index| conversations[index].model_calls)
        .ok_or(anyhow!(NoMessages))?;
    let mut main = conversations.remove(main);
    conversations.into_iter().for_each(|other| set_aside(other.messages, fields));
    main.add_results(tools)?;
    main.error = main.error.or(failure.map(Value::from));
    Ok(main)
}

fn set_aside(messages: Vec<Value>, fields: &mut Record) {
    if let Value::Array(others) = fields.entry("other_conversations").or_insert(json!([])) {
        others.push(messages.into());
    }
}

/// Two libraries often trace the same call, one within the other. The outer one counts, unless it spans several or says less.
fn repeated(spans: &[Span]) -> HashSet<String> {
    let by_id: HashMap<_, _> = spans.iter().map(|span| (&span.id, span)).collect();
    let mut children = HashMap::<_, Vec<&Span>>::new();
    for span in spans.iter().filter(|span| span.calls_model()) {
        let ancestors =
            std::iter::successors(Some(span), |span| by_id.get(span.parent.as_ref()?).copied()).skip(1).take(64);
        // A model that a tool calls is another agent.
        if let Some(outer) = ancestors.take_while(|outer| outer.tool.is_none()).find(|outer| outer.calls_model()) {
            children.entry(&outer.id).or_default().push(span);
        }
    }
    let of_outer = |(id, inner): (&String, Vec<&Span>)| match inner[..] {
        [only] if only.detail() <= by_id[id].detail() => only.id.clone(),
        _ => id.clone(),
    };
    children.into_iter().map(of_outer).collect()
}

fn replies(messages: &[Value]) -> usize {
    let count = |episode: Episode| episode.messages.iter().filter(|message| message.role == Role::Assistant).count();
    conversation::episode(messages.to_vec()).map_or(0, count)
}

/// Gives the texts up to the first user message, or none if the input does not start a conversation.
fn opening(input: &[Value]) -> Vec<String> {
    let mut texts = Vec::new();
    for message in input {
        match conversation::episode(vec![message.clone()]).ok().and_then(|mut episode| episode.messages.pop()) {
            Some(Message { role: Role::System, content, .. }) => texts.push(content),
            Some(Message { role: Role::User, content, .. }) => return [texts, vec![content]].concat(),
            _ => break,
        }
    }
    Vec::new()
}

/// Mends what some frameworks' tracers do to a prompt.
fn tidy(mut input: Vec<Value>) -> Vec<Value> {
    // LangChain lists the tools' definitions as messages, and the Claude Agent SDK records no later prompt.
    input.retain(|message| !(message["role"] == "tool" && message["content"]["function"]["parameters"].is_object()));
    input.retain(|message| message["content"] != r#"{"content":"role"}"#);
    let mut called = HashSet::new();
    for message in &mut input {
        // Koog writes calls as a tool's message.
        if message["role"] == "tool"
            && message["content"].as_str().is_some_and(|text| text.starts_with("[{\"function\""))
        {
            *message = json!({"role": "assistant", "tool_calls": nested(message["content"].take())});
        }
        let calls = message["tool_calls"].as_array().into_iter().flatten();
        called.extend(
            calls.filter_map(|call| call["function"]["name"].as_str().or(call["name"].as_str())).map(str::to_owned),
        );
        // LangGraph's JavaScript tracer writes the tool's name as the role.
        if let Some(name) = message["role"].as_str().filter(|role| called.contains(*role)).map(str::to_owned) {
            message["name"] = name.into();
            message["role"] = "tool".into();
        }
    }
    input
}

impl Conversation {
    fn add(&mut self, mut span: Span, is_whole: bool, fields: &mut Record) {
        let has_role = |role: &str| span.input.iter().any(|message| message["role"] == role);
        if is_whole && self.model_calls > 0 && has_role("tool") && !has_role("assistant") && !span.has_calls() {
            // The tracer has left out the replies that have no text.
            let known = self.messages.iter().filter(|message| message["role"] == "tool").count();
            span.input = span.input.into_iter().filter(|message| message["role"] == "tool").skip(known).collect();
        } else if is_whole {
            let earlier = std::mem::take(&mut self.messages);
            // The question was asked anew, or the history was cut, so an earlier reply is no part of this one.
            if replies(&span.input) < replies(&earlier) {
                set_aside(earlier, fields);
            }
        }
        self.messages.extend(span.input);
        self.error = span
            .error
            .filter(|_| span.output.is_empty())
            .map(|message| json!({"type": "ModelError", "message": message}));
        self.messages.extend(span.output);
        self.model_calls += 1;
    }

    /// Marks the results of tools that failed, and adds those that no later prompt shows.
    fn add_results(&mut self, tools: Vec<(ToolRun, Option<String>)>) -> Result<()> {
        if tools.is_empty() {
            return Ok(());
        }
        let episode = conversation::episode(std::mem::take(&mut self.messages))?;
        let mut runs = HashMap::<_, Vec<_>>::new();
        tools
            .into_iter()
            .rev()
            .for_each(|(tool, error)| runs.entry(tool.name.clone()).or_default().push((tool, error)));
        let mut messages = Vec::from_iter(episode.openai_messages().into_iter().map(|message| vec![message]));
        for (written, message) in messages.iter_mut().zip(&episode.messages) {
            written[0].as_object_mut().into_iter().for_each(|fields| fields.extend(message.metadata.clone()));
        }
        for (number, call) in episode.calls.iter().enumerate() {
            let run = call.name.as_ref().and_then(|name| runs.get_mut(name)).and_then(|runs| {
                let fits = |(tool, _): &(ToolRun, _)| {
                    tool.call_id.is_none() || call.call_id.is_none() || tool.call_id == call.call_id
                };
                Some(runs.remove(runs.iter().rposition(fits)?))
            });
            let has_failed = call.status == CallStatus::Error || run.as_ref().is_some_and(|(_, error)| error.is_some());
            match (call.result_index, run) {
                (Some(index), _) if has_failed => messages[index][0]["is_error"] = true.into(),
                (None, Some((tool, error))) => {
                    let id = format!("call_{number}");
                    messages[call.message_index]
                        .push(json!({"role": "tool", "tool_call_id": id, "content": tool.result, "error": error}));
                }
                _ => {}
            }
        }
        self.messages = messages.concat();
        Ok(())
    }
}
