//! Rewards that are not SQL: a Python program, or a model behind an endpoint.
//!
//! A [`Scorer`] turns a rollout into an input, and an input into a [`Verdict`]. The caller keeps verdicts
//! by input and by the scorer's identity, so that nothing is paid for twice.
//!
//! An error that is a [`rollbook_core::BadInput`] would befall every input. Any other concerns one input, and may pass.

mod model;
mod pool;
mod program;

use std::time::Duration;

use anyhow::Result;
use rollbook_core::{Score, refuse};
use serde_json::Value;

pub use model::{Model, ModelSettings};
pub use pool::Pool;
pub use program::{Program, ProgramSettings, SETTINGS_LINE};
pub use rollbook_remote::split_reference;

/// What a scorer said of one input.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// Its score.
    pub score: Score,
    /// Its words, if it gave any.
    pub reason: Option<String>,
}

/// The way in which a scorer takes rollouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Form {
    /// One at a time, with the fields that `docs/rewards.md` lists.
    Rollbook,
    /// A group at a time, as a reward function of TRL.
    Trl,
    /// One at a time, as verl's `compute_score`.
    Verl,
    /// A group at a time, as that of verl's batch manager.
    VerlBatch,
}

impl Form {
    /// Whether an input is a list of the rollouts of one group, since a score may depend on the others.
    pub fn takes_groups(self) -> bool {
        matches!(self, Self::Trl | Self::VerlBatch)
    }
}

/// A program or a model that scores rollouts.
pub trait Scorer: Send + Sync {
    /// All that decides a verdict besides the input. It is stored, and so holds no secret.
    fn identity(&self) -> Value;

    /// Finds the mistakes that can be found without scoring. `example` has every field of a rollout.
    fn check(&self, example: Value) -> Result<()>;

    /// How it takes rollouts. A program has to be started to find out.
    fn form(&self) -> Result<Form> {
        Ok(Form::Rollbook)
    }

    /// All that it is shown of a rollout.
    fn input(&self, rollout: Value) -> Result<Value>;

    /// How many sessions may run at once.
    fn max_concurrency(&self) -> usize;

    /// What scores one input at a time.
    fn session(&self) -> Result<Box<dyn Session>>;
}

/// One worker of a [`Scorer`].
pub trait Session: Send {
    /// An error that is [`rollbook_core::BadInput`] would befall every input. Any other concerns this one.
    fn score(&mut self, input: &Value) -> Result<Verdict>;

    /// The same, with a verdict for each rollout of an input that may be a group.
    fn score_each(&mut self, input: &Value) -> Result<Vec<Verdict>> {
        Ok(vec![self.score(input)?])
    }
}

fn check_limits(max_seconds: f64, max_concurrency: usize) -> Result<Duration> {
    if !(1..=256).contains(&max_concurrency) {
        refuse!("max_concurrency is {max_concurrency}, and must be from 1 to 256");
    }
    if !(0.001..=86_400.0).contains(&max_seconds) {
        refuse!("max_seconds is {max_seconds}, and must be from 0.001 to 86400");
    }
    Ok(Duration::from_secs_f64(max_seconds))
}
