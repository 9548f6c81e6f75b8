//! The formats of logs: their names, and how each is recognised.

use std::fmt;
use std::str::FromStr;

use anyhow::anyhow;
use rollbook_core::{did_you_mean, value_at};
use serde_json::Value;

use super::Layout;
use super::formats::{art, inspect, langfuse, otel, prime_rl, responses, trl, verifiers, verl};
use super::path_hints::PathHints;

/// The tool that wrote a record. Messages are read alike in all, so a format only says where things are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Format {
    OpenAi,
    Anthropic,
    Bedrock,
    EvalProtocol,
    TauBench,
    Tau2Bench,
    Verifiers,
    Atif,
    SweAgent,
    MiniSweAgent,
    Verl,
    Trl,
    PrimeRl,
    Art,
    Responses,
    Inspect,
    OpenTelemetry,
    Langfuse,
}

const NAMES: [(&str, Format); 18] = [
    ("openai", Format::OpenAi),
    ("anthropic", Format::Anthropic),
    ("bedrock", Format::Bedrock),
    ("eval-protocol", Format::EvalProtocol),
    ("tau-bench", Format::TauBench),
    ("tau2-bench", Format::Tau2Bench),
    ("verifiers", Format::Verifiers),
    ("atif", Format::Atif),
    ("swe-agent", Format::SweAgent),
    ("mini-swe-agent", Format::MiniSweAgent),
    ("verl", Format::Verl),
    ("trl", Format::Trl),
    ("prime-rl", Format::PrimeRl),
    ("art", Format::Art),
    ("responses", Format::Responses),
    ("inspect", Format::Inspect),
    ("otel", Format::OpenTelemetry),
    ("langfuse", Format::Langfuse),
];

impl Format {
    pub(super) fn recognise(record: &Value, layout: &Layout, hints: &PathHints) -> Option<Self> {
        let has = |path| value_at(record, path).is_some();
        let is_list = |path| value_at(record, path).is_some_and(Value::is_array);
        let starts = |key, start| record[key].as_str().is_some_and(|text| text.starts_with(start));
        let mut keys = record.as_object()?.keys();
        let has_messages = keys.any(|key| key.eq_ignore_ascii_case("messages"))
            || is_list("request.messages")
            || is_list("conversations")
            || has("contents.0.parts");
        // The user's own path for the messages overrides the formats that piece theirs together.
        let is_free = layout.messages_at.is_none();
        let messages = value_at(record, layout.messages_at.as_deref().unwrap_or("messages")).and_then(Value::as_array);
        let blocks = || messages.into_iter().flatten().filter_map(|message| message["content"].as_array()).flatten();
        Some(match () {
            () if is_list("traj") => Self::TauBench,
            () if starts("schema_version", "ATIF") => Self::Atif,
            () if is_list("history") && (has("trajectory") || has("info")) => Self::SweAgent,
            () if starts("trajectory_format", "mini-swe-agent") || has("info.mini_version") => Self::MiniSweAgent,
            () if is_free && art::wrote(record) => Self::Art,
            () if is_free && inspect::wrote(record) => Self::Inspect,
            () if !has_messages && is_free && langfuse::wrote(record) => Self::Langfuse,
            () if !has_messages && is_free && responses::wrote(record) => Self::Responses,
            () if !has_messages && is_free && trl::wrote(record) => Self::Trl,
            () if !has_messages && is_free && prime_rl::wrote(record, hints) => Self::PrimeRl,
            () if !has_messages && verifiers::wrote(record) => Self::Verifiers,
            () if !has_messages && is_free && verl::wrote(record) => Self::Verl,
            () if !has_messages && is_free && otel::wrote(record) => Self::OpenTelemetry,
            () if !has_messages && is_free => return None,
            () if has("termination_reason") && record.get("reward_info").is_some() => Self::Tau2Bench,
            () if has("input_metadata") || has("evaluation_result") => Self::EvalProtocol,
            () if blocks().any(|block| block.is_object() && block.get("type").is_none()) => Self::Bedrock,
            () if blocks().any(|block| block["type"] == "tool_use" || block["type"] == "thinking") => Self::Anthropic,
            () => Self::OpenAi,
        })
    }
}

/// Why a record is in no known format, with the options that would read it.
pub(super) fn advice(record: &Value, layout: &Layout) -> anyhow::Error {
    let Some(fields) = record.as_object() else { return anyhow!("the record is not a JSON object") };
    if fields.contains_key("responses_create_params") {
        return anyhow!(
            "the record is a task of NeMo Gym's, with no `response.output`; import the rollouts that were collected for it"
        );
    }
    let Some(path) = find_messages(record, true).or_else(|| find_messages(record, false)) else {
        let keys: String = fields.keys().map(String::as_str).collect::<Vec<_>>().join(", ").chars().take(200).collect();
        return anyhow!("the record has no `messages`, and is in no known format; its fields are: {keys}");
    };
    let path = path.join(".");
    let options = match path.split_once(".0.").filter(|_| layout.records_at.is_none()) {
        Some((records, messages)) => format!("--records-at {records} --messages-at {messages}"),
        None => format!("--messages-at {path}"),
    };
    anyhow!("the record is in no known format; try `{options}`, with --task-id-at and --reward-at")
}

/// With `needs_reply`, a list that is only a prompt does not count.
fn find_messages(value: &Value, needs_reply: bool) -> Option<Vec<&str>> {
    let within = |(key, inner)| Some([vec![key], find_messages(inner, needs_reply)?].concat());
    let is_enough =
        |message: &Value| !needs_reply || !["user", "system", "developer"].iter().any(|role| message["role"] == *role);
    match value {
        Value::Array(items) if items.first()?.get("role").is_some() => items.iter().any(is_enough).then(Vec::new),
        Value::Array(items) => within(("0", items.first()?)),
        Value::Object(fields) => fields.iter().map(|(key, inner)| (key.as_str(), inner)).find_map(within),
        _ => None,
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NAMES.iter().filter(|(_, format)| format == self).try_for_each(|(name, _)| f.write_str(name))
    }
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = NAMES.map(|(name, _)| name);
        let found = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found
            .map(|(_, format)| *format)
            .ok_or_else(|| format!("it is none of {}{}", names.join(", "), did_you_mean(text, names)))
    }
}
