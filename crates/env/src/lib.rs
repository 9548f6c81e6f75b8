//! The tools that an agent can call, behind one trait.

mod settings;
mod sqlite;
mod validate;

use std::time::Instant;

use anyhow::Result;
use rollbook_core::{CallStatus, Task, ToolCall, ToolSpec};

pub use settings::{ColumnType, EnvironmentSettings, FixtureSettings, ToolSettings};
pub use sqlite::{Fixture, SqliteEnvironment};

/// A set of tools.
pub trait Environment {
    /// What the model is told about each tool.
    fn tools(&self) -> &[ToolSpec];

    /// Identifies the tools and their data.
    fn fingerprint(&self) -> &str;

    /// Starts an episode. Nothing that happens in it reaches another.
    fn start(&self, task: &Task) -> Result<Box<dyn Session + '_>>;
}

/// The tools of one episode.
pub trait Session {
    /// Runs a call, giving up at `deadline`. The policy's mistakes are outcomes, which go back to it;
    /// an error means that the environment itself failed.
    fn call(&mut self, call: &ToolCall, deadline: Instant) -> Result<Outcome>;
}

/// A tool's answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// What became of the call.
    pub status: CallStatus,
    /// What the model is told.
    pub text: String,
}

impl Outcome {
    /// Every error that the model sees has this one shape.
    pub fn error(status: CallStatus, cause: impl std::fmt::Display) -> Self {
        Self { status, text: serde_json::json!({"error": cause.to_string()}).to_string() }
    }
}
