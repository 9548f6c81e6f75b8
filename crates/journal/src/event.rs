//! What a commit says that it did. Events are kept in markers, and so are part of the store's format.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rollbook_core::{Record, Split, fingerprint};
use rollbook_store::Draft;
use serde::{Deserialize, Serialize};

use crate::ids::{PolicyId, RolloutSet, Round};
use crate::pins::Pins;
use crate::stage::Stage;
use crate::success::Success;

/// Where a fork leaves the run that it comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub run: String,
    /// The last step that they share.
    pub step: usize,
    /// The policy in force after that step.
    pub policy: PolicyId,
    /// The steps of that run whose rollouts make up the fork's first batch.
    pub reused_steps: Vec<usize>,
}

/// The settings that say what is left to do. Stages note them, so that `status` needs no pipeline file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub steps: usize,
    pub max_steps_off_policy: usize,
    pub eval_every: usize,
    pub patience: Option<usize>,
    #[serde(default)]
    pub diagnose_every: usize,
}

/// What is computed from the rollouts of a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Derived {
    Verdicts,
    Scores,
    Advantages,
}

/// One commit of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "stage", rename_all = "snake_case")]
pub enum Event {
    Prepare {
        pins: Pins,
        has_warm_up: bool,
        origin: Option<Origin>,
        limits: Limits,
    },
    /// Further tasks. Numbers count from 1.
    Append {
        number: usize,
    },
    /// Training tasks that the user has changed, by id. Numbers count from 1.
    Revise {
        number: usize,
        dropped: Vec<String>,
        /// These had been dropped.
        restored: Vec<String>,
        corrected: Vec<String>,
    },
    /// The task of each of a step's groups, with its epoch. They are JSON text, since every stage reads every event and few need these.
    Draw {
        step: usize,
        tasks: String,
        limits: Limits,
        /// The revisions of the tasks that its writer knew. A later one may have been committed first.
        #[serde(default)]
        revisions: usize,
        /// Whether the step waits for a [`Self::Fill`] to say that it is complete.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_open: bool,
    },
    /// Further tasks for an open step, as in [`Self::Draw`]. Numbers count from 1 in each step.
    Fill {
        step: usize,
        number: usize,
        tasks: String,
        /// The last fill adds no task, and closes the step.
        is_open: bool,
    },
    Import {
        number: usize,
        rollouts: usize,
        with_logprobs: usize,
    },
    Sft {
        settings: String,
    },
    Rollout {
        round: Round,
        policy: PolicyId,
        groups: Vec<usize>,
        of: usize,
    },
    /// `key` stands for what computed it. Parts count from 0, so a writer that wins its part has seen all earlier ones.
    Derive {
        what: Derived,
        #[serde(rename = "lot")]
        set: RolloutSet,
        key: String,
        part: usize,
    },
    /// `reward` is a name and a version.
    Train {
        step: usize,
        made_policy: bool,
        reward: String,
        limits: Limits,
        /// The revisions of the tasks that its writer knew. A later one may have been committed first.
        #[serde(default)]
        revisions: usize,
        /// The settings that can change within a run, by key, if they are not those that it last recorded.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        settings: Option<Record>,
    },
    AcceptReward {
        number: usize,
        reward: String,
        /// Whether the user changed nothing, and rollbook corrected something that the reward uses.
        #[serde(default)]
        is_correction: bool,
    },
    /// Another evaluation takes the place of the run's. Numbers count from 1.
    AcceptEvaluation {
        number: usize,
        evaluation: String,
        is_correction: bool,
    },
    Eval {
        round: Round,
        success: Success,
        /// How often the evaluation had been replaced.
        #[serde(default)]
        replaced: usize,
        /// The success on each task of the split, or null, as JSON text. Release d311aea did not record it.
        #[serde(default)]
        by_task: Option<String>,
    },
    /// A round could not be scored. Nothing waits for it, and it is tried again.
    Postpone {
        round: Round,
        replaced: usize,
        cause: String,
    },
    /// `gates` has the step at which each finding that is a gate began. `digest` tells whether a later diagnosis found the same.
    Findings {
        by: FindingSource,
        number: usize,
        step: usize,
        gates: BTreeMap<String, usize>,
        digest: String,
        /// The label of the reward that a check looked at.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reward: Option<String>,
    },
    /// The rules were run on the latest steps alone, up to `step`. It holds their metrics, and no finding.
    Screen {
        step: usize,
        /// The rules that found something there which the run's findings lack.
        rules: Vec<String>,
        /// Whether that calls for a diagnosis of the whole run.
        is_alarming: bool,
    },
    Acknowledge {
        rule: String,
    },
    Promote {
        policy: PolicyId,
    },
    /// A person's verdict on one rollout. Numbers count from 1.
    Mark {
        number: usize,
    },
}

