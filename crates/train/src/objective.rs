//! What an update minimises: the losses of tokens, weighted so that the parts of a batch add up to the whole.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use burn::backend::Autodiff;
use burn::prelude::*;
use rollbook_model::{Cpu, to_floats};

use crate::example::{Example, Measured};
use crate::loss::{Aggregation, Loss, Surrogate, TokenLosses, Tokens, token_losses};

/// A loss has one number for each target, so autodiff on the host costs nothing.
type Values = Tensor<Autodiff<Cpu>, 1>;

/// What is minimised.
#[derive(Clone, Copy, Debug)]
pub enum Objective {
    /// The mean negative log-probability.
    CrossEntropy,
    /// A loss of RL.
    Rl(Loss),
}

/// An objective on one batch. It knows the batch's size, so each micro-batch gets its true share of the loss.
pub(crate) struct BatchLoss {
    objective: Objective,
    total_targets: usize,
    /// This has the targets of each rollout that has any.
    rollout_lengths: HashMap<usize, usize>,
    /// GSPO needs the mean log-ratio of each rollout that has several sequences, which may fall in several micro-batches.
    pub sequence_log_ratios: HashMap<usize, f32>,
}

/// The loss of a micro-batch, and its gradient by each target's log-probability and entropy.
pub(crate) struct MicroBatchLoss {
    pub measured: Vec<Measured>,
    pub d_logprobs: Vec<f32>,
    pub d_entropies: Vec<f32>,
}

fn sampler_logprobs(example: &Example) -> Result<Vec<f32>> {
    let stored = example.sequence.targets.iter().map(|target| target.sampler_logprob);
    stored.collect::<Option<_>>().context("RL needs the sampler's log-probabilities, and a rollout has none")
}

impl BatchLoss {
    pub(crate) fn new(objective: Objective, examples: &[Example]) -> Self {
        let mut rollout_lengths = HashMap::new();
        for example in examples.iter().filter(|example| !example.sequence.targets.is_empty()) {
            *rollout_lengths.entry(example.rollout).or_default() += example.sequence.targets.len();
        }
        Self {
            objective,
            total_targets: rollout_lengths.values().sum(),
            rollout_lengths,
            sequence_log_ratios: HashMap::new(),
        }
    }

    fn is_gspo(&self) -> bool {
        matches!(self.objective, Objective::Rl(loss) if loss.surrogate == Surrogate::Gspo)
    }

    /// Says whether the loss of `example` depends on the log-probabilities of its rollout's other sequences.
    pub(crate) fn needs_other_sequences(&self, example: &Example) -> bool {
        let targets = example.sequence.targets.len();
        self.is_gspo() && targets > 0 && self.rollout_lengths[&example.rollout] > targets
    }

    /// Gives the part of its rollout's mean log-ratio that `example` makes up.
    pub(crate) fn log_ratio_share(&self, example: &Example, trainer_logprobs: &[f32]) -> Result<f32> {
        let sum: f32 =
            trainer_logprobs.iter().zip(sampler_logprobs(example)?).map(|(trainer, sampler)| trainer - sampler).sum();
        Ok(sum / self.rollout_lengths[&example.rollout] as f32)
    }

    fn token_weight(&self, example: &Example) -> f32 {
        let Objective::Rl(loss) = self.objective else { return 1.0 / self.total_targets as f32 };
        let rollouts = self.rollout_lengths.len();
        let denominator = match loss.aggregation {
            Aggregation::TokenMean => self.total_targets,
            Aggregation::SeqMeanTokenMean => rollouts * self.rollout_lengths[&example.rollout],
            Aggregation::SeqMeanTokenSumNorm => rollouts * loss.norm_length,
            Aggregation::TokenSum => 1,
        };
        1.0 / denominator as f32
    }

