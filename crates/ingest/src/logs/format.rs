//! The formats of logs: how each is recognised, and where it keeps things.

use std::fmt;
use std::str::FromStr;

use anyhow::anyhow;
use rollbook_core::{StopReason, did_you_mean, value_at};
use serde_json::Value;

use super::Layout;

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
}

const NAMES: [(&str, Format); 10] = [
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
];

/// Paths within a record. Of several, the first that is there counts.
pub(super) struct Places {
    pub messages: &'static [&'static str],
    pub task_id: &'static [&'static str],
    pub expected: &'static [&'static str],
    pub reward: &'static [&'static str],
    pub ending: &'static [&'static str],
}

const PLAIN: Places = Places {
    messages: &["messages", "request.messages"],
    task_id: &["task_id"],
    expected: &["expected"],
    reward: &["reward"],
    ending: &["stop_reason"],
};

impl Format {
    pub(super) fn recognise(record: &Value, layout: &Layout) -> Option<Self> {
        let has = |path| value_at(record, path).is_some();
        let is_list = |path| value_at(record, path).is_some_and(Value::is_array);
        let starts = |key, start| record[key].as_str().is_some_and(|text| text.starts_with(start));
        let mut keys = record.as_object()?.keys();
        let has_messages = keys.any(|key| key.eq_ignore_ascii_case("messages")) || is_list("request.messages");
        let messages = value_at(record, layout.messages_at.as_deref().unwrap_or("messages")).and_then(Value::as_array);
        let blocks = || messages.into_iter().flatten().filter_map(|message| message["content"].as_array()).flatten();
        Some(match () {
            () if is_list("traj") => Self::TauBench,
            () if starts("schema_version", "ATIF") => Self::Atif,
            () if is_list("history") && (has("trajectory") || has("info")) => Self::SweAgent,
            () if starts("trajectory_format", "mini-swe-agent") || has("info.mini_version") => Self::MiniSweAgent,
            () if !has_messages && has("prompt") && record.get("completion").is_some() => Self::Verifiers,
            () if !has_messages && layout.messages_at.is_none() => return None,
            () if has("termination_reason") && record.get("reward_info").is_some() => Self::Tau2Bench,
            () if has("input_metadata") || has("evaluation_result") => Self::EvalProtocol,
            () if blocks().any(|block| block.is_object() && block.get("type").is_none()) => Self::Bedrock,
            () if blocks().any(|block| block["type"] == "tool_use" || block["type"] == "thinking") => Self::Anthropic,
            () => Self::OpenAi,
        })
    }

    pub(super) fn places(self) -> Places {
        match self {
            Self::OpenAi | Self::Anthropic | Self::Bedrock => PLAIN,
            Self::EvalProtocol => Places {
                task_id: &["input_metadata.row_id", "task_id"],
                expected: &["ground_truth", "expected"],
                reward: &["reward", "evaluation_result.score"],
                ending: &["stop_reason", "rollout_status.termination_reason", "rollout_status.status"],
                ..PLAIN
            },
            Self::TauBench => Places { messages: &["traj"], ..PLAIN },
            Self::Tau2Bench => Places { reward: &["reward_info.reward"], ending: &["termination_reason"], ..PLAIN },
            Self::Verifiers => Places {
                messages: &["completion"],
                task_id: &["example_id", "id"],
                expected: &["answer"],
                ending: &["stop_condition"],
                ..PLAIN
            },
            Self::Atif => Places { messages: &["steps"], ..PLAIN },
            Self::SweAgent | Self::MiniSweAgent => Places {
                messages: &["history", "messages"],
                task_id: &["instance_id", "replay_config.problem_statement.id"],
                ending: &["info.exit_status"],
                ..PLAIN
            },
        }
    }
}

/// Our word for a source's reason to end, if we know its word.
pub(super) fn stop_reason(word: &str) -> Option<StopReason> {
    let word = word.to_lowercase();
    Some(match word.as_str() {
        "user_stop" | "agent_stop" | "submitted" => StopReason::Completed,
        "max_steps" | "max_turns_reached" | "limitsexceeded" | "exit_cost" | "submitted (exit_cost)" => {
            StopReason::TurnLimit
        }
        "max_tokens" | "length" => StopReason::TurnTokenLimit,
        "context_window_exceeded" | "prompt_too_long" | "exit_context" | "submitted (exit_context)" => {
            StopReason::ContextLimit
        }
        "timeout" => StopReason::TimeLimit,
        "too_many_errors" | "exit_format" | "submitted (exit_format)" => StopReason::InvalidCallLimit,
        "infrastructure_error" | "unexpected_error" | "user_error" | "exit_environment_error" | "error" => {
            StopReason::EnvironmentError
        }
        "exit_api" => StopReason::SamplerError,
        _ => return serde_json::from_value(word.into()).ok(),
    })
}

/// Why a record is in no known format, with the options that would read it.
pub(super) fn advice(record: &Value, layout: &Layout) -> anyhow::Error {
    let Some(fields) = record.as_object() else { return anyhow!("the record is not a JSON object") };
    let Some(path) = find_messages(record) else {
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

fn find_messages(value: &Value) -> Option<Vec<&str>> {
    let within = |(key, inner)| Some([vec![key], find_messages(inner)?].concat());
    match value {
        Value::Array(items) if items.first()?.get("role").is_some() => Some(Vec::new()),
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