/// The command that made some findings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingSource {
    Check,
    Diagnose,
}

impl std::fmt::Display for FindingSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Event {
    /// Makes a draft that completes this event's work, so that of two racing stages only one commits it.
    pub fn draft(&self) -> Result<Draft> {
        let mut work = self.work().into_iter();
        Draft::new(work.next().context("a commit must complete some work")?, work, self)
    }

    /// Names the pieces of work that it completes.
    pub(crate) fn work(&self) -> Vec<String> {
        match self {
            Self::Prepare { .. } => vec!["prepare".into()],
            // A run is either prepared or imported into, whichever comes first.
            Self::Import { number: 1, .. } => vec![RolloutSet::Import(1).to_string(), "prepare".into()],
            Self::Import { number, .. } => vec![RolloutSet::Import(*number).to_string()],
            Self::Append { number } => vec![format!("append-{number:04}")],
            Self::Draw { step, .. } => vec![format!("{}-draw", PolicyId::rl(*step))],
            Self::Fill { step, number, .. } => vec![format!("{}-fill-{number:04}", PolicyId::rl(*step))],
            Self::Sft { .. } => vec!["sft".into()],
            Self::Rollout { round, groups, .. } => groups.iter().map(|group| format!("{round}-g{group:04}")).collect(),
            Self::Derive { set, key, part, .. } => vec![format!("{set}-{key}-{part}")],
            Self::Train { step, .. } => vec![PolicyId::rl(*step).to_string()],
            Self::AcceptReward { number, .. } => vec![format!("accept-reward-{number}")],
            Self::Revise { number, .. } => vec![format!("revise-{number:04}")],
            Self::AcceptEvaluation { number, .. } => vec![format!("accept-evaluation-{number}")],
            Self::Eval { round, replaced: 0, .. } => vec![format!("{round}-eval")],
            Self::Eval { round, replaced, .. } => vec![format!("{round}-eval-{replaced}")],
            Self::Postpone { round, replaced, .. } => vec![format!("{round}-postpone-{replaced}")],
            Self::Findings { by, number, .. } => vec![format!("{by}-{number:04}")],
            Self::Screen { step, .. } => vec![format!("{}-screen", PolicyId::rl(*step))],
            Self::Acknowledge { rule } => vec![format!("acknowledge-{}", fingerprint(rule.as_str().into()))],
            Self::Promote { policy } => vec![format!("promote-{policy}")],
            Self::Mark { number } => vec![format!("mark-{number:06}")],
        }
    }

    /// Gives the policy that it makes, or that a fork starts from.
    pub fn policy(&self) -> Option<PolicyId> {
        match self {
            Self::Prepare { origin, .. } => Some(origin.as_ref().map_or(PolicyId::BASE, |origin| origin.policy)),
            Self::Sft { .. } => Some(PolicyId::SFT),
            Self::Train { step, made_policy: true, .. } => Some(PolicyId::rl(*step)),
            _ => None,
        }
    }

    /// Gives the stage whose work it is.
    pub fn stage(&self) -> Option<Stage> {
        let of_round = |round: Round, stage| Some(if round.split == Split::Train { stage } else { Stage::Eval });
        match *self {
            Self::Prepare { .. } | Self::Append { .. } | Self::Revise { .. } => Some(Stage::Prepare),
            Self::Sft { .. } => Some(Stage::Sft),
            Self::Draw { .. } | Self::Fill { .. } => Some(Stage::Rollout),
            Self::Rollout { round, .. } => of_round(round, Stage::Rollout),
            Self::Derive { what: Derived::Advantages, .. } => Some(Stage::Advantage),
            Self::Derive { set: RolloutSet::Round(round), .. } => of_round(round, Stage::Score),
            Self::Derive { set: RolloutSet::Reused(_), .. } => Some(Stage::Score),
            Self::Train { .. } => Some(Stage::Train),
            Self::Eval { .. } => Some(Stage::Eval),
            Self::Findings { by: FindingSource::Diagnose, .. } | Self::Screen { .. } => Some(Stage::Diagnose),
            _ => None,
        }
    }

    /// Gives the set that it adds rollouts to.
    pub fn set(&self) -> Option<RolloutSet> {
        match *self {
            Self::Prepare { .. } => Some(RolloutSet::Demonstrations),
            Self::Import { number, .. } => Some(RolloutSet::Import(number)),
            Self::Rollout { round, .. } => Some(RolloutSet::Round(round)),
            _ => None,
        }
    }
}
