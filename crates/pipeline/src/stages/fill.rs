//! The part of `rollout` that draws further tasks, until a step has enough live groups.
//!
//! Each choice is committed, as a draw is, so that all workers agree on it and a resumed run repeats it. The step
//! counts as sampled only after the last, so no other stage sees it while it can still grow.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_journal::{Event, Lot, Round, new_draw_rows};
use rollbook_reward::Scoring;
use rollbook_store::rows::RolloutRow;

use crate::run::Run;

impl Run<'_> {
    /// Draws further tasks for the step, or closes it. Returns false if it is not time for either.
    pub(super) fn fill(&mut self, step: usize) -> Result<bool> {
        if !self.ledger.awaits_fill(step)? {
            return Ok(false);
        }
        // Read before scoring, which may bring in another worker's fill. The commit then fails, as it should.
        let drawn = self.ledger.drawn(step)?;
        let number = self.ledger.draws().filter(|(own, _)| *own == step).count();
        let count = match self.settings().rollout.fullness() {
            Some(fullness) if drawn.len() < fullness.max_groups => {
                fullness.further_tasks(drawn.len(), self.live_groups(step)?)
            }
            _ => 0,
        };
        let tasks = if count > 0 { self.choose_more(step, &drawn, count)? } else { Vec::new() };
        let mut draft =
            Event::Fill { step, number, tasks: serde_json::to_string(&tasks)?, is_open: count > 0 }.draft(None)?;
        draft.add_rows(&Vec::from_iter(new_draw_rows(self.ledger.run(), step, drawn.len(), &tasks)))?;
        self.ledger.commit(&draft)?;
        Ok(true)
    }

    /// The scores are not stored, since a step's are only ever stored whole. A program's or a model's verdicts
    /// are, so `score` pays for none again.
    fn live_groups(&mut self, step: usize) -> Result<usize> {
        let scripts = &self.pipeline.scripts;
        let lot = Lot::Round(Round::of_step(step));
        let mut scoring = Scoring::new(&mut self.ledger, lot, self.progress);
        let scores = scoring.scores(&scripts.reward)?;
        let advantages = scoring.advantages(&scores, &scripts.method)?;
        let with_signal = advantages.iter().filter(|row| row.advantage.is_some_and(|advantage| advantage != 0.0));
        let with_signal: HashSet<_> = with_signal.map(|row| &row.rollout_id).collect();
        let files = self.ledger.lot_files(lot, |_| false);
        let live = self.store.rows_where(&files, |row: &RolloutRow| with_signal.contains(&row.rollout_id))?;
        Ok(HashSet::<_>::from_iter(live.iter().map(|row| &row.group_id)).len())
    }
}
