//! The gradient of a batch, accumulated over micro-batches that each fit a token budget.

use std::ops::Range;

use anyhow::{Context, Result};
use burn::backend::Autodiff;
use burn::prelude::*;
use rollbook_core::Sequence;
use rollbook_model::{Adapter, Cpu, Kernels, Model, to_floats};

use crate::loss::{Clip, ppo};

/// One sequence of a batch.
#[derive(Clone, Debug)]
pub struct Example {
    /// Its tokens and targets.
    pub sequence: Sequence,
    /// The sampler's temperature; 1 for a demonstration.
    pub temperature: f64,
    /// Shared by all its targets. Cross-entropy ignores it.
    pub advantage: f64,
}

/// What is minimised, as a mean over all the targets of a batch.
#[derive(Clone, Copy, Debug)]
pub enum Objective {
    /// The negative log-probability.
    CrossEntropy,
    /// PPO against the sampler's log-probabilities.
    Ppo(Clip),
}

/// What the trainer saw of one example, before the update.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    /// The trainer's log-probability of each target.
    pub logprobs: Vec<f32>,
    /// The sum of the targets' entropies.
    pub entropy: f64,
    /// The sum of the targets' losses.
    pub loss: f64,
    /// The number of targets that the clip held.
    pub clipped: usize,
}

/// The gradient of a batch's loss.
pub struct Gradient<B: Backend> {
    /// One tensor for each of the adapter's parameters.
    pub tensors: Vec<Tensor<B, 2>>,
    /// One for each example, in their order.
    pub measured: Vec<Measured>,
    /// The tokens that went through the model.
    pub computed_tokens: usize,
    /// The forward and backward passes that it took.
    pub micro_batches: usize,
}

/// Differentiates `objective` over `examples`. Every micro-batch is divided by the whole batch's
/// number of targets, so `token_budget` changes memory and time but not the result.
pub fn gradient<K: Kernels>(
    model: &Model<K>,
    adapter: &Adapter<K::Backend>,
    examples: &[Example],
    objective: Objective,
    token_budget: usize,
) -> Result<Gradient<K::Backend>> {
    // Sorting puts sequences that share a prefix side by side, and so in the same tree.
    let mut order: Vec<usize> =
        (0..examples.len()).filter(|&index| !examples[index].sequence.targets.is_empty()).collect();
    order.sort_by_key(|&index| examples[index].sequence.inputs());
    let inputs: Vec<_> = order.iter().map(|&index| examples[index].sequence.inputs()).collect();
    let target_count: usize = examples.iter().map(|example| example.sequence.targets.len()).sum();

    let mut total = Gradient {
        tensors: adapter.parameters.iter().map(Tensor::zeros_like).collect(),
        measured: vec![Measured::default(); examples.len()],
        computed_tokens: 0,
        micro_batches: 0,
    };
    for range in micro_batches(&inputs, token_budget) {
        let members: Vec<&Example> = order[range.clone()].iter().map(|&index| &examples[index]).collect();
        let sequences: Vec<_> = members.iter().map(|example| (&example.sequence, example.temperature)).collect();
        let scored = model.logprobs(adapter, &sequences)?;

        // The loss has one number for each target, so autodiff on the host costs nothing.
        let logprobs =
            Tensor::<Autodiff<Cpu>, 1>::from_data(scored.logprobs.as_slice(), &Default::default()).require_grad();
        let (losses, clipped) = token_losses(objective, logprobs.clone(), &members)?;
        let d_logprobs = logprobs.grad(&(losses.clone().sum() / target_count as f64).backward());
        let d_logprobs = to_floats(d_logprobs.context("the loss has no gradient")?)?;
        let (losses, clipped) = (to_floats(losses.inner())?, to_floats(clipped)?);
        let mut start = 0;
        for &index in &order[range] {
            let own = start..start + examples[index].sequence.targets.len();
            let sum = |values: &[f32]| values[own.clone()].iter().copied().map(f64::from).sum::<f64>();
            total.measured[index] = Measured {
                logprobs: scored.logprobs[own.clone()].to_vec(),
                entropy: sum(&scored.entropies),
                loss: sum(&losses),
                clipped: sum(&clipped) as usize,
            };
            start = own.end;
        }
        total.computed_tokens += scored.computed_tokens;
        total.micro_batches += 1;
        let sums = std::mem::take(&mut total.tensors).into_iter().zip(scored.backward(&d_logprobs));
        total.tensors = K::map(sums.collect(), |(sum, part)| sum + part);
    }
    Ok(total)
}

/// The loss of each target, and 1 where it was clipped. Only log-probabilities are shared between
/// examples: each has its own advantage, stored log-probability and clip.
fn token_losses<B: Backend>(
    objective: Objective,
    logprobs: Tensor<Autodiff<B>, 1>,
    examples: &[&Example],
) -> Result<(Tensor<Autodiff<B>, 1>, Tensor<B, 1>)> {
    let device = logprobs.device();
    let Objective::Ppo(clip) = objective else {
        return Ok((logprobs.clone().neg(), logprobs.inner().zeros_like()));
    };
    let (mut stored, mut advantages) = (Vec::new(), Vec::new());
    for example in examples {
        for target in &example.sequence.targets {
            stored.push(
                target.sampler_logprob.context("PPO needs the sampler's log-probabilities, and a rollout has none")?,
            );
            advantages.push(example.advantage as f32);
        }
    }
    let [stored, advantages] = [stored, advantages].map(|values| Tensor::from_data(values.as_slice(), &device));
    let (losses, is_clipped) = ppo(logprobs, stored, advantages, clip);
    Ok((losses, is_clipped.inner().float()))
}

/// Cuts sorted sequences into runs whose prefix trees have at most `budget` nodes. A sequence that is
/// longer than the budget goes alone.
fn micro_batches(sorted: &[&[u32]], budget: usize) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    let mut nodes = 0;
    for (index, tokens) in sorted.iter().enumerate() {
        let previous = index.checked_sub(1).map_or(&[][..], |previous| sorted[previous]);
        let added = tokens.len() - tokens.iter().zip(previous).take_while(|(a, b)| a == b).count();
        match ranges.last_mut() {
            Some(range) if nodes + added <= budget => (range.end, nodes) = (index + 1, nodes + added),
            _ => {
                ranges.push(index..index + 1);
                nodes = tokens.len();
            }
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_counts_shared_tokens_once() {
        let sorted: [&[u32]; 4] = [&[1, 2, 3, 4], &[1, 2, 3, 5], &[1, 2, 6, 7], &[8; 9]];
        assert_eq!(micro_batches(&sorted, 7), [0..3, 3..4]);
        assert_eq!(micro_batches(&sorted, 6), [0..2, 2..3, 3..4]);
    }
}
