//! Names for the places in a run.

use std::fmt::{self, Display};

use rollbook_core::{Phase, Split};
use serde::{Deserialize, Serialize};

/// Names a policy within its run, by where in training it was made. Ids sort in the order of training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PolicyId {
    pub phase: Phase,
    /// The RL step; 0 before RL.
    pub step: usize,
}

impl PolicyId {
    pub const BASE: Self = Self { phase: Phase::Base, step: 0 };
    pub const SFT: Self = Self { phase: Phase::Sft, step: 0 };

    pub fn rl(step: usize) -> Self {
        Self { phase: Phase::Rl, step }
    }
}

impl Display for PolicyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.phase {
            Phase::Rl => write!(f, "rl-{:04}", self.step),
            phase => write!(f, "{phase}"),
        }
    }
}

/// The groups that are scored together: those of one RL step, or of one policy on a held-out split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Round {
    /// A held-out round evaluates this policy, and a training round is to make it.
    #[serde(rename = "point")]
    pub policy: PolicyId,
    pub split: Split,
}

impl Round {
    pub fn of_step(step: usize) -> Self {
        Self { policy: PolicyId::rl(step), split: Split::Train }
    }

    pub fn group_id(self, run: &str, group: usize) -> String {
        format!("{run}/{self}/g{group:04}")
    }
}

impl Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.policy, self.split)
    }
}

/// The rollouts of a run that are scored at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RolloutSet {
    Round(Round),
    Demonstrations,
    /// Imports are numbered from 1.
    Import(usize),
    /// The training rollouts of this step of a fork's parent. The fork keeps what it computes from them in its own log.
    Reused(usize),
}

impl RolloutSet {
    /// Gives the RL step that sampled it, unless it is held out or was not sampled.
    pub fn training_step(self) -> Option<usize> {
        match self {
            Self::Round(round) if round.split == Split::Train => Some(round.policy.step),
            _ => None,
        }
    }
}

impl Display for RolloutSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Round(round) => round.fmt(f),
            Self::Demonstrations => f.write_str("demonstrations"),
            Self::Import(number) => write!(f, "import-{number:04}"),
            Self::Reused(step) => write!(f, "reused-{step:04}"),
        }
    }
}
