//! Two rewards side by side on the same rollouts.

use rollbook_core::Missing;
use serde::Deserialize;

use super::pairs::{self, TIE};
use super::report::{Agreement, Move};
use crate::reward::is_success;

/// What a report needs of a rollout.
#[derive(Deserialize)]
pub(super) struct Brief {
    pub rollout_id: String,
    task_id: String,
    pub group_id: String,
    pub policy_version: Option<String>,
}

impl Brief {
    pub(super) const COLUMNS: [&str; 4] = ["rollout_id", "task_id", "group_id", "policy_version"];
}

/// What one reward says of one rollout.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub reward: Option<f64>,
    pub missing: Option<Missing>,
    pub advantage: Option<f64>,
    /// It was not in the store.
    pub is_new: bool,
}

/// One rollout, with each side that has a row for it.
pub(super) struct Judged<'a> {
    pub rollout: &'a Brief,
    pub has_advantages: bool,
    pub new: Option<Side>,
    pub old: Option<Side>,
    pub evaluation: Option<Side>,
}

pub(super) type Group<'j, 'a> = Vec<&'j Judged<'a>>;

/// Which of the scores of a rollout is meant.
#[derive(Clone, Copy)]
pub(super) enum Which {
    Old,
    New,
    Evaluation,
}

pub(super) fn sign(value: f64) -> i8 {
    i8::from(value > TIE) - i8::from(value < -TIE)
}

impl Judged<'_> {
    pub(super) fn side(&self, which: Which) -> Option<Side> {
        match which {
            Which::Old => self.old,
            Which::New => self.new,
            Which::Evaluation => self.evaluation,
        }
    }

    pub(super) fn reward(&self, which: Which) -> Option<f64> {
        self.side(which)?.reward
    }

    fn advantage(&self, which: Which) -> Option<f64> {
        self.side(which)?.advantage
    }

    /// No advantage pushes the policy as little as one of 0.
    pub(super) fn advantage_sign(&self, which: Which) -> i8 {
        self.advantage(which).map_or(0, sign)
    }

    pub(super) fn score_change(&self) -> f64 {
        self.reward(Which::New).zip(self.reward(Which::Old)).map_or(0.0, |(new, old)| new - old)
    }

    /// Gives `None` if nothing changes.
    pub(super) fn to_move(&self) -> Option<Move> {
        let moved = Move {
            rollout_id: String::new(),
            task_id: String::new(),
            rewards: [self.reward(Which::Old), self.reward(Which::New)],
            advantages: [self.advantage(Which::Old), self.advantage(Which::New)],
        };
        let Brief { rollout_id, task_id, .. } = self.rollout;
        (distance(&moved) != Distance::default()).then(|| Move {
            rollout_id: rollout_id.clone(),
            task_id: task_id.clone(),
            ..moved
        })
    }

    /// Pairs the evaluation's score with that of a reward.
    pub(super) fn beside_evaluation(&self, which: Which) -> Option<(f64, f64)> {
        self.reward(Which::Evaluation).zip(self.reward(which))
    }
}

/// How far a rollout has moved, in units of [`TIE`]. The advantage counts first.
#[derive(Default, PartialEq, PartialOrd)]
pub(super) struct Distance {
    advantage: f64,
    reward: f64,
}

pub(super) fn distance(moved: &Move) -> Distance {
    let [old_reward, new_reward] = moved.rewards;
    let [old_advantage, new_advantage] = moved.advantages.map(Option::unwrap_or_default);
    let in_ties = |change: f64| (change.abs() / TIE).round();
    Distance {
        advantage: in_ties(new_advantage - old_advantage),
        reward: in_ties(new_reward.zip(old_reward).map_or(0.0, |(new, old)| new - old)),
    }
}

/// Puts members into groups, in the order of the groups' ids.
pub(super) fn groups<T>(mut members: Vec<T>, group: impl Fn(&T) -> &String) -> Vec<Vec<T>> {
    members.sort_by(|a, b| group(a).cmp(group(b)));
    let mut groups: Vec<Vec<T>> = Vec::new();
    for member in members {
        match groups.last_mut().filter(|last| group(&last[0]) == group(&member)) {
            Some(last) => last.push(member),
            None => groups.push(vec![member]),
        }
    }
    groups
}

pub(super) fn is_dead(group: &[&Judged<'_>], which: Which) -> bool {
    group.iter().all(|rollout| rollout.advantage_sign(which) == 0)
}

pub(super) fn changes_best(group: &[&Judged<'_>]) -> bool {
    let best = |which| group.iter().filter_map(|rollout| rollout.reward(which)).fold(f64::MIN, f64::max);
    let old_best = best(Which::Old);
    let new_best = best(Which::New);
    let reaches = |reward: Option<f64>, best: f64| reward.is_some_and(|reward| sign(best - reward) == 0);
    !group
        .iter()
        .any(|rollout| reaches(rollout.reward(Which::Old), old_best) && reaches(rollout.reward(Which::New), new_best))
}

impl Agreement {
    /// `scored` holds each rollout's evaluation and reward.
    pub(super) fn of(scored: &[(f64, f64)]) -> Self {
        let pairs::Counts { same, tied, opposite } = pairs::count(scored);
        let paid_failures =
            scored.iter().filter(|&&(evaluation, reward)| is_success(reward) && !is_success(evaluation)).count();
        Self { same, tied, opposite, paid_failures }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.same += other.same;
        self.tied += other.tied;
        self.opposite += other.opposite;
        self.paid_failures += other.paid_failures;
    }
}
