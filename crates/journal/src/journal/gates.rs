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

    /// Gives the last step that a diagnosis or a screening has covered. A slow diagnosis can be committed after a later screening.
    pub fn examined_step(&self) -> Option<usize> {
        let steps = self.events.iter().filter_map(|event| match *event {
            Event::Findings { by: FindingSource::Diagnose, step, .. } | Event::Screen { step, .. } => Some(step),
            _ => None,
        });
        steps.max()
    }

    /// Whether the latest diagnosis no longer holds: the evaluation has been replaced since, or a screening of a later step has
    /// raised the alarm.
    pub fn is_diagnosis_outdated(&self) -> bool {
        let Some(diagnosed) = self.diagnosed_step() else { return false };
        let is_diagnosis = |event: &Event| matches!(event, Event::Findings { by: FindingSource::Diagnose, .. });
        let is_alarm =
            |event: &Event| matches!(*event, Event::Screen { step, is_alarming: true, .. } if step > diagnosed);
        let mut since = self.events.iter().rev().take_while(|event| !is_diagnosis(event));
        since.any(|event| matches!(event, Event::AcceptEvaluation { .. })) || self.events.iter().any(is_alarm)
    }

    pub fn is_due_for_diagnosis(&self, limits: Limits) -> bool {
        let origin = self.origin().map(|origin| origin.step);
        let next = match self.is_trained(limits) {
            true => self.diagnosed_step().or(origin).unwrap_or(0) + 1,
            false => self.examined_step().or(origin).unwrap_or(0) + limits.diagnose_every.max(1),
        };
        self.trained_steps() >= next || self.is_diagnosis_outdated()
    }

    /// Counts the screenings from `first_step` on in which `rule` found something new.
    pub fn screenings_with(&self, rule: &str, first_step: usize) -> usize {
        let has_rule = |event: &&Event| match event {
            Event::Screen { step, rules, .. } => *step >= first_step && rules.iter().any(|own| own == rule),
            _ => false,
        };
        self.events.iter().filter(has_rule).count()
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

#[cfg(test)]
mod tests {
    use rollbook_store::Store;

    use super::*;

    fn diagnosis(number: usize, step: usize) -> Event {
        let by = FindingSource::Diagnose;
        Event::Findings { by, number, step, gates: BTreeMap::new(), digest: String::new(), reward: None }
    }

    #[test]
    fn a_slow_diagnosis_undoes_no_later_screening() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(&Store::create(folder.path()).unwrap(), "run").unwrap();
        let mut standing_after = |event: Event| {
            assert!(journal.commit(&event.draft().unwrap()).unwrap());
            (journal.examined_step(), journal.is_diagnosis_outdated())
        };
        let screening = |step, is_alarming| Event::Screen { step, rules: Vec::new(), is_alarming };
        assert_eq!(standing_after(diagnosis(1, 50)), (Some(50), false));
        assert_eq!(standing_after(screening(55, false)), (Some(55), false));
        assert_eq!(standing_after(diagnosis(2, 50)), (Some(55), false));
        assert_eq!(standing_after(screening(60, true)), (Some(60), true));
        assert_eq!(standing_after(diagnosis(3, 55)), (Some(60), true));
        assert_eq!(standing_after(diagnosis(4, 60)), (Some(60), false));
    }
}
