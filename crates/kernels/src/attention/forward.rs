//! One block's output.

use super::task::{KEYS_AHEAD, KEYS_AT_ONCE, Task};
use crate::exponential::larger;
use crate::grid::Grid;
use crate::packed::from_pairs;
use crate::simd::{LANES, scratch, vectorised};
use crate::tile::form;

impl Task<'_> {
    /// Gives each lane's output, and the log of its sum of exponentials.
    pub(super) fn forward(&self) -> [Vec<f32>; 2] {
        let size = self.heads.size;
        let width = self.width;
        self.fetch(0..KEYS_AHEAD);
        let query_columns = self.transpose(&self.scaled_queries());
        let mut scores = scratch(self.nodes.len() * width);
        let mut output = vec![0.0; self.lanes * size];
        let mut largest = vec![f32::NEG_INFINITY; width];
        let mut total = vec![0.0; width];
        for (index, scores) in scores.chunks_mut(KEYS_AT_ONCE * width).enumerate() {
            self.masked_scores(scores, index * KEYS_AT_ONCE, &query_columns);
            take_largest(&mut largest, scores);
        }
        let mut widened = scratch(if self.is_bf16 { KEYS_AT_ONCE * size } else { 0 });
        for (scores, nodes) in scores.chunks_mut(KEYS_AT_ONCE * width).zip(self.nodes.chunks(KEYS_AT_ONCE)) {
            self.exponentiate(scores, &largest, &mut total);
            // This product stays in f32. Which keys made a pair would depend on the block, and so might the sum's last bit.
            match self.is_bf16 {
                true => self.mix::<{ form::COLUMNS }>(&mut output, scores, self.widen_values(nodes, &mut widened)),
                false => self.mix::<{ form::COLUMNS }>(&mut output, scores, self.values.pick(nodes)),
            }
        }
        for (row, total) in output.chunks_mut(size).zip(&total) {
            row.iter_mut().for_each(|value| *value *= total.recip());
        }
        [output, (0..self.lanes).map(|lane| largest[lane] + total[lane].ln()).collect()]
    }

    fn widen_values<'b>(&self, nodes: &[usize], buffer: &'b mut [f32]) -> Grid<'b> {
        let size = self.heads.size;
        vectorised(
            #[inline(always)]
            || {
                for (row, &node) in buffer.chunks_exact_mut(size).zip(nodes) {
                    from_pairs(self.values.row(node), row);
                }
            },
        );
        Grid::new(buffer, size, size)
    }
}

/// Raises each lane of `largest` to the largest in its column.
fn take_largest(largest: &mut [f32], scores: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            let width = largest.len();
            for (index, largest) in largest.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let mut lanes = *largest;
                for row in scores.chunks_exact(width) {
                    let scores = row.as_chunks::<LANES>().0[index];
                    lanes = std::array::from_fn(|lane| larger(lanes[lane], scores[lane]));
                }
                *largest = lanes;
            }
        },
    );
}
