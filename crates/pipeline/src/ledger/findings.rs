//! What has been found wrong with a run, and the gates that are open.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::{Gated, fingerprint};
use rollbook_store::rows::{FindingRow, MetricRow, Severity};
use serde_json::json;

use super::Ledger;
use crate::diagnosis::Finding;
use crate::event::{Event, Limits, Looker};

impl Ledger {
    /// The number, the step and the digest of the latest look.
    fn last_look(&self, looker: Looker) -> Option<(usize, usize, &str)> {
        self.events.iter().rev().find_map(|event| match event {
            Event::Findings { by, number, step, digest, .. } if *by == looker => {
                Some((*number, *step, digest.as_str()))
            }
            _ => None,
        })
    }

    /// `None` if it never has been.
    pub(crate) fn diagnosed_step(&self) -> Option<usize> {
        self.last_look(Looker::Diagnose).map(|(_, step, _)| step)
    }

    pub(crate) fn is_due_for_diagnosis(&self, limits: Limits) -> bool {
        let since = self.diagnosed_step().or(self.origin().map(|origin| origin.step)).unwrap_or(0);
        self.trained_steps() >= since + if self.is_trained(limits) { 1 } else { limits.diagnose_every.max(1) }
    }

    /// Those of the latest look.
    pub(crate) fn findings(&self, looker: Looker) -> Result<Vec<Finding>> {
        let last = self.last_look(looker).map(|(number, ..)| number);
        let files = self.files(
            |event| matches!(event, Event::Findings { by, number, .. } if *by == looker && Some(*number) == last),
        );
        self.store.rows::<FindingRow>(&files)?.into_iter().map(Finding::from_row).collect()
    }

    /// The latest finding of each open gate, whose symptom may have passed since.
    pub(crate) fn gate_findings(&self) -> Result<Vec<Finding>> {
        let (open, mut latest) = (self.open_gates(), BTreeMap::new());
        let files = self.files(|event| matches!(event, Event::Findings { gates, .. } if !gates.is_empty()));
        for row in self
            .store
            .rows_where(&files, |row: &FindingRow| row.severity == Severity::Gate && open.contains_key(&*row.rule))?
        {
            latest.insert(row.rule.clone(), row);
        }
        latest.into_values().map(Finding::from_row).collect()
    }

    /// Commits a look at the run after `step`, unless the last found the same or another process was quicker.
    pub(crate) fn keep_findings(
        &mut self,
        by: Looker,
        step: usize,
        findings: &[Finding],
        metrics: &[MetricRow],
    ) -> Result<()> {
        let (last, digest) = (self.last_look(by), fingerprint(json!([step, findings])));
        if last.is_none_or(|(.., then)| then != digest) {
            let (number, gates) = (
                last.map_or(1, |(number, ..)| number + 1),
                findings.iter().filter(|own| own.severity == Severity::Gate),
            );
            let mut draft = Event::Findings {
                by,
                number,
                step,
                gates: gates.map(|own| (own.rule.clone(), own.step)).collect(),
                digest,
            }
            .draft(None)?;
            let kept = findings.iter().filter(|own| own.severity > Severity::Ok);
            draft.add_rows(&Vec::from_iter(kept.map(|own| own.row(self.run(), by, number, step))))?;
            draft.add_rows(metrics)?;
            self.commit(&draft)?;
        }
        Ok(())
    }

    /// By rule, with the earliest step at which each began. A gate stays open until it is acknowledged, even if its symptom passes.
    pub(crate) fn open_gates(&self) -> BTreeMap<&str, usize> {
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
    pub(crate) fn pass_gates(&self, step: usize) -> Result<()> {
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
