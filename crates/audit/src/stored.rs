//! Findings in the store.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::fingerprint;
use rollbook_journal::{Event, Ledger, Looker};
use rollbook_store::rows::{FindingRow, MetricRow, Severity};
use serde_json::json;

use crate::diagnosis::Finding;

/// Those of the latest look.
pub fn stored_findings(ledger: &Ledger, looker: Looker) -> Result<Vec<Finding>> {
    let last = ledger.last_look(looker).map(|(number, ..)| number);
    let files = ledger
        .files(|event| matches!(event, Event::Findings { by, number, .. } if *by == looker && Some(*number) == last));
    ledger.store().rows::<FindingRow>(&files)?.into_iter().map(Finding::from_row).collect()
}

/// The latest finding of each open gate, whose symptom may have passed since.
pub(crate) fn gate_findings(ledger: &Ledger) -> Result<Vec<Finding>> {
    let (open, mut latest) = (ledger.open_gates(), BTreeMap::new());
    let files = ledger.files(|event| matches!(event, Event::Findings { gates, .. } if !gates.is_empty()));
    for row in ledger
        .store()
        .rows_where(&files, |row: &FindingRow| row.severity == Severity::Gate && open.contains_key(&*row.rule))?
    {
        latest.insert(row.rule.clone(), row);
    }
    latest.into_values().map(Finding::from_row).collect()
}

/// Commits a look at the run after `step`, unless the last found the same or another process was quicker.
pub fn keep_findings(
    ledger: &mut Ledger,
    by: Looker,
    step: usize,
    findings: &[Finding],
    metrics: &[MetricRow],
) -> Result<()> {
    let (last, digest) = (ledger.last_look(by), fingerprint(json!([step, findings])));
    if last.is_none_or(|(.., then)| then != digest) {
        let (number, gates) =
            (last.map_or(1, |(number, ..)| number + 1), findings.iter().filter(|own| own.severity == Severity::Gate));
        let mut draft = Event::Findings {
            by,
            number,
            step,
            gates: gates.map(|own| (own.rule.clone(), own.step)).collect(),
            digest,
        }
        .draft(None)?;
        let kept = findings.iter().filter(|own| own.severity > Severity::Ok);
        draft.add_rows(&Vec::from_iter(kept.map(|own| own.row(ledger.run(), by, number, step))))?;
        draft.add_rows(metrics)?;
        ledger.commit(&draft)?;
    }
    Ok(())
}
