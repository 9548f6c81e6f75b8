//! One block under one KV head, and the steps that its passes in both directions take.

use std::ops::Range;

use super::{AttentionInputs, Block, Heads};
use crate::exponential::exp_in;
use crate::grid::Grid;
use crate::packed::{to_pairs, words_in};
use crate::simd::{Isa, LANES, prefetch_all, scratch, vectorised};
use crate::tile::{Lines, Placed, form, multiply};

/// These keys, their values and their scores stay in the nearest caches together.
pub(super) const KEYS_AT_ONCE: usize = 96;
/// Keys are fetched this far ahead of those that are scored.
pub(super) const KEYS_AHEAD: usize = 16;
/// No tile has more rows than this.
const KEYS_IN_TILE: usize = 8;

pub(super) struct Task<'a> {
    pub heads: Heads,
    head: usize,
    block: &'a Block,
    mask: &'a [f32],
    queries: &'a [f32],
    /// This head's words of each node.
    pub keys: Grid<'a>,
    pub values: Grid<'a>,
    pub is_bf16: bool,
    /// The nodes that any of the block's queries sees.
    pub nodes: Vec<usize>,
    pub lanes: usize,
    /// The lanes, filled up to whole vectors.
    pub width: usize,
}

impl<'a> Task<'a> {
    pub(super) fn new(
        heads: Heads,
        head: usize,
        block: &'a Block,
        mask: &'a [f32],
        inputs: AttentionInputs<'a>,
    ) -> Self {
        let words = words_in(heads.size, inputs.is_bf16);
        let of_head = |table: &'a [f32]| Grid::new(&table[head * words..], heads.kv * words, words);
        let lanes = block.queries.len() * heads.group;
        Self {
            heads,
            head,
            block,
            mask,
            queries: inputs.queries,
            keys: of_head(inputs.keys),
            values: of_head(inputs.values),
            is_bf16: inputs.is_bf16,
            nodes: block.keys.iter().cloned().flatten().collect(),
            lanes,
            width: lanes.next_multiple_of(LANES),
        }
    }

    /// The words of one head.
    pub(super) fn words(&self) -> usize {
        words_in(self.heads.size, self.is_bf16)
    }

    /// Where a lane lies among the heads of all queries.
    pub(super) fn place(&self, lane: usize) -> usize {
        let Heads { kv, group, .. } = self.heads;
        ((self.block.queries.start + lane / group) * kv + self.head) * group + lane % group
    }

    pub(super) fn scale(&self) -> f32 {
        (self.heads.size as f32).sqrt().recip()
    }

    /// `[lanes, words]`, times `scale`.
    pub(super) fn gather(&self, all: &[f32], scale: f32) -> Vec<f32> {
        let Heads { kv, group, size } = self.heads;
        let of_query = |query: usize| &all[(query * kv + self.head) * group * size..][..group * size];
        self.block.queries.clone().for_each(|query| prefetch_all(of_query(query)));
        let mut rows = Vec::with_capacity(self.lanes * size);
        self.block.queries.clone().for_each(|query| rows.extend(of_query(query).iter().map(|value| value * scale)));
        if !self.is_bf16 {
            return rows;
        }
        let mut words = scratch(rows.len() / 2);
        to_pairs(&rows, &mut words);
        words
    }

    pub(super) fn scaled_queries(&self) -> Vec<f32> {
        self.gather(self.queries, self.scale())
    }

    /// `[words, width]`.
    pub(super) fn transpose(&self, rows: &[f32]) -> Vec<f32> {
        let mut columns = vec![0.0; self.words() * self.width];
        for (lane, row) in rows.chunks(self.words()).enumerate() {
            columns.chunks_exact_mut(self.width).zip(row).for_each(|(column, &word)| column[lane] = word);
        }
        columns
    }

    /// In sampling a sequence's keys lie far apart, and few lanes would spend their time waiting for each in turn.
    /// Inlined into a tile, this would keep the tile's sums out of registers.
    #[inline(never)]
    pub(super) fn fetch(&self, keys: Range<usize>) {
        if self.width > 2 * LANES {
            return;
        }
        for &node in self.nodes.iter().take(keys.end).skip(keys.start) {
            prefetch_all(self.keys.row(node));
            prefetch_all(self.values.row(node));
        }
    }

