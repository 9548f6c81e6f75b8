//! Where each run in a store stands.

use anyhow::Result;
use rollbook_core::Split;
use rollbook_store::Store;

use crate::event::{Derived, Event, Success};
use crate::ledger::Ledger;
use crate::policy::ADAPTER_WEIGHTS;
use crate::round::Point;
use crate::scripts::Scripts;

/// The state of one run.
#[derive(Clone, Debug)]
pub struct Status {
    /// Its name.
    pub run: String,
    /// How many rollouts it holds, if they were imported. Such a run has no steps.
    pub imported: Option<usize>,
    /// The run and step that it was forked from.
    pub origin: Option<String>,
    /// The RL steps that have consumed their batch.
    pub steps: usize,
    /// Those among them that had nothing to train on.
    pub skipped_steps: usize,
    /// The version of the newest policy.
    pub latest_policy: String,
    /// The stage that the next step is waiting for.
    pub next_stage: &'static str,
    /// The base, warmed-up and best policies, as far as they have been evaluated.
    pub milestones: Vec<Milestone>,
}

/// One policy's success on the held-out splits.
#[derive(Clone, Debug)]
pub struct Milestone {
    /// `base`, `warmed up`, `start` or `best`.
    pub role: &'static str,
    /// Its version.
    pub policy_version: String,
    /// Where its adapter is; the base model has none.
    pub adapter: Option<String>,
    /// On the split that chooses the best policy.
    pub val: Success,
    /// On the split that chooses nothing.
    pub test: Option<Success>,
}

impl Status {
    /// The status of every run.
    pub fn of_store(store: &Store) -> Result<Vec<Self>> {
        Ok(Ledger::all(store)?.iter().map(|ledger| Self::new(ledger, None)).collect())
    }

    /// With `scripts`, only their versions count as having scored the next step.
    pub(crate) fn new(ledger: &Ledger, scripts: Option<&Scripts>) -> Self {
        let (run, steps) = (ledger.run(), ledger.trained_steps());
        let first = match ledger.origin() {
            Some(origin) => vec![("start", origin.policy)],
            None => vec![("base", Point::BASE), ("warmed up", Point::SFT)],
        };
        let milestones =
            first.into_iter().chain(ledger.best_policy().map(|best| ("best", best))).filter_map(|(role, point)| {
                let has_adapter = ledger.policy_files(point).iter().any(|file| file.path.ends_with(ADAPTER_WEIGHTS));
                Some(Milestone {
                    role,
                    policy_version: ledger.version(point),
                    adapter: has_adapter
                        .then(|| ledger.store().describe(&format!("policies/{}", ledger.version(point)))),
                    val: ledger.success(point, Split::Val)?,
                    test: ledger.success(point, Split::Test),
                })
            });
        let next = ledger.lots_of(steps + 1);
        let has = |wanted: Derived, own_key: Option<String>| {
            ledger.owner(steps + 1).events().iter().any(|event| match event {
                Event::Derive { what, lot, key, .. } => {
                    *what == wanted
                        && *lot == next[0]
                        && own_key.as_ref().is_none_or(|own| own == key)
                        && ledger.has_derived(steps + 1, key)
                }
                _ => false,
            })
        };
        let stages = [
            ("sft", !ledger.awaits_warm_up()),
            ("rollout", !ledger.sampled_steps().is_empty()),
            ("score", has(Derived::Scores, scripts.map(|own| own.reward.key()))),
            ("advantage", has(Derived::Advantages, scripts.map(Scripts::advantage_key))),
        ];
        Self {
            run: run.to_owned(),
            imported: ledger.imported().map(|[count, _]| count),
            origin: ledger.origin().map(|origin| format!("{}@{}", origin.run, origin.step)),
            steps,
            skipped_steps: ledger
                .events()
                .iter()
                .filter(|event| matches!(event, Event::Train { made_policy: false, .. }))
                .count(),
            latest_policy: ledger.version(ledger.latest_policy()),
            next_stage: stages.into_iter().find(|(_, is_done)| !is_done).map_or("train", |(stage, _)| stage),
            milestones: milestones.collect(),
        }
    }
}
