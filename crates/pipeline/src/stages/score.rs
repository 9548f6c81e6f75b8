//! `score`: runs the reward on every sampled step that is not trained yet.

use anyhow::Result;
use rollbook_query::{Missing, Score, Snapshot};
use rollbook_store::rows::{RewardKind, RewardRow, RewardVersionRow};
use serde_json::Value;

use super::tally;
use crate::ledger::Event;
use crate::round::Round;
use crate::run::Run;

impl Run<'_> {
    pub(crate) fn score(&mut self) -> Result<bool> {
        let mut has_worked = false;
        for step in self.ledger.sampled_steps() {
            has_worked |= self.score_round(Round::of_step(step), RewardKind::Training)?;
        }
        Ok(has_worked)
    }

    /// Scores a round with the reward or the evaluation, unless that version has scored it.
    pub(super) fn score_round(&mut self, round: Round, kind: RewardKind) -> Result<bool> {
        let scripts = &self.pipeline.scripts;
        let scorer = if kind == RewardKind::Training { &scripts.reward } else { &scripts.evaluation };
        let event = Event::Score { round, key: scorer.key() };
        if self.ledger.has(&event) {
            return Ok(false);
        }
        // An evaluation sees no reward, so that it cannot come to depend on what it audits.
        let snapshot = Snapshot::for_stage(
            &self.store,
            self.ledger.round_files(round, |key| kind == RewardKind::Training && key != scripts.evaluation.key()),
        );
        let (run_id, reward_name, reward_version) = (&self.pipeline.name, &scorer.script.name, scorer.version());
        let rows = snapshot.score(&scorer.script, &scorer.abstain_on)?.into_iter().map(
            |Score { rollout_id, reward, components }| RewardRow {
                run_id: run_id.clone(),
                rollout_id,
                reward_name: reward_name.clone(),
                reward_version: reward_version.clone(),
                kind,
                reward: reward.ok(),
                missing_reason: reward.err().map(Missing::as_str).map(str::to_owned),
                components: (!components.is_empty()).then(|| Value::from(components).to_string()),
            },
        );
        let rows: Vec<_> = rows.collect();

        // The first scores of a version bring its text along. Losing only that race means trying again.
        let definition = format!("version-{}", scorer.key());
        while !self.ledger.has(&event) {
            let is_first = !self.ledger.log().has_completed(&definition);
            let mut draft = event.draft(is_first.then(|| definition.clone()))?;
            draft.add_rows(&rows)?;
            if is_first {
                let earlier: Vec<RewardVersionRow> = self.store.rows(&self.ledger.files(|_| true))?;
                draft.add_rows(&[RewardVersionRow {
                    run_id: run_id.clone(),
                    reward_name: reward_name.clone(),
                    reward_version: reward_version.clone(),
                    kind,
                    ordinal: earlier.iter().filter(|row| row.reward_name == *reward_name).count(),
                    text: scorer.script.text.clone(),
                    settings: scorer.settings().to_string(),
                }])?;
            }
            self.ledger.commit(&draft)?;
        }
        let missing = tally(rows.iter().filter_map(|row| row.missing_reason.as_deref()));
        if !missing.is_empty() {
            self.progress
                .note(&format!("score: `{reward_name}` gave no value for some rollouts of {round}: {missing}"));
        }
        Ok(true)
    }
}
