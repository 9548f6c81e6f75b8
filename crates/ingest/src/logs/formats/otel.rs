//! OpenTelemetry's spans, as OTLP JSON or as the Python SDK prints them. A trace is a rollout.
//!
//! Messages are read from the GenAI conventions, in their present and earlier forms, and from OpenInference's attributes.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::Record;
use serde_json::{Value, json};

use super::{Stated, into_items, into_record, text};
use crate::fields::{first, into_text, nested, take};
use crate::logs::model_calls::{self, Span, ToolRun};
use crate::logs::payload;

/// More parts than any convention's names have.
const MAX_NAME_PARTS: usize = 16;

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let is_span = record.get("attributes").is_some() && trace_id(record).is_some();
    is_span
        || ["resourceSpans", "resource_spans", "batches"]
            .iter()
            .any(|key| record[key][0].get("scopeSpans").or(record[key][0].get("scope_spans")).is_some())
}

/// Gives the id of the span or the observation that holds this one.
pub(in crate::logs) fn parent(span: &Record) -> Option<String> {
    text(span, &["parentSpanId", "parent_span_id", "parent_id", "parentObservationId", "parent_observation_id"])
}

fn trace_id(span: &Value) -> Option<String> {
    text(span.as_object()?, &["traceId", "trace_id", "context.trace_id"])
}

pub(super) fn spans(record: Record) -> Vec<(String, Value)> {
    let within = |outer: Value, keys: &[&str]| into_items(take(&mut into_record(Some(outer)), keys));
    let spans = match record.contains_key("attributes") {
        true => vec![record.into()],
        false => within(record.into(), &["resourceSpans", "resource_spans", "batches"])
            .into_iter()
            .flat_map(|resource| within(resource, &["scopeSpans", "scope_spans"]))
            .flat_map(|scope| within(scope, &["spans"]))
            .collect(),
    };
    spans.into_iter().map(|span| (trace_id(&span).unwrap_or_default(), span)).collect()
}

pub(super) fn read(fields: &mut Record) -> Result<Stated> {
    let mut stated = Stated { id: text(fields, &["trace_id"]), ..Stated::default() };
    let mut spans = Vec::new();
    for span in into_items(take(fields, &["observations"])) {
        let span = into_record(Some(span));
        let mut attributes = plain_attributes(span.get("attributes"));
        for event in span.get("events").and_then(Value::as_array).into_iter().flatten() {
            add_event(event, &mut attributes, &mut stated.components);
        }
        let plain = Stated::plain(&attributes);
        stated.task_id = stated.task_id.or(plain.task_id);
        stated.expected = stated.expected.or(plain.expected);
        stated.reward = stated.reward.or(plain.reward);
        stated.group = stated.group.or(plain.group);
        stated.family = stated.family.or(plain.family);
        stated.split = stated.split.or(plain.split);
        stated.advantage = stated.advantage.or(plain.advantage);
        // On an inner span, a step is one of the agent's.
        stated.step =
            stated.step.or(plain.step.filter(|_| parent(&span).is_none() || attributes.contains_key("reward")));
        let has_failed = text(&span, &["status.code", "status.status_code"])
            .is_some_and(|code| code == "2" || code.ends_with("ERROR"));
        let error = text(&span, &["status.message", "status.description"]).or(text(&attributes, &["error.type"]));
        spans.push(Span {
            id: text(&span, &["spanId", "span_id", "context.span_id"]).unwrap_or_default(),
            parent: parent(&span),
            // Times in nanoseconds sort as text once they are equally long.
            start: format!(
                "{:0>32}",
                text(&span, &["startTimeUnixNano", "start_time_unix_nano", "start_time"]).unwrap_or_default()
            ),
            error: has_failed.then(|| error.unwrap_or("the span failed".into())),
            ..of_attributes(&attributes)
        });
    }
    if stated.components.len() == 1 {
        stated.reward = stated.reward.or(stated.components.values().next().cloned());
    }
    let conversation = model_calls::conversation(spans, fields)?;
    Ok(Stated { messages: conversation.messages, error: conversation.error, ..stated })
}

