//! What a run has still to do under some limits.

use rollbook_core::{Phase, Split};

use super::Journal;
use super::evaluations::round_of;
use crate::event::{Event, Limits};
use crate::ids::{PolicyId, Round};
use crate::ranking::{Validation, since_improvement};
use crate::stage::Stage;

impl Journal {
    /// Gives the limits that a stage last worked under.
    pub fn limits(&self) -> Option<Limits> {
        self.events.iter().rev().find_map(|event| match *event {
            Event::Prepare { limits, .. } | Event::Draw { limits, .. } | Event::Train { limits, .. } => Some(limits),
            _ => None,
        })
    }

    /// Whether the latest regular validations of RL policies have all failed to beat the earlier ones.
    pub fn has_stalled(&self, limits: Limits) -> bool {
        let Some(patience) = limits.patience else { return false };
        let mut validated = self.validations();
        let regular = self.regularly_validated(limits);
        validated.retain(|Validation { policy, .. }| {
            policy.phase != Phase::Rl
                || regular.contains(policy)
                || self.origin().is_some_and(|origin| origin.policy == *policy)
        });
        since_improvement(&validated).iter().filter(|later| later.policy.phase == Phase::Rl).count() >= patience
    }

    /// Lists the policy in force at each multiple of `eval.every` so far.
    fn regularly_validated(&self, limits: Limits) -> Vec<PolicyId> {
        let policies = self.policies();
        let every = limits.eval_every.max(1);
        let in_force =
            |step| policies[..policies.partition_point(|&policy| policy <= PolicyId::rl(step))].last().copied();
        (every..=self.trained_steps()).step_by(every).filter_map(in_force).collect()
    }

    /// Gives the step at which training ends.
    pub fn last_step(&self, limits: Limits) -> usize {
        if self.has_stalled(limits) { self.trained_steps() } else { limits.steps }
    }

    pub fn is_trained(&self, limits: Limits) -> bool {
        self.is_prepared() && !self.awaits_warm_up() && self.trained_steps() >= self.last_step(limits)
    }

    /// Lists the steps that lack rollouts, and for which the latest policy's would not be too stale.
    pub fn open_steps(&self, limits: Limits) -> Vec<usize> {
        let next = self.trained_steps() + 1;
        let steps = next + self.sampled_steps().len()..=self.last_step(limits).min(next + limits.max_steps_off_policy);
        steps.filter(|&step| !self.awaits_warm_up() && !self.is_sampled(Round::of_step(step))).collect()
    }

    /// Lists the rounds that should have been evaluated by now, and have not been tried. The best policy's test comes last, so
    /// that every candidate has been validated before it is chosen.
    pub fn due_rounds(&self, limits: Limits) -> Vec<Round> {
        let policies = self.policies();
        let is_trained = self.is_trained(limits);
        let round = |split| move |policy| Round { policy, split };

        let before_rl = policies.iter().filter(|&policy| policy.phase != Phase::Rl || Some(policy) == policies.first());
        let mut rounds: Vec<_> =
            before_rl.flat_map(|&policy| [Split::Val, Split::Test].map(|split| Round { policy, split })).collect();
        let last = policies.last().copied().filter(|_| is_trained);
        rounds.extend(self.regularly_validated(limits).into_iter().chain(last).map(round(Split::Val)));
        rounds.extend(self.outdated_rounds());
        rounds.extend(self.best_policy().filter(|_| is_trained).map(round(Split::Test)));
        let mut seen: std::collections::HashSet<_> = self.evaluations().filter_map(round_of).collect();
        rounds.retain(|&round| seen.insert(round));
        rounds
    }

    /// Says whether the run will never need `stage` again.
    pub fn is_done_with(&self, stage: Stage, limits: Limits) -> bool {
        // A validation that is still to come can undo an early stop.
        let is_settled = stage != Stage::Eval && !self.has_stalled(limits);
        let is_diagnosed = stage != Stage::Diagnose || !self.is_due_for_diagnosis(limits);
        is_diagnosed && self.is_trained(limits) && (is_settled || self.due_rounds(limits).is_empty())
    }
}
