//! Findings in the store.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::fingerprint;
use rollbook_journal::{Event, FindingSource, Journal, version_of};
use rollbook_store::Draft;
use rollbook_store::rows::{BehaviourRow, FindingRow, MetricRow, Severity};
use serde_json::json;

use crate::diagnosis::Diagnosis;
use crate::finding::Finding;

/// Reads the findings that `source` made last.
pub fn stored_findings(journal: &Journal, source: FindingSource) -> Result<Vec<Finding>> {
    // A check of another reward says nothing of the one that the run trains on.
    let is_about_run = |checked: &Option<String>| {
        checked
            .as_deref()
            .zip(journal.reward_in_force())
            .is_none_or(|(checked, in_force)| version_of(checked) == version_of(in_force))
    };
    let latest = journal
        .events()
        .iter()
        .rfind(|event| matches!(event, Event::Findings { by, reward, .. } if *by == source && is_about_run(reward)));
    let files = journal.without_lost(journal.files(|event| Some(event) == latest));
    journal.store().rows::<FindingRow>(&files)?.into_iter().map(Finding::from_row).collect()
}

/// Reads the latest finding of each open gate, whose symptom may have passed since.
pub(crate) fn gate_findings(journal: &Journal) -> Result<Vec<Finding>> {
    let open = journal.open_gates();
    let mut latest = BTreeMap::new();
    let files = journal
        .without_lost(journal.files(|event| matches!(event, Event::Findings { gates, .. } if !gates.is_empty())));
    for row in journal
        .store()
        .rows_where(&files, |row: &FindingRow| row.severity == Severity::Gate && open.contains_key(&*row.rule))?
    {
        latest.insert(row.rule.clone(), row);
    }
    latest.into_values().map(Finding::from_row).collect()
}

/// An import's stored findings may rest on a judge, and stand until it gains rollouts or scores.
pub(crate) fn has_stored_diagnosis(journal: &Journal) -> bool {
    let last = journal.events().iter().rfind(|event| !matches!(event, Event::Mark { .. }));
    journal.diagnosed_step().is_some() && (journal.imported().is_none() || matches!(last, Some(Event::Findings { .. })))
}

/// Commits what was found after `step`, unless the last time found the same, or another process was quicker.
/// `reward` is the label of the one that a check looked at.
pub fn store_findings(
    journal: &mut Journal,
    by: FindingSource,
    reward: Option<String>,
    step: usize,
    Diagnosis { findings, behaviours, .. }: &Diagnosis,
    metrics: &[MetricRow],
) -> Result<()> {
    let latest = journal.latest_findings(by);
    let digest = fingerprint(match (&reward, journal.replaced_evaluations()) {
        (None, 0) if behaviours.is_empty() => json!([step, findings]),
        (reward, replaced) if behaviours.is_empty() => json!([step, findings, reward, replaced]),
        (reward, replaced) => json!([step, findings, reward, replaced, behaviours]),
    });
    if latest.as_ref().is_some_and(|commit| commit.digest == digest)
        && (by != FindingSource::Diagnose || has_stored_diagnosis(journal) && !journal.is_diagnosis_outdated())
    {
        return Ok(());
    }
    let number = latest.map_or(1, |commit| commit.number + 1);
    let gates = findings.iter().filter(|finding| finding.severity == Severity::Gate);
    let gates = gates.map(|finding| (finding.rule.clone(), finding.step)).collect();
    let mut draft = Event::Findings { by, number, step, gates, digest, reward }.draft()?;
    let kept = findings.iter().filter(|finding| finding.severity > Severity::Ok);
    draft.add_rows(&Vec::from_iter(kept.map(|finding| finding.row(journal.run(), by, number, step))))?;
    draft.add_rows(&Vec::from_iter(behaviours.iter().map(|row| BehaviourRow {
        number,
        found_at_step: step,
        ..row.clone()
    })))?;
    add_metrics(&mut draft, metrics)?;
    journal.commit(&draft).map(drop)
}

/// Of a diagnosis and a screening that race, only one may store the metrics of the same steps.
pub(crate) fn add_metrics(draft: &mut Draft, metrics: &[MetricRow]) -> Result<()> {
    if let Some(first_step) = metrics.iter().map(|row| row.step).min() {
        draft.add_work(format!("breakdown-{first_step:04}"));
    }
    draft.add_rows(metrics)
}
