//! Findings in the store.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::fingerprint;
use rollbook_journal::{Event, FindingSource, Journal};
use rollbook_store::rows::{FindingRow, MetricRow, Severity};
use serde_json::json;

use crate::finding::Finding;

/// Reads the findings that `source` made last.
pub fn stored_findings(journal: &Journal, source: FindingSource) -> Result<Vec<Finding>> {
    let latest = journal.latest_findings(source).map(|commit| commit.number);
    let files = journal
        .files(|event| matches!(*event, Event::Findings { by, number, .. } if by == source && Some(number) == latest));
    journal.store().rows::<FindingRow>(&files)?.into_iter().map(Finding::from_row).collect()
}

/// Reads the latest finding of each open gate, whose symptom may have passed since.
pub(crate) fn gate_findings(journal: &Journal) -> Result<Vec<Finding>> {
    let open = journal.open_gates();
    let mut latest = BTreeMap::new();
    let files = journal.files(|event| matches!(event, Event::Findings { gates, .. } if !gates.is_empty()));
    for row in journal
        .store()
        .rows_where(&files, |row: &FindingRow| row.severity == Severity::Gate && open.contains_key(&*row.rule))?
    {
        latest.insert(row.rule.clone(), row);
    }
    latest.into_values().map(Finding::from_row).collect()
}

/// Commits what was found after `step`, unless the last time found the same, or another process was quicker.
pub fn store_findings(
    journal: &mut Journal,
    by: FindingSource,
    step: usize,
    findings: &[Finding],
    metrics: &[MetricRow],
) -> Result<()> {
    let latest = journal.latest_findings(by);
    let digest = fingerprint(json!([step, findings]));
    if latest.as_ref().is_some_and(|commit| commit.digest == digest) {
        return Ok(());
    }
    let number = latest.map_or(1, |commit| commit.number + 1);
    let gates = findings.iter().filter(|finding| finding.severity == Severity::Gate);
    let gates = gates.map(|finding| (finding.rule.clone(), finding.step)).collect();
    let mut draft = Event::Findings { by, number, step, gates, digest }.draft()?;
    let kept = findings.iter().filter(|finding| finding.severity > Severity::Ok);
    draft.add_rows(&Vec::from_iter(kept.map(|finding| finding.row(journal.run(), by, number, step))))?;
    draft.add_rows(metrics)?;
    journal.commit(&draft).map(drop)
}
