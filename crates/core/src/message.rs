//! A conversation as text, before any template or tokenizer.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Record;

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The standing instructions.
    System,
    /// The person whom the agent serves.
    User,
    /// The policy.
    Assistant,
    /// The result of one tool call.
    Tool,
}

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text, without reasoning and without well-formed tool calls.
    pub content: String,
    /// What an assistant wrote between `<think>` tags.
    pub reasoning: Option<String>,
    /// The well-formed calls that an assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The fields of an imported message that have no other place.
    pub metadata: Record,
}

impl Message {
    /// A message of plain text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, tool_calls: Vec::new(), metadata: Record::new() }
    }

    pub(crate) fn into_example(mut self) -> Self {
        self.metadata.insert("is_demo".into(), true.into());
        self
    }

    /// Whether its source marks it as a worked example within the prompt.
    pub fn is_example(&self) -> bool {
        self.metadata.get("is_demo").is_some_and(|mark| mark == true)
    }

    /// Whether it is the policy's own work. Sources mark examples, copies and turns not to learn from.
    pub fn is_imitated(&self) -> bool {
        let is_copy = self.metadata.get("is_copied_context").is_some_and(|mark| mark == true);
        let is_weightless = self.metadata.get("weight").and_then(Value::as_f64) == Some(0.0);
        self.role == Role::Assistant && !(self.is_example() || is_copy || is_weightless)
    }
}

/// A well-formed request to run a tool. The tool may still not exist.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// Its arguments by name.
    pub arguments: Record,
}

/// What the model is told about a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolSpec {
    /// The name to call it by.
    pub name: String,
    /// What it does.
    pub description: String,
    /// The JSON Schema of its arguments.
    pub parameters: Value,
}
