//! Recorded responses, by tool and canonical arguments.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use rollbook_core::{BlameInput, CallStatus, Record, ToolCall, fingerprint, refuse};
use serde_json::{Value, json};

use crate::{Outcome, Rows, recording_file};

/// A task, or `None` for all; a tool; and its key arguments.
type Key = (Option<String>, String, String);

pub(crate) struct Recordings {
    /// Each with its place.
    known: Mutex<BTreeMap<Key, (Outcome, String)>>,
    /// The key arguments of the tools that have a choice of them.
    keys: HashMap<String, Vec<String>>,
    /// Where new ones go, and whether each holds for its task alone.
    recorder: Option<(PathBuf, bool)>,
    /// How many contradict an earlier one, and the first of them.
    pub conflicts: Option<(usize, String)>,
}

/// One spelling for equal values: keys in order, whole numbers without a point, and no null fields.
fn canonical(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .filter(|(_, field)| !field.is_null())
                .map(|(name, field)| (name.clone(), canonical(field)));
            BTreeMap::from_iter(fields).into_iter().collect()
        }
        Value::Array(items) => items.iter().map(canonical).collect(),
        Value::Number(number) if number.is_f64() => match number.as_f64() {
            Some(real) if real.fract() == 0.0 && real.abs() < 9e15 => (real as i64).into(),
            _ => value.clone(),
        },
        other => other.clone(),
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// `None` for a stored call that the tool never answered.
fn read(record: &Record) -> Result<Option<(Option<String>, ToolCall, Outcome)>> {
    let field = |names: &[&str]| {
        let mut named =
            record.iter().filter(|(name, _)| names.contains(&&*name.trim().to_lowercase().replace([' ', '-'], "_")));
        named.find_map(|(_, value)| Some(value).filter(|value| !value.is_null()))
    };
    let status = field(&["status"]).map(|status| text(status).to_lowercase());
    if status.as_deref().is_some_and(|status| {
        serde_json::from_value(status.into())
            .is_ok_and(|status: CallStatus| !matches!(status, CallStatus::Ok | CallStatus::Error))
    }) {
        return Ok(None);
    }
    let Some(name) = field(&["tool", "name"]) else { refuse!("it has no `tool`") };
    let arguments = match field(&["arguments"]) {
        Some(Value::Object(arguments)) => arguments.clone(),
        Some(other) => serde_json::from_str(&text(other)).blame("`arguments` is not a JSON object")?,
        None => refuse!("it has no `arguments`"),
    };
    let outcome = match (field(&["error"]), field(&["response", "result"])) {
        (Some(error), _) => Outcome::failed(text(error)),
        (None, Some(response)) if status.as_deref() == Some("error") => {
            Outcome { status: CallStatus::Error, text: text(response) }
        }
        (None, Some(response)) => Outcome::ok(text(response)),
        (None, None) if record.contains_key("response") => Outcome::ok("null"),
        (None, None) => refuse!("it has neither `response` nor `error`"),
    };
    Ok(Some((field(&["task_id", "task"]).map(text), ToolCall { name: text(name), arguments }, outcome)))
}

impl Recordings {
    /// Of recordings that disagree, the first that is no error stands.
    pub(crate) fn new(
        rows: Rows,
        keys: HashMap<String, Vec<String>>,
        recorder: Option<(PathBuf, bool)>,
    ) -> Result<Self> {
        let mut recordings = Self { known: Mutex::default(), keys, recorder, conflicts: None };
        let mut known = BTreeMap::new();
        for (place, record) in rows {
            let Some((task, call, outcome)) = read(&record).blame(&place)? else { continue };
            let (first, first_place) =
                known.entry(recordings.key(task, &call)).or_insert((outcome.clone(), place.clone()));
            let parsed = |outcome: &Outcome| serde_json::from_str(&outcome.text).map(|value| canonical(&value)).ok();
            if *first != outcome
                && (first.status != outcome.status || parsed(first).is_none() || parsed(first) != parsed(&outcome))
            {
                let example =
                    || (0, format!("{first_place} and {place} answer one call of `{}` differently", call.name));
                recordings.conflicts.get_or_insert_with(example).0 += 1;
                if (first.status, outcome.status) == (CallStatus::Error, CallStatus::Ok) {
                    *first = outcome;
                    *first_place = place;
                }
            }
        }
        recordings.known = Mutex::new(known);
        Ok(recordings)
    }

    fn key(&self, task: Option<String>, call: &ToolCall) -> Key {
        let mut arguments = call.arguments.clone();
        arguments.retain(|name, _| self.keys.get(&call.name).is_none_or(|keys| keys.contains(name)));
        (task, call.name.clone(), canonical(&arguments.into()).to_string())
    }

    fn known(&self) -> std::sync::MutexGuard<'_, BTreeMap<Key, (Outcome, String)>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.recorder.is_some()
    }

    /// The tools that have any.
    pub(crate) fn tools(&self) -> std::collections::BTreeSet<String> {
        self.known().keys().map(|(_, tool, _)| tool.clone()).collect()
    }

    /// The tasks that have any of their own.
    pub(crate) fn tasks(&self) -> std::collections::BTreeSet<String> {
        self.known().keys().filter_map(|(task, ..)| task.clone()).collect()
    }

    /// While recording they keep growing, so they cannot be held to a hash.
    pub(crate) fn identity(&self) -> Value {
        let each =
            || self.known().iter().map(|(key, (outcome, _))| json!([key, outcome.status, outcome.text])).collect();
        if self.is_recording() { "recording".into() } else { fingerprint(each()).into() }
    }

    /// A task's own recording comes before a general one.
    pub(crate) fn find(&self, task_id: &str, call: &ToolCall) -> Option<Outcome> {
        let known = self.known();
        [Some(task_id.to_owned()), None].into_iter().find_map(|task| Some(known.get(&self.key(task, call))?.0.clone()))
    }

    /// Keeps a live answer, if recording. Of two episodes that missed together, both get the first's.
    pub(crate) fn record(&self, task_id: &str, call: &ToolCall, outcome: Outcome) -> Result<Outcome> {
        // An error may well pass, and would be replayed for ever.
        let Some((path, per_task)) = self.recorder.as_ref().filter(|_| outcome.status == CallStatus::Ok) else {
            return Ok(outcome);
        };
        let task = per_task.then(|| task_id.to_owned());
        let mut known = self.known();
        let key = self.key(task.clone(), call);
        if let Some((first, _)) = known.get(&key) {
            return Ok(first.clone());
        }
        let line = json!({"task_id": task, "tool": call.name, "arguments": call.arguments, "response": outcome.text});
        recording_file::append(path, &format!("{line}\n"))
            .with_context(|| format!("cannot record to {}", path.display()))?;
        known.insert(key, (outcome.clone(), String::new()));
        Ok(outcome)
    }
}
