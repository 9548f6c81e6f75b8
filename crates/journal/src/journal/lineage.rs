//! A run's policies, and the runs that it descends from.

use std::collections::HashMap;

use super::Journal;
use crate::event::{Event, Origin};
use crate::ids::PolicyId;

impl Journal {
    pub fn parent(&self) -> Option<&Self> {
        self.parent.as_deref()
    }

    /// Gives a fork its parent before its first commit, which names that parent from then on.
    pub fn set_parent(&mut self, parent: Self) {
        self.parent = Some(Box::new(parent));
    }

    /// Gives itself, and then each run that it descends from.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |journal| journal.parent.as_deref())
    }

    pub fn origin(&self) -> Option<&Origin> {
        if let Event::Prepare { origin, .. } = self.events.first()? { origin.as_ref() } else { None }
    }

    /// Counts the steps that a fork shares with its parent.
    pub fn inherited_steps(&self) -> usize {
        self.origin().map_or(0, |origin| origin.step)
    }

    /// Lists the policies in order, so that each is the parent of the next.
    pub fn policies(&self) -> Vec<PolicyId> {
        self.events.iter().filter_map(Event::policy).collect()
    }

    pub fn latest_policy(&self) -> PolicyId {
        self.events.iter().rev().find_map(Event::policy).unwrap_or(PolicyId::BASE)
    }

    /// Gives the policy in force after `step`. A skipped step made none of its own.
    pub fn policy_after(&self, step: usize) -> Option<PolicyId> {
        self.policies().into_iter().rfind(|&policy| policy <= PolicyId::rl(step))
    }

    /// Gives the policy that RL starts from.
    pub fn starting_policy(&self) -> PolicyId {
        match self.origin() {
            Some(origin) => origin.policy,
            None => self.policy_after(0).unwrap_or(PolicyId::BASE),
        }
    }

    /// Gives the journal of the run that made `policy`.
    pub fn maker(&self, policy: PolicyId) -> &Self {
        let is_inherited = self.origin().is_some_and(|origin| policy <= origin.policy);
        self.parent.as_ref().filter(|_| is_inherited).map_or(self, |parent| parent.maker(policy))
    }

    /// Gives a policy's version, which is also its folder under `policies/`.
    pub fn version(&self, policy: PolicyId) -> String {
        format!("{}/{policy}", self.maker(policy).run())
    }

    /// Gives the parent of each policy in the line that leads to `policy`, by their versions.
    pub fn descent(&self, policy: PolicyId) -> HashMap<String, String> {
        let mut line = self.policies();
        line.retain(|&earlier| earlier <= policy);
        let inherited = self.parent.as_ref().zip(self.origin()).map(|(parent, origin)| parent.descent(origin.policy));
        let own = line.windows(2).map(|pair| (self.version(pair[1]), self.version(pair[0])));
        own.chain(inherited.into_iter().flatten()).collect()
    }

    /// Finds the policy of this run or an ancestor that has a version.
    pub fn policy_named(&self, version: &str) -> Option<PolicyId> {
        self.lineage().flat_map(Self::policies).find(|&policy| self.version(policy) == version)
    }
}
