//! How far each RL step has come, and whose rollouts make up its batch.

use std::collections::BTreeSet;

use rollbook_core::Split;
use rollbook_store::File;

use super::Journal;
use crate::event::Event;
use crate::ids::{PolicyId, RolloutSet, Round};

impl Journal {
    pub fn awaits_warm_up(&self) -> bool {
        let has_warm_up = self.events.iter().any(|event| matches!(event, Event::Prepare { has_warm_up: true, .. }));
        has_warm_up && !self.policies().contains(&PolicyId::SFT)
    }

    /// Counts the RL steps that have consumed their batch, whether or not they made a policy.
    pub fn trained_steps(&self) -> usize {
        let own = self.events.iter().filter(|event| matches!(event, Event::Train { .. })).count();
        self.inherited_steps() + own
    }

    pub fn stored_groups(&self, round: Round) -> BTreeSet<usize> {
        self.rollout_commits(round).flat_map(|(groups, _)| groups).copied().collect()
    }

    /// Gives the groups of each commit of a round, and how many the round had by then.
    fn rollout_commits(&self, round: Round) -> impl Iterator<Item = (&Vec<usize>, usize)> {
        self.indices(Some(RolloutSet::Round(round))).filter_map(|index| match &self.events[index] {
            Event::Rollout { groups, of, .. } => Some((groups, *of)),
            _ => None,
        })
    }

    pub fn is_sampled(&self, round: Round) -> bool {
        let may_grow = round.split == Split::Train && self.unfilled_steps.contains(&round.policy.step);
        !may_grow
            && self.rollout_commits(round).next().is_some_and(|(_, total)| self.stored_groups(round).len() >= total)
    }

    /// Lists the steps that have all their rollouts and are not trained yet, in order.
    pub fn sampled_steps(&self) -> Vec<usize> {
        let is_ready = |&step: &usize| !self.reused_steps(step).is_empty() || self.is_sampled(Round::of_step(step));
        (self.trained_steps() + 1..).take_while(is_ready).collect()
    }

    pub(super) fn reused_steps(&self, step: usize) -> &[usize] {
        self.origin().filter(|origin| step == origin.step + 1).map_or(&[], |origin| &origin.reused_steps)
    }

    /// Lists the sets that make up the batch of `step`.
    pub fn sets_of(&self, step: usize) -> Vec<RolloutSet> {
        match self.reused_steps(step) {
            [] => vec![RolloutSet::Round(Round::of_step(step))],
            reused => reused.iter().copied().map(RolloutSet::Reused).collect(),
        }
    }

    /// Counts the groups that a round is to have, once it has any.
    pub(crate) fn group_count(&self, round: Round) -> Option<usize> {
        self.rollout_commits(round).next().map(|(_, total)| total)
    }

    /// Whether the whole batch of `step` has what `key` computes.
    pub fn has_derived(&self, step: usize, key: &str) -> bool {
        self.sets_of(step).into_iter().all(|set| self.has_whole(set, key))
    }

    /// Gives the rollouts of the batch of `step`, with what `keys` have computed from them.
    pub fn batch_files(&self, step: usize, keys: &[String]) -> Vec<File> {
        let of_set = |set| self.set_files(set, |key| keys.iter().any(|wanted| wanted == key));
        let mut files: Vec<_> = self.sets_of(step).into_iter().flat_map(of_set).collect();
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup_by(|a, b| a.path == b.path);
        files
    }

    /// Gives the label of the reward that the run last trained on, or that the user has accepted since.
    pub fn reward_in_force(&self) -> Option<&str> {
        self.events.iter().rev().find_map(|event| match event {
            Event::Train { reward, .. } | Event::AcceptReward { reward, .. } => Some(reward.as_str()),
            _ => None,
        })
    }

    /// Gives the label of the reward that a step trained on.
    pub fn reward_of(&self, wanted: usize) -> Option<&str> {
        self.events.iter().find_map(|event| match event {
            Event::Train { step, reward, .. } if *step == wanted => Some(reward.as_str()),
            _ => None,
        })
    }
}
