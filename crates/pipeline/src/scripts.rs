//! The rewards and the SQL that a pipeline runs.

use std::path::Path;

use anyhow::Result;
use rollbook_audit::{OwnBehaviour, check_rules, rules};
use rollbook_core::{BlameInput, Record};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_reward::{Reward, Terms, with_params};
use rollbook_settings::{RewardChoice, Settings};
use rollbook_store::Store;
use rollbook_store::rows::RewardKind;

/// The held-out metrics that choose the best policy and make the summary.
pub(crate) const SUCCESS_METRICS: [&str; 3] = ["success_rate", "success_rate_low", "success_rate_high"];

pub(crate) struct Scripts {
    pub tasks: Option<Script>,
    pub replay: Option<Script>,
    pub sft: Option<Script>,
    pub curriculum: Script,
    pub reward: Reward,
    pub evaluation: Reward,
    pub method: Script,
    pub filter: Script,
    pub step_metrics: Script,
    pub held_out_metrics: Script,
    pub rules: Vec<Script>,
    pub behaviours: Vec<OwnBehaviour>,
}

impl Scripts {
    pub(crate) fn find(settings: &Settings, folder: &Path) -> Result<Self> {
        let find = |kind, key, choice, params: &Record| {
            Script::find(kind, choice, folder).and_then(|script| with_params(script, params)).blame(key)
        };
        let query =
            |key, given: &Option<String>| given.as_ref().map(|given| Script::of_query(key, given, folder)).transpose();
        let Settings { tasks, sft, curriculum, score, advantage, train, eval, .. } = settings;
        let reward = Terms::new(RewardKind::Training, &score.abstain_on, score.skip_failed, &score.params);
        let evaluation = Terms::new(RewardKind::Evaluation, &[], eval.skip_failed, &eval.params);
        let read = |choice: &RewardChoice, weights, terms| Reward::read(&choice.written(weights)?, folder, terms);
        let usual_curriculum = if settings.rollout.live_groups.is_some() { "live_tasks" } else { "epochs" };
        let curriculum_method = curriculum.method.as_deref().unwrap_or(usual_curriculum);
        Ok(Self {
            tasks: query("tasks.query", &tasks.query)?,
            replay: query("environment.replay.query", &settings.environment.replay.query)?,
            sft: query("sft.query", &sft.query)?,
            curriculum: find(ScriptKind::Curriculum, "curriculum.method", curriculum_method, &curriculum.params)?,
            reward: read(&score.reward, &score.weights, reward).blame("score.reward")?,
            evaluation: read(&eval.evaluation, &eval.weights, evaluation).blame("eval.evaluation")?,
            method: find(ScriptKind::Advantage, "advantage.method", &advantage.method, &advantage.params)?,
            filter: find(ScriptKind::Filter, "train.filter", &train.filter, &train.filter_params)?,
            step_metrics: find(ScriptKind::Metrics, "train.metrics", &train.metrics, &Record::new())?,
            rules: rules(&settings.diagnose, folder)?,
            behaviours: OwnBehaviour::read_all(&settings.diagnose, folder).blame("diagnose.behaviours")?,
            held_out_metrics: find(ScriptKind::Metrics, "eval.metrics", &eval.metrics, &Record::new())?,
        })
    }

    pub(crate) fn advantage_key(&self) -> String {
        self.reward.advantage_key(&self.method)
    }

    /// Runs each on empty tables, so that a mistake shows before any sampling has been paid for.
    pub(crate) fn check(&self, store: &Store) -> Result<()> {
        self.reward.check(store)?;
        self.evaluation.check(store)?;
        let empty = Snapshot::for_stage(store, Vec::new());
        self.sft.iter().try_for_each(|query| empty.selection(query).map(drop))?;
        check_rules(&self.rules, store)?;
        self.behaviours.iter().try_for_each(|behaviour| behaviour.check(store))?;
        empty.advantages(&self.method)?;
        empty.exclusions(&self.filter)?;
        empty.metrics(&self.step_metrics, &[])?;
        empty.metrics(&self.held_out_metrics, &SUCCESS_METRICS).map(drop)
    }
}
