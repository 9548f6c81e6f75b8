//! One run, as the viewer shows it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use rollbook_behaviours::Run;
use rollbook_core::refuse;
use rollbook_journal::{Event, FindingSource, Journal, Status};
use rollbook_query::{Rows, Snapshot};
use rollbook_store::File;
use rollbook_store::rows::BehaviourRow;
use serde_json::{Value, json};

use super::{ask, series};
use crate::diagnosis::Diagnosis;
use crate::finding::Finding;
use crate::graded::{graded, graded_with_pending};
use crate::rules::rules;
use crate::settings::DiagnoseSettings;
use crate::stored::{gate_findings, has_stored_diagnosis, stored_findings};
use crate::{behaviours, coverage};

const SHOWN_BEHAVIOURS: usize = 40;

/// A run as of some commit.
pub struct RunView {
    /// What an overview says of it.
    pub summary: Value,
    /// Its findings, behaviours, rewards and curves.
    pub details: Value,
    /// The gravest is first.
    pub findings: Vec<Finding>,
    /// Every file that it has committed.
    pub files: Vec<File>,
    /// Those that are left out, because they or others of their set are damaged.
    pub lost: Vec<File>,
    /// It has a row of `sql/report/listed.sql` for each rollout.
    pub(crate) listed: Rows,
    behaviours: Vec<BehaviourRow>,
    /// The name of the behaviour that was last asked for, and its rollouts, since finding those reads the whole run.
    last_behaviour: Mutex<Option<(String, Members)>>,
}

/// The rollouts that have a behaviour.
#[derive(Clone)]
pub(super) struct Members {
    pub ids: std::sync::Arc<[String]>,
    /// If not, they are only its examples.
    pub are_all: bool,
}

impl RunView {
    /// A run of more than `max_audited` rollouts shows only the diagnosis that it has stored.
    pub fn of(journal: &Journal, max_audited: usize) -> Result<Self> {
        let all = graded_with_pending(journal)?;
        let counted: Vec<(usize,)> = ask(&all, "select count(rollout_id) from rollouts", json!({}))?.read()?;
        let is_small = counted.iter().all(|&(count,)| count <= max_audited);
        // A diagnosis grades the run for itself, and is over before this does.
        let Diagnosis { findings, mut behaviours, coverage } = diagnosis(journal, is_small)?;
        let versions = series::of_versions(journal)?;
        let all = all.with_grades()?;
        let listed = ask(&all, include_str!("../../../../sql/report/listed.sql"), json!({}))?;
        let totals = ask(&all, include_str!("../../../../sql/report/totals.sql"), json!({}))?.records()?.pop();
        let totals = Value::from(totals.unwrap_or_default());
        let files = journal.without_lost(journal.files(|_| true));
        let kept = BTreeSet::from_iter(files.iter().map(|file| &file.path));
        let lost = journal.files(|_| true).into_iter().filter(|file| !kept.contains(&file.path)).collect();
        behaviours.retain(|row| row.folded_into.is_none());
        behaviours.truncate(SHOWN_BEHAVIOURS);

        let status = Status::new(journal, None)?;
        let headlines = findings.iter().map(|finding| json!({"rule": finding.rule, "severity": finding.severity}));
        let summary = json!({
            "name": journal.run(),
            "state": status.imported.map_or(format!("{} RL steps; {}", status.steps, status.reason), |_| "imported".to_owned()),
            "origin": status.origin,
            "milestones": Value::from_iter(status.milestones.iter().map(|one| json!({"role": one.role, "val": one.val, "test": one.test}))),
            "totals": totals,
            "findings": Value::from_iter(headlines),
            "is_diagnosed": is_small || has_stored_diagnosis(journal),
        });
        let rewards = journal.reward_versions()?.into_iter().map(|row| {
            json!({"label": rollbook_journal::label_of(&row), "kind": row.kind, "language": row.language, "text": row.text})
        });
        let details = json!({
            "findings": findings,
            "coverage": coverage,
            "behaviours": behaviours,
            "rewards": Value::from_iter(rewards),
            "reward_in_force": journal.reward_in_force(),
            "ancestors": series::ancestors(journal),
            "series": series::with_ancestors(journal, &all, versions)?,
        });
        Ok(Self { summary, details, findings, files, lost, listed, behaviours, last_behaviour: Mutex::default() })
    }

