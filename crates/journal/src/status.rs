//! Where each run in a store stands.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use rollbook_core::Split;
use rollbook_store::Store;
use serde::Serialize;

use crate::event::{Derived, Event, Limits};
use crate::ids::PolicyId;
use crate::journal::{ADAPTER_WEIGHTS, Journal};
use crate::stage::Stage;
use crate::standing::Standing;
use crate::success::Success;

/// The state of one run.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    /// Its name.
    pub run: String,
    /// How many rollouts it holds, if they were imported. Such a run has no steps.
    pub imported: Option<usize>,
    /// The run and step that it was forked from.
    pub origin: Option<String>,
    /// The RL steps that have consumed their batch.
    pub steps: usize,
    /// How many of those steps had nothing to train on.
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
    /// The stage that this is about.
    pub stage: Stage,
    /// The steps, or for `eval` the policies and splits, that it could work on now.
    pub backlog: usize,
    /// Its last commit.
    pub last_success: Option<String>,
    /// When it last failed.
    pub last_error_at: Option<String>,
    /// The message of that failure.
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
    /// Its success on the split that chooses the best policy.
    pub val: Success,
    /// Its success on the split that chooses nothing.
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
    /// Reads the status of every run. Of one whose log is damaged, only `run` and `reason` say anything.
    pub fn of_store(store: &Store) -> Result<Vec<Self>> {
        Ok(Standing::of_store(store)?.into_iter().map(|standing| standing.status).collect())
    }

    /// With a pipeline, its limits hold, and only its own versions count as having scored a step.
    #[doc(hidden)]
    pub fn new(journal: &Journal, expected: Option<&Expected>) -> Result<Self> {
        let limits = expected.map(|expected| expected.limits).or(journal.limits());
        let stages = limits.map(|limits| backlogs(journal, limits, expected)).into_iter().flatten();
        let stages: Vec<_> = stages.map(|(stage, backlog)| of_stage(journal, stage, backlog)).collect::<Result<_>>()?;
        let is_skipped = |event: &&Event| matches!(event, Event::Train { made_policy: false, .. });
        Ok(Self {
            run: journal.run().to_owned(),
            imported: journal.imported().map(|imported| imported.rollouts),
            origin: journal.origin().map(|origin| format!("{}@{}", origin.run, origin.step)),
            steps: journal.trained_steps(),
            skipped_steps: journal.events().iter().filter(is_skipped).count(),
            latest_policy: journal.version(journal.latest_policy()),
            is_finished: stages.iter().all(|stage| stage.backlog == 0),
            reason: limits
                .map_or("imported rollouts have no stages".to_owned(), |limits| reason(journal, limits, &stages)),
            stages,
            milestones: milestones(journal),
        })
    }
}

fn backlogs(journal: &Journal, limits: Limits, expected: Option<&Expected>) -> [(Stage, usize); 8] {
    let mut sampled = journal.sampled_steps();
    sampled.retain(|&step| step <= journal.last_step(limits));
    let count = |wanted: Derived, wanted_key: Option<String>| {
        let has = |&&step: &&usize| {
            let mut keys = journal.keys(journal.sets_of(step)[0], wanted).into_iter();
            keys.any(|key| wanted_key.as_ref().is_none_or(|wanted| wanted == key) && journal.has_derived(step, key))
        };
        sampled.iter().filter(has).count()
    };
    let scored = count(Derived::Scores, expected.map(|expected| expected.reward_key.clone()));
    let ready = count(Derived::Advantages, expected.map(|expected| expected.advantage_key.clone()));
    [
        (Stage::Prepare, 0),
        (Stage::Sft, journal.awaits_warm_up().into()),
        (Stage::Rollout, journal.open_steps(limits).len()),
        (Stage::Score, sampled.len() - scored),
        (Stage::Advantage, scored.saturating_sub(ready)),
        (Stage::Train, ready),
        (Stage::Eval, journal.due_rounds(limits).len() + journal.postponed_rounds().len()),
        (Stage::Diagnose, journal.is_due_for_diagnosis(limits).into()),
    ]
}

pub(crate) fn time(at: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(at.min(u32::MAX.into()));
    humantime::format_rfc3339_seconds(time).to_string()
}

fn of_stage(journal: &Journal, stage: Stage, backlog: usize) -> Result<StageStatus> {
    let last = journal.events().iter().rposition(|event| event.stage() == Some(stage));
    let failure = journal.log().last_failure(&stage.to_string())?;
    Ok(StageStatus {
        stage,
        backlog,
        last_success: last.map(|index| time(journal.log().commits()[index].at)),
        is_failing: (backlog > 0 || stage == Stage::Prepare)
            && failure.as_ref().is_some_and(|failure| last < Some(failure.commits)),
        last_error_at: failure.as_ref().map(|failure| time(failure.at)),
        last_error: failure.map(|failure| failure.message),
    })
}

/// The oldest step is the furthest along, so it waits for the last stage that has work.
fn reason(journal: &Journal, limits: Limits, stages: &[StageStatus]) -> String {
    if let Some(rule) = journal.open_gates().keys().next() {
        return format!("it is paused at the gate `{rule}`");
    }
    let steps = journal.trained_steps();
    let mut busy = stages.iter().filter(|status| status.backlog > 0);
    let next = busy.clone().rfind(|status| ![Stage::Eval, Stage::Diagnose].contains(&status.stage)).or(busy.next());
    let failing = if next.is_some_and(|next| next.is_failing) { ", which is failing" } else { "" };
    let is_held = !journal.awaits_warm_up()
        && journal.open_steps(limits).is_empty()
        && steps + journal.sampled_steps().len() < journal.last_step(limits);
    let held = if is_held { ", and `rollout` waits at the staleness bound" } else { "" };
    let state = match next.map(|next| next.stage) {
        Some(Stage::Eval) if journal.due_rounds(limits).is_empty() => {
            "training is over, but an evaluation could not be scored".to_owned()
        }
        Some(stage @ (Stage::Eval | Stage::Diagnose)) => {
            format!("training is over, and the run needs `{stage}`{failing}")
        }
        Some(stage) => format!("step {} would need `{stage}` next{failing}{held}", steps + 1),
        None if steps < limits.steps => {
            format!("it stopped early, after {} validations with no better policy", limits.patience.unwrap_or(0))
        }
        None => format!("it is finished, since train.steps is {}", limits.steps),
    };
    let is_blocked = stages.iter().any(|status| status.stage == Stage::Prepare && status.is_failing);
    if is_blocked { format!("{state}; `prepare` is failing") } else { state }
}

fn milestones(journal: &Journal) -> Vec<Milestone> {
    let first = match journal.origin() {
        Some(origin) => vec![("start", origin.policy)],
        None => vec![("base", PolicyId::BASE), ("warmed up", PolicyId::SFT)],
    };
    let milestones =
        first.into_iter().chain(journal.best_policy().map(|best| ("best", best))).filter_map(|(role, policy)| {
            let has_adapter = journal.policy_files(policy).iter().any(|file| file.path.ends_with(ADAPTER_WEIGHTS));
            Some(Milestone {
                role,
                policy_version: journal.version(policy),
                adapter: has_adapter
                    .then(|| journal.store().describe(&format!("policies/{}", journal.version(policy)))),
                val: journal.success(policy, Split::Val)?,
                test: journal.success(policy, Split::Test),
            })
        });
    milestones.collect()
}
