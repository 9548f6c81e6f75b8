//! What the run's present evaluation has found, and which policy is the best by it.

use anyhow::Result;
use rollbook_core::{Sampling, Split, refuse};
use rollbook_store::rows::RolloutRow;

use super::Journal;
use crate::event::Event;
use crate::ids::{PolicyId, RolloutSet, Round};
use crate::pins::Pin;
use crate::ranking::{self, Validation};
use crate::success::Success;

impl Journal {
    /// Gives the label of the evaluation that the run began with, or that the user has accepted since.
    pub fn own_evaluation(&self) -> Option<&str> {
        let accepted = self.events.iter().rev().find_map(|event| match event {
            Event::AcceptEvaluation { evaluation, .. } => Some(evaluation),
            _ => None,
        });
        accepted.or_else(|| self.pins()?.get(&Pin::Evaluation)).map(String::as_str)
    }

    /// Counts how often the evaluation has been replaced.
    pub fn replaced_evaluations(&self) -> usize {
        self.events.iter().filter(|event| matches!(event, Event::AcceptEvaluation { .. })).count()
    }

    /// Gives what the names of a split's metrics start with. Each evaluation has its own, so that no curve mixes two.
    pub fn metric_prefix(&self, split: Split) -> String {
        match self.replaced_evaluations() {
            0 => format!("{split}/"),
            replaced => format!("{split}.{}/", replaced + 1),
        }
    }

    /// Gives the events that the present evaluation has made.
    pub(super) fn evaluations(&self) -> impl Iterator<Item = &Event> {
        let now = self.replaced_evaluations();
        self.events.iter().filter(move |event| matches!(event, Event::Eval { replaced, .. } | Event::Postpone { replaced, .. } if *replaced == now))
    }

    pub fn success(&self, policy: PolicyId, split: Split) -> Option<Success> {
        self.evaluations().find_map(|event| match event {
            Event::Eval { round, success, .. } if *round == (Round { policy, split }) => Some(*success),
            _ => None,
        })
    }

    /// Lists the rounds that could not be scored and still have not been, each with the cause of its first failure.
    pub fn postponed_rounds(&self) -> Vec<(Round, &str)> {
        let mut postponed = Vec::from_iter(self.evaluations().filter_map(|event| match event {
            Event::Postpone { round, cause, .. } => Some((*round, cause.as_str())),
            _ => None,
        }));
        postponed.retain(|(round, _)| self.success(round.policy, round.split).is_none());
        postponed
    }

    /// Lists the rounds that only an earlier evaluation has been tried on.
    pub(super) fn outdated_rounds(&self) -> Vec<Round> {
        let tried: std::collections::HashSet<_> = self.evaluations().filter_map(round_of).collect();
        self.events.iter().filter_map(round_of).filter(|round| !tried.contains(round)).collect()
    }

    /// Gives the validations that can be compared, in the order of training. There are none while some await a new evaluation.
    pub(super) fn validations(&self) -> Vec<Validation<'_>> {
        if self.outdated_rounds().iter().any(|round| round.split == Split::Val) {
            return Vec::new();
        }
        let all = self.evaluations().filter_map(|event| match event {
            Event::Eval { round, success, by_task, .. } if round.split == Split::Val => {
                Some(Validation { policy: round.policy, success: *success, by_task: by_task.as_deref() })
            }
            _ => None,
        });
        ranking::comparable(all.collect())
    }

    /// Every policy is sampled as the first was, or a lower temperature would pass for learning.
    pub fn check_comparable(&self, now: Sampling) -> Result<()> {
        let Some(&policy) = self.policies().first() else { return Ok(()) };
        let first = self.set_files(RolloutSet::Round(Round { policy, split: Split::Val }), |_| false);
        let Some(RolloutRow { temperature: Some(temperature), top_p: Some(top_p), top_k: Some(top_k), .. }) =
            self.store().rows(&self.without_lost(first))?.pop()
        else {
            return Ok(());
        };
        if now != (Sampling { temperature, top_p, top_k }) {
            refuse!(
                "the run's policies have been evaluated with eval.temperature = {temperature}, eval.top_p = {top_p} and eval.top_k = {top_k}; set those, so that they stay comparable"
            );
        }
        Ok(())
    }

    pub fn best_policy(&self) -> Option<PolicyId> {
        ranking::best(&self.validations())
    }
}

pub(super) fn round_of(event: &Event) -> Option<Round> {
    if let Event::Eval { round, .. } | Event::Postpone { round, .. } = event { Some(*round) } else { None }
}
