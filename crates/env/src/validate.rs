//! Checks a call against the tools' names and schemas before anything runs.

use anyhow::{Result, anyhow};
use jsonschema::Validator;
use rollbook_core::{BlameInput, CallStatus, ToolCall, ToolSpec};
use serde_json::Value;

use crate::Outcome;
use crate::settings::Language;

/// Each tool's name, and its schema if that is enforced.
pub(crate) struct Validators(Vec<(String, Option<Validator>)>);

impl Validators {
    pub(crate) fn new(tools: &[ToolSpec], is_enforced: bool) -> Result<Self> {
        let compile = |tool: &ToolSpec| {
            let validator =
                is_enforced.then(|| jsonschema::validator_for(&tool.parameters).map_err(|error| anyhow!("{error}")));
            Ok((tool.name.clone(), validator.transpose().blame(format!("the parameters of the tool `{}`", tool.name))?))
        };
        tools.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    /// The index of the tool to run, or what to tell the model instead.
    pub(crate) fn check(&self, call: &ToolCall) -> Result<usize, Outcome> {
        let Some(index) = self.0.iter().position(|(name, _)| *name == call.name) else {
            let names: Vec<_> = self.0.iter().map(|(name, _)| name.as_str()).collect();
            return Err(Outcome::error(CallStatus::UnknownTool, format!("unknown tool; use {}", names.join(", "))));
        };
        let arguments = Value::Object(call.arguments.clone());
        match self.0[index].1.as_ref().and_then(|validator| validator.validate(&arguments).err()) {
            None => Ok(index),
            Some(error) => Err(Outcome::error(
                CallStatus::InvalidArguments,
                format!("arguments{}: {error}", error.instance_path()),
            )),
        }
    }
}

/// The text that a tool is to run, or what to tell the model instead.
pub(crate) fn source(call: &ToolCall, language: Language) -> Result<&str, Outcome> {
    let text = call.arguments.get(language.argument()).and_then(Value::as_str);
    text.ok_or_else(|| {
        Outcome::error(CallStatus::InvalidArguments, format!("`{}` must be a string", language.argument()))
    })
}
