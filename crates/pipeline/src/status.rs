//! Where each run in a store stands.

use anyhow::Result;
use rollbook_core::Split;
use rollbook_store::Store;

use crate::ledger::{Event, Ledger, Success};
use crate::round::{Point, Round};
use crate::scripts::Scripts;

/// The state of one run.
#[derive(Clone, Debug)]
pub struct Status {
    /// Its name.
    pub run: String,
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
    /// `base`, `warmed up` or `best`.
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
        let logs = store.logs()?.into_iter().filter(|log| !log.commits().is_empty());
        logs.map(|log| Ok(Self::new(store, &Ledger::new(log)?, None))).collect()
    }

    /// With `scripts`, only their versions count as having scored the next step.
    pub(crate) fn new(store: &Store, ledger: &Ledger, scripts: Option<&Scripts>) -> Self {
        let (run, steps) = (ledger.log().run(), ledger.trained_steps());
        let roles = [("base", Some(Point::BASE)), ("warmed up", Some(Point::SFT)), ("best", ledger.best_policy())];
        let milestones = roles.into_iter().filter_map(|(role, point)| {
            let point = point?;
            Some(Milestone {
                role,
                policy_version: point.version(run),
                adapter: (point != Point::BASE).then(|| store.describe(&format!("policies/{}", point.version(run)))),
                val: ledger.success(point, Split::Val)?,
                test: ledger.success(point, Split::Test),
            })
        });
        let next = Round::of_step(steps + 1);
        let is_in_use = |key: &String| scripts.is_none_or(|own| [own.reward.key(), own.advantage_key()].contains(key));
        let any = |is_done: &dyn Fn(&Event) -> bool| ledger.events().iter().any(is_done);
        let stages = [
            ("sft", !ledger.awaits_warm_up()),
            ("rollout", ledger.is_sampled(next)),
            ("score", any(&|event| matches!(event, Event::Score { round, key } if *round == next && is_in_use(key)))),
            (
                "advantage",
                any(&|event| matches!(event, Event::Advantage { round, key } if *round == next && is_in_use(key))),
            ),
        ];
        Self {
            run: run.to_owned(),
            steps,
            skipped_steps: ledger
                .events()
                .iter()
                .filter(|event| matches!(event, Event::Train { made_policy: false, .. }))
                .count(),
            latest_policy: ledger.latest_policy().version(run),
            next_stage: stages.into_iter().find(|(_, is_done)| !is_done).map_or("train", |(stage, _)| stage),
            milestones: milestones.collect(),
        }
    }
}
