//! What an update minimises: the losses of tokens, weighted so that the parts of a batch add up to the whole.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use burn::backend::Autodiff;
use burn::prelude::*;
use rollbook_model::{Cpu, to_floats};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::example::{Example, Measured};
use crate::loss::{Clip, KlEstimator, Surrogate, kl, surrogate, weight};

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

/// How the losses of tokens become that of a batch. The names are verl's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Aggregation {
    /// Every token counts the same.
    TokenMean,
    /// Every rollout counts the same.
    SeqMeanTokenMean,
    /// The mean of each rollout's sum, over a fixed length.
    SeqMeanTokenSumNorm,
    /// The plain sum.
    TokenSum,
}

/// A loss of RL, with all its terms.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// Its main term.
    pub surrogate: Surrogate,
    /// The bounds of that.
    pub clip: Clip,
    /// Of every term.
    pub aggregation: Aggregation,
    /// The fixed length of [`Aggregation::SeqMeanTokenSumNorm`].
    pub norm_length: usize,
    /// A penalty for leaving the reference, and its coefficient.
    pub kl: Option<(KlEstimator, f64)>,
    /// The coefficient of the entropy, which is subtracted.
    pub entropy_bonus: f64,
    /// If set, ratios are taken to the policy at the start of the step, and weighted by that policy's ratio to
    /// the sampler (Hilton et al., 2022). A token whose weight exceeds this has no loss, as in AReaL.
    pub max_decoupled_weight: Option<f64>,
}

impl Loss {
    /// Its main term alone, with the default bounds, as a mean over tokens.
    pub fn plain(surrogate: Surrogate) -> Self {
        Self {
            surrogate,
            clip: surrogate.default_clip(),
            aggregation: if surrogate == Surrogate::Gspo {
                Aggregation::SeqMeanTokenMean
            } else {
                Aggregation::TokenMean
            },
            norm_length: 1,
            kl: None,
            entropy_bonus: 0.0,
            max_decoupled_weight: None,
        }
    }
}

/// What a part of a batch must know of the whole.
pub(crate) struct Whole {
    objective: Objective,
    targets: usize,
    /// The targets of each rollout that has any.
    lengths: HashMap<usize, usize>,
    /// For GSPO: the mean log-ratio of each rollout that has several sequences, which may fall in several parts.
    pub drifts: HashMap<usize, f32>,
}

/// The loss of some examples, and its gradient by each target's log-probability and entropy.
pub(crate) struct Part {
    pub measured: Vec<Measured>,
    pub d_logprobs: Vec<f32>,
    pub d_entropies: Vec<f32>,
}

pub(crate) fn sampler_logprobs(example: &Example) -> Result<Vec<f32>> {
    let stored = example.sequence.targets.iter().map(|target| target.sampler_logprob);
    stored.collect::<Option<_>>().context("RL needs the sampler's log-probabilities, and a rollout has none")
}

impl Whole {
    pub(crate) fn new(objective: Objective, examples: &[Example]) -> Self {
        let mut lengths = HashMap::new();
        for example in examples.iter().filter(|example| !example.sequence.targets.is_empty()) {
            *lengths.entry(example.rollout).or_default() += example.sequence.targets.len();
        }
        Self { objective, targets: lengths.values().sum(), lengths, drifts: HashMap::new() }
    }

    /// Whether the loss of `example` depends on another's log-probabilities.
    pub(crate) fn needs_drift(&self, example: &Example) -> bool {
        let own = example.sequence.targets.len();
        matches!(self.objective, Objective::Rl(loss) if loss.surrogate == Surrogate::Gspo)
            && own > 0
            && self.lengths[&example.rollout] > own
    }

    /// The part of its rollout's mean log-ratio that `example` makes up.
    pub(crate) fn drift(&self, example: &Example, logprobs: &[f32]) -> Result<f32> {
        let sum: f32 = logprobs.iter().zip(sampler_logprobs(example)?).map(|(now, then)| now - then).sum();
        Ok(sum / self.lengths[&example.rollout] as f32)
    }

