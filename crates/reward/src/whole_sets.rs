//! Scoring a whole set and storing the scores, as the stages do it.

use anyhow::Result;
use rollbook_core::{Progress, list_counts};
use rollbook_journal::{Journal, RolloutSet, Round};

use crate::ScorerFailed;
use crate::reward::{Reward, Scoring};

/// Scores one set with a reward or an evaluation, unless that version has scored it.
pub fn score_set(reward: &Reward, journal: &mut Journal, set: RolloutSet, progress: &dyn Progress) -> Result<bool> {
    let is_new = !journal.has_whole(set, &reward.key());
    Ok(is_new && score_anew(reward, journal, set, false, progress)?)
}

/// Does the same, but stores nothing and gives false if the scorer seems to be down. Stored scores would stand for good.
pub fn score_unless_down(
    reward: &Reward,
    journal: &mut Journal,
    set: RolloutSet,
    progress: &dyn Progress,
) -> Result<bool> {
    Ok(journal.has_whole(set, &reward.key()) || score_anew(reward, journal, set, true, progress)?)
}

fn score_anew(
    reward: &Reward,
    journal: &mut Journal,
    set: RolloutSet,
    can_wait: bool,
    progress: &dyn Progress,
) -> Result<bool> {
    let mut scoring = Scoring::new(journal, set, progress);
    let scores = scoring.scores(reward)?;
    if can_wait && scores.is_outage() {
        return Ok(false);
    }
    scoring.keep(|scoring, pending| pending.add_scores(scoring, &scores))?;
    let missing = list_counts(scores.missing_reasons().iter().flatten());
    if !missing.is_empty() {
        progress.note(&format!("score: `{}` gave no value for some rollouts of {set}: {missing}", reward.name));
    }
    Ok(true)
}

/// Scores trained steps with the evaluation, the newest first. If its scorer is down, they wait for the next diagnosis.
/// Training waits too only if it has gates, which could not open without the scores.
pub fn audit_steps(evaluation: &Reward, has_gates: bool, journal: &mut Journal, progress: &dyn Progress) -> Result<()> {
    const MAX_UNSCORED_STEPS: usize = 3;
    let mut unscored = 0;
    for round in (1..=journal.trained_steps()).rev().map(Round::of_step) {
        let set = RolloutSet::Round(round);
        if !journal.is_sampled(round) || journal.is_lost(set) {
            continue;
        }
        let cause = match score_unless_down(evaluation, journal, set, progress) {
            Ok(true) => continue,
            Ok(false) => {
                unscored += 1;
                format!("{} scored too few of its rollouts", evaluation.place)
            }
            Err(error) if error.is::<ScorerFailed>() && !has_gates => {
                unscored = MAX_UNSCORED_STEPS;
                format!("{error:#}")
            }
            Err(error) => return Err(error),
        };
        let blind = if has_gates { "; until then, no gate can see what that step's reward is teaching" } else { "" };
        progress.note(&format!("diagnose: the audit of {round} stays pending: {cause}{blind}"));
        if unscored == MAX_UNSCORED_STEPS {
            break;
        }
    }
    Ok(())
}
