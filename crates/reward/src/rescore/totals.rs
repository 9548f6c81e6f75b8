//! The counts behind a report, which add up piece by piece.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_journal::{PolicyId, RolloutSet};

use super::choice::Choices;
use super::compare::{Group, Judged, Pick, SIDES, changes_best, groups, is_dead, sign, size};
use super::report::{Agreement, Comparison, Fork, HeldOut, Report, Summary};
use crate::reward::is_success;

const MOVES_SHOWN: usize = 5;

/// A summary, and the sum of its scores.
#[derive(Default)]
struct Sum(Summary, f64);

#[derive(Default)]
pub(super) struct Totals {
    rollouts: usize,
    /// Of the new reward, the old one and the evaluation.
    sums: [Sum; 3],
    comparison: Comparison,
    /// Each rollout's evaluation beside its old and its new reward. They are needed only while no group has had a pair to rank.
    scored: [Vec<(f64, f64)>; 2],
    has_evaluation: bool,
    /// For each run, the steps that the new reward would have changed.
    changed: BTreeMap<String, BTreeSet<usize>>,
    held_out: BTreeMap<(String, PolicyId, Split), HeldOut>,
}

fn by_group<'j, 'a>(judged: impl Iterator<Item = &'j Judged<'a>>) -> Vec<Group<'j, 'a>> {
    groups(judged.collect(), |one| &one.rollout.group_id)
}

impl Sum {
    fn of(judged: &[Judged<'_>], side: Pick) -> Self {
        let (mut summary, mut sum) = (Summary::default(), 0.0);
        for side in judged.iter().filter_map(side) {
            summary.rollouts += 1;
            summary.new += usize::from(side.is_new);
            sum += side.reward.unwrap_or(0.0);
            side.missing.into_iter().for_each(|reason| *summary.missing.entry(reason).or_default() += 1);
        }
        let mut groups = by_group(judged.iter().filter(|one| one.has_advantages && side(one).is_some()));
        groups.retain(|group| group.len() > 1);
        Self(
            Summary {
                groups: groups.len(),
                dead_groups: groups.iter().filter(|group| is_dead(group, side)).count(),
                ..summary
            },
            sum,
        )
    }

    fn add(&mut self, Self(other, sum): Self) {
        self.1 += sum;
        self.0.rollouts += other.rollouts;
        self.0.new += other.new;
        self.0.groups += other.groups;
        self.0.dead_groups += other.dead_groups;
        other.missing.into_iter().for_each(|(reason, count)| *self.0.missing.entry(reason).or_default() += count);
    }

    fn finish(Self(summary, sum): Self, reward: String) -> Summary {
        let scored = summary.rollouts - summary.missing.values().sum::<usize>();
        Summary { reward, mean: (scored > 0).then(|| sum / scored as f64), ..summary }
    }
}

impl Comparison {
    fn of(both: &Group<'_, '_>) -> Self {
        let groups = by_group(both.iter().copied());
        let (single, teaching): (Vec<_>, Vec<_>) =
            groups.iter().filter(|group| group[0].has_advantages).partition(|group| group.len() == 1);
        let that_are =
            |wanted: [bool; 2]| teaching.iter().filter(move |group| SIDES.map(|side| is_dead(group, side)) == wanted);
        let [old_agreement, new_agreement] = [0, 1].map(|side| {
            let (mut total, scored) = (Agreement::default(), |group: &Group<'_, '_>| {
                Vec::from_iter(group.iter().filter_map(|one| one.beside_evaluation(side)))
            });
            groups.iter().for_each(|group| total.add(Agreement::of(&scored(group))));
            total
        });
        Self {
            rollouts: both.len(),
            raised: both.iter().filter(|one| sign(one.score_change()) > 0).count(),
            lowered: both.iter().filter(|one| sign(one.score_change()) < 0).count(),
            groups: teaching.len(),
            single_groups: single.len(),
            sign_flips: both.iter().filter(|one| one.signs()[0] * one.signs()[1] < 0).count(),
            best_changed: that_are([false, false]).filter(|group| changes_best(group)).count(),
            revived: that_are([true, false]).count(),
            killed: that_are([false, true]).count(),
            old_agreement,
            new_agreement,
            moved_most: both.iter().filter_map(|one| one.to_move()).collect(),
            ..Self::default()
        }
    }

