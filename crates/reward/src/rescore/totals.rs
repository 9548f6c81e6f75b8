//! The counts behind a report, which add up piece by piece.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_journal::{PolicyId, RolloutSet};

use super::choice::Choices;
use super::compare::{Group, Judged, Which, changes_best, distance, groups, is_dead, sign};
use super::report::{Agreement, Comparison, Fork, HeldOut, Report, Summary};
use crate::reward::is_success;

const MOVES_SHOWN: usize = 5;

/// A summary whose mean is still a sum.
#[derive(Default)]
struct Sum {
    summary: Summary,
    total_score: f64,
}

#[derive(Default)]
pub(super) struct Totals {
    rollouts: usize,
    new: Sum,
    old: Sum,
    evaluation: Sum,
    comparison: Comparison,
    /// Each rollout's evaluation beside its old reward. These are needed only while no group has had a pair to rank.
    old_beside_evaluation: Vec<(f64, f64)>,
    new_beside_evaluation: Vec<(f64, f64)>,
    has_evaluation: bool,
    /// For each run, the steps that the new reward would have changed.
    changed: BTreeMap<String, BTreeSet<usize>>,
    held_out: BTreeMap<(String, PolicyId, Split), HeldOut>,
}

fn by_group<'j, 'a>(judged: impl Iterator<Item = &'j Judged<'a>>) -> Vec<Group<'j, 'a>> {
    groups(judged.collect(), |rollout| &rollout.rollout.group_id)
}

fn beside_evaluation(rollouts: &Group<'_, '_>, which: Which) -> Vec<(f64, f64)> {
    rollouts.iter().filter_map(|rollout| rollout.beside_evaluation(which)).collect()
}

