//! The SQL that a pipeline runs, with the version of each piece.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, StopReason};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::Store;
use rollbook_store::rows::RewardKind;
use serde_json::{Value, json};

use crate::settings::Settings;

/// The held-out metrics that choose the best policy and make the summary.
pub(crate) const SUCCESS_METRICS: [&str; 3] = ["success_rate", "success_rate_low", "success_rate_high"];

pub(crate) struct Scripts {
    pub reward: Scorer,
    pub evaluation: Scorer,
    pub method: Script,
    pub filter: Script,
    pub step_metrics: Script,
    pub held_out_metrics: Script,
}

/// A reward or an evaluation.
pub(crate) struct Scorer {
    pub script: Script,
    pub kind: RewardKind,
    pub abstain_on: Vec<StopReason>,
}

impl Scorer {
    /// All that decides a score, besides the SQL.
    pub(crate) fn settings(&self) -> Value {
        json!({"kind": self.kind, "abstain_on": self.abstain_on})
    }

    pub(crate) fn version(&self) -> String {
        self.script.version(&self.settings())
    }

    /// Stands for its name and version in the log and in file names, where a user's file name cannot.
    pub(crate) fn key(&self) -> String {
        self.script.version(&json!([self.script.name, self.settings()]))
    }
}

impl Scripts {
    pub(crate) fn find(settings: &Settings, folder: &Path) -> Result<Self> {
        let find = |kind, key, choice| Script::find(kind, choice, folder).blame(key);
        let Settings { score, advantage, train, eval, .. } = settings;
        Ok(Self {
            reward: Scorer {
                script: find(ScriptKind::Reward, "score.reward", &score.reward)?,
                kind: RewardKind::Training,
                abstain_on: score.abstain_on.clone(),
            },
            // An evaluation abstains on no budget: leaving out slow episodes would flatter the policy.
            evaluation: Scorer {
                script: find(ScriptKind::Evaluation, "eval.evaluation", &eval.evaluation)?,
                kind: RewardKind::Evaluation,
                abstain_on: Vec::new(),
            },
            method: find(ScriptKind::Advantage, "advantage.method", &advantage.method)?,
            filter: find(ScriptKind::Filter, "train.filter", &train.filter)?,
            step_metrics: find(ScriptKind::Metrics, "train.metrics", &train.metrics)?,
            held_out_metrics: find(ScriptKind::Metrics, "eval.metrics", &eval.metrics)?,
        })
    }

    pub(crate) fn method_version(&self) -> String {
        self.method.version(&Value::Null)
    }

    /// Stands for the reward and the method together, as [`Scorer::key`] does for one.
    pub(crate) fn advantage_key(&self) -> String {
        self.method.version(&json!([self.method.name, self.reward.key()]))
    }

    /// Runs each on empty tables, so that a mistake shows before any sampling has been paid for.
    pub(crate) fn check(&self, store: &Store) -> Result<()> {
        let empty = Snapshot::for_stage(store, Vec::new());
        empty.score(&self.reward.script, &[])?;
        empty.score(&self.evaluation.script, &[])?;
        empty.advantages(&self.method)?;
        empty.exclusions(&self.filter)?;
        empty.metrics(&self.step_metrics, &[])?;
        empty.metrics(&self.held_out_metrics, &SUCCESS_METRICS).map(drop)
    }
}
