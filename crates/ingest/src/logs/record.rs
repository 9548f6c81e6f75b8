//! One record of a log, as an episode with its task and reward.

use anyhow::Result;
use rollbook_core::{BlameInput, Episode, Record, Role, Score, Split, StopReason, content_hash, refuse, value_at};
use serde_json::{Value, json};

use super::format::{Format, stop_reason};
use super::{Layout, LogFile};
use crate::conversation;
use crate::fields::{into_text, take, take_at, unpack, without_secrets};
use crate::json;
use crate::message::list;
use crate::tasks::named_split;

/// Where a logged request keeps the model's reply to it.
const REPLIES: [&str; 5] = ["response.choices.0", "choices.0", "response.output.message", "output.message", "response"];

/// One imported episode.
#[derive(Clone, Debug)]
pub struct Imported {
    /// A hash of the record, whatever its spacing and the order of its keys.
    pub fingerprint: String,
    /// The line on which it starts.
    pub line: usize,
    /// Its format.
    pub format: Format,
    /// The conversation.
    pub episode: Episode,
    /// The file's id for the task, or else a hash of the opening messages.
    pub task_id: String,
    /// What the file says of the task, besides its answer.
    pub input: Record,
    /// The expected answer.
    pub expected: Option<Value>,
    /// The split, if the record names one.
    pub split: Option<Split>,
    /// The file's own score.
    pub score: Score,
    /// The fields that have no other place.
    pub metadata: Record,
}

impl Imported {
    pub(super) fn read(
        record: Value,
        format: Format,
        layout: &Layout,
        envelope: &Record,
        file: &LogFile,
        line: usize,
    ) -> Result<Self> {
        let fingerprint = json::fingerprint(&record)?;
        let places = format.places();
        let Value::Object(mut fields) = record else { refuse!("the record is not a JSON object") };
        let messages = messages(&mut fields, format, layout)?;
        let mut episode = conversation::episode(messages)?;
        if episode.messages.is_empty() {
            refuse!("the record has no messages");
        }
        restore_statuses(&mut episode, &mut fields)?;

        let mut record = Value::from(fields);
        json::unpack_lists(&mut record)?;
        let find = |option: &Option<String>, paths: &[&str]| match option {
            Some(path) => value_at(&record, path),
            None => paths.iter().find_map(|path| value_at(&record, path).or_else(|| in_any_case(&record, path))),
        };
        let task_id = match (find(&layout.task_id_at, places.task_id), &layout.task_id_at) {
            (Some(Value::Array(_) | Value::Object(_)), _) => refuse!("the task id is a list or an object"),
            (Some(id), _) if id != "" => json::check_id(id).map(|()| into_text(id.clone()))?,
            (_, Some(path)) => refuse!("there is no task id at `{path}`"),
            _ if matches!(format, Format::SweAgent | Format::MiniSweAgent) => file.stem(),
            _ => opening_hash(&episode),
        };
        let (input, expected) = task(&record, format, envelope, &task_id, &episode);
        let expected = find(&layout.expected_at, places.expected).filter(|answer| *answer != "").cloned().or(expected);

        let is_valid = value_at(&record, "evaluation_result.is_score_valid").is_none_or(|mark| mark != false);
        let mut reward = number(find(&layout.reward_at, places.reward).filter(|_| is_valid)).blame("the reward")?;
        if let (Some(reward), Some(path)) = (&mut reward, &layout.max_reward_at) {
            let Some(most) = number(value_at(&record, path)).blame(path)? else {
                refuse!("there is no number at `{path}`")
            };
            *reward /= most;
        }

        let ending = find(&None, places.ending).and_then(Value::as_str).and_then(stop_reason);
        episode.stop_reason = ending.or_else(|| tau_bench_ending(&record, format)).unwrap_or(episode.stop_reason);
        episode.error = record["error"].as_str().filter(|_| episode.stop_reason.is_failure()).map(str::to_owned);
        let split = record["split"].as_str().and_then(|name| named_split(name).ok());

        let Value::Object(mut metadata) = record else { refuse!("the record is not a JSON object") };
        metadata.retain(|key, _| !["task_id", "reward"].contains(&key.as_str()));
        let score = Score::of(reward);
        let input = without_secrets(input);
        let metadata = without_secrets(metadata);
        Ok(Self { fingerprint, line, format, episode, task_id, input, expected, split, score, metadata })
    }

    /// Whether this is `earlier` with more messages.
    pub(super) fn extends(&self, earlier: &Self) -> bool {
        let now = &self.episode.messages;
        let then = &earlier.episode.messages;
        now.len() > then.len()
            && now
                .iter()
                .zip(then)
                .all(|(a, b)| (a.role, &a.content, &a.tool_calls) == (b.role, &b.content, &b.tool_calls))
    }
}

fn in_any_case<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    value_at(record, crate::records::spelling(record.as_object()?, name)?)
}

