//! `diagnose`: scores trained steps with the evaluation too, and runs every rule over the whole run.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_audit::{Finding, MlflowSettings, Tracking, diagnose};
use rollbook_core::{Split, refuse};
use rollbook_journal::{Event, Looker, Lot, Point, Round, Stage};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::rows::MetricRow;

use super::score::score;
use crate::run::Run;

/// The step, name and value of each metric that there are many of.
pub(super) fn breakdown(snapshot: &Snapshot) -> Result<Vec<(usize, String, f64)>> {
    let rows: Vec<(usize, Option<String>, Option<f64>)> =
        snapshot.query(&Script::find(ScriptKind::Metrics, "breakdown", "".as_ref())?)?.read()?;
    let mut rows = Vec::from_iter(rows.into_iter().filter_map(|(step, name, value)| Some((step, name?, value?))));
    rows.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
    rows.dedup_by(|a, b| (a.0, &a.1) == (b.0, &b.1));
    Ok(rows)
}

impl Run<'_> {
    /// Diagnoses whether or not that is due, and gives the findings. [`Self::pass_gates`] says whether one pauses training.
    pub fn diagnose_now(&mut self) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        self.as_stage(Stage::Diagnose, |run| run.look().map(|found| findings = found).map(|()| true))?;
        self.send_to_mlflow();
        Ok(findings)
    }

    pub(crate) fn diagnose(&mut self) -> Result<bool> {
        let is_due = self.ledger.is_due_for_diagnosis(self.settings().limits());
        if is_due {
            let (known, findings) = (rollbook_audit::stored_findings(&self.ledger, Looker::Diagnose)?, self.look()?);
            let new = findings.iter().filter(|own| known.iter().all(|old| old.rule != own.rule));
            new.for_each(|finding| self.progress.note(&finding.to_string()));
            self.send_to_mlflow();
        }
        Ok(is_due)
    }

    fn look(&mut self) -> Result<Vec<Finding>> {
        let (since, trained) = (self.ledger.diagnosed_step().unwrap_or(0), self.ledger.trained_steps());
        for round in (1..=trained).map(Round::of_step).filter(|_| self.pipeline.settings.diagnose.audit) {
            if self.ledger.is_sampled(round) {
                score(&mut self.ledger, Lot::Round(round), &self.pipeline.scripts.evaluation, self.progress)?;
            }
        }
        let is_new = |lot| matches!(lot, Lot::Round(round) if round.split == Split::Train && (since + 1..=trained).contains(&round.point.step));
        // A user's own step metrics may have taken some of these names.
        let taken = self.store.rows::<MetricRow>(
            &self.ledger.files(|event| matches!(event, Event::Train { step, .. } if *step > since)),
        )?;
        let taken: HashSet<_> = taken.into_iter().map(|row| (row.step, row.name)).collect();
        let measured = breakdown(&rollbook_audit::graded(&self.ledger, is_new)?)?
            .into_iter()
            .map(|(step, name, value)| ((step, format!("rollout/{name}")), value));
        let measured = measured.filter(|(key, _)| !taken.contains(key));
        let metrics = Vec::from_iter(
            measured.flat_map(|((step, name), value)| self.metric_rows(Point::rl(step), [(name, value)])),
        );
        let graded = rollbook_audit::graded(&self.ledger, |_| true)?.with_grades()?;
        let mut findings = diagnose(&graded, &self.pipeline.scripts.rules, &self.settings().diagnose.gates)?;
        // A fork's first step trains on its parent's rollouts, so what shows at once may have begun there.
        if let Some(origin) = self.ledger.origin().filter(|origin| !origin.reused_steps.is_empty()) {
            findings.iter_mut().filter(|own| own.step == origin.step + 2).for_each(|own| own.step -= 1);
        }
        // The audit's commits may have shown that another process has measured these steps meanwhile.
        if self.ledger.diagnosed_step().unwrap_or(0) == since {
            rollbook_audit::keep_findings(&mut self.ledger, Looker::Diagnose, trained, &findings, &metrics)?;
        }
        Ok(findings)
    }

    /// Fails with [`rollbook_core::Gated`] if a gate is open.
    pub fn pass_gates(&self) -> Result<()> {
        self.ledger.pass_gates(usize::MAX)
    }

    /// Closes a gate for the rest of the run.
    pub fn acknowledge(&mut self, rule: &str) -> Result<()> {
        self.ledger.catch_up()?;
        let event = Event::Acknowledge { rule: rule.to_owned() };
        if !self.ledger.events().contains(&event) {
            if !self.ledger.open_gates().contains_key(rule) {
                refuse!("the run `{}` has no open gate `{rule}` to acknowledge", self.ledger.run());
            }
            self.ledger.commit(&event.draft(None)?)?;
        }
        Ok(())
    }
}

impl Run<'_> {
    /// An outage only delays what is sent.
    pub(crate) fn send_to_mlflow(&self) {
        let MlflowSettings { url: Some(url), api_key_env, experiment, traces } = &self.settings().mlflow else {
            return;
        };
        if let Err(error) =
            (Tracking { url, api_key_env: api_key_env.as_deref(), experiment, traces: *traces }).send_run(&self.ledger)
        {
            self.progress.note(&format!("mlflow: not sent, and training goes on: {error:#}"));
        }
    }
}
