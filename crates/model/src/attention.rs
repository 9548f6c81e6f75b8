//! Grouped-query attention over the blocks of a prefix tree, forwards and backwards.
//!
//! Queries are `[queries, heads × head size]`; keys and values are `[nodes, KV heads × head size]`.
//! Only a few blocks' scores exist at a time: the backward pass computes them again.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;

use crate::backend::Kernels;
use crate::config::Config;
use crate::tensors::indices;
use crate::tree::PrefixTree;

/// Bounds the gradients that wait to be added up.
const BLOCKS_AT_ONCE: usize = 32;

/// Which keys each query attends to. It is made once per forward pass and used by every layer.
#[derive(Debug)]
pub(crate) struct Plan<B: Backend> {
    blocks: Vec<PlannedBlock<B>>,
    kv_heads: usize,
    /// Query heads per KV head.
    group: usize,
    head_size: usize,
}

#[derive(Debug)]
struct PlannedBlock<B: Backend> {
    queries: Range<usize>,
    keys: Tensor<B, 1, Int>,
    /// 0 or −∞ for the keys after the shared ones: `[queries × group, keys − shared]`.
    mask: Option<Tensor<B, 2>>,
}

impl<B: Kernels> Plan<B> {
    pub(crate) fn new(tree: &PrefixTree, nodes: Range<usize>, config: &Config, device: &B::Device) -> Self {
        let group = config.heads / config.kv_heads;
        let blocks = tree.blocks(nodes).into_iter().map(|block| {
            let shape = [block.queries.len() * group, block.keys.len() - block.shared];
            let cells = block.visible.iter().flat_map(|row| row.repeat(group));
            let mask: Vec<f32> = cells.map(|visible| if visible { 0.0 } else { f32::NEG_INFINITY }).collect();
            PlannedBlock {
                queries: block.queries,
                keys: indices(block.keys, device),
                mask: (!mask.is_empty()).then(|| Tensor::from_data(TensorData::new(mask, shape), device)),
            }
        });
        Self { blocks: blocks.collect(), kv_heads: config.kv_heads, group, head_size: config.head_size }
    }

    pub(crate) fn forward(&self, q: &Tensor<B, 2>, k: &Tensor<B, 2>, v: &Tensor<B, 2>) -> Tensor<B, 2> {
        let outputs = B::map(&self.blocks, |block| {
            let weights = self.weights(block, self.query_heads(block, q), self.key_heads(block, k));
            self.merge_heads(weights.matmul(self.key_heads(block, v)), block.queries.len())
        });
        Tensor::cat(outputs, 0)
    }

    /// The gradients of queries, keys and values, given that of the output.
    pub(crate) fn backward(&self, [q, k, v]: &[Tensor<B, 2>; 3], d_output: &Tensor<B, 2>) -> [Tensor<B, 2>; 3] {
        let (mut d_q, mut d_k, mut d_v) = (Vec::new(), k.zeros_like(), v.zeros_like());
        for blocks in self.blocks.chunks(BLOCKS_AT_ONCE) {
            let gradients = B::map(blocks, |block| {
                let (q, k, v) = (self.query_heads(block, q), self.key_heads(block, k), self.key_heads(block, v));
                let (d_output, [keys]) = (self.query_heads(block, d_output), block.keys.dims());
                let weights = self.weights(block, q.clone(), k.clone());
                let d_weights = d_output.clone().matmul(v.transpose()).flatten(0, 1);
                let d_scores =
                    B::row_softmax_backward(weights.clone().flatten(0, 1), d_weights).reshape(weights.dims());
                [
                    self.merge_heads(d_scores.clone().matmul(k), block.queries.len()),
                    self.merge_heads(d_scores.transpose().matmul(q), keys),
                    self.merge_heads(weights.transpose().matmul(d_output), keys),
                ]
            });
            for (block, [of_q, of_k, of_v]) in blocks.iter().zip(gradients) {
                d_q.push(of_q);
                d_k = d_k.select_assign(0, block.keys.clone(), of_k, IndexingUpdateOp::Add);
                d_v = d_v.select_assign(0, block.keys.clone(), of_v, IndexingUpdateOp::Add);
            }
        }
        [Tensor::cat(d_q, 0) * self.scale(), d_k * self.scale(), d_v]
    }

    fn scale(&self) -> f64 {
        (self.head_size as f64).sqrt().recip()
    }

    /// The attention weights, `[KV heads, queries × group, keys]`.
    fn weights(&self, block: &PlannedBlock<B>, q: Tensor<B, 3>, k: Tensor<B, 3>) -> Tensor<B, 3> {
        let scores = (q * self.scale()).matmul(k.transpose());
        let shape = scores.dims();
        let [weights, _] = B::row_softmax(scores.flatten(0, 1), block.mask.clone());
        weights.reshape(shape)
    }

    /// The block's rows as `[KV heads, queries × group, head size]`.
    fn query_heads(&self, block: &PlannedBlock<B>, all: &Tensor<B, 2>) -> Tensor<B, 3> {
        let count = block.queries.len();
        let rows = all.clone().narrow(0, block.queries.start, count);
        let by_head = rows.reshape([count, self.kv_heads, self.group * self.head_size]).swap_dims(0, 1);
        by_head.reshape([self.kv_heads, count * self.group, self.head_size])
    }

    /// The block's keys or values as `[KV heads, keys, head size]`.
    fn key_heads(&self, block: &PlannedBlock<B>, all: &Tensor<B, 2>) -> Tensor<B, 3> {
        let [count] = block.keys.dims();
        all.clone().select(0, block.keys.clone()).reshape([count, self.kv_heads, self.head_size]).swap_dims(0, 1)
    }

    /// Undoes either split into heads, giving one row per token.
    fn merge_heads(&self, heads: Tensor<B, 3>, tokens: usize) -> Tensor<B, 2> {
        let width = heads.shape().num_elements() / tokens;
        heads.reshape([self.kv_heads, tokens, width / self.kv_heads]).swap_dims(0, 1).reshape([tokens, width])
    }
}
