//! `diagnose`: scores trained steps with the evaluation too, and runs every rule over the whole run, or first
//! over the latest steps of a long one.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_audit::{Diagnosis, Inquiry, graded, store_findings, stored_findings};
use rollbook_core::{Phase, Progress};
use rollbook_journal::{Event, FindingSource, Journal, RolloutSet};
use rollbook_reward::audit_steps;
use rollbook_store::rows::MetricRow;

use crate::file::Pipeline;
use crate::metrics::{self, Detail};
use crate::trackers;

pub(crate) fn diagnose(pipeline: &Pipeline, journal: &mut Journal, progress: &dyn Progress) -> Result<bool> {
    if !journal.is_due_for_diagnosis(pipeline.settings.limits()) {
        return Ok(false);
    }
    let inquiry = inquiry(pipeline);
    let is_screened = inquiry.may_screen(journal, pipeline.settings.limits());
    if is_screened {
        let NewSteps { examined, trained, metrics } = measure(pipeline, journal, progress)?;
        inquiry.screen(journal, examined, trained, &metrics)?;
    }
    if !is_screened || journal.is_diagnosis_outdated() {
        let known = stored_findings(journal, FindingSource::Diagnose)?;
        for finding in find_and_store(pipeline, journal, progress)?.findings {
            if known.iter().all(|old| old.rule != finding.rule) {
                finding.to_string().lines().for_each(|line| progress.note(line));
            }
        }
    }
    trackers::update(&pipeline.settings, journal, progress);
    Ok(true)
}

fn inquiry(pipeline: &Pipeline) -> Inquiry<'_> {
    let Pipeline { settings, scripts, .. } = pipeline;
    Inquiry { settings: &settings.diagnose, rules: &scripts.rules, own: &scripts.behaviours, judge: None }
}

/// The steps after `examined`, up to `trained`.
struct NewSteps {
    examined: usize,
    trained: usize,
    metrics: Vec<MetricRow>,
}

fn measure(pipeline: &Pipeline, journal: &mut Journal, progress: &dyn Progress) -> Result<NewSteps> {
    let settings = &pipeline.settings.diagnose;
    let examined = journal.examined_step().unwrap_or(0);
    let trained = journal.trained_steps();
    if settings.audit {
        audit_steps(&pipeline.scripts.evaluation, !settings.gates.is_empty(), journal, progress)?;
    }
    Ok(NewSteps { examined, trained, metrics: new_metrics(pipeline, journal, examined, trained)? })
}

/// Diagnoses the whole run, whether or not that is due.
pub(crate) fn find_and_store(pipeline: &Pipeline, journal: &mut Journal, progress: &dyn Progress) -> Result<Diagnosis> {
    let NewSteps { examined, trained, metrics } = measure(pipeline, journal, progress)?;
    let mut diagnosis = inquiry(pipeline).run(journal, progress)?;
    // A fork's first step trains on its parent's rollouts, so what shows at once may have begun there.
    if let Some(origin) = journal.origin().filter(|origin| !origin.reused_steps.is_empty()) {
        for finding in diagnosis.findings.iter_mut().filter(|finding| finding.step == origin.step + 2) {
            finding.step -= 1;
        }
    }
    // The audit's commits may have shown that another process has measured these steps meanwhile.
    if journal.examined_step().unwrap_or(0) == examined {
        store_findings(journal, FindingSource::Diagnose, None, trained, &diagnosis, &metrics)?;
    }
    Ok(diagnosis)
}

/// Breaks down the steps after `examined`, up to `trained`.
fn new_metrics(pipeline: &Pipeline, journal: &Journal, examined: usize, trained: usize) -> Result<Vec<MetricRow>> {
    // A user's own step metrics may have taken some of these names.
    let files =
        journal.without_lost(journal.files(|event| matches!(event, Event::Train { step, .. } if *step > examined)));
    let taken: HashSet<_> =
        journal.store().rows::<MetricRow>(&files)?.into_iter().map(|row| (row.step, row.name)).collect();
    let is_new = |set: RolloutSet| set.training_step().is_some_and(|step| step > examined && step <= trained);
    let mut rows = Vec::new();
    for Detail { step, name, value } in metrics::breakdown(&graded(journal, is_new)?)? {
        let name = format!("rollout/{name}");
        if !taken.contains(&(step, name.clone())) {
            rows.extend(metrics::rows(pipeline, Phase::Rl, step, vec![(name, value)]));
        }
    }
    Ok(rows)
}
