//! `diagnose`: scores trained steps with the evaluation too, and runs every rule over the whole run.

use anyhow::Result;
use rollbook_core::{Split, refuse};
use rollbook_query::{Script, ScriptKind, Snapshot};

use super::score::score;
use crate::diagnosis::{Finding, diagnose};
use crate::event::{Event, Looker};
use crate::round::{Lot, Point, Round};
use crate::run::Run;
use crate::stage::Stage;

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
            let (known, findings) = (self.ledger.findings(Looker::Diagnose)?, self.look()?);
            let new = findings.iter().filter(|own| known.iter().all(|old| old.rule != own.rule));
            new.for_each(|finding| self.progress.note(&finding.to_string()));
            self.send_to_mlflow();
        }
        Ok(is_due)
    }

    fn look(&mut self) -> Result<Vec<Finding>> {
        let (since, trained) = (self.ledger.diagnosed_step().unwrap_or(0), self.ledger.trained_steps());
        for round in (1..=trained).map(Round::of_step).filter(|_| self.pipeline.settings.diagnose.audit) {
            if round.point.step > since && self.ledger.is_sampled(round) {
                score(&mut self.ledger, Lot::Round(round), &self.pipeline.scripts.evaluation, self.progress)?;
            }
        }
        let is_new = |lot| matches!(lot, Lot::Round(round) if round.split == Split::Train && (since + 1..=trained).contains(&round.point.step));
        let measured = breakdown(&self.ledger.graded(is_new)?)?.into_iter();
        let metrics =
            Vec::from_iter(measured.flat_map(|(step, name, value)| {
                self.metric_rows(Point::rl(step), [(format!("rollout/{name}"), value)])
            }));
        let findings = diagnose(
            &self.ledger.graded(|_| true)?.with_grades()?,
            &self.pipeline.scripts.rules,
            &self.settings().diagnose.gates,
        )?;
        // The audit's commits may have shown that another process has measured these steps meanwhile.
        if self.ledger.diagnosed_step().unwrap_or(0) == since {
            self.ledger.keep_findings(Looker::Diagnose, trained, &findings, &metrics)?;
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
