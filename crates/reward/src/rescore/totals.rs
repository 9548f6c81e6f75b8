//! The counts behind a report, which add up piece by piece.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_journal::PolicyId;
use serde::Deserialize;

use super::choice::Choices;
use super::pairs::agreement;
use super::report::{Agreement, Comparison, Fork, HeldOut, Move, Report, Summary};

pub(super) const MOVES_SHOWN: usize = 5;

/// A summary whose mean is still a sum.
#[derive(Default)]
pub(super) struct Sum {
    pub summary: Summary,
    pub total_score: f64,
}

/// A row of `moves.sql`.
#[derive(Deserialize)]
pub(super) struct Moved {
    rollout_id: String,
    task_id: String,
    old_reward: Option<f64>,
    new_reward: Option<f64>,
    old_advantage: Option<f64>,
    new_advantage: Option<f64>,
    advantage_moves: f64,
    reward_moves: f64,
}

#[derive(Default)]
pub(super) struct Totals {
    pub rollouts: usize,
    pub new: Sum,
    pub old: Sum,
    pub evaluation: Sum,
    pub comparison: Comparison,
    /// The largest is first.
    pub moves: Vec<Moved>,
    /// Each rollout's evaluation beside its old reward. These are needed only while no group has had a pair to rank.
    pub old_beside_evaluation: Vec<(f64, f64)>,
    pub new_beside_evaluation: Vec<(f64, f64)>,
    pub has_evaluation: bool,
    /// For each run, the steps that the new reward would have changed.
    pub changed: BTreeMap<String, BTreeSet<usize>>,
    pub held_out: BTreeMap<(String, PolicyId, Split), HeldOut>,
}

impl From<Moved> for Move {
    fn from(moved: Moved) -> Self {
        Self {
            rollout_id: moved.rollout_id,
            task_id: moved.task_id,
            rewards: [moved.old_reward, moved.new_reward],
            advantages: [moved.old_advantage, moved.new_advantage],
        }
    }
}

impl Agreement {
    pub(super) fn add(&mut self, other: Self) {
        self.same += other.same;
        self.tied += other.tied;
        self.opposite += other.opposite;
        self.paid_failures += other.paid_failures;
    }
}

impl Sum {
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
    pub(super) fn add(&mut self, other: Self) {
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
    }
}

impl Totals {
    pub(super) fn add(&mut self, other: Self) {
        self.rollouts += other.rollouts;
        self.new.add(other.new);
        self.old.add(other.old);
        self.evaluation.add(other.evaluation);
        self.comparison.add(other.comparison);
        self.moves.extend(other.moves);
        self.moves.sort_by(|a, b| {
            b.advantage_moves.total_cmp(&a.advantage_moves).then(b.reward_moves.total_cmp(&a.reward_moves))
        });
        self.moves.truncate(MOVES_SHOWN);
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
            comparison.old_agreement = agreement(&self.old_beside_evaluation);
            comparison.new_agreement = agreement(&self.new_beside_evaluation);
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
                moved_most: self.moves.into_iter().map(Move::from).collect(),
                ..comparison
            }),
            held_out: held_out.into_values().collect(),
            is_stored,
        })
    }
}
