//! What has been found wrong with a run, and the gates that are open.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::Gated;

use super::Ledger;
use crate::event::{Event, Limits, Looker};

impl Ledger {
    /// The number, the step and the digest of the latest look.
    pub fn last_look(&self, looker: Looker) -> Option<(usize, usize, &str)> {
        self.events.iter().rev().find_map(|event| match event {
            Event::Findings { by, number, step, digest, .. } if *by == looker => {
                Some((*number, *step, digest.as_str()))
            }
            _ => None,
        })
    }

    /// `None` if it never has been.
    pub fn diagnosed_step(&self) -> Option<usize> {
        self.last_look(Looker::Diagnose).map(|(_, step, _)| step)
    }

    pub fn is_due_for_diagnosis(&self, limits: Limits) -> bool {
        let since = self.diagnosed_step().or(self.origin().map(|origin| origin.step)).unwrap_or(0);
        self.trained_steps() >= since + if self.is_trained(limits) { 1 } else { limits.diagnose_every.max(1) }
    }

    /// By rule, with the earliest step at which each began. A gate stays open until it is acknowledged, even if its symptom passes.
    pub fn open_gates(&self) -> BTreeMap<&str, usize> {
        let mut open = BTreeMap::new();
        for event in &self.events {
            if let Event::Findings { gates, .. } = event {
                gates.iter().for_each(|(rule, &step)| {
                    _ = open.entry(rule.as_str()).and_modify(|own: &mut usize| *own = step.min(*own)).or_insert(step)
                });
            }
        }
        open.retain(|rule, _| !self.events.contains(&Event::Acknowledge { rule: (*rule).to_owned() }));
        open
    }

    /// Fails if a gate is open on something that began by `step`.
    pub fn pass_gates(&self, step: usize) -> Result<()> {
        let Some((rule, began)) = self.open_gates().into_iter().find(|(_, began)| *began <= step) else {
            return Ok(());
        };
        let (run, before) = (self.run(), began.saturating_sub(1));
        Err(Gated(format!(
            "the gate `{rule}` is open: the run `{run}` has shown it since step {began}. `rollbook report` has the evidence. \
             Fork from before it with `run --from {run}@{before}`, adding `--set from.rollouts=false` unless you have changed the reward, \
             or go on regardless with `run --acknowledge {rule}`"
        ))
        .into())
    }
}
