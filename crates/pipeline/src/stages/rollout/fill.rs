//! Draws further tasks, until a step has enough live groups.
//!
//! Each choice is committed, as a draw is, so that all workers agree on it and a resumed run repeats it. The step
//! counts as sampled only after the last, so no other stage sees it while it can still grow.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_journal::{Journal, RolloutSet, Round};
use rollbook_reward::Scoring;
use rollbook_store::rows::RolloutRow;

use crate::context::Context;
use crate::curriculum::Curriculum;

/// Draws further tasks for the step, or closes it. Returns false if it is not time for either.
pub(super) fn fill(context: &Context<'_>, journal: &mut Journal, step: usize) -> Result<bool> {
    if !journal.awaits_fill(step)? {
        return Ok(false);
    }
    // These are read before scoring, which may bring in another worker's fill. The commit then fails, as it should.
    let drawn = journal.drawn(step)?;
    let number = journal.draw_count(step);
    let count = match context.settings().rollout.fullness() {
        Some(fullness) if drawn.len() < fullness.max_groups => {
            fullness.further_tasks(drawn.len(), live_groups(context, journal, step)?)
        }
        _ => 0,
    };
    let tasks = match count {
        0 => Vec::new(),
        _ => {
            Curriculum::new(&context.pipeline, journal, &context.tasks(journal)?)?.further_tasks(step, &drawn, count)?
        }
    };
    journal.commit(&journal.fill_draft(step, number, drawn.len(), &tasks)?)?;
    Ok(true)
}

/// The scores are not stored, since a step's are only ever stored whole. A program's or a model's verdicts
/// are, so `score` pays for none again.
fn live_groups(context: &Context<'_>, journal: &mut Journal, step: usize) -> Result<usize> {
    let set = RolloutSet::Round(Round::of_step(step));
    let mut scoring = Scoring::new(journal, set, context.progress);
    let scores = scoring.scores(&context.scripts().reward)?;
    let advantages = scoring.advantages(&scores, &context.scripts().method)?;
    let ids = &scoring.members()?.ids;
    let rows = advantages.columns.places.into_iter().zip(advantages.columns.values);
    let with_signal = rows.filter(|(_, advantage)| advantage.is_some_and(|advantage| advantage != 0.0));
    let with_signal: HashSet<_> = with_signal.map(|(place, _)| ids.value(place).to_owned()).collect();
    let files = journal.set_files(set, |_| false);
    let live = journal.store().rows_where(&files, |row: &RolloutRow| with_signal.contains(&row.rollout_id))?;
    Ok(HashSet::<_>::from_iter(live.iter().map(|row| &row.group_id)).len())
}
