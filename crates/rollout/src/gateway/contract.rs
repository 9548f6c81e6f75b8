//! What a call asks of its reply, and whether the reply keeps to that.
//!
//! Other servers force a reply to fit. Forced tokens would not be the policy's, so here it is told, and may fail.

use rollbook_chat::Reply;
use rollbook_core::{Message, Role, ToolSpec};
use serde_json::Value;

use super::call::ToolChoice;

/// Adds the schema to the system message, which is where a model looks for standing instructions.
pub(super) fn show_schema(messages: &mut Vec<Message>, schema: &Value) {
    let instruction = format!("Your final reply must be JSON alone, which fits this JSON Schema:\n{schema}");
    match messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => system.content += &format!("\n\n{instruction}"),
        None => messages.insert(0, Message::new(Role::System, instruction)),
    }
}

/// A turn, with what was asked of it.
pub(super) struct Contract {
    pub tools: Vec<ToolSpec>,
    pub tool_choice: ToolChoice,
    pub schema: Option<Value>,
    pub reply: Reply,
}

impl Contract {
    /// Says how the reply is not what was asked for, if it is not.
    pub(super) fn breach(&self) -> Option<String> {
        let Message { content, tool_calls, .. } = &self.reply.message;
        if let Some(Err(malformed)) = self.reply.calls.iter().find(|call| call.is_err()) {
            return Some(format!("a call is malformed: {}", malformed.cause));
        }
        for call in tool_calls {
            let Some(tool) = self.tools.iter().find(|tool| tool.name == call.name) else {
                return Some(format!("there is no tool `{}`", call.name));
            };
            if let Some(cause) = misfit(&tool.parameters, &call.arguments.clone().into()) {
                return Some(format!("the arguments of `{}` do not fit: {cause}", call.name));
            }
        }
        match (&self.tool_choice, &self.schema) {
            (ToolChoice::Named(name), _) if tool_calls.iter().all(|call| call.name != *name) => {
                Some(format!("a call of `{name}` was required"))
            }
            _ if !tool_calls.is_empty() => None,
            (ToolChoice::Any, _) => Some("a call was required".to_owned()),
            (_, Some(schema)) => {
                let cause = serde_json::from_str(content)
                    .map_or_else(|_| Some("it is not JSON".to_owned()), |reply| misfit(schema, &reply));
                cause.map(|cause| format!("the reply does not fit the requested schema: {cause}"))
            }
            (_, None) => content.trim().is_empty().then(|| "the reply is empty".to_owned()),
        }
    }
}

/// A schema that cannot be read is the agent's fault, and so convicts no reply.
fn misfit(schema: &Value, value: &Value) -> Option<String> {
    let validator = jsonschema::validator_for(schema).ok()?;
    validator.validate(value).err().map(|cause| format!("{:.200}", cause.to_string()))
}
