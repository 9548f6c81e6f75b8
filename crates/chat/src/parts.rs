//! What a turn's text comes apart into.

use rollbook_core::ToolCall;

pub(crate) const NOT_AN_OBJECT: &str = "the arguments must be a JSON object";

/// Text that was meant as a tool call and is not one.
#[derive(Clone, Debug, PartialEq)]
pub struct Malformed {
    /// What the model wrote.
    pub text: String,
    /// What is wrong with it, in words for the model.
    pub cause: String,
}

/// Every attempt at a call, in order.
pub(crate) type Calls = Vec<Result<ToolCall, Malformed>>;

pub(crate) struct Parts {
    pub reasoning: Option<String>,
    /// It holds the malformed calls too.
    pub content: String,
    pub calls: Calls,
}
