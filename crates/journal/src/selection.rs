//! The stored rollouts that a command works on.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use rollbook_query::{Script, Snapshot};
use rollbook_store::Store;

use crate::ids::RolloutSet;
use crate::journal::Journal;

/// Each part that is set narrows the others.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The runs; all of them if empty.
    pub runs: Vec<String>,
    /// The values of `rollouts.step`.
    pub steps: Option<RangeInclusive<usize>>,
    /// A condition on `rollouts`; or a query, or a `.sql` file of one, that returns `rollout_id`.
    pub filter: Option<String>,
}

impl Selection {
    #[doc(hidden)]
    pub fn journals(&self, store: &Store) -> Result<Vec<Journal>> {
        match self.runs.is_empty() {
            true => Journal::all(store),
            false => BTreeSet::from_iter(&self.runs).into_iter().map(|run| Journal::find(store, run)).collect(),
        }
    }

    #[doc(hidden)]
    pub fn sets(&self, journal: &Journal) -> Vec<RolloutSet> {
        let is_in_range = |set: &RolloutSet| match (&self.steps, set) {
            (Some(steps), RolloutSet::Round(round)) => steps.contains(&round.policy.step),
            // An import has many steps, and `filtered` picks among them.
            (_, RolloutSet::Import(_)) => true,
            (steps, _) => steps.is_none(),
        };
        journal.sets().into_iter().filter(is_in_range).collect()
    }

    /// Gives the rollouts that pass the filter and, of imported ones, lie within the steps. `None` leaves out nothing.
    #[doc(hidden)]
    pub fn filtered(&self, store: &Store, journals: &[Journal]) -> Result<Option<BTreeSet<String>>> {
        let has_imports = journals.iter().any(|journal| journal.imported().is_some());
        let in_steps = self.steps.as_ref().filter(|_| has_imports).map(|steps| {
            format!(
                "source <> 'imported' or step between {} and {}",
                steps.start(),
                (*steps.end()).min(i64::MAX as usize)
            )
        });
        let mut passing: Option<BTreeSet<String>> = None;
        for filter in self.filter.iter().chain(&in_steps) {
            let mut script = Script::of_query("the selection", filter, Path::new(""))?;
            let code = script.code();
            if !code.iter().find(|word| *word != "(").is_some_and(|first| first == "select" || first == "with") {
                script.text = format!("select rollout_id from rollouts where {}", script.text);
            }
            // Unless the selection is of all runs, which fails on any damage, the others do not matter.
            let mut ids = Snapshot::of_readable(store, |_| {})?.selection(&script)?;
            ids.retain(|id| passing.as_ref().is_none_or(|earlier| earlier.contains(id)));
            passing = Some(ids);
        }
        Ok(passing)
    }
}
