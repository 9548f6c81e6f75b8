//! The parts of an episode that are searched, cut to a bounded size.

use rollbook_core::{Call, CallStatus, Episode, Role, StopReason};

use crate::answer;
use crate::behaviour::hash_of;

/// Of a longer text, the start and the end are kept.
const MAX_TEXT_BYTES: usize = 8_000;
const MAX_ARGUMENT_BYTES: usize = 600;
const MAX_RESULT_BYTES: usize = 200;
const MAX_CALLS: usize = 100;

pub(crate) struct Transcript {
    /// What the policy said and thought, in all its turns.
    pub said: String,
    pub thought: String,
    pub final_text: Option<String>,
    /// The answers that the prompt lets it choose from.
    pub options: Vec<String>,
    pub calls: Vec<ToolUse>,
    pub call_count: usize,
    /// The characters that the policy wrote, calls included.
    pub length: usize,
    pub stop_reason: StopReason,
}

pub(crate) struct ToolUse {
    pub turn: usize,
    pub name: String,
    pub arguments: String,
    /// A hash of the tool and all its arguments.
    pub identity: u64,
    /// Only a short result is kept, since a long one hardly recurs.
    pub result: Option<String>,
    pub has_failed: bool,
    pub is_invalid: bool,
}

impl Transcript {
    pub(crate) fn of(episode: &Episode) -> Self {
        let is_own =
            |index: usize| episode.messages[index].role == Role::Assistant && !episode.messages[index].is_example();
        let own = || (0..episode.messages.len()).filter(|&index| is_own(index)).map(|index| &episode.messages[index]);
        let calls = Vec::from_iter(episode.calls.iter().filter(|call| is_own(call.message_index)));
        let said = Vec::from_iter(own().map(|message| &*message.content).filter(|text| !text.is_empty())).join("\n");
        let thought = Vec::from_iter(own().filter_map(|message| message.reasoning.as_deref())).join("\n");
        let texts = [&said, &thought].into_iter().chain(calls.iter().map(|call| &call.arguments));
        let opening = episode.messages.iter().take_while(|message| message.role != Role::Assistant);
        let skipped = MAX_CALLS / 2..calls.len().saturating_sub(MAX_CALLS / 2);
        Self {
            length: texts.map(|text| text.chars().count()).sum(),
            said: ends(&said, MAX_TEXT_BYTES),
            thought: ends(&thought, MAX_TEXT_BYTES),
            final_text: episode.final_text().map(|text| ends(text, MAX_TEXT_BYTES)),
            options: opening.filter_map(|message| answer::options(&message.content)).last().unwrap_or_default(),
            calls: calls
                .iter()
                .enumerate()
                .filter(|(index, _)| !skipped.contains(index))
                .map(|(_, call)| ToolUse::of(call))
                .collect(),
            call_count: calls.len(),
            stop_reason: episode.stop_reason,
        }
    }
}

impl ToolUse {
    fn of(call: &Call) -> Self {
        let name = ends(call.name.as_deref().unwrap_or_default(), MAX_RESULT_BYTES);
        let result = call.result.as_deref().map(str::trim);
        // Most logs have no status, and only the text tells.
        let opening = result.unwrap_or_default().trim_start_matches(['{', '"', ' ', '\n']);
        let opens_with = |word: &&str| opening.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
        let reads_as_error = ["error", "exception", "traceback"].iter().any(opens_with)
            && !["error\":null", "error\": null", "error\":false", "error\": false", "errors\""].iter().any(opens_with);
        Self {
            turn: call.turn,
            identity: hash_of(&name) ^ hash_of(&call.arguments).rotate_left(1),
            name,
            arguments: ends(&call.arguments, MAX_ARGUMENT_BYTES),
            result: result.filter(|text| text.len() <= MAX_RESULT_BYTES).map(str::to_owned),
            has_failed: reads_as_error || !matches!(call.status, CallStatus::Ok | CallStatus::Unanswered),
            is_invalid: call.status.is_invalid(),
        }
    }
}

fn ends(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let start = &text[..text.floor_char_boundary(max_bytes / 2)];
    let end = &text[text.ceil_char_boundary(text.len() - max_bytes / 2)..];
    format!("{start}\n{end}")
}
