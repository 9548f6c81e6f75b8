//! One block's gradients. In bf16 all five products take pairs, since a gradient may depend on the batch.

use super::task::{KEYS_AT_ONCE, Task};
use crate::exponential::dot;
use crate::grid::Grid;
use crate::packed::{from_pairs, to_pairs, words_in};
use crate::simd::{Isa, scratch, vectorised};
use crate::tile::{Placed, form, multiply};
use crate::transpose::cross_rows;

/// The gradients of one KV head, `[nodes, head size]`.
pub(super) struct KeySums {
    pub d_keys: Vec<f32>,
    pub d_values: Vec<f32>,
}

/// The lanes' queries, or the gradients of their outputs, as the right side of products.
struct LaneOperand {
    /// For sums over a head.
    columns: Vec<f32>,
    /// For sums over the lanes.
    lines: Vec<f32>,
}

impl Task<'_> {
    /// Adds to `sums`, and returns the gradient of the lanes' queries.
    pub(super) fn backward(&self, [output, log_totals]: [&[f32]; 2], gradient: &[f32], sums: &mut KeySums) -> Vec<f32> {
        let width = self.width;
        let gradient = self.gather(gradient, 1.0);
        let minus_means = self.minus_means(&gradient, output);
        let mut log_totals = Vec::from_iter((0..self.lanes).map(|lane| log_totals[self.place(lane)]));
        log_totals.resize(width, 0.0);
        let queries = self.lane_operand(self.scaled_queries());
        let gradient = self.lane_operand(gradient);

        let mut unused = vec![0.0; width];
        let [mut weights, mut d_scores, mut rounded] = [(); 3].map(|()| scratch(KEYS_AT_ONCE * width));
        let mut d_queries = vec![0.0; self.lanes * self.heads.size];
        for (index, nodes) in self.nodes.chunks(KEYS_AT_ONCE).enumerate() {
            let weights = &mut weights[..nodes.len() * width];
            let d_scores = &mut d_scores[..nodes.len() * width];
            self.masked_scores(weights, index * KEYS_AT_ONCE, &queries.columns);
            self.exponentiate(weights, &log_totals, &mut unused);
            d_scores.chunks_mut(width).for_each(|row| row.copy_from_slice(&minus_means));
            self.score(d_scores, index * KEYS_AT_ONCE, self.values, &gradient.columns);
            vectorised(
                #[inline(always)]
                || {
                    for (d_score, weight) in d_scores.iter_mut().zip(&*weights) {
                        *d_score *= weight;
                    }
                },
            );
            self.spread(&mut sums.d_values, self.in_words(weights, &mut rounded), nodes, &gradient.lines);
            let d_scores = self.in_words(d_scores, &mut rounded);
            self.spread(&mut sums.d_keys, d_scores, nodes, &queries.lines);
            self.mix_keys(&mut d_queries, d_scores, nodes);
        }
        let scale = self.scale();
        d_queries.iter_mut().for_each(|value| *value *= scale);
        d_queries
    }

    /// It takes the gradient as the products do, so that each lane's gradients of scores still sum to 0.
    fn minus_means(&self, gradient: &[f32], output: &[f32]) -> Vec<f32> {
        let size = self.heads.size;
        let mut minus_means = vec![0.0; self.width];
        let mut widened = scratch(size);
        for (lane, mut gradient) in gradient.chunks(self.words()).enumerate() {
            if self.is_bf16 {
                from_pairs(gradient, &mut widened);
                gradient = &widened;
            }
            minus_means[lane] = -dot(gradient, &output[self.place(lane) * size..][..size]);
        }
        minus_means
    }

    fn lane_operand(&self, rows: Vec<f32>) -> LaneOperand {
        let columns = self.transpose(&rows);
        let lines = if self.is_bf16 { cross_rows(rows.chunks(self.words()), self.heads.size) } else { rows };
        LaneOperand { columns, lines }
    }

    fn in_words<'b>(&self, values: &'b [f32], buffer: &'b mut [f32]) -> &'b [f32] {
        if !self.is_bf16 {
            return values;
        }
        let words = &mut buffer[..values.len() / 2];
        to_pairs(values, words);
        words
    }

    /// `sums[key] += Σ weights[key][lane] · lines[lane]`.
    fn spread(&self, sums: &mut [f32], weights: &[f32], nodes: &[usize], lines: &[f32]) {
        let size = self.heads.size;
        let stride = words_in(self.width, self.is_bf16);
        let left = |key| &weights[key * stride..];
        let right = Grid::new(lines, size, size);
        let sums = Placed(sums, |key: usize| nodes[key] * size);
        let shape = [nodes.len(), size, words_in(self.lanes, self.is_bf16)];
        match self.is_bf16 {
            true => Isa::best().run(multiply::<{ form::PAIRS }>(sums, shape, left, right)),
            false => Isa::best().run(multiply::<{ form::ROWS }>(sums, shape, left, right)),
        }
    }

    /// `d_queries[lane] += Σ d_scores[key][lane] · keys[key]`.
    fn mix_keys(&self, d_queries: &mut [f32], d_scores: &[f32], nodes: &[usize]) {
        if !self.is_bf16 {
            return self.mix::<{ form::COLUMNS }>(d_queries, d_scores, self.keys.pick(nodes));
        }
        let d_scores = cross_rows(d_scores.chunks(self.width / 2), self.width);
        let size = self.heads.size;
        let keys = cross_rows(nodes.iter().map(|&node| self.keys.row(node)), size);
        let keys = Grid::new(&keys, size, size);
        self.mix::<{ form::COLUMN_PAIRS }>(d_queries, &d_scores, keys);
    }
}
