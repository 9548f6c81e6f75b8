//! Whether sampler and trainer give the same log-probabilities on the same weights.

use anyhow::{Context, Result};
use rollbook_journal::Journal;
use rollbook_settings::Settings;
use rollbook_train::{Example, Learner, Under, Update};

use super::batch::Batch;
use crate::learner::stored_adapter;
use crate::metrics::mean;

/// Sampler and trainer disagree, which no further try can mend.
#[derive(Clone, Debug)]
pub(crate) struct Mismatch {
    pub step: usize,
    pub gap: f64,
    pub limit: f64,
    /// The command that goes on without the step's rollouts.
    pub fork: String,
}

impl std::fmt::Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { step, gap, limit, fork } = self;
        write!(
            f,
            "step {step} was not trained: on the same weights, the sampler's and the trainer's log-probabilities differ by {gap:.1e} nats a token, \
             and train.max_mismatch is {limit:e}; check that both ran on the same kind of device, with the same model.precision and model.bf16_attention, \
             that vLLM has --logprobs-mode processed_logprobs, and that a server of experts has --enable-return-routed-experts. \
             Then leave these rollouts behind in a fork:\n  {fork}"
        )
    }
}

impl std::error::Error for Mismatch {}

/// Gives the log-ratio of the trainer to the sampler, for each of an example's targets.
pub(super) fn log_ratios(example: &Example, trainer_logprobs: &[f32]) -> impl Iterator<Item = f64> {
    let pairs = example.sequence.targets.iter().zip(trainer_logprobs);
    pairs.map(|(target, trainer)| f64::from(trainer - target.sampler_logprob.unwrap_or(f32::NAN)))
}

/// Gives the gap at each token that could be compared, or fails with [`Mismatch`] if they are too wide.
pub(super) fn check(
    settings: &Settings,
    journal: &Journal,
    learner: &dyn Learner,
    step: usize,
    batch: &Batch,
    update: &Update,
) -> Result<Vec<f64>> {
    let is_fresh = |example: &Example| batch.rows[example.rollout].staleness == Some(0);
    let mut fresh_gaps = Vec::new();
    for (example, measured) in batch.examples.iter().zip(&update.measured).filter(|(example, _)| is_fresh(example)) {
        fresh_gaps.extend(log_ratios(example, &measured.logprobs).map(f64::abs));
    }

    // In stale rollouts a gap would pass for learning, so one stale group is scored under the adapter that sampled it.
    let mut stale_groups = batch.groups();
    stale_groups.retain(|group| !is_fresh(&group[0]));
    let mut stale_gaps = Vec::new();
    if let Some(group) = step.checked_rem(stale_groups.len()).map(|index| stale_groups[index]) {
        let version = batch.rollouts[group[0].rollout].policy_version.as_deref();
        let sampler = version.and_then(|version| journal.policy_named(version));
        let adapter = stored_adapter(journal, sampler.context("a rollout's policy is not in the store")?)?;
        let token_budget = settings.optimizer.micro_batch_tokens;
        let logprobs = learner.logprobs_routed(
            Under::Stored(adapter.as_ref()),
            &Vec::from_iter(group),
            &batch.routes,
            token_budget,
        )?;
        for (example, logprobs) in group.iter().zip(&logprobs) {
            stale_gaps.extend(log_ratios(example, logprobs).map(f64::abs));
        }
    }

    let gap = mean(&fresh_gaps).max(mean(&stale_gaps));
    let limit = settings.train.max_mismatch;
    if gap > limit {
        return Err(Mismatch { step, gap, limit, fork: String::new() }.into());
    }
    Ok([fresh_gaps, stale_gaps].concat())
}
