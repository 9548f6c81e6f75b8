//! `advantage`: compares the rewards of every scored step that is not trained yet.

use anyhow::Result;
use rollbook_query::Snapshot;
use rollbook_store::rows::AdvantageRow;

use crate::ledger::Event;
use crate::round::Round;
use crate::run::Run;

impl Run<'_> {
    pub(crate) fn advantage(&mut self) -> Result<bool> {
        let scripts = &self.pipeline.scripts;
        let (reward_key, reward_version, method_version) =
            (scripts.reward.key(), scripts.reward.version(), scripts.method_version());
        let mut has_worked = false;
        for round in self.ledger.sampled_steps().into_iter().map(Round::of_step) {
            let event = Event::Advantage { round, key: scripts.advantage_key() };
            if self.ledger.has(&event) || !self.ledger.has(&Event::Score { round, key: reward_key.clone() }) {
                continue;
            }
            let snapshot = Snapshot::for_stage(&self.store, self.ledger.round_files(round, |key| key == reward_key));
            let rows = snapshot.advantages(&scripts.method)?.into_iter().map(|(rollout_id, advantage)| AdvantageRow {
                run_id: self.pipeline.name.clone(),
                rollout_id,
                turn: None,
                reward_name: scripts.reward.script.name.clone(),
                reward_version: reward_version.clone(),
                method: scripts.method.name.clone(),
                method_version: method_version.clone(),
                advantage,
            });
            let mut draft = event.draft(None)?;
            draft.add_rows(&rows.collect::<Vec<_>>())?;
            self.ledger.commit(&draft)?;
            has_worked = true;
        }
        Ok(has_worked)
    }
}
