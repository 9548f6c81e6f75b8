//! What a rescoring found.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::{Missing, Split, refuse};
use serde::Serialize;

use super::choice::Choices;
use super::compare::{Judged, Side, compare, groups, is_dead, is_success};

/// What a rescoring found.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Of the reward that was run, or else of the evaluation.
    pub scores: Summary,
    /// Of an evaluation that was named beside a reward.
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
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// `name@version`.
    pub reward: String,
    /// The rollouts that it has a row for.
    pub rollouts: usize,
    /// Those whose row was not in the store.
    pub new: usize,
    /// Over those that have a score.
    pub mean: Option<f64>,
    /// How many have none, by reason.
    pub missing: BTreeMap<Missing, usize>,
    /// The groups of two or more that get advantages.
    pub groups: usize,
    /// Those among them that teach nothing.
    pub dead_groups: usize,
}

/// What would change if the new reward took the place of the old.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Of the old reward.
    pub against: Summary,
    /// The rollouts that both have a row for.
    pub rollouts: usize,
    /// Those that score higher.
    pub raised: usize,
    /// Those that score lower.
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
    /// Of the old reward with the evaluation.
    pub old_agreement: Agreement,
    /// Of the new one.
    pub new_agreement: Agreement,
    /// The largest changes of advantage, or else of score.
    pub moved_most: Vec<Move>,
    /// For each run that trained on the old reward, where the new one first departs from it.
    pub forks: Vec<Fork>,
}

/// How a reward orders the pairs of rollouts that the evaluation tells apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Agreement {
    /// As the evaluation does.
    pub same: u64,
    /// As equals.
    pub tied: u64,
    /// The other way.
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

impl Report {
    pub(super) fn new(choices: &Choices, method: &str, judged: &[Judged<'_>], is_stored: bool) -> Result<Self> {
        let comparison = choices.against.as_ref().map(|against| {
            if judged.iter().all(|one| one.old.is_none()) {
                refuse!(
                    "{} has scored none of the selected rollouts; to run it on them, name its file",
                    against.label()
                );
            }
            anyhow::Ok(compare(
                judged,
                Summary::new(against.label(), judged, |one| one.old),
                choices.evaluation_names(),
            ))
        });
        let evaluation = |one: &Judged<'_>| {
            if choices.is_training() { one.evaluation.filter(|_| choices.evaluation.is_some()) } else { one.new }
        };
        let mut held_out = BTreeMap::new();
        for (one, score) in judged.iter().filter_map(|one| Some((one.rollout, evaluation(one)?.reward?))) {
            if let Some((policy_version, split)) =
                one.policy_version.clone().zip(one.split.filter(|&split| split != Split::Train))
            {
                let row = held_out.entry((&one.run_id, one.phase, one.step, split)).or_insert(HeldOut {
                    policy_version,
                    split,
                    successes: 0,
                    rollouts: 0,
                });
                row.successes += usize::from(is_success(score));
                row.rollouts += 1;
            }
        }
        let of_evaluation =
            |label| Summary { groups: 0, dead_groups: 0, ..Summary::new(label, judged, |one| one.evaluation) };
        Ok(Self {
            scores: Summary::new(choices.subject.label(), judged, |one| one.new),
            evaluation: choices.evaluation.as_ref().map(|evaluation| of_evaluation(evaluation.label())),
            method: method.to_owned(),
            comparison: comparison.transpose()?,
            held_out: held_out.into_values().collect(),
            is_stored,
        })
    }
}

impl Summary {
    pub(super) fn new(reward: String, judged: &[Judged<'_>], side: fn(&Judged<'_>) -> Option<Side>) -> Self {
        let sides: Vec<Side> = judged.iter().filter_map(side).collect();
        let (scores, mut missing): (Vec<f64>, _) =
            (sides.iter().filter_map(|side| side.reward).collect(), BTreeMap::new());
        sides.iter().filter_map(|side| side.missing).for_each(|reason| *missing.entry(reason).or_default() += 1);
        let mut groups = groups(judged.iter().filter(|one| one.has_advantages && side(one).is_some()));
        groups.retain(|group| group.len() > 1);
        Self {
            reward,
            rollouts: sides.len(),
            new: sides.iter().filter(|side| side.is_new).count(),
            mean: (!scores.is_empty()).then(|| scores.iter().sum::<f64>() / scores.len() as f64),
            missing,
            groups: groups.len(),
            dead_groups: groups.iter().filter(|group| is_dead(group, side)).count(),
        }
    }
}
