//! Grouped-query attention over the blocks of a prefix tree, in f32.
//!
//! Queries are `[queries, heads × head size]`; keys and values are `[nodes, KV heads × head size]`, and are read in place.
//! A lane is one head of one query. Scores are `[keys, lanes]`, for one block and one KV head at a time, so each sum
//! over keys runs from the root down, and a key that is masked adds exactly nothing.

use std::ops::Range;

use rayon::prelude::*;

use crate::exponential::{dot, exp, larger};
use crate::rows::in_parts;
use crate::simd::{Isa, LANES, prefetch_all, scratch, vectorised};
use crate::tile::{Placed, form, multiply};

/// These keys, their values and their scores stay in the nearest caches together.
const KEYS_AT_ONCE: usize = 96;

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

/// One block under one KV head.
struct Task<'a> {
    heads: Heads,
    head: usize,
    block: &'a Block,
    mask: &'a [f32],
    keys: Vec<usize>,
    lanes: usize,
    /// The lanes, filled up to whole vectors.
    width: usize,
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

    fn task(&self, block: usize, head: usize) -> Task<'_> {
        let (block, mask) = &self.blocks[block];
        let keys = block.keys.iter().cloned().flatten().collect();
        let lanes = block.queries.len() * self.heads.group;
        Task { heads: self.heads, head, block, mask, keys, lanes, width: lanes.next_multiple_of(LANES) }
    }

    /// The output, and the log of each query head's sum of exponentials.
    pub fn forward(&self, [q, k, v]: [&[f32]; 3]) -> [Vec<f32>; 2] {
        let kv = self.heads.kv;
        let tasks = 0..self.blocks.len() * self.heads.kv;
        let parts: Vec<_> =
            tasks.into_par_iter().with_max_len(1).map(|at| self.task(at / kv, at % kv).forward(q, k, v)).collect();
        [0, 1].map(|part| self.merge(|block, head| &parts[block * kv + head][part]))
    }

    /// The gradients of queries, keys and values. `forward` is what [`Self::forward`] gave.
    pub fn backward(&self, inputs: [&[f32]; 3], forward: [&[f32]; 2], gradient: &[f32]) -> [Vec<f32>; 3] {
        let Heads { kv, size, .. } = self.heads;
        let threads = rayon::current_num_threads();
        // Blocks share keys, so each share of the blocks has sums of its own, which are then added in order.
        let shares =
            (1..threads).find(|shares| (shares * kv) % threads == 0 || shares * kv > 4 * threads).unwrap_or(threads);
        let parts = (0..kv * shares).into_par_iter().with_max_len(1).map(|at| {
            let mut sums = [(); 2].map(|()| vec![0.0; inputs[1].len() / kv]);
            let blocks = (at % shares..self.blocks.len()).step_by(shares);
            let of_block = |block| self.task(block, at / shares).backward(inputs, forward, gradient, &mut sums);
            (blocks.map(of_block).collect::<Vec<_>>(), sums)
        });
        let parts: Vec<_> = parts.collect();
        let [d_k, d_v] = [0, 1].map(|side| {
            let mut total = scratch(inputs[1].len());
            in_parts(&mut total, kv * size, |node, total| {
                total.fill(0.0);
                for (at, (_, sums)) in parts.iter().enumerate() {
                    let total = total[at / shares * size..][..size].iter_mut();
                    total.zip(&sums[side][node * size..]).for_each(|(total, part)| *total += part);
                }
            });
            total
        });
        [self.merge(|block, head| &parts[head * shares + block % shares].0[block / shares]), d_k, d_v]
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

impl Task<'_> {
    /// Where a lane lies among the heads of all queries.
    fn place(&self, lane: usize) -> usize {
        let Heads { kv, group, .. } = self.heads;
        ((self.block.queries.start + lane / group) * kv + self.head) * group + lane % group
    }

    fn scale(&self) -> f32 {
        (self.heads.size as f32).sqrt().recip()
    }

    /// `[lanes, head size]`, times `scale`.
    fn gather(&self, all: &[f32], scale: f32) -> Vec<f32> {
        let Heads { kv, group, size } = self.heads;
        let of_query = |query: usize| &all[(query * kv + self.head) * group * size..][..group * size];
        self.block.queries.clone().for_each(|query| prefetch_all(of_query(query)));
        let mut rows = Vec::with_capacity(self.lanes * size);
        self.block.queries.clone().for_each(|query| rows.extend(of_query(query).iter().map(|value| value * scale)));
        rows
    }

    /// `[head size, width]`.
    fn transpose(&self, rows: &[f32]) -> Vec<f32> {
        let mut columns = vec![0.0; self.heads.size * self.width];
        for (lane, row) in rows.chunks(self.heads.size).enumerate() {
            columns.chunks_exact_mut(self.width).zip(row).for_each(|(column, &value)| column[lane] = value);
        }
        columns
    }

    /// In sampling a sequence's keys lie far apart, and few lanes would spend their time waiting for each in turn.
    fn fetch(&self, keys: &[usize], tables: [&[f32]; 2]) {
        let Heads { kv, size, .. } = self.heads;
        for table in tables {
            keys.iter().for_each(|key| prefetch_all(&table[(key * kv + self.head) * size..][..size]));
        }
    }

    /// `scores[key][lane] += table[key] · columns[..][lane]`.
    fn score(&self, scores: &mut [f32], keys: &[usize], table: &[f32], columns: &[f32]) {
        let Heads { kv, size, .. } = self.heads;
        let width = self.width;
        let table = &table[self.head * self.heads.size..];
        let left = |key: usize| &table[keys[key] * kv * size..];
        let right = |at| &columns[at * width..];
        let sums = Placed(scores, |key| key * width);
        Isa::best().run(multiply::<{ form::ROWS }>(sums, [keys.len(), width, size], left, right));
    }

    /// `rows[lane] += Σ weights[key][lane] · table[key]`.
    fn mix(&self, rows: &mut [f32], weights: &[f32], keys: &[usize], table: &[f32]) {
        let Heads { kv, size, .. } = self.heads;
        let width = self.width;
        let table = &table[self.head * self.heads.size..];
        let left = |key| &weights[key * width..];
        let right = |key: usize| &table[keys[key] * kv * size..];
        let sums = Placed(rows, |lane| lane * size);
        Isa::best().run(multiply::<{ form::COLUMNS }>(sums, [self.lanes, size, keys.len()], left, right));
    }

    /// `sums[key] += Σ weights[key][lane] · rows[lane]`.
    fn spread(&self, sums: &mut [f32], weights: &[f32], keys: &[usize], rows: &[f32]) {
        let size = self.heads.size;
        let width = self.width;
        let left = |key| &weights[key * width..];
        let right = |lane| &rows[lane * size..];
        let sums = Placed(sums, |key: usize| keys[key] * size);
        Isa::best().run(multiply::<{ form::ROWS }>(sums, [keys.len(), size, self.lanes], left, right));
    }

    /// Sets `scores` to those of the keys from `first` on.
    fn masked_scores(&self, scores: &mut [f32], first: usize, k: &[f32], q_columns: &[f32]) {
        let count = scores.len() / self.width;
        let shared = self.block.shared;
        let (seen, rest) = scores.split_at_mut(shared.saturating_sub(first).min(count) * self.width);
        seen.fill(0.0);
        rest.copy_from_slice(&self.mask[first.saturating_sub(shared) * self.width..][..rest.len()]);
        self.score(scores, &self.keys[first..][..count], k, q_columns);
    }

    fn forward(&self, q: &[f32], k: &[f32], v: &[f32]) -> [Vec<f32>; 2] {
        let size = self.heads.size;
        let width = self.width;
        let q_columns = self.transpose(&self.gather(q, self.scale()));
        let mut scores = scratch(self.keys.len() * width);
        let mut output = vec![0.0; self.lanes * size];
        let mut largest = vec![f32::NEG_INFINITY; width];
        let mut total = vec![0.0; width];
        for (index, scores) in scores.chunks_mut(KEYS_AT_ONCE * width).enumerate() {
            if self.width <= 2 * LANES {
                self.fetch(&self.keys[index * KEYS_AT_ONCE..][..scores.len() / width], [k, v]);
            }
            self.masked_scores(scores, index * KEYS_AT_ONCE, k, &q_columns);
            take_largest(&mut largest, scores);
        }
        for (scores, keys) in scores.chunks_mut(KEYS_AT_ONCE * width).zip(self.keys.chunks(KEYS_AT_ONCE)) {
            exponentiate(scores, &largest, &mut total);
            self.mix(&mut output, scores, keys, v);
        }
        for (row, total) in output.chunks_mut(size).zip(&total) {
            row.iter_mut().for_each(|value| *value *= total.recip());
        }
        [output, (0..self.lanes).map(|lane| largest[lane] + total[lane].ln()).collect()]
    }

    /// Adds to the gradients of this head's keys and values, and returns that of the lanes' queries.
    fn backward(
        &self,
        [q, k, v]: [&[f32]; 3],
        [output, log_totals]: [&[f32]; 2],
        gradient: &[f32],
        [d_k, d_v]: &mut [Vec<f32>; 2],
    ) -> Vec<f32> {
        let size = self.heads.size;
        let width = self.width;
        let q = self.gather(q, self.scale());
        let gradient = self.gather(gradient, 1.0);
        let q_columns = self.transpose(&q);
        let gradient_columns = self.transpose(&gradient);
        let [mut log_total, mut minus_mean, mut unused] = [(); 3].map(|()| vec![0.0; width]);
        for (lane, gradient) in gradient.chunks(size).enumerate() {
            log_total[lane] = log_totals[self.place(lane)];
            minus_mean[lane] = -dot(gradient, &output[self.place(lane) * size..][..size]);
        }
        let [mut weights, mut d_scores] = [(); 2].map(|()| scratch(KEYS_AT_ONCE * width));
        let mut d_q = vec![0.0; q.len()];
        for (index, keys) in self.keys.chunks(KEYS_AT_ONCE).enumerate() {
            let weights = &mut weights[..keys.len() * width];
            let d_scores = &mut d_scores[..keys.len() * width];
            self.masked_scores(weights, index * KEYS_AT_ONCE, k, &q_columns);
            exponentiate(weights, &log_total, &mut unused);
            d_scores.chunks_mut(width).for_each(|row| row.copy_from_slice(&minus_mean));
            self.score(d_scores, keys, v, &gradient_columns);
            vectorised(
                #[inline(always)]
                || {
                    for (d_score, weight) in d_scores.iter_mut().zip(&*weights) {
                        *d_score *= weight;
                    }
                },
            );
            self.spread(d_v, weights, keys, &gradient);
            self.spread(d_k, d_scores, keys, &q);
            self.mix(&mut d_q, d_scores, keys, k);
        }
        let scale = self.scale();
        d_q.iter_mut().for_each(|value| *value *= scale);
        d_q
    }
}