    /// The weight of each of an example's tokens.
    fn share(&self, example: &Example) -> f32 {
        let Objective::Rl(loss) = self.objective else { return 1.0 / self.targets as f32 };
        1.0 / match loss.aggregation {
            Aggregation::TokenMean => self.targets,
            Aggregation::SeqMeanTokenMean => self.lengths.len() * self.lengths[&example.rollout],
            Aggregation::SeqMeanTokenSumNorm => self.lengths.len() * loss.norm_length,
            Aggregation::TokenSum => 1,
        } as f32
    }

    /// `logprobs` and `entropies` have a value for each target of `examples`. Only those are shared between
    /// examples: each has its own advantage, stored log-probability and clip.
    pub(crate) fn part(&self, examples: &[&Example], logprobs: &[f32], entropies: &[f32]) -> Result<Part> {
        let [x, entropy] =
            [logprobs, entropies].map(|values| Values::from_data(values, &Default::default()).require_grad());
        let members = Members::new(examples, logprobs);
        let (losses, is_clipped) = match self.objective {
            Objective::CrossEntropy => (x.clone().neg(), x.zeros_like().bool()),
            Objective::Rl(loss) => {
                let (losses, is_clipped) = self.rl(loss, &members, x.clone())?;
                (losses - entropy.clone() * loss.entropy_bonus, is_clipped)
            }
        };
        let losses = losses * members.each(|example, own| Ok(vec![self.share(example); own.len()]))?;
        let gradients = losses.clone().sum().backward();
        let [d_logprobs, d_entropies] =
            [x, entropy].map(|values| values.grad(&gradients).map_or(Ok(Vec::new()), to_floats));

        let (losses, clipped) = (to_floats(losses.inner())?, to_floats(is_clipped.inner().float())?);
        let measured = members.spans.iter().map(|span| {
            let sum = |values: &[f32]| values[span.clone()].iter().copied().map(f64::from).sum::<f64>();
            let logprobs = logprobs[span.clone()].to_vec();
            Measured { logprobs, entropy: sum(entropies), loss: sum(&losses), clipped: sum(&clipped) as usize }
        });
        Ok(Part { measured: measured.collect(), d_logprobs: d_logprobs?, d_entropies: d_entropies? })
    }

    fn rl(&self, loss: Loss, members: &Members<'_>, x: Values) -> Result<(Values, Tensor<Autodiff<Cpu>, 1, Bool>)> {
        let sampler = members.each(|example, _| sampler_logprobs(example))?;
        let proximal = members
            .each(|example, now| Ok(if example.proximal.is_empty() { now } else { &example.proximal }.to_vec()))?;
        let log_ratio = if loss.surrogate == Surrogate::Gspo {
            // It has the rollout's value, and each token's own gradient.
            let drifts = members.each(|example, now| {
                let drift = self.drifts.get(&example.rollout).copied().map_or_else(|| self.drift(example, now), Ok)?;
                Ok(vec![drift; now.len()])
            })?;
            x.clone() - x.clone().detach() + drifts
        } else {
            x.clone() - if loss.max_decoupled_weight.is_some() { &proximal } else { &sampler }.clone()
        };
        let advantages = members.each(|example, _| Ok(example.advantages.clone()))?;
        let (mut losses, mut is_clipped) = surrogate(loss.surrogate, loss.clip, [x.clone(), log_ratio, advantages]);
        if let Some(most) = loss.max_decoupled_weight {
            let weights = weight(proximal - sampler);
            let is_heavy = weights.clone().greater_elem(most);
            (losses, is_clipped) = (losses * weights.mask_fill(is_heavy.clone(), 0.0), is_clipped.bool_or(is_heavy));
        }
        if let Some((estimator, coefficient)) = loss.kl {
            let reference = members.each(|example, _| Ok(example.reference.clone()))?;
            losses = losses + kl(estimator, x - reference) * coefficient;
        }
        Ok((losses, is_clipped))
    }
}

/// Examples whose targets lie one after another.
struct Members<'a> {
    examples: &'a [&'a Example],
    logprobs: &'a [f32],
    spans: Vec<std::ops::Range<usize>>,
}

impl<'a> Members<'a> {
    fn new(examples: &'a [&'a Example], logprobs: &'a [f32]) -> Self {
        let spans = examples.iter().scan(0, |end, example| {
            let start = std::mem::replace(end, *end + example.sequence.targets.len());
            Some(start..*end)
        });
        Self { examples, logprobs, spans: spans.collect() }
    }

    /// A value for each target. `values` is given an example and its present log-probabilities.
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
