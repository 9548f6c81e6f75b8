//! The gradient of a batch, accumulated over micro-batches that each fit a token budget.

use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use rollbook_model::{Adapter, Kernels, Model, Scored, Slopes};

use crate::example::{Example, Measured};
use crate::objective::{Objective, Whole};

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

/// Differentiates `objective` over `examples`. Every micro-batch is weighted as a part of the whole
/// batch, so `token_budget` changes memory and time but not the result.
pub fn gradient<K: Kernels>(
    model: &Model<K>,
    adapter: &Adapter<K::Backend>,
    examples: &[Example],
    objective: Objective,
    token_budget: usize,
) -> Result<Gradient<K::Backend>> {
    let mut whole = Whole::new(objective, examples);
    let branches = Vec::from_iter(examples.iter().filter(|example| whole.needs_drift(example)));
    for (example, logprobs) in branches.iter().zip(logprobs(model, adapter, &branches, token_budget)?) {
        *whole.drifts.entry(example.rollout).or_default() += whole.drift(example, &logprobs)?;
    }
    let slopes = match objective {
        Objective::Rl(loss) if loss.entropy_bonus != 0.0 => Slopes::LogprobsAndEntropies,
        _ => Slopes::Logprobs,
    };

    let mut total = Gradient {
        tensors: adapter.parameters.iter().map(Tensor::zeros_like).collect(),
        measured: vec![Measured::default(); examples.len()],
        computed_tokens: 0,
        micro_batches: 0,
    };
    for indices in passes(&Vec::from_iter(examples), token_budget) {
        let members = Vec::from_iter(indices.iter().map(|&index| &examples[index]));
        let scored = score(model, adapter, &members, slopes)?;
        let part = whole.part(&members, &scored.logprobs, &scored.entropies)?;
        indices.into_iter().zip(part.measured).for_each(|(index, measured)| total.measured[index] = measured);
        total.computed_tokens += scored.computed_tokens;
        total.micro_batches += 1;
        let sums =
            std::mem::take(&mut total.tensors).into_iter().zip(scored.backward(&part.d_logprobs, &part.d_entropies)?);
        total.tensors = K::map(sums.collect(), |(sum, part)| sum + part);
    }
    Ok(total)
}

/// The log-probabilities of each example's targets, with no gradient.
pub(crate) fn logprobs<K: Kernels>(
    model: &Model<K>,
    adapter: &Adapter<K::Backend>,
    examples: &[&Example],
    token_budget: usize,
) -> Result<Vec<Vec<f32>>> {
    let mut found = vec![Vec::new(); examples.len()];
    for indices in passes(examples, token_budget) {
        let members = Vec::from_iter(indices.iter().map(|&index| examples[index]));
        let mut all = score(model, adapter, &members, Slopes::None)?.logprobs.into_iter();
        for index in indices {
            found[index] = all.by_ref().take(examples[index].sequence.targets.len()).collect();
        }
    }
    Ok(found)
}

fn score<'a, K: Kernels>(
    model: &'a Model<K>,
    adapter: &Adapter<K::Backend>,
    examples: &[&'a Example],
    slopes: Slopes,
) -> Result<Scored<'a, K>> {
    model.logprobs(adapter, &Vec::from_iter(examples.iter().map(|own| (&own.sequence, own.temperature))), slopes)
}

/// The indices of the examples in each pass through the model.
fn passes(examples: &[&Example], token_budget: usize) -> Vec<Vec<usize>> {
    // Sorting puts sequences that share a prefix side by side, and so in the same tree.
    let mut order = Vec::from_iter((0..examples.len()).filter(|&index| !examples[index].sequence.targets.is_empty()));
    order.sort_by_key(|&index| examples[index].sequence.inputs());
    let inputs = Vec::from_iter(order.iter().map(|&index| examples[index].sequence.inputs()));
    micro_batches(&inputs, token_budget).into_iter().map(|range| order[range].to_vec()).collect()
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
