//! The formats that have a list of messages, and differ only in where they keep things.

use anyhow::Result;
use rollbook_core::{BlameInput, Record, StopReason, refuse, value_at};
use serde_json::{Value, json};

use super::{Source, Stated, into_record, text};
use crate::fields::{first, take, take_at};
use crate::logs::Format;
use crate::logs::ending::{is_breakage, stop_reason};
use crate::message::list;

/// Where a logged request keeps the model's reply to it.
const REPLIES: [&str; 5] = ["response.choices.0", "choices.0", "response.output.message", "output.message", "response"];
const MAX_CHOICES: usize = 1024;

/// Paths within a record. Of several, the first that is there counts.
struct Places {
    messages: &'static [&'static str],
    task_id: &'static [&'static str],
    expected: &'static [&'static str],
    reward: &'static [&'static str],
    ending: &'static [&'static str],
}

const PLAIN: Places = Places {
    messages: &["messages", "request.messages", "conversations", "contents"],
    task_id: &["task_id"],
    expected: &["expected"],
    reward: &["reward"],
    ending: &[
        "stop_reason",
        "finish_reason",
        "stop_condition",
        "termination_reason",
        "stopReason",
        "response.stopReason",
    ],
};

fn places(format: Format) -> Places {
    match format {
        Format::EvalProtocol => Places {
            task_id: &["input_metadata.row_id", "task_id"],
            expected: &["ground_truth", "expected"],
            reward: &["reward", "evaluation_result.score"],
            ending: &["stop_reason", "rollout_status.termination_reason", "rollout_status.status"],
            ..PLAIN
        },
        Format::TauBench => Places { messages: &["traj"], ..PLAIN },
        Format::Tau2Bench => Places { reward: &["reward_info.reward"], ending: &["termination_reason"], ..PLAIN },
        Format::Atif => Places { messages: &["steps"], ..PLAIN },
        Format::SweAgent | Format::MiniSweAgent => Places {
            messages: &["history", "messages"],
            task_id: &["instance_id", "replay_config.problem_statement.id"],
            ending: &["info.exit_status"],
            ..PLAIN
        },
        _ => PLAIN,
    }
}

/// Makes an item of each choice of a response. The first stays the whole record, whose hash is its rollout's id.
pub(super) fn choices(record: Record) -> Vec<Value> {
    let record = Value::from(record);
    let Some((pointer, choices)) = ["/response/choices", "/choices"].into_iter().find_map(|pointer| {
        let choices = record.pointer(pointer)?.as_array()?;
        ((2..=MAX_CHOICES).contains(&choices.len()) && choices[0].get("message").is_some())
            .then_some((pointer, choices))
    }) else {
        return vec![record];
    };
    let with_only = |request: &Value, choices: Value| {
        let mut item = request.clone();
        item.pointer_mut(pointer).into_iter().for_each(|place| *place = choices.clone());
        item
    };
    let request = with_only(&record, Value::Null);
    let further = Vec::from_iter(choices[1..].iter().map(|choice| with_only(&request, json!([choice]))));
    [record].into_iter().chain(further).collect()
}

pub(super) fn read(format: Format, fields: &mut Record, source: &Source<'_>) -> Result<Stated> {
    let places = places(format);
    let mut stated = Stated::plain(fields);
    stated.task_id = first(fields, places.task_id).cloned();
    stated.expected = first(fields, places.expected).cloned();
    stated.reward = first(fields, places.reward).cloned();
    stated.is_score_invalid = first(fields, &["evaluation_result.is_score_valid"]).is_some_and(|mark| mark == false);
    stated.ending = first(fields, places.ending).and_then(stop_reason).or_else(|| flagged_ending(fields));
    if stated.ending == Some(StopReason::Completed) {
        stated.error = None;
    }
    stated.error = stated.error.or_else(|| first(fields, &["response.error"]).cloned());
    match format {
        Format::TauBench => tau_bench(fields, &mut stated),
        Format::Tau2Bench => {
            let id = text(fields, places.task_id);
            let mut tasks = source.envelope.get("tasks").and_then(Value::as_array).into_iter().flatten();
            stated.input = into_record(tasks.find(|task| task["id"].as_str() == id.as_deref()).cloned());
            let criteria = take(&mut stated.input, &["evaluation_criteria"]);
            stated.expected = stated.expected.or(criteria);
        }
        Format::SweAgent | Format::MiniSweAgent => _ = stated.task_id.get_or_insert_with(|| source.file.stem().into()),
        _ => {}
    }
    let paths = source.layout.messages_at.as_deref().map_or(places.messages.to_vec(), |path| vec![path]);
    stated.messages = messages(fields, &paths)?;
    let ends_on_reply = stated
        .messages
        .last()
        .is_some_and(|last| last["role"] == "assistant" || last["message"]["role"] == "assistant");
    if ends_on_reply && stated.reward.is_some() && stated.ending.is_none() {
        stated.error = stated.error.filter(is_breakage);
    }
    Ok(stated)
}

/// Reads an ending that a log states as a flag.
pub(super) fn flagged_ending(fields: &Record) -> Option<StopReason> {
    let is_set = |names: &[&str]| names.iter().any(|name| fields.get(*name).is_some_and(|mark| mark == true));
    let timed_out = is_set(&["is_timeout", "timed_out"]).then_some(StopReason::TimeLimit);
    timed_out.or(is_set(&["is_truncated", "truncated"]).then_some(StopReason::TurnTokenLimit))
}

/// Takes out of the record all that makes up the conversation.
pub(super) fn messages(fields: &mut Record, paths: &[&str]) -> Result<Vec<Value>> {
    let Some(found) = paths.iter().find_map(|path| take_at(fields, path)) else {
        refuse!("there are no messages at `{}`", paths[0])
    };
    let mut messages = list(found).blame(format_args!("`{}`", paths[0]))?;
    if let Some(system) = ["system", "request.system"].iter().find_map(|path| take_at(fields, path)) {
        messages.insert(0, json!({"role": "system", "content": system}));
    }
    let is_reply = |reply: &Value| reply.get("role").or(value_at(reply, "message.role")).is_some();
    if let Some(path) = REPLIES.into_iter().find(|path| first(fields, &[path]).is_some_and(is_reply)) {
        let mut reply = take_at(fields, path).unwrap_or_default();
        // vLLM gives the prompt's ids beside the choices.
        if let Some(ids) =
            ["response.prompt_token_ids", "prompt_token_ids"].iter().find_map(|path| take_at(fields, path))
        {
            reply["prompt_token_ids"] = ids;
        }
        messages.push(reply);
    }
    Ok(messages)
}

fn tau_bench(fields: &Record, stated: &mut Stated) {
    stated.input = into_record(first(fields, &["info.task"]).cloned());
    let answer: Record =
        ["actions", "outputs"].into_iter().filter_map(|key| stated.input.shift_remove_entry(key)).collect();
    stated.expected = stated.expected.take().or((!answer.is_empty()).then(|| answer.into()));
    let Some(info) = fields.get("info") else { return };
    stated.error = stated.error.take().or(info.get("error").cloned());
    // It judges an episode only if that ended before the step limit.
    stated.ending = stated.ending.or(match (info.get("error"), info.get("reward_info")) {
        (Some(_), _) => Some(StopReason::EnvironmentError),
        (_, Some(Value::Null)) => Some(StopReason::TurnLimit),
        (_, judged) => judged.map(|_| StopReason::Completed),
    });
}
