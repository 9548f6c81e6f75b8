//! verifiers' `traces.jsonl`. An episode has a trace for each agent, and a trace is a tree of messages.

use anyhow::Result;
use rollbook_core::{Record, StopReason, refuse};
use serde_json::{Value, json};

use super::trl::part;
use super::{Stated, chat, into_items, numbers_within, text};
use crate::fields::{first, take};
use crate::json;
use crate::logs::ending::stop_reason;

pub(super) fn wrote(record: &Value) -> bool {
    record["task"].is_object() && (record["traces"].is_array() || record["nodes"].is_array())
}

/// Makes an item of each trace, with its episode's fields under `episode`. An episode that failed at once has no trace.
pub(super) fn traces(mut record: Record) -> Vec<Value> {
    if !record.get("traces").is_some_and(Value::is_array) {
        return vec![record.into()];
    }
    let mut traces = into_items(take(&mut record, &["traces"]));
    let task = take(&mut record, &["task"]);
    // A judge or a simulated user is not the policy.
    let is_policy = |trace: &Value| trace["agent"]["trainable"] != false;
    if traces.iter().any(is_policy) && !traces.iter().all(is_policy) {
        let others: Value = traces.extract_if(.., |trace| !is_policy(trace)).collect();
        traces[0]
            .as_object_mut()
            .into_iter()
            .for_each(|first| _ = first.insert("other_conversations".into(), others.clone()));
    }
    if traces.is_empty() {
        traces.push(json!({"id": record.get("id"), "ok": false}));
    }
    for trace in traces.iter_mut().filter_map(Value::as_object_mut) {
        trace.entry("task").or_insert(task.clone().into());
        trace.entry("nodes").or_insert(json!([]));
        trace.insert("episode".into(), record.clone().into());
    }
    traces
}

pub(super) fn read(fields: &mut Record) -> Result<Stated> {
    let branch = last_branch(fields)?;
    let advantage = first(fields, &["info.advantage", "advantage"]).and_then(Value::as_f64).or(branch.advantage);
    let mut messages = branch.messages;
    if messages.is_empty() {
        messages
            .extend(first(fields, &["task.data.system_prompt"]).map(|text| json!({"role": "system", "content": text})));
        messages.extend(
            first(fields, &["task.data.prompt", "task.prompt"])
                .cloned()
                .map(|prompt| part(prompt, "user"))
                .transpose()?
                .into_iter()
                .flatten(),
        );
    }

    let mut components = numbers_within(fields.get("metrics"));
    let mut reward = None;
    for (name, entry) in fields.get("rewards").and_then(Value::as_object).into_iter().flatten() {
        let Some(score) = entry.get("score").unwrap_or(entry).as_f64() else { continue };
        *reward.get_or_insert(0.0) += score * entry["weight"].as_f64().unwrap_or(1.0);
        components.insert(name.clone(), score.into());
    }

    // A trace that is `ok` has recovered from any errors that it lists. Its episode can still fail, as in scoring it.
    let has_episode_failed = first(fields, &["episode.ok"]).is_some_and(|mark| mark == false)
        && first(fields, &["episode.errors.0"]).is_some();
    let is_ok = first(fields, &["ok"]).map(|mark| mark == true && !has_episode_failed);
    let errors = ["errors", "episode.errors"].into_iter().find_map(|path| first(fields, &[path])?.as_array()?.last());
    let error = errors
        .cloned()
        .or((is_ok == Some(false)).then(|| "the trace is not marked ok".into()))
        .filter(|_| is_ok != Some(true));
    let condition = match text(fields, &["stop_condition"]).as_deref() {
        Some("max_output_tokens") => Some(StopReason::EpisodeTokenLimit),
        Some("error") if error.is_some() => None,
        word => word.and_then(|word| stop_reason(&word.into())),
    };
    let family = text(fields, &["episode.env.name", "episode.env.id", "env_name"]);
    let task = text(fields, &["task.data.id", "task.data.idx", "task.idx", "task.key", "task.hash"]);
    // Agents that play against each other are not ranked against each other.
    let group = text(fields, &["episode.group.id", "group_id"]);
    let agent = text(fields, &["agent.name"]).filter(|name| name != "agent");
    let group = [group, agent].into_iter().flatten().reduce(|group, agent| format!("{group}/{agent}"));
    Ok(Stated {
        id: text(fields, &["id"]),
        messages,
        task_id: task.map(|task| family.as_ref().map_or(task.clone(), |family| format!("{family}/{task}")).into()),
        expected: first(fields, &["task.data.answer", "task.answer"]).cloned(),
        family,
        reward: reward.map(Value::from),
        components,
        advantage,
        group: group.map(Value::from),
        ending: chat::flagged_ending(fields).or(condition),
        error,
        ..Stated::plain(fields)
    })
}

#[derive(Default)]
struct Branch {
    messages: Vec<Value>,
    advantage: Option<f64>,
}

/// Takes the path from the root to the last reply. The other messages stay, as `other_conversations`.
fn last_branch(fields: &mut Record) -> Result<Branch> {
    let mut nodes = into_items(take(fields, &["nodes"]));
    // With sub-agents, the newest message need not be the main agent's, whose reply the trace names.
    let named = first(fields, &["root_reply"]).and_then(Value::as_str).map(str::trim);
    let is_named = |node: &Value| {
        node["message"]["role"] == "assistant" && node["message"]["content"].as_str().map(str::trim) == named
    };
    let last = nodes.iter().rposition(|node| named.is_some() && is_named(node));
    let mut path = Vec::from_iter(last.or(nodes.len().checked_sub(1)));
    while let Some(&index) = path.last()
        && let Some(parent) = nodes[index]["parent"].as_u64()
    {
        if parent as usize >= index {
            refuse!("the node {index} has the parent {parent}, which does not come before it");
        }
        path.push(parent as usize);
    }
    for call in fields.get("calls").and_then(Value::as_array).into_iter().flatten() {
        let node = call["node"].as_u64().and_then(|index| nodes.get_mut(index as usize));
        if let Some(Value::Object(message)) = node.and_then(|node| node.get_mut("message")) {
            message.extend(call.get("finish_reason").map(|reason| ("finish_reason".to_owned(), reason.clone())));
        }
    }

    let mut branch = Branch::default();
    let mut added_ids = Vec::new();
    for index in path.into_iter().rev() {
        let mut node = nodes[index].take();
        json::unpack_lists(&mut node)?;
        let Some(Value::Object(mut message)) = node.get_mut("message").map(Value::take) else {
            refuse!("the node {index} has no message")
        };
        let ids = into_items(Some(node["token_ids"].take()));
        let is_sampled = |position: &usize| node["mask"][*position] == true;
        let start = (0..ids.len()).find(is_sampled).unwrap_or(ids.len());
        let end = (0..ids.len()).rfind(is_sampled).map_or(start, |last| last + 1);
        added_ids.extend_from_slice(&ids[..start]);
        if start < end {
            let tokens = json!({"added_ids": added_ids, "completion_ids": ids[start..end], "completion_logprobs": node["logprobs"]});
            message.insert("tokens".into(), tokens);
            added_ids = ids[end..].to_vec();
        }
        branch.advantage = branch.advantage.or(node["advantages"][0].as_f64());
        branch.messages.push(message.into());
    }
    nodes.retain(|node| !node.is_null());
    if !nodes.is_empty() {
        nodes.extend(into_items(take(fields, &["other_conversations"])));
        fields.insert("other_conversations".into(), nodes.into());
    }
    Ok(branch)
}
