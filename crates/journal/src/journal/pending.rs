//! What a run has still to do, under some limits.

use rollbook_core::{Phase, Split};

use super::Ledger;
use crate::event::{Event, Limits};
use crate::ids::{Point, Round};

impl Ledger {
    /// Those that a stage last worked under.
    pub fn limits(&self) -> Option<Limits> {
        self.events.iter().rev().find_map(|event| match *event {
            Event::Prepare { limits, .. } | Event::Draw { limits, .. } | Event::Train { limits, .. } => Some(limits),
            _ => None,
        })
    }

    /// Whether the latest regular validations of RL policies have all failed to beat the earlier ones.
    pub fn has_stalled(&self, limits: Limits) -> bool {
        let Some(patience) = limits.patience else { return false };
        let (mut validated, regular) = (self.validations(), self.regularly_validated(limits));
        validated.retain(|(point, _)| {
            point.phase != Phase::Rl
                || regular.contains(point)
                || self.origin().is_some_and(|origin| origin.policy == *point)
        });
        let best = validated.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
        let since = validated.iter().skip_while(|(_, rate)| *rate < best).skip(1);
        since.filter(|(point, _)| point.phase == Phase::Rl).count() >= patience
    }

    /// The policy in force at each multiple of `eval.every` so far.
    fn regularly_validated(&self, limits: Limits) -> Vec<Point> {
        let (policies, every) = (self.policies(), limits.eval_every.max(1));
        let in_force = |step| policies[..policies.partition_point(|&point| point <= Point::rl(step))].last().copied();
        (every..=self.trained_steps()).step_by(every).filter_map(in_force).collect()
    }

    /// The step at which training ends.
    pub fn last_step(&self, limits: Limits) -> usize {
        if self.has_stalled(limits) { self.trained_steps() } else { limits.steps }
    }

    pub fn is_trained(&self, limits: Limits) -> bool {
        self.pins().is_some() && !self.awaits_warm_up() && self.trained_steps() >= self.last_step(limits)
    }

    /// The steps that lack rollouts, and for which the latest policy's would not be too stale.
    pub fn open_steps(&self, limits: Limits) -> Vec<usize> {
        let next = self.trained_steps() + 1;
        let steps = next + self.sampled_steps().len()..=self.last_step(limits).min(next + limits.max_steps_off_policy);
        steps.filter(|&step| !self.awaits_warm_up() && !self.is_sampled(Round::of_step(step))).collect()
    }

    /// The rounds that should have been evaluated by now, and are not. The best policy's test comes last, so
    /// that every candidate has been validated before it is chosen.
    pub fn due_rounds(&self, limits: Limits) -> Vec<Round> {
        let (policies, is_trained) = (self.policies(), self.is_trained(limits));
        let round = |split| move |point| Round { point, split };

        let before_rl = policies.iter().filter(|&point| point.phase != Phase::Rl || Some(point) == policies.first());
        let mut rounds: Vec<_> =
            before_rl.flat_map(|&point| [Split::Val, Split::Test].map(|split| Round { point, split })).collect();
        let last = policies.last().copied().filter(|_| is_trained);
        rounds.extend(self.regularly_validated(limits).into_iter().chain(last).map(round(Split::Val)));
        rounds.extend(self.best_policy().filter(|_| is_trained).map(round(Split::Test)));
        let mut seen = std::collections::HashSet::new();
        rounds.retain(|&round| seen.insert(round) && self.success(round.point, round.split).is_none());
        rounds
    }
}
