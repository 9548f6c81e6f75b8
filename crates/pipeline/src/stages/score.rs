//! `score`: runs the reward on every sampled step that is not trained yet.

use anyhow::Result;
use rollbook_core::Progress;
use rollbook_journal::Journal;
use rollbook_reward::{Reward, score_set};

use crate::stop::Stop;

pub(crate) fn score(reward: &Reward, journal: &mut Journal, stop: &Stop, progress: &dyn Progress) -> Result<bool> {
    let mut has_worked = false;
    for step in journal.sampled_steps().into_iter().take_while(|_| !stop.is_due()) {
        for set in journal.sets_of(step) {
            has_worked |= score_set(reward, journal, set, progress)?;
        }
    }
    Ok(has_worked)
}