/// Reads what a span's attributes say of a call of a model or of a tool.
pub(super) fn of_attributes(attributes: &Record) -> Span {
    let kind =
        text(attributes, &["gen_ai.operation.name", "openinference.span.kind"]).unwrap_or_default().to_lowercase();
    if kind == "execute_tool" || kind == "tool" {
        let tool = ToolRun {
            name: text(attributes, &["gen_ai.tool.name", "tool.name"]).unwrap_or_default(),
            call_id: text(attributes, &["gen_ai.tool.call.id"]),
            result: first(attributes, &["gen_ai.tool.call.result", "output.value"]).cloned(),
        };
        return Span { tool: Some(tool), ..Span::default() };
    }
    let side = |whole: &[&str], numbered: [&str; 2], role| {
        let listed = numbered.into_iter().find_map(|prefix| unflattened(attributes, prefix));
        first(attributes, whole).cloned().or(listed).map(|found| payload::messages(found, role)).unwrap_or_default()
    };
    let mut input =
        side(&["gen_ai.input.messages", "gen_ai.prompt"], ["gen_ai.prompt.", "llm.input_messages."], "user");
    let output = side(
        &["gen_ai.output.messages", "gen_ai.completion"],
        ["gen_ai.completion.", "llm.output_messages."],
        "assistant",
    );
    if let Some(instructions) = first(attributes, &["gen_ai.system_instructions"])
        .filter(|_| input.first().is_some_and(|first| first["role"] != "system"))
    {
        input.insert(0, json!({"role": "system", "content": nested(instructions.clone())}));
    }
    let reasons = first(attributes, &["gen_ai.response.finish_reasons"]).cloned().map(nested);
    let mut span = Span { input, output, ..Span::default() };
    if let (Some(Value::Object(reply)), Some(reason)) =
        (span.output.last_mut(), reasons.as_ref().and_then(|all| all.get(0)))
    {
        reply.entry("finish_reason").or_insert(reason.clone());
    }
    span
}

/// Earlier conventions have an event for each message. Evaluations are events too.
fn add_event(event: &Value, attributes: &mut Record, scores: &mut Record) {
    let mut fields = plain_attributes(event.get("attributes"));
    let name = event["name"].as_str().unwrap_or_default();
    let (list, role) = match name.strip_prefix("gen_ai.").map(|rest| rest.strip_suffix(".message").ok_or(rest)) {
        Some(Ok(role)) => ("gen_ai.input.messages", role),
        Some(Err("choice")) => ("gen_ai.output.messages", "assistant"),
        Some(Err("evaluation.result")) => {
            let score = first(&fields, &["gen_ai.evaluation.score.value"]).filter(|score| score.is_number()).cloned();
            return scores.extend(text(&fields, &["gen_ai.evaluation.name"]).zip(score));
        }
        Some(Err(_)) => return attributes.append(&mut fields),
        None => return,
    };
    let mut message = take(&mut fields, &["gen_ai.event.content"]).map_or(fields, |body| into_record(Some(body)));
    match take(&mut message, &["message"]).map(nested) {
        Some(Value::Object(inner)) => message.extend(inner),
        other => message.extend(other.map(|content| ("content".to_owned(), content))),
    }
    if let Some(content) = message.get_mut("content") {
        let blocks = nested(content.clone());
        if blocks[0].is_object() {
            *content = blocks;
        }
    }
    message.entry("role").or_insert(role.into());
    if let Value::Array(messages) = attributes.entry(list).or_insert(json!([])) {
        messages.push(message.into());
    }
}

/// OTLP lists keys with typed values, and the SDK prints an object.
fn plain_attributes(attributes: Option<&Value>) -> Record {
    fn plain(typed: &Value) -> Value {
        match typed.as_object().and_then(|fields| fields.iter().next()) {
            Some((kind, inner)) if kind.starts_with("array") => {
                inner["values"].as_array().into_iter().flatten().map(plain).collect()
            }
            Some((kind, inner)) if kind.starts_with("kvlist") => plain_attributes(inner.get("values")).into(),
            Some((kind, inner)) if kind.starts_with("int") => into_text(inner.clone()).parse().unwrap_or_default(),
            Some((_, inner)) => inner.clone(),
            None => Value::Null,
        }
    }
    match attributes {
        Some(Value::Array(pairs)) => {
            pairs.iter().map(|pair| (into_text(pair["key"].clone()), plain(&pair["value"]))).collect()
        }
        other => into_record(other.cloned()),
    }
}

/// Builds the list that attributes such as `PREFIX0.tool_calls.1.name` spell out.
fn unflattened(attributes: &Record, prefix: &str) -> Option<Value> {
    fn build(entries: Vec<(&str, &Value)>, depth: usize) -> Value {
        if let Some((_, value)) = entries.iter().find(|(path, _)| path.is_empty() || depth == MAX_NAME_PARTS) {
            return (*value).clone();
        }
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for (path, value) in entries {
            let (key, rest) = path.split_once('.').unwrap_or((path, ""));
            children.entry((key.parse::<usize>().ok(), key)).or_default().push((rest, value));
        }
        // OpenInference puts each message under a key of its own.
        if depth == 1
            && children.len() == 1
            && let Some(entries) = children.remove(&(None, "message"))
        {
            return build(entries, depth + 1);
        }
        let is_list = children.keys().all(|(index, _)| index.is_some());
        let children = children.into_iter().map(|((_, key), entries)| (key, build(entries, depth + 1)));
        if is_list { children.map(|(_, child)| child).collect() } else { children.collect() }
    }
    let entries = attributes.iter().filter_map(|(name, value)| Some((name.strip_prefix(prefix)?, value)));
    let entries = entries.filter(|(path, _)| path.starts_with(|c: char| c.is_ascii_digit()));
    Some(Vec::from_iter(entries)).filter(|entries| !entries.is_empty()).map(|entries| build(entries, 0))
}
