//! `score`: runs the reward on every sampled step that is not trained yet.

use anyhow::Result;
use rollbook_core::Progress;
use rollbook_journal::{Ledger, Lot};
use rollbook_reward::{Reward, Scoring};

use super::tally;
use crate::run::Run;

impl Run<'_> {
    pub(crate) fn score(&mut self) -> Result<bool> {
        let mut has_worked = false;
        for step in self.ledger.sampled_steps().into_iter().take_while(|_| !self.stop.is_due()) {
            for lot in self.ledger.lots_of(step) {
                has_worked |= score(self.ledger.owner_mut(step)?, lot, &self.pipeline.scripts.reward, self.progress)?;
            }
        }
        Ok(has_worked)
    }
}

/// Scores a round with a reward or an evaluation, unless that version has scored it.
pub(super) fn score(ledger: &mut Ledger, lot: Lot, reward: &Reward, progress: &dyn Progress) -> Result<bool> {
    if ledger.parts(lot, &reward.key()) > 0 {
        return Ok(false);
    }
    let mut scoring = Scoring::new(ledger, lot, progress);
    let scores = scoring.scores(reward)?;
    scoring.keep(|scoring, pending| pending.add_scores(scoring, &scores))?;
    let reasons: Vec<_> = scores.rows.iter().filter_map(|row| Some(row.missing_reason?.to_string())).collect();
    if !reasons.is_empty() {
        let missing = tally(reasons.iter().map(String::as_str));
        progress.note(&format!("score: `{}` gave no value for some rollouts of {lot}: {missing}", reward.name));
    }
    Ok(true)
}
