//! Attention over the blocks of a prefix tree, in burn's own operations.
//!
//! One block's scores exist at a time, and the backward pass computes them again. They are f32, since some
//! models' scores are so large that a step of bf16 would change the weights.

use burn::prelude::*;
use burn::tensor::DType;
use rollbook_kernels::{Block, Heads};

use super::portable_ops::{MASKED, bucket, pick};
use super::{Portable, padded};
use crate::tensors::indices;

/// Which keys each query attends to.
pub struct Plan<B: Backend> {
    blocks: Vec<PlannedBlock<B>>,
    heads: Heads,
}

struct PlannedBlock<B: Backend> {
    first_query: usize,
    queries: usize,
    keys: Tensor<B, 1, Int>,
    /// For the backward pass: each row's place among the keys, or the place after the last.
    places: Tensor<B, 1, Int>,
    /// What is added to the scores of the last keys: `[queries, those keys]`.
    mask: Tensor<B, 2>,
}

impl<B: Backend> Plan<B> {
    /// Padding queries see what the last real one sees, and nothing sees a padding key.
    pub(super) fn new(blocks: Vec<Block>, rows: usize, heads: Heads, device: &B::Device) -> Self {
        let last = blocks.len() - 1;
        let blocks = blocks.into_iter().enumerate().map(|(index, Block { queries, keys, shared, visible })| {
            let real = keys.into_iter().flatten();
            let keys = padded::<Portable<B>>(real.clone());
            let mut places = vec![keys.len(); rows];
            real.take_while(|&key| key < rows).enumerate().for_each(|(place, key)| places[key] = place);
            let count = if index == last { rows - queries.start } else { queries.len() };
            let masked = bucket(keys.len() - shared).min(keys.len());
            let mut mask = vec![MASKED; count * masked];
            for (query, row) in mask.chunks_mut(masked).enumerate() {
                let (seen, rest) = row.split_at_mut(shared + masked - keys.len());
                seen.fill(0.0);
                let visible = rest.iter_mut().zip(&visible[query.min(visible.len() - 1)]);
                visible.filter(|(_, is_visible)| **is_visible).for_each(|(cell, _)| *cell = 0.0);
            }
            let mask = Tensor::from_data(TensorData::new(mask, [count, masked]), device);
            PlannedBlock {
                first_query: queries.start,
                queries: count,
                keys: indices(&keys, device),
                places: indices(&places, device),
                mask,
            }
        });
        Self { blocks: blocks.collect(), heads }
    }

    pub(super) fn forward(&self, [q, k, v]: &[Tensor<B, 2>; 3]) -> [Tensor<B, 2>; 2] {
        let parts = self.blocks.iter().map(|block| {
            let scores = self.scores(block, self.of_queries(block, q), self.of_keys(block, k));
            let largest = scores.clone().max_dim(2);
            let odds = (scores - largest.clone()).exp();
            let total = odds.clone().sum_dim(2);
            let output = odds.cast(v.dtype()).matmul(self.of_keys(block, v)).cast(DType::F32) / total.clone();
            (self.to_queries(output), self.to_queries(total.log() + largest))
        });
        <[Vec<_>; 2]>::from(parts.unzip::<_, _, Vec<_>, Vec<_>>()).map(|parts| Tensor::cat(parts, 0))
    }

    pub(super) fn backward(
        &self,
        gradient: &Tensor<B, 2>,
        [q, k, v]: &[Tensor<B, 2>; 3],
        [output, log_totals]: &[Tensor<B, 2>; 2],
    ) -> [Tensor<B, 2>; 3] {
        let format = v.dtype();
        let zeros = || Tensor::zeros(k.dims(), &k.device());
        let mut d_q = Vec::new();
        let mut d_k = zeros();
        let mut d_v = zeros();
        for block in &self.blocks {
            let [q, gradient, output, log_totals] =
                [q, gradient, output, log_totals].map(|all| self.of_queries(block, all));
            let k = self.of_keys(block, k);
            let v = self.of_keys(block, v).cast(DType::F32);
            let weights = (self.scores(block, q.clone(), k.clone()) - log_totals).exp();
            let d_weights = gradient.clone().matmul(v.transpose()) - (gradient.clone() * output).sum_dim(2);
            let d_scores = (d_weights * weights.clone() * self.scale()).cast(format);
            // A gather, since burn's `select_assign` on a GPU takes its indices one after another.
            let spread = |weights: Tensor<B, 3>, rows: Tensor<B, 3>| {
                let of_keys: Tensor<B, 2> =
                    weights.transpose().matmul(rows.cast(format)).cast(DType::F32).swap_dims(0, 1).flatten(1, 2);
                let nothing = Tensor::zeros([1, of_keys.dims()[1]], &of_keys.device());
                pick(Tensor::cat(vec![of_keys, nothing], 0), 0, block.places.clone())
            };
            d_v = d_v + spread(weights.cast(format), gradient);
            d_k = d_k + spread(d_scores.clone(), q);
            d_q.push(self.to_queries(d_scores.matmul(k).cast(DType::F32)));
        }
        [Tensor::cat(d_q, 0), d_k, d_v]
    }

    fn scale(&self) -> f64 {
        (self.heads.size as f64).sqrt().recip()
    }

    /// `[KV heads, group × queries, keys]`.
    fn scores(&self, block: &PlannedBlock<B>, q: Tensor<B, 3>, k: Tensor<B, 3>) -> Tensor<B, 3> {
        let [queries, masked] = block.mask.dims();
        let [keys] = block.keys.dims();
        let mask = Tensor::zeros([queries, keys], &q.device());
        let mask = mask.slice_assign([0..queries, keys - masked..keys], block.mask.clone());
        (q * self.scale()).matmul(k.cast(DType::F32).transpose()) + mask.repeat_dim(0, self.heads.group).unsqueeze()
    }

    /// The block's rows as `[KV heads, group × queries, a head's width]`.
    fn of_queries(&self, block: &PlannedBlock<B>, all: &Tensor<B, 2>) -> Tensor<B, 3> {
        let Heads { kv, group, .. } = self.heads;
        let count = block.queries;
        let width = all.dims()[1] / (kv * group);
        let by_head =
            all.clone().narrow(0, block.first_query, count).reshape([count, kv * group, width]).swap_dims(0, 1);
        by_head.reshape([kv, group * count, width])
    }

    /// Undoes that.
    fn to_queries(&self, by_head: Tensor<B, 3>) -> Tensor<B, 2> {
        let [kv, lanes, width] = by_head.dims();
        let group = self.heads.group;
        by_head.reshape([kv * group, lanes / group, width]).swap_dims(0, 1).flatten(1, 2)
    }

    /// The block's keys or values as `[KV heads, keys, head size]`.
    fn of_keys(&self, block: &PlannedBlock<B>, all: &Tensor<B, 2>) -> Tensor<B, 3> {
        let by_head = all.clone().reshape([all.dims()[0], self.heads.kv, self.heads.size]).swap_dims(0, 1);
        pick(by_head, 1, block.keys.clone())
    }
}
