//! What has been found wrong with a run, and the gates that are open.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::{Gated, refuse};

use super::Journal;
use crate::event::{Event, FindingSource, Limits};

/// One commit of findings.
pub struct FindingsCommit<'a> {
    pub number: usize,
    pub step: usize,
    pub digest: &'a str,
}

impl Journal {
    pub fn latest_findings(&self, source: FindingSource) -> Option<FindingsCommit<'_>> {
        self.events.iter().rev().find_map(|event| match *event {
            Event::Findings { by, number, step, ref digest, .. } if by == source => {
                Some(FindingsCommit { number, step, digest })
            }
            _ => None,
        })
    }

    /// Gives the step of the latest diagnosis, if there has been one.
    pub fn diagnosed_step(&self) -> Option<usize> {
        self.latest_findings(FindingSource::Diagnose).map(|commit| commit.step)
    }

    pub fn is_due_for_diagnosis(&self, limits: Limits) -> bool {
        let is_news = |event: &&Event| {
            matches!(event, Event::AcceptEvaluation { .. } | Event::Findings { by: FindingSource::Diagnose, .. })
        };
        // What was found under an earlier evaluation no longer holds.
        if self.diagnosed_step().is_some()
            && matches!(self.events.iter().rfind(is_news), Some(Event::AcceptEvaluation { .. }))
        {
            return true;
        }
        let since = self.diagnosed_step().or(self.origin().map(|origin| origin.step)).unwrap_or(0);
        self.trained_steps() >= since + if self.is_trained(limits) { 1 } else { limits.diagnose_every.max(1) }
    }

    /// Gives the rule of each open gate, with the earliest step at which it began.
    /// A gate stays open until it is acknowledged, even if its symptom passes.
    pub fn open_gates(&self) -> BTreeMap<&str, usize> {
        let mut open = BTreeMap::new();
        for event in &self.events {
            if let Event::Findings { gates, .. } = event {
                for (rule, &step) in gates {
                    let began = open.entry(rule.as_str()).or_insert(step);
                    *began = step.min(*began);
                }
            }
        }
        open.retain(|rule, _| !self.events.contains(&Event::Acknowledge { rule: (*rule).to_owned() }));
        open
    }

    /// Closes a gate for the rest of the run.
    pub fn acknowledge(&mut self, rule: &str) -> Result<()> {
        self.catch_up()?;
        let event = Event::Acknowledge { rule: rule.to_owned() };
        if !self.events.contains(&event) {
            if !self.open_gates().contains_key(rule) {
                refuse!("the run `{}` has no open gate `{rule}` to acknowledge", self.run());
            }
            self.commit(&event.draft()?)?;
        }
        Ok(())
    }

    /// Fails with [`Gated`] if a gate is open.
    pub fn pass_gates(&self) -> Result<()> {
        self.pass_gates_up_to(usize::MAX)
    }

    /// Fails if a gate is open on something that began by `step`.
    pub fn pass_gates_up_to(&self, step: usize) -> Result<()> {
        let Some((rule, began)) = self.open_gates().into_iter().find(|(_, began)| *began <= step) else {
            return Ok(());
        };
        let run = self.run();
        let before = began.saturating_sub(1);
        Err(Gated(format!(
            "the gate `{rule}` is open: the run `{run}` has shown it since step {began}. `rollbook report` has the evidence. \
             Fork from before it with `run --from {run}@{before}`, adding `--set from.rollouts=false` unless you have changed the reward, \
             or go on regardless with `run --acknowledge {rule}`"
        ))
        .into())
    }
}
