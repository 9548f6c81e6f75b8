//! Where each run in a store stands.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use rollbook_core::Split;
use rollbook_store::Store;
use serde::Serialize;

use crate::event::{Derived, Event, Limits, Success};
use crate::ids::Point;
use crate::journal::Ledger;
use crate::policy::ADAPTER_WEIGHTS;
use crate::stage::Stage;

/// The state of one run.
#[derive(Clone, Debug, Serialize)]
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
    /// Whether training and evaluation are over.
    pub is_finished: bool,
    /// What it waits for, or why it is over.
    pub reason: String,
    /// Each of its stages.
    pub stages: Vec<StageStatus>,
    /// The base, warmed-up and best policies, as far as they have been evaluated.
    pub milestones: Vec<Milestone>,
}

/// The state of one stage. Times are in RFC 3339.
#[derive(Clone, Debug, Serialize)]
pub struct StageStatus {
    /// Which.
    pub stage: Stage,
    /// The steps, or for `eval` the policies and splits, that it could work on now.
    pub backlog: usize,
    /// Its last commit.
    pub last_success: Option<String>,
    /// When it last failed.
    pub last_error_at: Option<String>,
    /// With what.
    pub last_error: Option<String>,
    /// Whether it has work, and has committed nothing since it failed.
    pub is_failing: bool,
}

/// One policy's success on the held-out splits.
#[derive(Clone, Debug, Serialize)]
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

/// What a pipeline file expects of its run.
#[doc(hidden)]
pub struct Expected {
    pub limits: Limits,
    pub reward_key: String,
    pub advantage_key: String,
}

impl Status {
    /// The status of every run.
    pub fn of_store(store: &Store) -> Result<Vec<Self>> {
        Ledger::all(store)?.iter().map(|ledger| Self::new(ledger, None)).collect()
    }

    /// With a pipeline, its limits hold, and only its own versions count as having scored a step.
    #[doc(hidden)]
    pub fn new(ledger: &Ledger, pipeline: Option<&Expected>) -> Result<Self> {
        let limits = pipeline.map(|own| own.limits).or(ledger.limits());
        let stages = limits.map(|limits| backlogs(ledger, limits, pipeline)).into_iter().flatten();
        let stages: Vec<_> = stages.map(|(stage, backlog)| of_stage(ledger, stage, backlog)).collect::<Result<_>>()?;
        let is_skipped = |event: &&Event| matches!(event, Event::Train { made_policy: false, .. });
        Ok(Self {
            run: ledger.run().to_owned(),
            imported: ledger.imported().map(|[count, _]| count),
            origin: ledger.origin().map(|origin| format!("{}@{}", origin.run, origin.step)),
            steps: ledger.trained_steps(),
            skipped_steps: ledger.events().iter().filter(is_skipped).count(),
            latest_policy: ledger.version(ledger.latest_policy()),
            is_finished: stages.iter().all(|stage| stage.backlog == 0),
            reason: limits
                .map_or("imported rollouts have no stages".to_owned(), |limits| reason(ledger, limits, &stages)),
            stages,
            milestones: milestones(ledger),
        })
    }
}

fn backlogs(ledger: &Ledger, limits: Limits, pipeline: Option<&Expected>) -> [(Stage, usize); 8] {
    let mut sampled = ledger.sampled_steps();
    sampled.retain(|&step| step <= ledger.last_step(limits));
    let count = |wanted: Derived, own_key: Option<String>| {
        let has = |&&step: &&usize| {
            let first = ledger.lots_of(step)[0];
            ledger.owner(step).events().iter().any(|event| match event {
                Event::Derive { what, lot, key, .. } if (*what, *lot) == (wanted, first) => {
                    own_key.as_ref().is_none_or(|own| own == key) && ledger.has_derived(step, key)
                }
                _ => false,
            })
        };
        sampled.iter().filter(has).count()
    };
    let scored = count(Derived::Scores, pipeline.map(|own| own.reward_key.clone()));
    let ready = count(Derived::Advantages, pipeline.map(|own| own.advantage_key.clone()));
    [
        (Stage::Prepare, 0),
        (Stage::Sft, ledger.awaits_warm_up().into()),
        (Stage::Rollout, ledger.open_steps(limits).len()),
        (Stage::Score, sampled.len() - scored),
        (Stage::Advantage, scored.saturating_sub(ready)),
        (Stage::Train, ready),
        (Stage::Eval, ledger.due_rounds(limits).len()),
        (Stage::Diagnose, ledger.is_due_for_diagnosis(limits).into()),
    ]
}

fn of_stage(ledger: &Ledger, stage: Stage, backlog: usize) -> Result<StageStatus> {
    let time = |at: u64| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(at.min(u32::MAX.into()));
        humantime::format_rfc3339_seconds(time).to_string()
    };
    let last = ledger.events().iter().rposition(|event| event.stage() == Some(stage));
    let failure = ledger.log().last_failure(&stage.to_string())?;
    Ok(StageStatus {
        stage,
        backlog,
        last_success: last.map(|index| time(ledger.log().commits()[index].at)),
        is_failing: (backlog > 0 || stage == Stage::Prepare)
            && failure.as_ref().is_some_and(|failure| last < Some(failure.commits)),
        last_error_at: failure.as_ref().map(|failure| time(failure.at)),
        last_error: failure.map(|failure| failure.message),
    })
}

/// The oldest step is the furthest along, so it waits for the last stage that has work.
fn reason(ledger: &Ledger, limits: Limits, stages: &[StageStatus]) -> String {
    if let Some(rule) = ledger.open_gates().keys().next() {
        return format!("it is paused at the gate `{rule}`");
    }
    let (steps, mut busy) = (ledger.trained_steps(), stages.iter().filter(|own| own.backlog > 0));
    let next = busy.clone().rfind(|own| ![Stage::Eval, Stage::Diagnose].contains(&own.stage)).or(busy.next());
    let failing = if next.is_some_and(|next| next.is_failing) { ", which is failing" } else { "" };
    let is_held = !ledger.awaits_warm_up()
        && ledger.open_steps(limits).is_empty()
        && steps + ledger.sampled_steps().len() < ledger.last_step(limits);
    let held = if is_held { ", and `rollout` waits at the staleness bound" } else { "" };
    let state = match next.map(|next| next.stage) {
        Some(stage @ (Stage::Eval | Stage::Diagnose)) => {
            format!("training is over, and the run needs `{stage}`{failing}")
        }
        Some(stage) => format!("step {} would need `{stage}` next{failing}{held}", steps + 1),
        None if steps < limits.steps => {
            format!("it stopped early, after {} validations with no better policy", limits.patience.unwrap_or(0))
        }
        None => format!("it is finished, since train.steps is {}", limits.steps),
    };
    let is_blocked = stages.iter().any(|own| own.stage == Stage::Prepare && own.is_failing);
    if is_blocked { format!("{state}; `prepare` is failing") } else { state }
}

fn milestones(ledger: &Ledger) -> Vec<Milestone> {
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
                adapter: has_adapter.then(|| ledger.store().describe(&format!("policies/{}", ledger.version(point)))),
                val: ledger.success(point, Split::Val)?,
                test: ledger.success(point, Split::Test),
            })
        });
    milestones.collect()
}
