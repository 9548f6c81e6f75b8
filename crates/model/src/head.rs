//! Differentiable log-probabilities of the trained tokens, without ever holding their logits.
//!
//! With `h` a hidden state over the temperature and `W` the output head, `log p(y) = h·W[y] − lse(h)`,
//! where `lse` is the log of the sum of the exponentials of the logits. The gradient of `lse` is the
//! mean row of `W` under `p`. Both are computed outside autodiff, a chunk of positions at a time, and
//! `lse` enters the graph as its tangent at `h`, which has the same value and gradient there.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::backend::Autodiff;
use burn::prelude::*;
use rollbook_core::Sequence;

use crate::adapter::Adapter;
use crate::attention::Plan;
use crate::backend::{Kernels, differentiable_attention};
use crate::tensors::indices;
use crate::transformer::Model;
use crate::tree::PrefixTree;

/// The most positions whose logits exist at once.
const CHUNK: usize = 128;

/// A sequence and the temperature that it was sampled at.
pub type Tempered<'a> = (&'a Sequence, f64);

/// One value per target, in the order of the sequences and of their targets.
pub struct Scored<B: Backend> {
    /// Differentiable with respect to the adapter.
    pub logprobs: Tensor<Autodiff<B>, 1>,
    /// The entropy of the distribution that each target was drawn from, in nats.
    pub entropies: Tensor<B, 1>,
    /// The nodes that were computed.
    pub computed_tokens: usize,
}

/// A next-token distribution. Targets that share all three parts share its logits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Distribution<'a> {
    node: usize,
    temperature_bits: u64,
    kept_ids: Option<&'a [u32]>,
}

impl<B: Kernels> Model<B> {
    /// The log-probability of every target, computing each shared prefix once.
    pub fn logprobs(&self, adapter: &Adapter<Autodiff<B>>, sequences: &[Tempered<'_>]) -> Result<Scored<B>> {
        let mut tree = PrefixTree::default();
        let (mut distributions, mut numbers) = (Vec::new(), HashMap::new());
        let (mut drawn_from, mut tokens) = (Vec::new(), Vec::new());
        for (sequence, temperature) in sequences {
            self.check(&sequence.ids)?;
            let nodes = tree.insert(sequence.inputs());
            for target in &sequence.targets {
                let (token, kept_ids) = (sequence.ids[target.position], target.kept_ids.as_deref());
                let is_possible = |kept: &[u32]| {
                    kept.contains(&token) && kept.iter().all(|&id| (id as usize) < self.config.vocab_size)
                };
                ensure!(kept_ids.is_none_or(is_possible), "token {token} cannot have been drawn from its stored set");
                let distribution = Distribution {
                    node: nodes[target.position - 1],
                    temperature_bits: temperature.to_bits(),
                    kept_ids,
                };
                drawn_from.push(*numbers.entry(distribution).or_insert_with(|| {
                    distributions.push(distribution);
                    distributions.len() - 1
                }));
                tokens.push(token as usize);
            }
        }
        ensure!(!tokens.is_empty(), "no token carries loss");

        let (device, model, all) = (&self.device, self.frozen(), 0..tree.size());
        let plan = Arc::new(Plan::new(&tree, all.clone(), &self.config, device));
        let hidden = model.forward(Some(adapter), &tree, all, |_, inputs| differentiable_attention(&plan, inputs));

        let temperatures: Vec<f32> = distributions.iter().map(|d| f64::from_bits(d.temperature_bits) as f32).collect();
        let hidden = hidden.select(0, indices(distributions.iter().map(|d| d.node), device))
            / Tensor::<Autodiff<B>, 1>::from_data(temperatures.as_slice(), device).unsqueeze_dim(1);
        let point = hidden.clone().inner();
        let [lse, mean_row] = self.normalisers(&point, &distributions);
        let entropies = lse.clone() - (point.clone() * mean_row.clone()).sum_dim(1);
        let offset = hidden.clone() - Tensor::from_inner(point);
        let lse = (offset * Tensor::from_inner(mean_row)).sum_dim(1) + Tensor::from_inner(lse);

        let rows = indices::<Autodiff<B>>(drawn_from, device);
        let logits =
            (hidden.select(0, rows.clone()) * model.weights.head.select(0, indices(tokens, device))).sum_dim(1);
        Ok(Scored {
            logprobs: (logits - lse.select(0, rows.clone())).squeeze_dim(1),
            entropies: entropies.select(0, rows.inner()).squeeze_dim(1),
            computed_tokens: tree.size(),
        })
    }

    /// For each row of `hidden`: `lse` as `[rows, 1]`, and its gradient as `[rows, hidden]`.
    fn normalisers(&self, hidden: &Tensor<B, 2>, distributions: &[Distribution<'_>]) -> [Tensor<B, 2>; 2] {
        let (mut lse, mut mean_row) = (Vec::new(), Vec::new());
        for (index, chunk) in distributions.chunks(CHUNK).enumerate() {
            let logits = self.logits(hidden.clone().narrow(0, index * CHUNK, chunk.len()));
            let is_truncated = chunk.iter().any(|distribution| distribution.kept_ids.is_some());
            let [probabilities, own_lse] = B::row_softmax(logits, is_truncated.then(|| self.truncation_mask(chunk)));
            mean_row.push(probabilities.matmul(self.weights.head.clone()));
            lse.push(own_lse);
        }
        [Tensor::cat(lse, 0), Tensor::cat(mean_row, 0)]
    }

    /// −∞ for the tokens that the sampler's top-p or top-k dropped, and 0 elsewhere.
    fn truncation_mask(&self, chunk: &[Distribution<'_>]) -> Tensor<B, 2> {
        let vocabulary = self.config.vocab_size;
        let mut mask = vec![0.0; chunk.len() * vocabulary];
        for (row, distribution) in mask.chunks_mut(vocabulary).zip(chunk) {
            if let Some(kept) = distribution.kept_ids {
                row.fill(f32::NEG_INFINITY);
                kept.iter().for_each(|&id| row[id as usize] = 0.0);
            }
        }
        Tensor::from_data(TensorData::new(mask, [chunk.len(), vocabulary]), &self.device)
    }
}
