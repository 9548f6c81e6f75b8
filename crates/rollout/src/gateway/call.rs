//! A model call and its answer, whichever protocol carries them.

use rollbook_core::{Message, ToolSpec};
use serde_json::Value;
use tokio::sync::oneshot;

/// The name under which the policy is offered.
pub(crate) const DEFAULT_MODEL: &str = "default";
/// Where a tool's message says that the agent marked it as an error.
pub(super) const IS_ERROR: &str = "is_error";

#[derive(Default)]
pub(crate) struct ModelCall {
    pub model: String,
    pub messages: Vec<Message>,
    pub tools: Vec<ToolSpec>,
    pub tool_choice: ToolChoice,
    /// The JSON Schema that the reply is to fit.
    pub schema: Option<Value>,
    pub max_tokens: Option<usize>,
    /// Texts that end the turn.
    pub stops: Vec<String>,
    pub sampling: AskedSampling,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) enum ToolChoice {
    #[default]
    Auto,
    None,
    Any,
    Named(String),
}

/// Only a served policy heeds these.
#[derive(Default)]
pub(crate) struct AskedSampling {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<i64>,
    pub seed: Option<i64>,
}

#[derive(Clone)]
pub(crate) struct ModelAnswer {
    pub message: Message,
    /// Each of the message's calls has one.
    pub call_ids: Vec<String>,
    pub ending: Ending,
    pub input_tokens: usize,
    pub output_tokens: usize,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Ending {
    Whole,
    CutOff,
    /// It reached this text, one of the call's `stops`.
    At(String),
}

/// What tells a request from the others of its rollout.
pub(crate) struct Attempt {
    /// A hash of its body.
    pub digest: String,
    /// Whether the client says that it has sent this before.
    pub is_retry: bool,
}

/// The way back to a client. It is closed once the client has stopped waiting.
pub(crate) type Sender<T> = oneshot::Sender<Result<T, Refusal>>;

/// A request, on its way to its rollout's thread.
pub(crate) enum Letter {
    Call(ModelCall, Attempt, Sender<ModelAnswer>),
    CountTokens(ModelCall, Sender<usize>),
    Complete(Value, Sender<()>),
    Reward(Value, Sender<()>),
    /// A call went to another model's server, and failed if there is a cause.
    Forwarded {
        digest: String,
        failure: Option<String>,
    },
}

#[derive(Clone)]
pub(crate) struct Refusal {
    /// Clients try 408, 409, 429 and anything from 500 again.
    pub status: u16,
    pub code: &'static str,
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(status: u16, code: &'static str, cause: impl std::fmt::Display) -> Self {
        Self { status, code, message: format!("{cause:#}") }
    }

    pub(crate) fn invalid(cause: impl std::fmt::Display) -> Self {
        Self::new(400, "invalid_request", cause)
    }

    pub(crate) fn ended() -> Self {
        Self::new(400, "rollout_ended", "this rollout has ended")
    }
}