/// Raises each lane of `largest` to the largest in its column.
fn take_largest(largest: &mut [f32], scores: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            for row in scores.chunks_exact(largest.len()) {
                for (largest, scores) in largest.as_chunks_mut::<LANES>().0.iter_mut().zip(row.as_chunks::<LANES>().0) {
                    let mut lanes = *largest;
                    let scores = *scores;
                    for lane in 0..LANES {
                        lanes[lane] = larger(lanes[lane], scores[lane]);
                    }
                    *largest = lanes;
                }
            }
        },
    );
}

/// Replaces each score with `e^(score − offset)` of its lane, and adds that to the lane's total.
fn exponentiate(scores: &mut [f32], offsets: &[f32], totals: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            for row in scores.chunks_exact_mut(offsets.len()) {
                let lanes = offsets.as_chunks::<LANES>().0.iter().zip(totals.as_chunks_mut::<LANES>().0);
                for (scores, (&offsets, totals)) in row.as_chunks_mut::<LANES>().0.iter_mut().zip(lanes) {
                    let mut odds = *scores;
                    let mut sums = *totals;
                    for lane in 0..LANES {
                        odds[lane] = exp(odds[lane] - offsets[lane]);
                        sums[lane] += odds[lane];
                    }
                    *scores = odds;
                    *totals = sums;
                }
            }
        },
    );
}
