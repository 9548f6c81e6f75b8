//! What an agent acts on: tools of several kinds behind one trait, recordings of them, and a simulated user.
//!
//! An [`Environment`] is built once from its settings, and starts a [`Session`] for each episode. Nothing that happens in
//! one session reaches another.
//!
//! A mistake of the policy is an [`Outcome`], which the model is told. An error means that the tool itself is broken.

mod code;
mod database;
mod environment;
mod gather;
mod gold;
mod mcp;
mod mcp_lines;
mod openenv;
mod python;
mod recording_file;
mod replay;
mod session;
mod settings;
mod shared_database;
mod specs;
mod sql_text;
mod sql_tools;
mod task_databases;
mod user;
mod validate;

use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{CallStatus, Record, Task, ToolCall};

pub use environment::{Environment, Inputs};
pub use session::{Answer, Session};
pub use settings::EnvironmentSettings;
pub use specs::read_specs;
#[doc(hidden)]
pub use task_databases::Description;

/// The rows of a file or a query, each with a description of where it stands.
pub type Rows = Vec<(String, Record)>;

/// The tasks that an environment makes itself.
#[doc(hidden)]
#[derive(serde::Deserialize)]
pub struct MadeTasks {
    /// Each has a `task_id` and a `prompt`.
    pub records: Vec<Record>,
    /// What the user should know before training on them.
    pub notes: Vec<String>,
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
    fn ok(text: impl Into<String>) -> Self {
        Self { status: CallStatus::Ok, text: text.into() }
    }

    /// Every error that the model sees has this one shape.
    pub fn error(status: CallStatus, cause: impl std::fmt::Display) -> Self {
        Self { status, text: serde_json::json!({"error": cause.to_string()}).to_string() }
    }

    fn failed(cause: impl std::fmt::Display) -> Self {
        Self::error(CallStatus::Error, cause)
    }
}

/// What one call may take.
#[derive(Clone, Copy, Debug)]
struct Allowance {
    time: Duration,
    /// The episode's.
    deadline: Instant,
    bytes: usize,
}

impl Allowance {
    /// When a call that begins now must end.
    fn end(self) -> Instant {
        self.deadline.min(Instant::now() + self.time)
    }

    fn out_of_time() -> Outcome {
        Outcome::failed("out of time")
    }

    fn bound(self, outcome: Outcome) -> Outcome {
        if outcome.text.len() > self.bytes { self.too_long() } else { outcome }
    }

    fn too_long(self) -> Outcome {
        Outcome::failed(format_args!("the result is over {} bytes", self.bytes))
    }
}

/// What an environment that gives rewards said of one action.
#[derive(Clone, Copy)]
struct Step {
    reward: f64,
    is_done: bool,
}

/// Tools that run in one way.
trait Toolset: Send + Sync {
    /// Starts an episode. Nothing that happens in it may reach another.
    fn start<'a>(&'a self, task: &'a Task) -> Result<Box<dyn Live + 'a>>;
}

/// A toolset within one episode. Dropping it tears down whatever it set up.
trait Live {
    /// What it has to add to the prompt.
    fn observation(&self) -> Option<&str> {
        None
    }

    /// The problem that it poses, if it poses one.
    fn opening(&self) -> Option<&str> {
        None
    }

    /// Its answer to a turn that makes no call, if it takes that as an action.
    fn hear(&mut self, _reply: &str, _: Allowance) -> Result<Option<Outcome>> {
        Ok(None)
    }

    /// Its steps so far, if it gives rewards.
    fn steps(&self) -> Option<&[Step]> {
        None
    }

    /// The policy's mistakes are outcomes, which go back to it; an error means that the tool itself is broken.
    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome>;

    /// What the episode has left behind, as a JSON object.
    fn final_state(&mut self, _: Allowance) -> Result<Option<String>> {
        Ok(None)
    }
}