/// Takes out of the record all that makes up the conversation.
fn messages(fields: &mut Record, format: Format, layout: &Layout) -> Result<Vec<Value>> {
    let paths = layout.messages_at.as_deref().map_or(format.places().messages.to_vec(), |path| vec![path]);
    let found = paths.iter().find_map(|path| take_at(fields, path));
    if format == Format::Verifiers && layout.messages_at.is_none() {
        return verifiers_messages(fields, found);
    }
    let Some(found) = found else { refuse!("there are no messages at `{}`", paths[0]) };
    let mut messages = list(found).blame(format_args!("`{}`", paths[0]))?;

    if let Some(system) = ["system", "request.system"].iter().find_map(|path| take_at(fields, path)) {
        messages.insert(0, json!({"role": "system", "content": system}));
    }
    for path in REPLIES {
        let (first, rest) = path.split_once('.').unwrap_or((path, ""));
        let reply =
            fields.get(first).and_then(|value| if rest.is_empty() { Some(value) } else { value_at(value, rest) });
        if reply.is_some_and(|reply| reply.get("role").or(reply["message"].get("role")).is_some()) {
            let mut reply = take_at(fields, path).unwrap_or_default();
            // vLLM gives the prompt's ids beside the choices.
            if let Some(ids) =
                ["response.prompt_token_ids", "prompt_token_ids"].iter().find_map(|path| take_at(fields, path))
            {
                reply["prompt_token_ids"] = ids;
            }
            messages.push(reply);
            break;
        }
    }
    Ok(messages)
}

fn verifiers_messages(fields: &mut Record, completion: Option<Value>) -> Result<Vec<Value>> {
    let part = |part: Option<Value>, role: &str, name: &str| match part {
        Some(Value::String(text)) => Ok(vec![json!({"role": role, "content": text})]),
        other => other.map_or(Ok(Vec::new()), list).blame(format_args!("`{name}`")),
    };
    let prompt = part(take(fields, &["prompt"]), "user", "prompt")?;
    let mut completion = part(completion, "assistant", "completion")?;
    // A saved `trajectory` has the tokens of each model call.
    let mut replies: Vec<_> = completion.iter_mut().filter(|message| message["role"] == "assistant").collect();
    if let Some(Value::Array(steps)) =
        fields.get_mut("trajectory").filter(|steps| steps.as_array().map(Vec::len) == Some(replies.len()))
    {
        for (reply, step) in replies.iter_mut().zip(steps.iter_mut().filter_map(Value::as_object_mut)) {
            reply["tokens"] = take(step, &["tokens"]).unwrap_or(json!({}));
        }
    }
    Ok([prompt, completion].concat())
}

/// Our own exports list the statuses that OpenAI's format has no field for.
fn restore_statuses(episode: &mut Episode, fields: &mut Record) -> Result<()> {
    if let Some(statuses) = take(fields, &["call_statuses"]) {
        let statuses: Vec<_> = serde_json::from_value(statuses).blame("`call_statuses`")?;
        if statuses.len() != episode.calls.len() {
            refuse!("`call_statuses` has {} entries, for {} calls", statuses.len(), episode.calls.len());
        }
        episode.calls.iter_mut().zip(statuses).for_each(|(call, status)| call.status = status);
    }
    Ok(())
}

/// Of the messages up to the first of the user's.
fn opening_hash(episode: &Episode) -> String {
    let system = episode.messages.first().filter(|first| first.role == Role::System);
    content_hash(&format!("{} {}", system.map_or("", |system| &system.content), episode.prompt().unwrap_or_default()))
}

/// The input and the expected answer, in formats that describe their tasks. Together they tell two tasks
/// with one id apart.
fn task(
    record: &Value,
    format: Format,
    envelope: &Record,
    task_id: &str,
    episode: &Episode,
) -> (Record, Option<Value>) {
    let fields = |task: Option<&Value>| task.and_then(Value::as_object).cloned().unwrap_or_default();
    match format {
        Format::TauBench => {
            let mut input = fields(value_at(record, "info.task"));
            let answer = ["actions", "outputs"].into_iter().filter_map(|key| input.shift_remove_entry(key));
            let answer: Record = answer.collect();
            (input, (!answer.is_empty()).then(|| answer.into()))
        }
        Format::Tau2Bench => {
            let mut tasks = envelope.get("tasks").and_then(Value::as_array).into_iter().flatten();
            let mut input = fields(tasks.find(|task| task["id"] == task_id));
            let answer = take(&mut input, &["evaluation_criteria"]);
            (input, answer)
        }
        Format::Verifiers => (fields(Some(&json!({"prompt": episode.prompt()}))), None),
        _ => (Record::new(), None),
    }
}

/// tau-bench judges an episode only if it ended before the step limit.
fn tau_bench_ending(record: &Value, format: Format) -> Option<StopReason> {
    let info = record.get("info").filter(|_| format == Format::TauBench)?;
    match (info.get("error"), info.get("reward_info")) {
        (Some(_), _) => Some(StopReason::EnvironmentError),
        (_, Some(Value::Null)) => Some(StopReason::TurnLimit),
        (_, judged) => judged.map(|_| StopReason::Completed),
    }
}

fn number(value: Option<&Value>) -> Result<Option<f64>> {
    let Some(value) = value.filter(|value| *value != "") else { return Ok(None) };
    match unpack(value.clone()) {
        Ok(Value::Number(number)) => Ok(number.as_f64()),
        Ok(Value::Bool(is_success)) => Ok(Some(is_success.into())),
        _ => refuse!("{} is not a number", value.to_string().chars().take(60).collect::<String>()),
    }
}
