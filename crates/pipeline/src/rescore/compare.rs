//! Two rewards side by side on the same rollouts.

use std::collections::{BTreeMap, BTreeSet};

use rollbook_core::Missing;
use rollbook_store::rows::RolloutRow;

use super::pairs;
use super::report::{Agreement, Comparison, Fork, Move, Summary};

/// Differences below this are rounding.
pub(super) const TIE: f64 = 1e-9;
const MOVES_SHOWN: usize = 5;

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
    pub rollout: &'a RolloutRow,
    pub has_advantages: bool,
    /// Its step, if that was trained on under the old reward.
    pub trained_step: Option<usize>,
    pub new: Option<Side>,
    pub old: Option<Side>,
    pub evaluation: Option<Side>,
}

type Group<'j, 'a> = Vec<&'j Judged<'a>>;
type Pick = fn(&Judged<'_>) -> Option<Side>;
const SIDES: [Pick; 2] = [|one| one.old, |one| one.new];

pub(super) fn is_success(score: f64) -> bool {
    score >= 1.0 - 1e-6
}

fn sign(value: f64) -> i8 {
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
    fn signs(&self) -> [i8; 2] {
        self.advantages().map(|advantage| advantage.map_or(0, sign))
    }

    fn score_change(&self) -> f64 {
        let [old, new] = self.rewards();
        new.zip(old).map_or(0.0, |(new, old)| new - old)
    }

    fn movement(&self) -> [f64; 2] {
        let [old, new] = self.advantages().map(Option::unwrap_or_default);
        [new - old, self.score_change()].map(|change| (change.abs() / TIE).round())
    }
}

pub(super) fn groups<'j, 'a>(judged: impl Iterator<Item = &'j Judged<'a>>) -> Vec<Group<'j, 'a>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    judged.for_each(|one| groups.entry(&one.rollout.group_id).or_default().push(one));
    groups.into_values().collect()
}

pub(super) fn is_dead(group: &[&Judged<'_>], side: Pick) -> bool {
    group.iter().filter_map(|one| side(one)?.advantage).all(|advantage| sign(advantage) == 0)
}

fn changes_best(group: &[&Judged<'_>]) -> bool {
    let best = [0, 1].map(|side| group.iter().filter_map(|one| one.rewards()[side]).fold(f64::MIN, f64::max));
    !group
        .iter()
        .any(|one| one.rewards().into_iter().zip(best).all(|(own, best)| own.is_some_and(|own| sign(best - own) == 0)))
}

pub(super) fn compare(judged: &[Judged<'_>], against: Summary, evaluation: String) -> Comparison {
    let both: Group = judged.iter().filter(|one| one.old.is_some() && one.new.is_some()).collect();
    let (single, teaching): (Vec<_>, Vec<_>) =
        groups(both.iter().copied().filter(|one| one.has_advantages)).into_iter().partition(|group| group.len() == 1);
    let states: Vec<_> = teaching.iter().map(|group| (SIDES.map(|side| is_dead(group, side)), group)).collect();
    let that_are = |wanted: [bool; 2]| states.iter().filter(move |(dead, _)| *dead == wanted);

    let mut moved: Group = both.iter().copied().filter(|one| one.movement() != [0.0; 2]).collect();
    moved.sort_by(|a, b| b.movement().partial_cmp(&a.movement()).unwrap_or(std::cmp::Ordering::Equal));
    let moved_most = moved.iter().take(MOVES_SHOWN).map(|one| Move {
        rollout_id: one.rollout.rollout_id.clone(),
        task_id: one.rollout.task_id.clone(),
        rewards: one.rewards(),
        advantages: one.advantages(),
    });

    let within = [0, 1].map(|side| agreement(&groups(both.iter().copied()), side));
    let is_across_groups = within.iter().all(|counts| counts.same + counts.tied + counts.opposite == 0);
    let [old_agreement, new_agreement] =
        if is_across_groups { [0, 1].map(|side| agreement(std::slice::from_ref(&both), side)) } else { within };
    Comparison {
        against,
        rollouts: both.len(),
        raised: both.iter().filter(|one| sign(one.score_change()) > 0).count(),
        lowered: both.iter().filter(|one| sign(one.score_change()) < 0).count(),
        groups: teaching.len(),
        single_groups: single.len(),
        sign_flips: both.iter().filter(|one| one.signs()[0] * one.signs()[1] < 0).count(),
        best_changed: that_are([false, false]).filter(|(_, group)| changes_best(group)).count(),
        revived: that_are([true, false]).count(),
        killed: that_are([false, true]).count(),
        evaluation: both
            .iter()
            .any(|one| one.evaluation.is_some_and(|side| side.reward.is_some()))
            .then_some(evaluation),
        is_across_groups,
        old_agreement,
        new_agreement,
        moved_most: moved_most.collect(),
        forks: forks(&both),
    }
}

fn agreement(groups: &[Group<'_, '_>], side: usize) -> Agreement {
    let mut total = Agreement::default();
    for group in groups {
        let scored: Vec<_> = group.iter().filter_map(|one| one.evaluation?.reward.zip(one.rewards()[side])).collect();
        let [same, tied, opposite] = pairs::count(&scored);
        let paid = scored.iter().filter(|&&(evaluation, reward)| is_success(reward) && !is_success(evaluation)).count();
        total = Agreement {
            same: total.same + same,
            tied: total.tied + tied,
            opposite: total.opposite + opposite,
            paid_failures: total.paid_failures + paid,
        };
    }
    total
}

fn forks(both: &[&Judged<'_>]) -> Vec<Fork> {
    let mut changed = BTreeMap::<_, BTreeSet<_>>::new();
    for one in both.iter().filter(|one| one.signs()[0] != one.signs()[1]) {
        changed.entry(&one.rollout.run_id).or_default().extend(one.trained_step);
    }
    let fork = |(run, steps): (&String, BTreeSet<usize>)| {
        Some(Fork { run: run.clone(), step: steps.first()? - 1, changed_steps: steps.len() })
    };
    changed.into_iter().filter_map(fork).collect()
}