    /// `logprobs` and `entropies` are the trainer's, with a value for each target of `examples`. Only those are shared
    /// between examples: each has its own advantage, stored log-probability and clip.
    pub(crate) fn of(&self, examples: &[&Example], logprobs: &[f32], entropies: &[f32]) -> Result<MicroBatchLoss> {
        let trainer_logprobs = Values::from_data(logprobs, &Default::default()).require_grad();
        let trainer_entropies = Values::from_data(entropies, &Default::default()).require_grad();
        let targets = Targets::new(examples, logprobs);
        let TokenLosses { losses, is_clipped } = match self.objective {
            Objective::CrossEntropy => {
                TokenLosses { losses: trainer_logprobs.clone().neg(), is_clipped: trainer_logprobs.zeros_like().bool() }
            }
            Objective::Rl(loss) => {
                token_losses(loss, self.tokens(loss, &targets, &trainer_logprobs, &trainer_entropies)?)
            }
        };
        let losses = losses * targets.each(|example, logprobs| Ok(vec![self.token_weight(example); logprobs.len()]))?;
        let gradients = losses.clone().sum().backward();
        let d_logprobs = trainer_logprobs.grad(&gradients).map_or(Ok(Vec::new()), to_floats)?;
        let d_entropies = trainer_entropies.grad(&gradients).map_or(Ok(Vec::new()), to_floats)?;

        let losses = to_floats(losses.inner())?;
        let clipped = to_floats(is_clipped.inner().float())?;
        let measured = targets.spans.iter().map(|span| {
            let sum = |values: &[f32]| values[span.clone()].iter().copied().map(f64::from).sum::<f64>();
            let logprobs = logprobs[span.clone()].to_vec();
            Measured { logprobs, entropy: sum(entropies), loss: sum(&losses), clipped: sum(&clipped) as usize }
        });
        Ok(MicroBatchLoss { measured: measured.collect(), d_logprobs, d_entropies })
    }

    fn tokens(
        &self,
        loss: Loss,
        targets: &Targets<'_>,
        trainer_logprobs: &Values,
        entropies: &Values,
    ) -> Result<Tokens<Autodiff<Cpu>>> {
        let proximal = |example: &Example, trainer: &[f32]| {
            Ok(if example.proximal.is_empty() { trainer } else { &example.proximal }.to_vec())
        };
        let sequence_log_ratio = |example: &Example, trainer: &[f32]| {
            let mean = match self.sequence_log_ratios.get(&example.rollout) {
                Some(&of_all_sequences) => of_all_sequences,
                None => self.log_ratio_share(example, trainer)?,
            };
            Ok(vec![mean; trainer.len()])
        };
        Ok(Tokens {
            trainer_logprobs: trainer_logprobs.clone(),
            entropies: entropies.clone(),
            sampler_logprobs: targets.each(|example, _| sampler_logprobs(example))?,
            proximal_logprobs: targets.each(proximal)?,
            reference_logprobs: loss
                .kl
                .map(|_| targets.each(|example, _| Ok(example.reference.clone())))
                .transpose()?,
            sequence_log_ratios: self.is_gspo().then(|| targets.each(sequence_log_ratio)).transpose()?,
            advantages: targets.each(|example, _| Ok(example.advantages.clone()))?,
        })
    }
}

/// The targets of some examples, one after another.
struct Targets<'a> {
    examples: &'a [&'a Example],
    logprobs: &'a [f32],
    spans: Vec<std::ops::Range<usize>>,
}

impl<'a> Targets<'a> {
    fn new(examples: &'a [&'a Example], logprobs: &'a [f32]) -> Self {
        let spans = examples.iter().scan(0, |end, example| {
            let start = std::mem::replace(end, *end + example.sequence.targets.len());
            Some(start..*end)
        });
        Self { examples, logprobs, spans: spans.collect() }
    }

    /// Gathers a value for each target. `values` is given an example and its present log-probabilities.
    fn each(&self, values: impl Fn(&Example, &[f32]) -> Result<Vec<f32>>) -> Result<Values> {
        let mut all = Vec::new();
        for (example, span) in self.examples.iter().zip(&self.spans) {
            all.extend(values(example, &self.logprobs[span.clone()])?);
            ensure!(all.len() == span.end, "an example lacks a value for some of its targets");
        }
        Ok(Values::from_data(all.as_slice(), &Default::default()))
    }
}

#[cfg(test)]
mod tests;
