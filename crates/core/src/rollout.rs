//! What happens in one episode.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Message, Role, ToolCall};

/// Why an episode ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    /// The policy ended a turn without calling a tool.
    Completed,
    /// The policy was still calling tools in its last allowed turn.
    TurnLimit,
    /// A turn used all of `max_tokens_per_turn`.
    TurnTokenLimit,
    /// The conversation reached `max_tokens_per_episode`.
    EpisodeTokenLimit,
    /// The conversation filled the model's context.
    ContextLimit,
    /// The episode ran for `max_seconds`.
    TimeLimit,
    /// The policy made more than `max_invalid_calls` calls that could not be run.
    InvalidCallLimit,
    /// The sampler failed.
    SamplerError,
    /// The environment failed.
    EnvironmentError,
    /// An outside agent crashed, or reported a failure.
    AgentError,
    /// The policy made a call that has no recording, and that no live tool could answer.
    ReplayMiss,
    /// An imported episode neither says why it ended, nor ends on a reply.
    Unknown,
}

impl StopReason {
    /// Whether the infrastructure failed. That says nothing about the policy, so it earns no reward.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::SamplerError | Self::EnvironmentError | Self::AgentError | Self::ReplayMiss)
    }
}

/// What became of a tool call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallStatus {
    /// The tool ran and answered.
    Ok,
    /// The tool asked to be called again.
    Busy,
    /// The tool ran and reported an error.
    Error,
    /// The text was not a call in the model's syntax.
    Malformed,
    /// No tool has that name.
    UnknownTool,
    /// The arguments do not fit the tool's schema.
    InvalidArguments,
    /// The episode ended before the call had a result.
    #[default]
    Unanswered,
}

impl CallStatus {
    /// Whether the policy wrote a call that could not be run.
    pub fn is_invalid(self) -> bool {
        matches!(self, Self::Malformed | Self::UnknownTool | Self::InvalidArguments)
    }
}

/// Whether a call of a replayed tool had a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Replay {
    /// It had.
    Hit,
    /// It had none.
    Miss,
}

/// One tool call and its outcome.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// The turn that made it, from 0. A user's call counts with the turn before it.
    pub turn: usize,
    /// Its place in that turn, from 0.
    pub call_index: usize,
    /// The message that made it.
    pub message_index: usize,
    /// The message that holds its result.
    pub result_index: Option<usize>,
    /// The id that an imported file gave it, which need not be unique.
    pub call_id: Option<String>,
    /// `None` if no name could be read.
    pub name: Option<String>,
    /// A JSON object, or the raw text of a malformed call.
    pub arguments: String,
    /// What the model was told.
    pub result: Option<String>,
    /// What became of it.
    pub status: CallStatus,
    /// Seconds that the tool took, where that was measured.
    pub seconds: Option<f64>,
    /// `None` if the tool is not replayed.
    pub replay: Option<Replay>,
}

/// One model call, in the exact tokens that the sampler saw and chose.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    /// The earlier turn whose tokens this one's context extends; `None` starts a branch.
    pub parent_turn: Option<usize>,
    /// The context added since the parent's last sampled token.
    pub context_ids: Vec<u32>,
    /// The sampled tokens, with the stop token if one was sampled.
    pub sampled_ids: Vec<u32>,
    /// The log-probability of each under the distribution that it was drawn from.
    pub logprobs: Vec<f32>,
    /// With top-p or top-k, the sorted set that each token was drawn from.
    pub kept_ids: Option<Vec<Vec<u32>>>,
}

/// One attempt at a task. Stored with its ids, it is a rollout.
#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    /// The conversation. The n-th assistant message belongs to turn n.
    pub messages: Vec<Message>,
    /// Every tool call, malformed ones too, in the order of their messages.
    pub calls: Vec<Call>,
    /// The tokens of each turn, as far as they are known.
    pub turns: Vec<Turn>,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// The cause, if the infrastructure failed.
    pub error: Option<String>,
    /// Seconds from start to end, where that was measured.
    pub seconds: Option<f64>,
    /// What a stateful environment held at the end, as JSON.
    pub final_state: Option<String>,
    /// The rewards and metrics that an outside agent gave itself, as JSON.
    pub agent_report: Option<String>,
}

impl Episode {
    /// A conversation with no calls, and with no word on how it ends.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            calls: Vec::new(),
            turns: Vec::new(),
            stop_reason: StopReason::Unknown,
            error: None,
            seconds: None,
            final_state: None,
            agent_report: None,
        }
    }

    /// The policy's closing message: its last, if that made no call. An episode that was cut short has none.
    pub fn final_text(&self) -> Option<&str> {
        let last = self.messages.iter().rposition(|message| message.role == Role::Assistant)?;
        let is_whole = matches!(self.stop_reason, StopReason::Completed | StopReason::Unknown);
        (is_whole && self.calls.iter().all(|call| call.message_index != last)).then(|| &*self.messages[last].content)
    }

    /// The calls that the policy made, as opposed to the user.
    pub fn policy_calls(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| self.messages[call.message_index].role == Role::Assistant)
    }

    /// The calls of one message.
    pub(crate) fn calls_of(&self, message_index: usize) -> &[Call] {
        let later = &self.calls[self.calls.partition_point(|call| call.message_index < message_index)..];
        &later[..later.partition_point(|call| call.message_index == message_index)]
    }

    /// The first user message, which stands for the task. A worked example that precedes it does not count.
    pub fn prompt(&self) -> Option<&str> {
        let first = self.messages.iter().find(|message| message.role == Role::User && !message.is_example());
        first.map(|message| message.content.as_str())
    }
}

impl Call {
    /// The call as a template writes it; `None` if it is malformed.
    pub fn well_formed(&self) -> Option<ToolCall> {
        Some(ToolCall { name: self.name.clone()?, arguments: serde_json::from_str(&self.arguments).ok()? })
    }
}
