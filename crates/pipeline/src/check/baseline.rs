//! Checks of what the starting policy did on the validation tasks.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_audit::{Finding, MAX_EXAMPLES};
use rollbook_core::Split;
use rollbook_journal::{Lot, Point, Stage};
use rollbook_query::{Script, Snapshot};
use rollbook_reward::Scoring;
use rollbook_store::rows::Severity;
use serde::Deserialize;
use serde_json::json;

use super::{Rollouts, verdict};
use crate::run::Run;

/// `max_turns` should be about this many times what a right episode takes.
const TURN_MARGIN: f64 = 1.5;

#[derive(Deserialize)]
struct Graded {
    rollout_id: String,
    has_reward: bool,
    is_right: bool,
    is_overpaid: bool,
}

fn reward_on(graded: &[Graded]) -> Finding {
    const RULE: &str = "reward_on_baseline";
    if !graded.iter().any(|own| own.has_reward) {
        let summary = format!("The reward gives no value to any of {} real rollouts.", graded.len());
        return Finding::new(
            RULE,
            Severity::Warning,
            summary,
            "Nothing would be trained. Read rewards.missing_reason.",
        );
    }
    let overpaid = Vec::from_iter(graded.iter().filter(|own| own.is_overpaid).map(|own| own.rollout_id.clone()));
    let summary = (!overpaid.is_empty()).then(|| {
        format!(
            "The reward pays {} of {} real rollouts like successes, and the evaluation rejects them.",
            overpaid.len(),
            graded.len()
        )
    });
    let finding =
        verdict(RULE, summary, "The reward pays no real failure like a success.", "Read them, and tighten the reward.");
    Finding { examples: overpaid.into_iter().take(MAX_EXAMPLES).collect(), ..finding }
}

impl Run<'_> {
    /// Under the reward as it is now. Its scores are not stored, or a reward that was only tried would become the run's newest.
    fn grade(&mut self, lot: Lot) -> Result<Vec<Graded>> {
        let snapshot = Snapshot::for_stage(&self.store, self.ledger.lot_files(lot, |_| false));
        let (scripts, mut scoring) = (&self.pipeline.scripts, Scoring::new(&mut self.ledger, lot, self.progress));
        let scores = [scoring.scores(&scripts.reward)?.rows, scoring.scores(&scripts.evaluation)?.rows].concat();
        let sql = "select rollout_id, reward is not null as has_reward, coalesce(success = 1, false) as is_right,
            coalesce(is_overpaid, false) as is_overpaid from graded_rollouts order by 1";
        snapshot.with_rows(&scores)?.query(&Script::new("check", sql))?.read()
    }

    pub(super) fn baseline_checks(&mut self, lot: Lot, baseline: &Rollouts) -> Result<Vec<Finding>> {
        let Some(success) = self.ledger.success(self.start(), Split::Val) else { return Ok(Vec::new()) };
        let graded = self.grade(lot)?;
        let (settings, said) =
            (self.settings(), format!("{} succeeds on {success} of val tasks.", self.ledger.version(self.start())));
        let mut findings = vec![match success.rate {
            rate if rate < settings.check.min_success => Finding::new(
                "foothold",
                Severity::Warning,
                said,
                "There is next to nothing to amplify. Use a better model, simpler tasks or a warm-up; about 20% is a good start.",
            ),
            rate => Finding::new(
                "foothold",
                if rate > settings.check.max_success { Severity::Note } else { Severity::Ok },
                said,
                "RL will add little; use harder tasks.",
            ),
        }];
        findings.extend(self.reference()?);
        findings.push(reward_on(&graded));

        let right: HashSet<_> = graded.iter().filter(|own| own.is_right).map(|own| &own.rollout_id).collect();
        let mut turns = Vec::from_iter(
            baseline.iter().filter(|(row, _)| right.contains(&row.rollout_id)).map(|(row, _)| row.turn_count),
        );
        turns.sort_unstable();
        // An episode of one turn has no use for more.
        if let Some(&usual) = turns.get(turns.len() * 9 / 10).filter(|&&usual| usual > 1) {
            let (most, wanted) = (settings.rollout.max_turns, (usual as f64 * TURN_MARGIN).ceil() as usize);
            let severity = if most < wanted {
                Severity::Warning
            } else if most > 3 * wanted {
                Severity::Note
            } else {
                Severity::Ok
            };
            let summary =
                format!("Nine in ten right episodes take at most {usual} turns, and rollout.max_turns is {most}.");
            findings.push(Finding::new("max_turns", severity, summary, &format!("Set it to about {wanted}.")));
        }
        Ok(findings)
    }

    /// Evaluates the reference model, in a run of its own.
    fn reference(&self) -> Result<Option<Finding>> {
        let (check, name) = (&self.settings().check, format!("{}-reference", self.pipeline.name));
        let Some(url) = &check.reference_url else { return Ok(None) };
        let sampler = json!({"kind": "chat", "url": url, "model": check.reference_model, "api_key_env": check.reference_api_key_env});
        let keys = sampler
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| format!("sampler.{key}={value}"));
        let overrides = Vec::from_iter(
            ["sampler={}".to_owned(), "from={}".to_owned(), format!("name={}", json!(name))].into_iter().chain(keys),
        );
        let mut run =
            Run::open(self.pipeline.read_again(&overrides)?, self.store.clone(), self.stop.clone(), self.progress)?;
        [Stage::Prepare, Stage::Eval].into_iter().try_for_each(|stage| run.stage(stage).map(drop))?;
        Ok(run.ledger.success(Point::BASE, Split::Val).map(|success| {
            let severity = if success.rate < check.min_success { Severity::Warning } else { Severity::Ok };
            let advice =
                "If a strong model fails too, the tasks, the tools or the evaluation may be broken. Read its rollouts.";
            Finding::new(
                "reference",
                severity,
                format!("The reference model, in the run `{name}`, succeeds on {success}."),
                advice,
            )
        }))
    }
}
