//! How an episode ended, as far as its log says.

use rollbook_core::{Episode, Role, StopReason};
use serde_json::Value;

use crate::fields::{first, into_text, is_error, redact};

/// Our word for a source's reason to end, if we know its word.
pub(super) fn stop_reason(word: &Value) -> Option<StopReason> {
    let word = word.as_str()?.trim().to_lowercase();
    Some(match word.as_str() {
        "user_stop" | "agent_stop" | "submitted" | "no_tools_called" | "agent_completed" | "has_final_env_response" => {
            StopReason::Completed
        }
        "max_steps"
        | "max_turns"
        | "max_turns_reached"
        | "max_turns_exceeded"
        | "max_iterations"
        | "limitsexceeded"
        | "exit_cost"
        | "submitted (exit_cost)" => StopReason::TurnLimit,
        "max_tokens" | "max_output_tokens" | "length" | "truncated" => StopReason::TurnTokenLimit,
        "max_total_completion_tokens_reached" | "max_total_tokens" => StopReason::EpisodeTokenLimit,
        "context_window_exceeded"
        | "model_context_window_exceeded"
        | "context_length_exceeded"
        | "model_length"
        | "max_input_tokens"
        | "compaction_failed"
        | "prompt_too_long"
        | "exit_context"
        | "submitted (exit_context)" => StopReason::ContextLimit,
        "timeout" | "timed_out" | "timeout_reached" | "agent_timeout" | "harness_timeout" => StopReason::TimeLimit,
        "too_many_errors" | "exit_format" | "submitted (exit_format)" => StopReason::InvalidCallLimit,
        "infrastructure_error"
        | "unexpected_error"
        | "user_error"
        | "exit_environment_error"
        | "error"
        | "has_error"
        | "failed"
        | "cancelled" => StopReason::EnvironmentError,
        "exit_api" | "abort" | "aborted" | "content_filter" => StopReason::SamplerError,
        _ => return serde_json::from_value(word.into()).ok(),
    })
}

/// Tells from an exception's name whose failure it was. Some are only a limit, or the policy's own mistake.
fn of_error(error: &Value) -> StopReason {
    let text =
        error.as_object().and_then(|fields| first(fields, &["type", "error", "code", "message"])).unwrap_or(error);
    let text = text.as_str().unwrap_or_default().to_lowercase();
    let name = text.split([':', '(']).next().unwrap_or_default();
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    match () {
        () if has(&["overlongprompt", "context_length", "contextwindow"]) => StopReason::ContextLimit,
        () if has(&["toolparseerror"]) => StopReason::InvalidCallLimit,
        () if has(&["model", "provider", "api", "ratelimit", "rate_limit", "server_error"]) => StopReason::SamplerError,
        () if has(&["harness", "agent"]) => StopReason::AgentError,
        () => StopReason::EnvironmentError,
    }
}

/// Whether an error reads as something that broke. Graders also write there why an answer is wrong.
pub(super) fn is_breakage(error: &Value) -> bool {
    const SIGNS: &str = "error exception traceback timeout timed crash connection unavailable overloaded limit quota refused \
        reset killed cancelled sandbox server http 429 500 502 503 504";
    error.as_str().map(str::to_lowercase).is_none_or(|text| SIGNS.split_whitespace().any(|sign| text.contains(sign)))
}

/// The provider's reason for ending the policy's last message, if that was not the policy's choice.
fn of_last_reply(episode: &Episode) -> Option<StopReason> {
    let reply = episode.messages.iter().rfind(|message| message.role == Role::Assistant)?;
    let paths = [
        "finish_reason",
        "finishReason",
        "stop_reason",
        "stopReason",
        "response_metadata.finish_reason",
        "response_metadata.stop_reason",
    ];
    paths.into_iter().find_map(|path| stop_reason(first(&reply.metadata, &[path])?))
}

/// A limit that the log states comes first, then its error, then the last reply's own reason. Only then is it completed.
pub(super) fn settle(episode: &mut Episode, stated: Option<StopReason>, error: Option<Value>) {
    let mut error = error.filter(is_error);
    error.iter_mut().for_each(|error| _ = redact(error));
    let is_vague = |reason: &StopReason| matches!(reason, StopReason::Completed | StopReason::Unknown);
    episode.stop_reason = stated
        .filter(|reason| !is_vague(reason))
        .or(error.as_ref().map(of_error))
        .or_else(|| of_last_reply(episode))
        .or(stated)
        .unwrap_or(episode.stop_reason);
    episode.error = error.filter(|_| episode.stop_reason.is_failure()).map(|error| {
        let part = |paths| error.as_object().and_then(|fields| first(fields, paths)?.as_str());
        let parts = Vec::from_iter(
            [part(&["type", "code"]), part(&["message", "error_chain_repr", "error"])].into_iter().flatten(),
        );
        if parts.is_empty() { into_text(error.clone()) } else { parts.join(": ") }
    });
}
