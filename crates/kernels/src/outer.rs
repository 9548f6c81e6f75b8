//! Products that sum over the rows of both sides, as the gradient of a LoRA factor does.

use rayon::prelude::*;

use crate::grid::Grid;
use crate::packed::{pair, words_in};
use crate::simd::{Isa, LANES, prefetch_all};
use crate::tile::{Placed, form, multiply};
use crate::transpose::cross_rows;

const ROWS_PER_TASK: usize = 256;
const ROWS_PER_PASS: usize = 64;

/// `narrowᵀ · wide`. `narrow` has rows of `rank` values, and `wide` has rows of words for `width` values.
pub fn outer(narrow: &[f32], wide: &[f32], [rank, width]: [usize; 2], is_bf16: bool) -> Vec<f32> {
    let words = words_in(width, is_bf16);
    let parts =
        narrow.par_chunks(ROWS_PER_TASK * rank).zip(wide.par_chunks(ROWS_PER_TASK * words)).map(|(narrow, wide)| {
            let mut sums = vec![0.0; rank * width];
            for (narrow, wide) in narrow.chunks(ROWS_PER_PASS * rank).zip(wide.chunks(ROWS_PER_PASS * words)) {
                let sums = Placed(&mut sums, |row| row * width);
                if is_bf16 {
                    let (stride, lines) = pair_rows(wide, words);
                    let depth = lines.len() / stride;
                    let left = pair_columns(narrow, rank);
                    let left = |row| &left[row * depth..];
                    let right = Grid::new(&lines, stride, width);
                    Isa::best().run(multiply::<{ form::PAIRS }>(sums, [rank, width, depth], left, right));
                } else {
                    let left = |row| &narrow[row * rank..];
                    let right = Grid::new(wide, width, width);
                    Isa::best().run(multiply::<{ form::COLUMNS }>(
                        sums,
                        [rank, width, narrow.len() / rank],
                        left,
                        right,
                    ));
                }
            }
            sums
        });
    // Collected first, so that the order of the sum does not depend on timing.
    let total = parts.collect::<Vec<_>>().into_iter().reduce(|mut total, part| {
        total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
        total
    });
    total.unwrap_or_default()
}

/// For each two rows, a line whose words pair their values; and the distance between lines.
fn pair_rows(rows: &[f32], words: usize) -> (usize, Vec<f32>) {
    // An odd number of cache lines, so that a column does not fall into one set of the cache.
    let stride = ((2 * words).div_ceil(LANES) | 1) * LANES;
    let fetching = rows.chunks(words).enumerate().map(|(index, row)| {
        prefetch_all(rows.chunks(words).nth(index + 2).unwrap_or_default());
        row
    });
    (stride, cross_rows(fetching, stride))
}

/// For each column, a row of words.
fn pair_columns(rows: &[f32], width: usize) -> Vec<f32> {
    let mut words = Vec::with_capacity(rows.len().div_ceil(2 * width) * width);
    for column in 0..width {
        words.extend(
            rows.chunks(2 * width).map(|two| pair(two[column], two.get(width + column).copied().unwrap_or(0.0))),
        );
    }
    words
}