    /// `scores[key][lane] += table[key] · columns[..][lane]`, for the keys from `first` on.
    pub(super) fn score(&self, scores: &mut [f32], first: usize, table: Grid<'_>, columns: &[f32]) {
        let width = self.width;
        let nodes = &self.nodes[first..][..scores.len() / width];
        let left = move |key: usize| table.row(nodes[key]);
        let ahead = first + KEYS_AHEAD..first + nodes.len() + KEYS_AHEAD;
        let right = Fetching { columns: Grid::new(columns, width, width), task: self, ahead };
        let sums = Placed(scores, |key| key * width);
        let shape = [nodes.len(), self.lanes.next_multiple_of(Isa::best().width()), self.words()];
        match self.is_bf16 {
            true => Isa::best().run(multiply::<{ form::PAIRS }>(sums, shape, left, right)),
            false => Isa::best().run(multiply::<{ form::ROWS }>(sums, shape, left, right)),
        }
    }

    /// `rows[lane] += Σ weights[step][lane] · lines[step]`, in one of the forms that read columns.
    pub(super) fn mix<'b, const FORM: u8>(&self, rows: &mut [f32], weights: &'b [f32], lines: impl Lines<'b>) {
        let size = self.heads.size;
        let shape = [self.lanes, size, weights.len() / self.width];
        let weights = Grid::new(weights, self.width, self.width);
        let sums = Placed(rows, |lane| lane * size);
        Isa::best().run(multiply::<FORM>(sums, shape, move |step| weights.row(step), lines));
    }

    /// Sets `scores` to those of the keys from `first` on.
    pub(super) fn masked_scores(&self, scores: &mut [f32], first: usize, query_columns: &[f32]) {
        let count = scores.len() / self.width;
        let shared = self.block.shared;
        let (seen, rest) = scores.split_at_mut(shared.saturating_sub(first).min(count) * self.width);
        seen.fill(0.0);
        rest.copy_from_slice(&self.mask[first.saturating_sub(shared) * self.width..][..rest.len()]);
        self.score(scores, first, self.keys, query_columns);
    }

    /// Replaces each score with `e^(score − offset)` of its lane, and adds that to the lane's total.
    pub(super) fn exponentiate(&self, scores: &mut [f32], offsets: &[f32], totals: &mut [f32]) {
        // The model attends in bf16 only on CPUs with instructions for it, and all of those can fuse.
        match self.is_bf16 {
            true => exponentiate::<true>(scores, offsets, totals),
            false => exponentiate::<false>(scores, offsets, totals),
        }
    }
}

/// The right side of the scores. Each tile first asks for some keys, so that they arrive while it is computed.
struct Fetching<'a> {
    columns: Grid<'a>,
    task: &'a Task<'a>,
    ahead: Range<usize>,
}

impl<'a> Lines<'a> for Fetching<'a> {
    #[inline(always)]
    fn for_tile(&mut self, column: usize, depth: usize) -> impl Fn(usize) -> &'a [f32] {
        let end = self.ahead.end.min(self.ahead.start + KEYS_IN_TILE);
        self.task.fetch(self.ahead.start..end);
        self.ahead.start = end;
        self.columns.for_tile(column, depth)
    }
}

fn exponentiate<const FUSED: bool>(scores: &mut [f32], offsets: &[f32], totals: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            for row in scores.chunks_exact_mut(offsets.len()) {
                let lanes = offsets.as_chunks::<LANES>().0.iter().zip(totals.as_chunks_mut::<LANES>().0);
                for (scores, (&offsets, totals)) in row.as_chunks_mut::<LANES>().0.iter_mut().zip(lanes) {
                    let mut odds = *scores;
                    let mut sums = *totals;
                    for lane in 0..LANES {
                        odds[lane] = exp_in::<FUSED>(odds[lane] - offsets[lane]);
                        sums[lane] += odds[lane];
                    }
                    *scores = odds;
                    *totals = sums;
                }
            }
        },
    );
}
