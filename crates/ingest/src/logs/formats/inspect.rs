//! Inspect's logs: a header, and a sample for each task and epoch.

use anyhow::Result;
use rollbook_core::{BlameInput, Record, StopReason};
use serde_json::{Value, json};

use super::trl::part;
use super::{Source, Split, Stated, into_items, into_record, number, text};
use crate::fields::{first, take};
use crate::json;
use crate::logs::ending::stop_reason;
use crate::message::list;

const ATTACHMENT: &str = "attachment://";

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let is_sample = |item: &Value| ["id", "epoch", "target", "messages"].iter().all(|key| item.get(key).is_some());
    is_sample(record) || record.get("messages").is_none() && is_sample(&record["samples"][0])
}

pub(super) fn samples(mut record: Record) -> Split {
    if record.contains_key("epoch") {
        return Split::Rollouts(vec![record.into()]);
    }
    let items = into_items(take(&mut record, &["samples"]));
    record.values_mut().for_each(|field| _ = json::unpack_lists(field));
    Split::Log { header: record, items }
}

pub(super) fn read(fields: &mut Record, source: &Source<'_>) -> Result<Stated> {
    let mut messages = take(fields, &["messages"]).map_or(Ok(Vec::new()), list).blame("`messages`")?;
    if messages.is_empty() {
        messages = fields.get("input").cloned().map_or(Ok(Vec::new()), |input| part(input, "user")).blame("`input`")?;
    }
    let attachments = into_record(fields.get("attachments").cloned());
    messages.iter_mut().for_each(|message| attach(message, &attachments));

    // The oldest logs have one score, with no name.
    let scores = fields.get("scores").cloned().or_else(|| Some(json!({"score": fields.get("score")?})));
    let mut components = Record::new();
    let mut reward = None;
    for (index, (scorer, score)) in into_record(scores).into_iter().enumerate() {
        let parts = match &score["value"] {
            Value::Object(parts) => Vec::from_iter(parts.iter().map(|(key, value)| (format!("{scorer}/{key}"), value))),
            value => vec![(scorer, value)],
        };
        let numbers = Vec::from_iter(
            parts.into_iter().filter_map(|(name, value)| Some((name, Value::from(number(Some(value)).ok()??)))),
        );
        if let (0, [(_, only)]) = (index, &numbers[..]) {
            reward = Some(only.clone());
        }
        components.extend(numbers);
    }

    let limit = text(fields, &["limit.type"]).map(|kind| match kind.as_str() {
        "context" => StopReason::ContextLimit,
        "time" | "working" => StopReason::TimeLimit,
        "token" | "cost" => StopReason::EpisodeTokenLimit,
        _ => StopReason::TurnLimit,
    });
    let error = first(fields, &["error"]).cloned();
    let cut = first(fields, &["output.choices.0.stop_reason"]).and_then(stop_reason).filter(|_| error.is_none());
    let family = text(source.envelope, &["eval.task"]);
    Ok(Stated {
        messages,
        task_id: first(fields, &["task_id", "id"]).cloned(),
        input: Record::from_iter(family.clone().map(|task| ("task".to_owned(), task.into()))),
        expected: first(fields, &["target"]).cloned(),
        family,
        reward: reward.or(first(fields, &["reward"]).cloned()),
        components,
        ending: limit.or(cut),
        error,
        ..Stated::plain(fields)
    })
}

/// Puts back the long texts that are stored once, under their hashes.
fn attach(value: &mut Value, attachments: &Record) {
    match value {
        Value::String(text) => {
            if let Some(whole) = text.strip_prefix(ATTACHMENT).and_then(|hash| attachments.get(hash)) {
                *value = whole.clone();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| attach(item, attachments)),
        // An image stays a reference, since the sample's `attachments` are kept.
        Value::Object(fields) => {
            fields.iter_mut().filter(|(key, _)| *key != "image").for_each(|(_, field)| attach(field, attachments))
        }
        _ => {}
    }
}
