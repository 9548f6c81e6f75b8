//! ART's `trajectories/SPLIT/STEP.parquet`, with a row for each trajectory, and its older JSONL, with a line for each group.

use anyhow::Result;
use rollbook_core::{BlameInput, Record};
use serde_json::{Value, json};

use super::{Source, Stated, into_items, into_record, numbers_within};
use crate::fields::{first, into_text, nested, take};
use crate::logs::model_calls::{self, Span};
use crate::logs::payload;
use crate::message::list;
use crate::tasks::named_split;

pub(in crate::logs) fn wrote(record: &Value) -> bool {
    let has = |key: &str| record.get(key).is_some();
    let is_trajectory = |item: &Value| item.get("messages_and_choices").or(item.get("exchanges")).is_some();
    let is_group = record["trajectories"]
        .as_array()
        .is_some_and(|items| items.iter().any(is_trajectory) || items.is_empty() && has("metadata"));
    is_group
        || is_trajectory(record)
        || has("group_index") && (has("trajectory_json") || has("messages") && has("logs"))
}

/// Makes an item of each trajectory, and of each exception that a group has in place of one.
pub(super) fn trajectories(mut record: Record, line: usize) -> Vec<Value> {
    let index = record.get("group_index").cloned();
    let is_first_of_group = first(&record, &["trajectory_index"]).is_none_or(|index| index == 0);
    let (mut group, trajectories) = match (take(&mut record, &["trajectories"]), take(&mut record, &["group_json"])) {
        (Some(listed), _) => (record, into_items(Some(listed))),
        // The other columns only repeat these two.
        (_, Some(group)) => {
            (into_record(Some(group)), Vec::from_iter(take(&mut record, &["trajectory_json"]).map(nested)))
        }
        _ => return vec![record.into()],
    };
    let exceptions = into_items(take(&mut group, &["exceptions"]).filter(|_| is_first_of_group));
    let opening = trajectories.first().and_then(Value::as_object).and_then(|first| messages(&mut first.clone()).ok());
    let opening = Vec::from_iter(
        opening.into_iter().flatten().take_while(|message| message["role"] == "system" || message["role"] == "user"),
    );
    let metadata = trajectories.first().map(|first| first["metadata"].clone());
    let failures =
        exceptions.into_iter().map(|error| json!({"messages": opening, "error": error, "metadata": metadata}));
    let mut items = Vec::from_iter(trajectories.into_iter().chain(failures));
    for item in items.iter_mut().filter_map(Value::as_object_mut) {
        item.insert("group_index".into(), index.clone().unwrap_or((line - 1).into()));
        item.insert("group".into(), group.clone().into());
    }
    items
}

fn messages(fields: &mut Record) -> Result<Vec<Value>> {
    if let Some(listed) = take(fields, &["messages_and_choices", "messages"]).filter(|listed| *listed != json!([])) {
        return list(listed).blame("its messages");
    }
    let exchanges = into_record(take(fields, &["exchanges"])).into_values().flat_map(|of_api| into_items(Some(of_api)));
    let spans = exchanges.map(|exchange| Span {
        start: into_text(exchange["start_time"].clone()),
        input: payload::messages(exchange["request"].clone(), "user"),
        output: payload::messages(exchange["response"].clone(), "assistant"),
        ..Span::default()
    });
    let spans = Vec::from_iter(spans);
    if spans.is_empty() { Ok(Vec::new()) } else { Ok(model_calls::conversation(spans, fields)?.messages) }
}

pub(super) fn read(fields: &mut Record, source: &Source<'_>) -> Result<Stated> {
    let messages = messages(fields)?;
    if let Some(others) = take(fields, &["additional_histories"]).filter(|others| *others != json!([])) {
        fields.insert("other_conversations".into(), others);
    }
    let plain = Stated::plain(fields).or_step_in_path(source.hints.file_number);
    let metadata = into_record(fields.get("metadata").cloned());
    Ok(Stated {
        messages,
        task_id: first(&metadata, &["scenario_id", "task_id"]).cloned().or(plain.task_id.clone()),
        // The writer leaves out a field that has its default.
        reward: Some(fields.get("reward").cloned().unwrap_or(0.into())).filter(|_| plain.error.is_none()),
        components: numbers_within(fields.get("metrics")),
        group: first(fields, &["group_index"]).cloned(),
        split: named_split(&source.hints.folder).ok().or(plain.split),
        ..plain
    })
}
