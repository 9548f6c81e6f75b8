//! `check`: is this worth training?

mod baseline;
mod probe;
mod prompt;
mod tools;
mod variants;

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_core::{Episode, Split};
use rollbook_journal::{Looker, Lot, Point, Round, Stage};
use rollbook_store::EpisodeRows;
use rollbook_store::rows::{RolloutRow, Severity};

use crate::run::Run;

type Rollouts = Vec<(RolloutRow, Episode)>;

/// A warning with `summary` if there is one, and otherwise word that all is well.
fn verdict(rule: &str, summary: Option<String>, fine: impl Into<String>, advice: &str) -> Finding {
    match summary {
        Some(summary) => Finding::new(rule, Severity::Warning, summary, advice),
        None => Finding::new(rule, Severity::Ok, fine, ""),
    }
}

impl Run<'_> {
    /// Prepares the run, warms it up and evaluates it, all of which `run` then reuses, and gives the result of every check.
    pub fn check(&mut self) -> Result<Vec<Finding>> {
        [Stage::Prepare, Stage::Eval, Stage::Sft, Stage::Eval]
            .into_iter()
            .try_for_each(|stage| self.stage(stage).map(drop))?;
        let (lot, mut baseline) = (Lot::Round(Round { point: self.start(), split: Split::Val }), Rollouts::new());
        EpisodeRows::visit(
            &self.store,
            &self.ledger.lot_files(lot, |_| false),
            |_| true,
            |row, episode| {
                baseline.push((row, episode));
                Ok(())
            },
        )?;
        let mut findings = self.static_checks()?;
        findings.extend(self.replay_checks(&baseline)?);
        // All that rests on the evaluation would be misleading.
        if let Some(misfit) = self.evaluation_misfit(&baseline)? {
            findings.push(misfit);
        } else {
            findings.extend(self.baseline_checks(lot, &baseline)?);
            findings.push(self.probe_reward(&baseline)?);
        }
        let step = self.ledger.trained_steps();
        rollbook_audit::keep_findings(&mut self.ledger, Looker::Check, step, &findings, &[])?;
        Ok(findings)
    }

    /// Notes what is wrong, as far as that shows without sampling or asking a model.
    pub(crate) fn warn_cheaply(&self) -> Result<()> {
        let (mut findings, scripts) = (self.static_checks()?, &self.pipeline.scripts);
        // An agent has prompts of its own, and a warm-up can teach the tag.
        let sees_every_prompt =
            !self.pipeline.has_agent() && !self.ledger.awaits_warm_up() && self.ledger.origin().is_none();
        if let Some(misfit) = self.evaluation_misfit(&Vec::new())?.filter(|_| sees_every_prompt) {
            findings.push(misfit);
        } else if scripts.reward.is_cheap() && scripts.evaluation.is_cheap() {
            findings.push(self.probe_reward(&Vec::new())?);
        }
        findings
            .iter()
            .filter(|own| own.severity >= Severity::Warning)
            .for_each(|own| self.progress.note(&own.to_string()));
        Ok(())
    }

    fn static_checks(&self) -> Result<Vec<Finding>> {
        Ok([self.splits()?, self.prompt_example()?, self.simulated()]
            .into_iter()
            .chain(self.production_tools()?)
            .collect())
    }

    /// The policy that RL starts from.
    fn start(&self) -> Point {
        self.ledger.origin().map_or_else(|| self.ledger.policy_after(0).unwrap_or(Point::BASE), |origin| origin.policy)
    }

    /// The tag that the evaluation reads, if it says.
    fn answer_tag(&self) -> Option<&str> {
        self.pipeline.scripts.evaluation.terms.params.get("tag")?.as_str()
    }
}
