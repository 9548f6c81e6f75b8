//! What a rescoring found.

use std::collections::BTreeMap;

use rollbook_core::{Missing, Split};
use serde::Serialize;

/// What a rescoring found.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The scores of the reward that was run, or else of the evaluation.
    pub scores: Summary,
    /// The scores of an evaluation that was named beside a reward.
    pub evaluation: Option<Summary>,
    /// The advantage method.
    pub method: String,
    /// Set if there was something to compare with.
    pub comparison: Option<Comparison>,
    /// What a named evaluation says of each policy's held-out rollouts.
    pub held_out: Vec<HeldOut>,
    /// False after a dry run.
    pub is_stored: bool,
}

/// The scores of one version.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    /// `name@version`.
    pub reward: String,
    /// The rollouts that it has a row for.
    pub rollouts: usize,
    /// The rollouts whose row was not in the store.
    pub new: usize,
    /// The mean over the rollouts that have a score.
    pub mean: Option<f64>,
    /// How many have none, by reason.
    pub missing: BTreeMap<Missing, usize>,
    /// The groups of two or more that get advantages.
    pub groups: usize,
    /// The groups among those that teach nothing.
    pub dead_groups: usize,
}

/// What would change if the new reward took the place of the old.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Comparison {
    /// The scores of the old reward.
    pub against: Summary,
    /// The rollouts that both have a row for.
    pub rollouts: usize,
    /// The rollouts that score higher.
    pub raised: usize,
    /// The rollouts that score lower.
    pub lowered: usize,
    /// The groups of two or more that get advantages.
    pub groups: usize,
    /// The groups of one, which have nothing to be compared with and so no advantage.
    pub single_groups: usize,
    /// Rollouts whose advantage goes from above 0 to below, or the reverse.
    pub sign_flips: usize,
    /// Groups that are live under both, and in which no rollout is the best under both.
    pub best_changed: usize,
    /// Dead groups that come to life.
    pub revived: usize,
    /// Live groups that die.
    pub killed: usize,
    /// The name of the evaluation, if one scored any of these rollouts.
    pub evaluation: Option<String>,
    /// Whether the agreement is over pairs from all groups, since no group has a pair that the evaluation ranks.
    pub is_across_groups: bool,
    /// How well the old reward agrees with the evaluation.
    pub old_agreement: Agreement,
    /// How well the new reward agrees with it.
    pub new_agreement: Agreement,
    /// The largest changes of advantage, or else of score.
    pub moved_most: Vec<Move>,
    /// For each run that trained on the old reward, where the new one first departs from it.
    pub forks: Vec<Fork>,
}

/// How a reward orders the pairs of rollouts that the evaluation tells apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Agreement {
    /// The pairs that it orders as the evaluation does.
    pub same: u64,
    /// The pairs that it scores alike.
    pub tied: u64,
    /// The pairs that it orders the other way.
    pub opposite: u64,
    /// Rollouts that score 1 or more, and that the evaluation fails.
    pub paid_failures: usize,
}

/// One rollout under the old reward and then the new.
#[derive(Clone, Debug, Serialize)]
pub struct Move {
    /// The rollout.
    pub rollout_id: String,
    /// Its task.
    pub task_id: String,
    /// Its scores.
    pub rewards: [Option<f64>; 2],
    /// Its advantages.
    pub advantages: [Option<f64>; 2],
}

/// The last policy of a run that the change of reward leaves alone.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fork {
    /// The run.
    pub run: String,
    /// The step to fork from. In the one after it, some advantage changes its sign, or to or from 0.
    pub step: usize,
    /// The selected steps in which that happens.
    pub changed_steps: usize,
}

/// One policy's success on one held-out split.
#[derive(Clone, Debug, Serialize)]
pub struct HeldOut {
    /// The policy.
    pub policy_version: String,
    /// `val` or `test`.
    pub split: Split,
    /// The rollouts that score 1.
    pub successes: usize,
    /// The rollouts that have a score.
    pub rollouts: usize,
}