impl Sum {
    fn of(judged: &[Judged<'_>], which: Which) -> Self {
        let mut summary = Summary::default();
        let mut total_score = 0.0;
        for side in judged.iter().filter_map(|rollout| rollout.side(which)) {
            summary.rollouts += 1;
            summary.new += usize::from(side.is_new);
            total_score += side.reward.unwrap_or(0.0);
            if let Some(reason) = side.missing {
                *summary.missing.entry(reason).or_default() += 1;
            }
        }
        let mut groups =
            by_group(judged.iter().filter(|rollout| rollout.has_advantages && rollout.side(which).is_some()));
        groups.retain(|group| group.len() > 1);
        summary.groups = groups.len();
        summary.dead_groups = groups.iter().filter(|group| is_dead(group, which)).count();
        Self { summary, total_score }
    }

    fn add(&mut self, other: Self) {
        self.total_score += other.total_score;
        self.summary.rollouts += other.summary.rollouts;
        self.summary.new += other.summary.new;
        self.summary.groups += other.summary.groups;
        self.summary.dead_groups += other.summary.dead_groups;
        for (reason, count) in other.summary.missing {
            *self.summary.missing.entry(reason).or_default() += count;
        }
    }

    fn finish(self, reward: String) -> Summary {
        let scored = self.summary.rollouts - self.summary.missing.values().sum::<usize>();
        Summary { reward, mean: (scored > 0).then(|| self.total_score / scored as f64), ..self.summary }
    }
}

impl Comparison {
    fn of(both: &Group<'_, '_>) -> Self {
        let mut comparison = Self { rollouts: both.len(), ..Self::default() };
        for rollout in both {
            comparison.raised += usize::from(sign(rollout.score_change()) > 0);
            comparison.lowered += usize::from(sign(rollout.score_change()) < 0);
            comparison.sign_flips +=
                usize::from(rollout.advantage_sign(Which::Old) * rollout.advantage_sign(Which::New) < 0);
            comparison.moved_most.extend(rollout.to_move());
        }
        for group in by_group(both.iter().copied()) {
            comparison.old_agreement.add(Agreement::of(&beside_evaluation(&group, Which::Old)));
            comparison.new_agreement.add(Agreement::of(&beside_evaluation(&group, Which::New)));
            if !group[0].has_advantages {
                continue;
            }
            if group.len() == 1 {
                comparison.single_groups += 1;
                continue;
            }
            comparison.groups += 1;
            match (is_dead(&group, Which::Old), is_dead(&group, Which::New)) {
                (false, false) => comparison.best_changed += usize::from(changes_best(&group)),
                (true, false) => comparison.revived += 1,
                (false, true) => comparison.killed += 1,
                (true, true) => {}
            }
        }
        comparison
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
        self.is_across_groups = [self.old_agreement, self.new_agreement]
            .iter()
            .all(|agreement| agreement.same + agreement.tied + agreement.opposite == 0);
        self.moved_most.extend(other.moved_most);
        self.moved_most.sort_by(|a, b| distance(b).partial_cmp(&distance(a)).unwrap_or(std::cmp::Ordering::Equal));
        self.moved_most.truncate(MOVES_SHOWN);
    }
}

impl Totals {
    /// Counts whole groups of one set. `trained_step` is its step, if that was trained on under the old reward.
    pub(super) fn of(
        choices: &Choices,
        judged: &[Judged<'_>],
        run: &str,
        set: RolloutSet,
        trained_step: Option<usize>,
    ) -> Self {
        let both: Group<'_, '_> =
            judged.iter().filter(|rollout| rollout.old.is_some() && rollout.new.is_some()).collect();
        let is_changed =
            both.iter().any(|rollout| rollout.advantage_sign(Which::Old) != rollout.advantage_sign(Which::New));
        let named = |rollout: &Judged<'_>| {
            if choices.is_training() {
                rollout.evaluation.filter(|_| choices.evaluation.is_some())
            } else {
                rollout.new
            }
        };
        let held_out = match set {
            RolloutSet::Round(round) if round.split != Split::Train => {
                let scores = Vec::from_iter(judged.iter().filter_map(|rollout| named(rollout)?.reward));
                let successes = scores.iter().filter(|&&score| is_success(score)).count();
                let rollouts = scores.len();
                let policy =
                    judged.first().and_then(|rollout| rollout.rollout.policy_version.clone()).filter(|_| rollouts > 0);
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
            new: Sum::of(judged, Which::New),
            old: Sum::of(judged, Which::Old),
            evaluation: Sum::of(judged, Which::Evaluation),
            comparison: Comparison::of(&both),
            old_beside_evaluation: beside_evaluation(&both, Which::Old),
            new_beside_evaluation: beside_evaluation(&both, Which::New),
            has_evaluation: both.iter().any(|rollout| rollout.evaluation.is_some_and(|side| side.reward.is_some())),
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
        self.new.add(other.new);
        self.old.add(other.old);
        self.evaluation.add(other.evaluation);
        self.comparison.add(other.comparison);
        if self.comparison.is_across_groups {
            self.old_beside_evaluation.extend(other.old_beside_evaluation);
            self.new_beside_evaluation.extend(other.new_beside_evaluation);
        } else {
            self.old_beside_evaluation.clear();
            self.new_beside_evaluation.clear();
        }
        self.has_evaluation |= other.has_evaluation;
        other.changed.into_iter().for_each(|(run, steps)| self.changed.entry(run).or_default().extend(steps));
        self.held_out.extend(other.held_out);
    }

    pub(super) fn report(self, choices: &Choices, method: &str, is_stored: bool) -> Result<Report> {
        let Self { rollouts, new, old, evaluation, mut comparison, has_evaluation, changed, held_out, .. } = self;
        if rollouts == 0 {
            refuse!("the selection holds no rollout; `rollbook status` lists the runs and their steps");
        } else if let Some(against) = choices.against.as_ref().filter(|_| old.summary.rollouts == 0) {
            refuse!("{} has scored none of the selected rollouts; to run it on them, name its file", against.label());
        }
        if comparison.is_across_groups {
            comparison.old_agreement = Agreement::of(&self.old_beside_evaluation);
            comparison.new_agreement = Agreement::of(&self.new_beside_evaluation);
        }
        let fork = |(run, steps): (String, BTreeSet<usize>)| {
            Some(Fork { run, step: steps.first()? - 1, changed_steps: steps.len() })
        };
        Ok(Report {
            scores: new.finish(choices.subject.label()),
            evaluation: choices.evaluation.as_ref().map(|named| Summary {
                groups: 0,
                dead_groups: 0,
                ..evaluation.finish(named.label())
            }),
            method: method.to_owned(),
            comparison: choices.against.as_ref().map(|against| Comparison {
                against: old.finish(against.label()),
                evaluation: has_evaluation.then(|| choices.evaluation_names()),
                forks: changed.into_iter().filter_map(fork).collect(),
                ..comparison
            }),
            held_out: held_out.into_values().collect(),
            is_stored,
        })
    }
}
