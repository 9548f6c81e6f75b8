//! `score`: runs the reward on every sampled step that is not trained yet.

use anyhow::Result;
use rollbook_core::{Progress, list_counts};
use rollbook_journal::{Journal, RolloutSet};
use rollbook_reward::{Reward, Scoring};

use crate::stop::Stop;

pub(crate) fn score(reward: &Reward, journal: &mut Journal, stop: &Stop, progress: &dyn Progress) -> Result<bool> {
    let mut has_worked = false;
    for step in journal.sampled_steps().into_iter().take_while(|_| !stop.is_due()) {
        for set in journal.sets_of(step) {
            has_worked |= score_set(reward, journal.owner_mut(step)?, set, progress)?;
        }
    }
    Ok(has_worked)
}

/// Scores one set with a reward or an evaluation, unless that version has scored it.
pub(super) fn score_set(
    reward: &Reward,
    journal: &mut Journal,
    set: RolloutSet,
    progress: &dyn Progress,
) -> Result<bool> {
    if journal.parts(set, &reward.key()) > 0 {
        return Ok(false);
    }
    let mut scoring = Scoring::new(journal, set, progress);
    let scores = scoring.scores(reward)?;
    scoring.keep(|scoring, pending| pending.add_scores(scoring, &scores))?;
    let reasons: Vec<_> = scores.rows.iter().filter_map(|row| Some(row.missing_reason?.to_string())).collect();
    if !reasons.is_empty() {
        let missing = list_counts(reasons.iter().map(String::as_str));
        progress.note(&format!("score: `{}` gave no value for some rollouts of {set}: {missing}", reward.name));
    }
    Ok(true)
}
