//! `advantage`: compares the rewards of every scored step that is not trained yet.

use anyhow::Result;
use rollbook_reward::Scoring;

use crate::run::Run;
use crate::scripts::Scripts;

impl Run<'_> {
    pub(crate) fn advantage(&mut self) -> Result<bool> {
        let scripts @ Scripts { reward, method, .. } = &self.pipeline.scripts;
        let mut has_worked = false;
        for step in self.ledger.sampled_steps() {
            if self.ledger.has_derived(step, &scripts.advantage_key()) || !self.ledger.has_derived(step, &reward.key())
            {
                continue;
            }
            for lot in self.ledger.lots_of(step) {
                let mut scoring = Scoring::new(self.ledger.owner_mut(step)?, lot, self.progress);
                let scores = scoring.scores(reward)?;
                let advantages = scoring.advantages(&scores, method)?;
                scoring.keep(|scoring, pending| pending.add_advantages(scoring, reward, method, &advantages))?;
            }
            has_worked = true;
        }
        Ok(has_worked)
    }
}
