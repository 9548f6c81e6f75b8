//! Checks a call against the tools' names and schemas before anything runs.

use anyhow::{Result, anyhow};
use jsonschema::Validator;
use rollbook_core::{BlameInput, CallStatus, ToolCall, ToolSpec};
use serde_json::Value;

use crate::Outcome;

pub(crate) struct Validators(Vec<(String, Validator)>);

impl Validators {
    pub(crate) fn new(tools: &[ToolSpec]) -> Result<Self> {
        let compile = |tool: &ToolSpec| {
            let validator = jsonschema::validator_for(&tool.parameters).map_err(|error| anyhow!("{error}"));
            Ok((tool.name.clone(), validator.blame(format!("environment.tools.{}.parameters", tool.name))?))
        };
        tools.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    /// The index of the tool to run, or what to tell the model instead.
    pub(crate) fn check(&self, call: &ToolCall) -> Result<usize, Outcome> {
        let Some(index) = self.0.iter().position(|(name, _)| *name == call.name) else {
            let names: Vec<_> = self.0.iter().map(|(name, _)| name.as_str()).collect();
            return Err(Outcome::error(CallStatus::UnknownTool, format!("unknown tool; use {}", names.join(", "))));
        };
        match self.0[index].1.validate(&Value::Object(call.arguments.clone())) {
            Ok(()) => Ok(index),
            Err(error) => Err(Outcome::error(
                CallStatus::InvalidArguments,
                format!("arguments{}: {error}", error.instance_path()),
            )),
        }
    }
}
