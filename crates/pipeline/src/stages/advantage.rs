//! `advantage`: compares the rewards of every scored step that is not trained yet.

use anyhow::Result;
use rollbook_core::Progress;
use rollbook_journal::Journal;
use rollbook_query::Script;
use rollbook_reward::{Reward, Scoring};

pub(crate) fn advantage(
    reward: &Reward,
    method: &Script,
    journal: &mut Journal,
    progress: &dyn Progress,
) -> Result<bool> {
    let mut has_worked = false;
    for step in journal.sampled_steps() {
        if journal.has_derived(step, &reward.advantage_key(method)) || !journal.has_derived(step, &reward.key()) {
            continue;
        }
        for set in journal.sets_of(step) {
            let mut scoring = Scoring::new(journal, set, progress);
            let scores = scoring.scores(reward)?;
            let advantages = scoring.advantages(&scores, method)?;
            scoring.keep(|scoring, pending| pending.add_advantages(scoring, reward, method, &advantages))?;
        }
        has_worked = true;
    }
    Ok(has_worked)
}
