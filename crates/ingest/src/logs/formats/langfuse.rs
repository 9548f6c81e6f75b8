//! Langfuse's traces with their observations, as its pages download them, its API gives them, or its exports list them.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::Record;
use serde_json::Value;

use super::{Split, Stated, into_items, into_record, otel, text};
use crate::fields::{first, nested, take};
use crate::logs::model_calls::{self, Span, ToolRun};
use crate::logs::payload;

fn is_observation(record: &Value) -> bool {
    record["type"].is_string() && record.get("traceId").or(record.get("trace_id")).is_some()
}

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let is_trace = |record: &Value| {
        let is_listed = record["htmlPath"].is_string() || record.get("bookmarked").is_some();
        record["trace"].is_object() && record["observations"].is_array()
            || is_observation(&record["observations"][0])
            || is_listed
    };
    [record, &record["data"][0]].into_iter().any(|record| is_trace(record) || is_observation(record))
}

pub(super) fn traces(mut record: Record) -> Split {
    let items = take(&mut record, &["data"]).map_or_else(|| vec![record.into()], |page| into_items(Some(page)));
    if !items.iter().all(is_observation) {
        return Split::Rollouts(items);
    }
    let trace_id =
        |item: &Value| item.as_object().and_then(|fields| text(fields, &["traceId", "trace_id"])).unwrap_or_default();
    Split::Spans(items.into_iter().map(|item| (trace_id(&item), item)).collect())
}

pub(super) fn read(fields: &mut Record) -> Result<Stated> {
    let observations = into_items(take(fields, &["observations"]));
    let mut trace = into_record(take(fields, &["trace"]));
    trace.shift_remove("observations");
    fields.append(&mut trace);
    let mut spans = Vec::from_iter(observations.into_iter().map(|observation| span(&into_record(Some(observation)))));
    // Where no generation has a reply, the trace's own input and output are all that there is.
    if spans.iter().all(|span| span.output.is_empty()) {
        let prompts = Vec::from_iter(spans.iter().filter(|span| !span.input.is_empty()).map(|span| span.input.clone()));
        spans.retain(|span| span.error.is_some());
        fields.extend(
            (spans.is_empty() && !prompts.is_empty()).then(|| ("other_conversations".to_owned(), prompts.into())),
        );
        if spans.iter().all(|span| span.input.is_empty()) {
            spans.push(generation(fields));
        }
    }
    let conversation = model_calls::conversation(spans, fields)?;

    // The number of a category is no score. Several raters can give a score of one name.
    let scores = fields
        .get("scores")
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
        .filter(|score| score["dataType"] != "CATEGORICAL");
    let mut by_name = BTreeMap::<_, Vec<f64>>::new();
    for (name, value) in scores.filter_map(|score| score["name"].as_str().zip(score["value"].as_f64())) {
        by_name.entry(name.to_owned()).or_default().push(value);
    }
    let mean = |values: Vec<f64>| Value::from(values.iter().sum::<f64>() / values.len() as f64);
    let components: Record = by_name.into_iter().map(|(name, values)| (name, mean(values))).collect();
    let only = components.values().next().filter(|_| components.len() == 1);
    let plain = Stated::plain(&into_record(fields.get("metadata").cloned()));
    Ok(Stated {
        id: text(fields, &["trace_id", "id"]),
        messages: conversation.messages,
        error: conversation.error,
        reward: components.get("reward").or(only).cloned().or(plain.reward.clone()),
        components,
        ..plain
    })
}

fn generation(fields: &Record) -> Span {
    let side =
        |key, role| first(fields, &[key]).cloned().map(|found| payload::messages(found, role)).unwrap_or_default();
    Span { input: side("input", "user"), output: side("output", "assistant"), ..Span::default() }
}

fn span(observation: &Record) -> Span {
    let metadata = into_record(observation.get("metadata").cloned());
    let attributes = into_record(metadata.get("attributes").cloned());
    let traced = otel::of_attributes(&attributes);
    let work = match text(observation, &["type"]).unwrap_or_default().to_uppercase().as_str() {
        "GENERATION" => {
            let own = generation(observation);
            // Where the input is only text, or Python's names for some objects, the attributes may have its messages.
            let is_text = matches!(&own.input[..], [only] if only["content"].is_string()) && traced.input.len() > 1;
            let is_unread =
                is_text && observation.get("input").is_some_and(|input| nested(input.clone())[0].get("role").is_none());
            Span { input: if is_unread || own.input.is_empty() { traced.input } else { own.input }, ..own }
        }
        "TOOL" => {
            let tool = ToolRun {
                name: text(&attributes, &["gen_ai.tool.name"]).or(text(observation, &["name"])).unwrap_or_default(),
                call_id: text(&attributes, &["gen_ai.tool.call.id"]),
                result: first(observation, &["output"]).cloned(),
            };
            Span { tool: Some(tool), ..Span::default() }
        }
        _ => {
            let tool = traced
                .tool
                .map(|tool| ToolRun { result: tool.result.or(first(observation, &["output"]).cloned()), ..tool });
            Span { tool, ..Span::default() }
        }
    };
    let has_failed = text(observation, &["level"]).is_some_and(|level| level == "ERROR");
    Span {
        id: text(observation, &["id"]).unwrap_or_default(),
        parent: otel::parent(observation),
        start: text(observation, &["startTime", "start_time"]).unwrap_or_default(),
        error: has_failed.then(|| {
            text(observation, &["statusMessage", "status_message"]).unwrap_or("the observation failed".into())
        }),
        ..work
    }
}
