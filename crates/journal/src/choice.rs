//! How users name a stored policy.

use anyhow::Result;
use rollbook_core::refuse;
use rollbook_store::Store;

use crate::ids::PolicyId;
use crate::journal::Journal;

/// `RUN@STEP`, a policy's version such as `RUN/rl-0007`, or `RUN@best`, `RUN@sft` or `RUN@base`.
pub struct PolicyChoice<'a> {
    pub run: &'a str,
    pub place: &'a str,
}

impl<'a> PolicyChoice<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (run, place) = text.split_once(['@', '/']).unwrap_or((text, ""));
        Self { run, place }
    }

    /// A run's name alone stands for its best policy.
    pub fn or_best(self) -> Self {
        Self { place: if self.place.is_empty() { "best" } else { self.place }, ..self }
    }

    pub fn find(&self, store: &Store) -> Result<FoundPolicy> {
        let Self { run, place } = *self;
        let journal = Journal::find(store, run)?;
        journal.refuse_if_imported()?;
        let first = journal.inherited_steps();
        let last = journal.trained_steps();
        let named = match place {
            "base" => Some(PolicyId::BASE),
            "sft" => Some(PolicyId::SFT),
            "best" => journal.best_policy(),
            _ => None,
        };
        if let Some(policy) = named.filter(|policy| journal.policies().contains(policy)) {
            return Ok(FoundPolicy { journal, step: policy.step.max(first), policy });
        }
        let step = place.trim_start_matches("rl-").parse().ok().filter(|step| (first..=last).contains(step));
        match step.zip(step.and_then(|step| journal.policy_after(step))) {
            Some((step, policy)) => Ok(FoundPolicy { journal, step, policy }),
            None if place == "best" => refuse!(
                "the run `{run}` has no best policy until `rollbook eval` has run; write {run}@STEP, with a step from {first} to {last}"
            ),
            None => refuse!(
                "the run `{run}` has no policy `{place}`; write {run}@STEP, with a step from {first} to {last}, or {run}@best"
            ),
        }
    }
}

/// What a [`PolicyChoice`] stands for.
pub struct FoundPolicy {
    pub journal: Journal,
    pub step: usize,
    /// This is the policy in force after that step.
    pub policy: PolicyId,
}
