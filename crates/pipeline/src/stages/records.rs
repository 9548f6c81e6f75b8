//! The rows and files that several stages write.

use anyhow::Result;
use rollbook_core::Phase;
use rollbook_journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, OPTIMIZER, Point};
use rollbook_store::Draft;
use rollbook_store::rows::{BatchRow, MetricRow, PolicyRow};
use rollbook_train::{AdamWSettings, Checkpoint, Learner};
use serde_json::json;

use super::probe::PROBE;
use crate::run::Run;

impl Run<'_> {
    pub(crate) fn adamw(&self, learning_rate: f64) -> AdamWSettings {
        let optimizer = &self.settings().optimizer;
        AdamWSettings {
            learning_rate,
            betas: [optimizer.beta1, optimizer.beta2],
            weight_decay: optimizer.weight_decay,
            max_grad_norm: optimizer.max_grad_norm,
        }
    }

    /// A folder is named in full, so that PEFT finds it from anywhere.
    pub(super) fn base_model(&self) -> Result<String> {
        Ok(match &self.pipeline.model_folder {
            Some(folder) => folder.canonicalize()?.display().to_string(),
            None => self.settings().model.name.clone(),
        })
    }

    /// `None` for a folder.
    pub(super) fn hub_revision(&self) -> Result<Option<&str>> {
        Ok(self.pipeline.model_folder.is_none().then_some(self.model_files()?.revision.as_str()))
    }

    /// The row of a new policy, whose parent is the latest one.
    pub(super) fn policy_row(&self, point: Point) -> Result<PolicyRow> {
        let (run, settings, is_trained) = (&self.pipeline.name, self.settings(), point != Point::BASE);
        let version = format!("{run}/{point}");
        let mut kept = json!({
            "seed": settings.seed,
            "model": settings.model,
            "optimizer": settings.optimizer,
            "rollout": settings.rollout,
            "system": settings.tasks.system,
            "tools": self.environment()?.tools(),
        });
        match point.phase {
            Phase::Base => {}
            Phase::Sft => kept["sft"] = self.sft_settings(),
            Phase::Rl => kept["train"] = json!(settings.train),
        }
        Ok(PolicyRow {
            run_id: run.clone(),
            parent_version: is_trained.then(|| self.ledger.version(self.ledger.latest_policy())),
            phase: point.phase,
            step: point.step,
            base_model: self.fixed_model().map_or_else(|| self.base_model(), |name| Ok(name.to_owned()))?,
            base_revision: self.model_files()?.revision.clone(),
            adapter_path: (is_trained || settings.from.adapter.is_some()).then(|| format!("policies/{version}")),
            policy_version: version,
            settings: kept.to_string(),
        })
    }

    /// Adds the learner's state as the policy of `point`. RL does not inherit the warm-up's optimizer,
    /// whose moments come from another loss.
    pub(super) fn add_policy(&self, draft: &mut Draft, point: Point, learner: &dyn Learner) -> Result<()> {
        let row = self.policy_row(point)?;
        let Checkpoint { adapter, optimizer } = learner.checkpoint(&row.base_model, self.hub_revision()?)?;
        let optimizer = optimizer.filter(|_| point.phase == Phase::Rl).map(|bytes| (OPTIMIZER, bytes));
        for (name, bytes) in
            [(ADAPTER_CONFIG, adapter.config), (ADAPTER_WEIGHTS, adapter.weights)].into_iter().chain(optimizer)
        {
            draft.add_policy_file(format!("{point}/{name}"), bytes);
        }
        if self.settings().sampler.kind.loads_adapters() {
            draft.add_policy_file(format!("{point}/{PROBE}"), serde_json::to_vec(&self.probe_of(learner)?)?);
        }
        draft.add_rows(&[row])
    }

    /// A rollout's row in a batch, with nothing decided yet.
    pub(super) fn batch_row(&self, step: usize, rollout_id: &str) -> BatchRow {
        BatchRow {
            run_id: self.pipeline.name.clone(),
            step,
            rollout_id: rollout_id.to_owned(),
            reward_name: None,
            reward_version: None,
            method: None,
            method_version: None,
            excluded_reason: None,
            staleness: None,
            trainer_logprobs: None,
            clipped_tokens: None,
        }
    }

    pub(super) fn metric_rows(&self, point: Point, values: impl IntoIterator<Item = (String, f64)>) -> Vec<MetricRow> {
        let is_warm_up_update = point.phase == Phase::Sft && point.step > 0;
        let reward_version = (!is_warm_up_update).then(|| self.pipeline.scripts.reward.version.clone());
        let rows = values.into_iter().map(|(name, value)| MetricRow {
            run_id: self.pipeline.name.clone(),
            phase: point.phase,
            step: point.step,
            name,
            value,
            reward_version: reward_version.clone(),
        });
        rows.collect()
    }
}