    fn add(&mut self, other: Self) {
        self.rollouts += other.rollouts;
        self.raised += other.raised;
        self.lowered += other.lowered;
        self.groups += other.groups;
        self.single_groups += other.single_groups;
        self.sign_flips += other.sign_flips;
        self.best_changed += other.best_changed;
        self.revived += other.revived;
        self.killed += other.killed;
        self.old_agreement.add(other.old_agreement);
        self.new_agreement.add(other.new_agreement);
        self.is_across_groups =
            [self.old_agreement, self.new_agreement].iter().all(|own| own.same + own.tied + own.opposite == 0);
        self.moved_most.extend(other.moved_most);
        self.moved_most.sort_by(|a, b| {
            size([b.rewards, b.advantages])
                .partial_cmp(&size([a.rewards, a.advantages]))
                .unwrap_or(std::cmp::Ordering::Equal)
        });
        self.moved_most.truncate(MOVES_SHOWN);
    }
}

impl Totals {
    /// Of whole groups of one set. `trained_step` is its step, if that was trained on under the old reward.
    pub(super) fn of(
        choices: &Choices,
        judged: &[Judged<'_>],
        run: &str,
        set: RolloutSet,
        trained_step: Option<usize>,
    ) -> Self {
        let both: Group<'_, '_> = judged.iter().filter(|one| one.old.is_some() && one.new.is_some()).collect();
        let is_changed = both.iter().any(|one| one.signs()[0] != one.signs()[1]);
        let named = |one: &Judged<'_>| {
            if choices.is_training() { one.evaluation.filter(|_| choices.evaluation.is_some()) } else { one.new }
        };
        let held_out = match set {
            RolloutSet::Round(round) if round.split != Split::Train => {
                let scores = Vec::from_iter(judged.iter().filter_map(|one| named(one)?.reward));
                let (successes, rollouts) = (scores.iter().filter(|&&score| is_success(score)).count(), scores.len());
                let policy = judged.first().and_then(|one| one.rollout.policy_version.clone()).filter(|_| rollouts > 0);
                policy.map(|policy_version| {
                    (
                        (run.to_owned(), round.policy, round.split),
                        HeldOut { policy_version, split: round.split, successes, rollouts },
                    )
                })
            }
            _ => None,
        };
        Self {
            rollouts: judged.len(),
            sums: [SIDES[1], SIDES[0], |one| one.evaluation].map(|side| Sum::of(judged, side)),
            comparison: Comparison::of(&both),
            scored: [0, 1].map(|side| both.iter().filter_map(|one| one.beside_evaluation(side)).collect()),
            has_evaluation: both.iter().any(|one| one.evaluation.is_some_and(|side| side.reward.is_some())),
            changed: trained_step
                .filter(|_| is_changed)
                .map(|step| (run.to_owned(), [step].into()))
                .into_iter()
                .collect(),
            held_out: held_out.into_iter().collect(),
        }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.rollouts += other.rollouts;
        self.sums.iter_mut().zip(other.sums).for_each(|(own, other)| own.add(other));
        self.comparison.add(other.comparison);
        for (own, other) in self.scored.iter_mut().zip(other.scored) {
            if self.comparison.is_across_groups { own.extend(other) } else { own.clear() }
        }
        self.has_evaluation |= other.has_evaluation;
        other.changed.into_iter().for_each(|(run, steps)| self.changed.entry(run).or_default().extend(steps));
        self.held_out.extend(other.held_out);
    }

    pub(super) fn report(self, choices: &Choices, method: &str, is_stored: bool) -> Result<Report> {
        let Self { rollouts, sums: [new, old, evaluation], mut comparison, scored, has_evaluation, changed, held_out } =
            self;
        if rollouts == 0 {
            refuse!("the selection holds no rollout; `rollbook status` lists the runs and their steps");
        } else if let Some(against) = choices.against.as_ref().filter(|_| old.0.rollouts == 0) {
            refuse!("{} has scored none of the selected rollouts; to run it on them, name its file", against.label());
        }
        if comparison.is_across_groups {
            [comparison.old_agreement, comparison.new_agreement] = scored.map(|scored| Agreement::of(&scored));
        }
        let fork = |(run, steps): (String, BTreeSet<usize>)| {
            Some(Fork { run, step: steps.first()? - 1, changed_steps: steps.len() })
        };
        Ok(Report {
            scores: Sum::finish(new, choices.subject.label()),
            evaluation: choices.evaluation.as_ref().map(|named| Summary {
                groups: 0,
                dead_groups: 0,
                ..Sum::finish(evaluation, named.label())
            }),
            method: method.to_owned(),
            comparison: choices.against.as_ref().map(|against| Comparison {
                against: Sum::finish(old, against.label()),
                evaluation: has_evaluation.then(|| choices.evaluation_names()),
                forks: changed.into_iter().filter_map(fork).collect(),
                ..comparison
            }),
            held_out: held_out.into_values().collect(),
            is_stored,
        })
    }
}