    /// Gives the run's name.
    pub fn name(&self) -> &str {
        self.summary["name"].as_str().unwrap_or_default()
    }

    /// Finds the rollouts that have the behaviour of this name. Its rank would change with each diagnosis.
    pub(super) fn members(&self, journal: &Journal, name: &str) -> Result<Members> {
        let mut last = self.last_behaviour.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, members)) = last.as_ref().filter(|(known, _)| known == name) {
            return Ok(members.clone());
        }
        let row = self.behaviours.iter().find(|row| name_of(row) == name);
        let Some(row) = row else { refuse!("`{name}` is not among the run's most notable behaviours now") };
        let (graded, run) = diagnosed_rollouts(journal)?;
        let members = match behaviours::rollouts_with(journal.store(), &graded, &run, row)? {
            Some(ids) => Members { ids: ids.into(), are_all: true },
            None => Members { ids: serde_json::from_str::<Vec<String>>(&row.example_rollouts)?.into(), are_all: false },
        };
        Ok(last.insert((name.to_owned(), members)).1.clone())
    }
}

/// The page spells it the same way.
fn name_of(row: &BehaviourRow) -> String {
    match &row.scope {
        Some(scope) => format!("{} ({scope})", row.behaviour),
        None => row.behaviour.clone(),
    }
}

/// Gives the rollouts that the stored diagnosis was of, or all if there is none.
fn diagnosed_rollouts(journal: &Journal) -> Result<(Snapshot, Run)> {
    let graded = graded(journal, |_| true)?.with_grades()?;
    let mut run = behaviours::run_of(&graded)?;
    if let Some(step) = journal.diagnosed_step().filter(|_| journal.imported().is_none()) {
        run.rollouts.retain(|rollout| rollout.step <= step);
    }
    Ok((graded, run))
}

/// What has never been diagnosed must not look healthy for that, so it is diagnosed now if it `is_small`.
fn diagnosis(journal: &Journal, is_small: bool) -> Result<Diagnosis> {
    let mut diagnosis = Diagnosis::default();
    if has_stored_diagnosis(journal) {
        diagnosis.findings = stored_findings(journal, FindingSource::Diagnose)?;
        let is_diagnosis = |event: &&Event| matches!(event, Event::Findings { by: FindingSource::Diagnose, .. });
        let latest = journal.events().iter().rfind(is_diagnosis);
        diagnosis.behaviours =
            journal.store().rows(&journal.without_lost(journal.files(|event| Some(event) == latest)))?;
        if is_small {
            let (graded, run) = diagnosed_rollouts(journal)?;
            diagnosis.coverage = coverage::lines(&graded, &run, &[])?;
        }
    } else if is_small {
        let (graded, run) = diagnosed_rollouts(journal)?;
        let settings = DiagnoseSettings::default();
        diagnosis = Diagnosis::of(journal, graded, run, &rules(&settings, Path::new(""))?, &settings)?;
    } else {
        diagnosis
            .coverage
            .push(format!("Not checked: anything, until you run `rollbook diagnose --run {}`.", journal.run()));
    }
    let found = std::mem::replace(&mut diagnosis.findings, gate_findings(journal)?);
    let findings = &mut diagnosis.findings;
    findings.extend(found.into_iter().filter(|finding| !journal.open_gates().contains_key(&*finding.rule)));
    findings.extend(stored_findings(journal, FindingSource::Check)?);
    let losses = Finding::of_losses(journal).filter(|lost| findings.iter().all(|known| known.rule != lost.rule));
    findings.extend(losses);
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    Ok(diagnosis)
}
