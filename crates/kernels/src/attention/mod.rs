//! Grouped-query attention over the blocks of a prefix tree.
//!
//! Queries are `[queries, heads × head size]`; keys and values are `[nodes, KV heads × head size]`, and are read in place.
//! A lane is one head of one query. Scores are `[keys, lanes]`, for one block and one KV head at a time, so each sum
//! over keys runs from the root down, and a key that is masked adds exactly nothing.

mod backward;
mod forward;
mod task;

use std::ops::Range;

use rayon::prelude::*;

use self::backward::KeySums;
use self::task::Task;
use crate::packed::words_in;
use crate::rows::in_parts;
use crate::simd::{LANES, scratch};

/// The shape of an attention layer.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// Key-value heads.
    pub kv: usize,
    /// Query heads for each of those.
    pub group: usize,
    /// The values in a head.
    pub size: usize,
}

/// Consecutive queries that attend together, and the only keys that any of them can see.
#[derive(Debug)]
pub struct Block {
    /// Rows of the queries.
    pub queries: Range<usize>,
    /// Runs of rows of the keys, in rising order.
    pub keys: Vec<Range<usize>>,
    /// How many of the first keys every query sees.
    pub shared: usize,
    /// For each query, whether it sees each of the remaining keys.
    pub visible: Vec<Vec<bool>>,
}

/// Which keys each query attends to. It is made once for a pass, and used by every layer.
pub struct Attention {
    heads: Heads,
    /// Each with 0 or −∞ for `[remaining keys, lanes]`.
    blocks: Vec<(Block, Vec<f32>)>,
}

/// What attention reads.
#[derive(Clone, Copy)]
pub struct AttentionInputs<'a> {
    /// Always f32.
    pub queries: &'a [f32],
    /// A run of words for each head of each node.
    pub keys: &'a [f32],
    /// Like the keys.
    pub values: &'a [f32],
    /// Whether those words are pairs of bf16, which needs heads of an even size. Products then round their other side too.
    pub is_bf16: bool,
}

impl<'a> AttentionInputs<'a> {
    fn in_f32([queries, keys, values]: [&'a [f32]; 3]) -> Self {
        Self { queries, keys, values, is_bf16: false }
    }
}

impl Attention {
    /// `blocks` cover the queries in order.
    pub fn new(blocks: Vec<Block>, heads: Heads) -> Self {
        let blocks = blocks.into_iter().map(|block| {
            let width = (block.queries.len() * heads.group).next_multiple_of(LANES);
            let mut mask = vec![0.0; block.visible[0].len() * width];
            for (query, visible) in block.visible.iter().enumerate() {
                for (lanes, _) in mask.chunks_mut(width).zip(visible).filter(|(_, is_visible)| !**is_visible) {
                    lanes[query * heads.group..][..heads.group].fill(f32::NEG_INFINITY);
                }
            }
            (block, mask)
        });
        Self { heads, blocks: blocks.collect() }
    }

    /// The shape that it was made for.
    #[doc(hidden)]
    pub fn heads(&self) -> Heads {
        self.heads
    }

    fn task<'a>(&'a self, block: usize, head: usize, inputs: AttentionInputs<'a>) -> Task<'a> {
        let (block, mask) = &self.blocks[block];
        Task::new(self.heads, head, block, mask, inputs)
    }

    /// The output, and the log of each query head's sum of exponentials.
    pub fn forward(&self, inputs: [&[f32]; 3]) -> [Vec<f32>; 2] {
        self.forward_from(AttentionInputs::in_f32(inputs))
    }

    /// The gradients of queries, keys and values. `forward` is what [`Self::forward`] gave.
    pub fn backward(&self, inputs: [&[f32]; 3], forward: [&[f32]; 2], gradient: &[f32]) -> [Vec<f32>; 3] {
        self.backward_from(AttentionInputs::in_f32(inputs), forward, gradient)
    }

    /// [`Self::forward`] in either precision.
    #[doc(hidden)]
    pub fn forward_from(&self, inputs: AttentionInputs<'_>) -> [Vec<f32>; 2] {
        let kv = self.heads.kv;
        let tasks = (0..self.blocks.len() * kv).into_par_iter().with_max_len(1);
        let parts: Vec<_> = tasks.map(|at| self.task(at / kv, at % kv, inputs).forward()).collect();
        [0, 1].map(|part| self.merge(|block, head| &parts[block * kv + head][part]))
    }

    /// [`Self::backward`] in either precision. The gradients are f32.
    #[doc(hidden)]
    pub fn backward_from(&self, inputs: AttentionInputs<'_>, forward: [&[f32]; 2], gradient: &[f32]) -> [Vec<f32>; 3] {
        let Heads { kv, size, .. } = self.heads;
        let nodes = inputs.keys.len() / (kv * words_in(size, inputs.is_bf16));
        let threads = rayon::current_num_threads();
        // Blocks share keys, so each share of the blocks has sums of its own, which are then added in order.
        let shares =
            (1..threads).find(|shares| (shares * kv) % threads == 0 || shares * kv > 4 * threads).unwrap_or(threads);
        let parts = (0..kv * shares).into_par_iter().with_max_len(1).map(|at| {
            let mut sums = KeySums { d_keys: vec![0.0; nodes * size], d_values: vec![0.0; nodes * size] };
            let blocks = (at % shares..self.blocks.len()).step_by(shares);
            let of_block = |block| self.task(block, at / shares, inputs).backward(forward, gradient, &mut sums);
            (blocks.map(of_block).collect::<Vec<_>>(), sums)
        });
        let (d_queries, sums): (Vec<_>, Vec<_>) = parts.unzip();
        let add_shares = |side: fn(&KeySums) -> &[f32]| {
            let mut total = scratch(nodes * kv * size);
            in_parts(&mut total, kv * size, |node, total| {
                total.fill(0.0);
                for (at, sums) in sums.iter().enumerate() {
                    let total = total[at / shares * size..][..size].iter_mut();
                    total.zip(&side(sums)[node * size..]).for_each(|(total, part)| *total += part);
                }
            });
            total
        };
        [
            self.merge(|block, head| &d_queries[head * shares + block % shares][block / shares]),
            add_shares(|sums| &sums.d_keys),
            add_shares(|sums| &sums.d_values),
        ]
    }

    /// From the lanes of each block and KV head to a row for each query.
    fn merge<'a>(&self, part: impl Fn(usize, usize) -> &'a Vec<f32> + Sync) -> Vec<f32> {
        let queries = self.blocks.last().map_or(0, |(block, _)| block.queries.end);
        let width = part(0, 0).len() / self.blocks[0].0.queries.len();
        let mut merged = scratch(queries * self.heads.kv * width);
        in_parts(&mut merged, self.heads.kv * width, |query, row| {
            let block = self.blocks.partition_point(|(block, _)| block.queries.end <= query);
            let start = (query - self.blocks[block].0.queries.start) * width;
            for (head, values) in row.chunks_mut(width).enumerate() {
                values.copy_from_slice(&part(block, head)[start..][..width]);
            }
        });
        merged
    }
}
