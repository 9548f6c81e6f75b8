//! The names of the stages.

use serde::{Deserialize, Serialize};

/// A part of the loop that can be run alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Stores the tasks and demonstrations, and pins the model.
    Prepare,
    /// Warms the model up on the demonstrations.
    Sft,
    /// Samples the next RL step.
    Rollout,
    /// Scores sampled steps.
    Score,
    /// Computes the advantages of scored steps.
    Advantage,
    /// Trains on steps that have advantages.
    Train,
    /// Evaluates the policies that are due.
    Eval,
    /// Audits the reward, and runs the rules of diagnosis.
    Diagnose,
}

impl Stage {
    #[doc(hidden)]
    pub const ALL: [Self; 8] = [
        Self::Prepare,
        Self::Sft,
        Self::Rollout,
        Self::Score,
        Self::Advantage,
        Self::Train,
        Self::Eval,
        Self::Diagnose,
    ];
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
