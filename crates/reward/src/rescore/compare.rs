//! Two rewards side by side on the same rollouts.

use rollbook_core::Missing;
use serde::Deserialize;

use super::pairs;
use super::report::{Agreement, Move};
use crate::reward::is_success;

/// Differences below this are rounding.
pub(super) const TIE: f64 = 1e-9;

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
pub(super) type Pick = fn(&Judged<'_>) -> Option<Side>;
pub(super) const SIDES: [Pick; 2] = [|one| one.old, |one| one.new];

pub(super) fn sign(value: f64) -> i8 {
    i8::from(value > TIE) - i8::from(value < -TIE)
}

impl Judged<'_> {
    fn rewards(&self) -> [Option<f64>; 2] {
        SIDES.map(|side| side(self)?.reward)
    }

    fn advantages(&self) -> [Option<f64>; 2] {
        SIDES.map(|side| side(self)?.advantage)
    }

    /// No advantage pushes the policy as little as one of 0.
    pub(super) fn signs(&self) -> [i8; 2] {
        self.advantages().map(|advantage| advantage.map_or(0, sign))
    }

    pub(super) fn score_change(&self) -> f64 {
        let [old, new] = self.rewards();
        new.zip(old).map_or(0.0, |(new, old)| new - old)
    }

    /// `None` if nothing changes.
    pub(super) fn to_move(&self) -> Option<Move> {
        let (rewards, advantages) = (self.rewards(), self.advantages());
        let Brief { rollout_id, task_id, .. } = self.rollout;
        (size([rewards, advantages]) != [0.0; 2]).then(|| Move {
            rollout_id: rollout_id.clone(),
            task_id: task_id.clone(),
            rewards,
            advantages,
        })
    }

    /// The evaluation's score, and that of the old reward or of the new.
    pub(super) fn beside_evaluation(&self, side: usize) -> Option<(f64, f64)> {
        self.evaluation?.reward.zip(self.rewards()[side])
    }
}

/// How far the advantage moves, and then the score.
pub(super) fn size([[old, new], advantages]: [[Option<f64>; 2]; 2]) -> [f64; 2] {
    let [before, after] = advantages.map(Option::unwrap_or_default);
    [after - before, new.zip(old).map_or(0.0, |(new, old)| new - old)].map(|change| (change.abs() / TIE).round())
}

/// In the order of their ids.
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

pub(super) fn is_dead(group: &[&Judged<'_>], side: Pick) -> bool {
    group.iter().filter_map(|one| side(one)?.advantage).all(|advantage| sign(advantage) == 0)
}

pub(super) fn changes_best(group: &[&Judged<'_>]) -> bool {
    let best = [0, 1].map(|side| group.iter().filter_map(|one| one.rewards()[side]).fold(f64::MIN, f64::max));
    !group
        .iter()
        .any(|one| one.rewards().into_iter().zip(best).all(|(own, best)| own.is_some_and(|own| sign(best - own) == 0)))
}

impl Agreement {
    /// `scored` holds each rollout's evaluation and reward.
    pub(super) fn of(scored: &[(f64, f64)]) -> Self {
        let [same, tied, opposite] = pairs::count(scored);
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
