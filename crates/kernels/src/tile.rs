//! The one inner loop: `sums += left · right`, a tile of registers at a time.
//!
//! Each sum takes its terms one after another, so that it depends on neither the tiling nor terms that are 0.
//! Operands are functions from an index to a row, so that attention reads keys where they lie.

use std::sync::atomic::{Ordering, compiler_fence};

use crate::simd::{Job, LANES, Simd};

/// Rows that can be added to.
pub(crate) trait Sums {
    /// Whether they count as 0, whatever they hold.
    fn is_fresh(&self) -> bool {
        false
    }

    fn row(&mut self, index: usize) -> &mut [f32];
}

/// A buffer, and where in it each row starts.
pub(crate) struct Placed<'a, F>(pub &'a mut [f32], pub F);

impl<F: Fn(usize) -> usize> Sums for Placed<'_, F> {
    #[inline(always)]
    fn row(&mut self, index: usize) -> &mut [f32] {
        &mut self.0[self.1(index)..]
    }
}

/// The rows of the right matrix.
pub(crate) trait Lines<'a> {
    /// Is told first how many tiles will read them.
    fn expect_tiles(&mut self, _count: usize) {}

    /// For one tile: from each step below `depth` to its row, from `column` on.
    fn for_tile(&mut self, column: usize, depth: usize) -> impl Fn(usize) -> &'a [f32];
}

impl<'a, F: Fn(usize) -> &'a [f32]> Lines<'a> for F {
    #[inline(always)]
    fn for_tile(&mut self, column: usize, _: usize) -> impl Fn(usize) -> &'a [f32] {
        move |step| &self(step)[column..]
    }
}

/// What `left(index)` gives, and what its elements and those of `right` are.
pub(crate) mod form {
    /// A row of the left matrix.
    pub(crate) const ROWS: u8 = 0;
    /// The same, with a pair of bf16 in the bits of each element.
    pub(crate) const PAIRS: u8 = 1;
    /// A column of the left matrix.
    pub(crate) const COLUMNS: u8 = 2;
    /// A row of the left matrix, with two elements for each pair of bf16 in the right one.
    pub(crate) const WIDENED: u8 = 3;
    /// A column of the left matrix, with a pair of bf16 in each element.
    pub(crate) const COLUMN_PAIRS: u8 = 4;

    pub(super) const fn reads_columns(form: u8) -> bool {
        form == COLUMNS || form == COLUMN_PAIRS
    }

    pub(super) const fn has_pairs_on_both_sides(form: u8) -> bool {
        form == PAIRS || form == COLUMN_PAIRS
    }
}

pub(crate) struct Multiply<const FORM: u8, O, L, R> {
    sums: O,
    rows: usize,
    columns: usize,
    depth: usize,
    left: L,
    right: R,
}

/// The shape is `[rows, columns, depth]`. The rows that the functions give may be longer than it needs.
pub(crate) fn multiply<'a, const FORM: u8>(
    sums: impl Sums,
    [rows, columns, depth]: [usize; 3],
    left: impl Fn(usize) -> &'a [f32],
    right: impl Lines<'a>,
) -> impl Job<Output = ()> {
    Multiply::<FORM, _, _, _> { sums, rows, columns, depth, left, right }
}

impl<'a, const FORM: u8, O: Sums, L: Fn(usize) -> &'a [f32], R: Lines<'a>> Job for Multiply<FORM, O, L, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let widest = S::WIDTH * if S::HAS_32_REGISTERS { 4 } else { 2 };
        self.right.expect_tiles(self.columns.div_ceil(widest) * self.rows.div_ceil(6));
        let mut column = 0;
        while column < self.columns {
            column += match (self.columns - column) / S::WIDTH {
                4.. if S::HAS_32_REGISTERS => self.strip::<S, 4>(simd, column),
                2.. => self.strip::<S, 2>(simd, column),
                _ => self.strip::<S, 1>(simd, column),
            };
        }
    }
}

impl<'a, const FORM: u8, O: Sums, L: Fn(usize) -> &'a [f32], R: Lines<'a>> Multiply<FORM, O, L, R> {
    /// Returns its width.
    #[inline(always)]
    fn strip<S: Simd, const VECTORS: usize>(&mut self, simd: S, column: usize) -> usize {
        let mut row = 0;
        while row < self.rows {
            // A tile of three rows waits for its own sums, and so takes as long as one of four.
            row += match self.rows - row {
                // Rows of one vector have too few sums to hide an instruction's latency, unless there are more of them.
                7.. if VECTORS == 1 && S::HAS_BF16 => self.tile::<S, 8, VECTORS>(simd, row, column),
                ..=4 | 7 | 8 => self.tile::<S, 4, VECTORS>(simd, row, column),
                _ => self.tile::<S, 6, VECTORS>(simd, row, column),
            };
        }
        VECTORS * S::WIDTH
    }

    /// Returns its height. Past the last row it repeats that row. Only a tile of one vector can reach past the last column.
    /// The loops are over indices, since a closure that is not inlined would lose the instruction set.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first: usize,
        column: usize,
    ) -> usize {
        let rows = self.rows;
        let columns = self.columns;
        let depth = self.depth;
        assert!(first < rows);
        let line = self.right.for_tile(column, depth);
        let indices: [usize; ROWS] = std::array::from_fn(|row| (first + row).min(rows - 1));
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        let mut lefts = [&[][..]; ROWS];
        let mut widened = [&[][..]; ROWS];
        let parts = if FORM == form::WIDENED || form::has_pairs_on_both_sides(FORM) && !S::HAS_BF16 { 2 } else { 1 };
        for row in 0..ROWS {
            if !self.sums.is_fresh() {
                sums[row] = load(simd, &self.sums.row(indices[row])[column..columns]);
            }
            match FORM {
                form::COLUMNS | form::COLUMN_PAIRS => {}
                form::WIDENED => widened[row] = &(self.left)(indices[row]).as_chunks::<2>().0[..depth],
                _ => lefts[row] = &(self.left)(indices[row])[..depth],
            }
        }
        for step in 0..depth {
            let line = line(step);
            let left_column = if form::reads_columns(FORM) { &(self.left)(step)[..rows] } else { &[] };
            for part in 0..parts {
                // Sixteen registers cannot hold the line beside its half, so the compiler is made to read it again.
                if parts == 2 && !S::HAS_32_REGISTERS {
                    compiler_fence(Ordering::SeqCst);
                }
                let right: [S::Vector; VECTORS] = load(simd, line);
                for row in 0..ROWS {
                    let left = simd.splat(match FORM {
                        form::COLUMNS | form::COLUMN_PAIRS => left_column[indices[row]],
                        form::WIDENED => widened[row][step][1 - part],
                        _ => lefts[row][step],
                    });
                    for vector in 0..VECTORS {
                        sums[row][vector] = match FORM {
                            form::PAIRS | form::COLUMN_PAIRS => {
                                simd.multiply_add_pairs(left, right[vector], sums[row][vector], part == 0)
                            }
                            form::WIDENED => {
                                simd.multiply_add(left, simd.half(right[vector], part == 0), sums[row][vector])
                            }
                            _ => simd.multiply_add(left, right[vector], sums[row][vector]),
                        };
                    }
                }
            }
        }
        for row in 0..ROWS {
            store(simd, &mut self.sums.row(indices[row])[column..columns], sums[row]);
        }
        ROWS
    }
}

#[inline(always)]
fn load<S: Simd, const VECTORS: usize>(simd: S, values: &[f32]) -> [S::Vector; VECTORS] {
    if VECTORS == 1 && values.len() < S::WIDTH {
        let padded: [f32; LANES] = std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0));
        return [simd.load(&padded); VECTORS];
    }
    let values = &values[..VECTORS * S::WIDTH];
    let mut vectors = [simd.splat(0.0); VECTORS];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = simd.load(&values[index * S::WIDTH..]);
    }
    vectors
}

#[inline(always)]
fn store<S: Simd, const VECTORS: usize>(simd: S, values: &mut [f32], vectors: [S::Vector; VECTORS]) {
    if VECTORS == 1 && values.len() < S::WIDTH {
        let mut padded = [0.0; LANES];
        simd.store(&mut padded, vectors[0]);
        return values.copy_from_slice(&padded[..values.len()]);
    }
    for (index, &vector) in vectors.iter().enumerate() {
        simd.store(&mut values[index * S::WIDTH..], vector);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packed::half;
    use crate::simd::Isa;

    /// Small integers, so that every order of summing gives the same result. Each is also a pair of them.
    fn matrix(rows: usize, columns: usize, is_pairs: bool) -> Vec<Vec<f32>> {
        let value = |seed: usize| (seed * seed % 13) as f32 - 6.0;
        let pair = |seed| f32::from_bits(value(seed).to_bits() | value(seed + 5).to_bits() >> 16);
        let cell = |seed| if is_pairs { pair(seed) } else { value(seed) };
        (0..rows).map(|row| (0..columns).map(|column| cell(7 * row + column + rows)).collect()).collect()
    }

    fn dot_of_pairs(a: f32, b: f32) -> f32 {
        half(a, false) * half(b, false) + half(a, true) * half(b, true)
    }

    fn check<const FORM: u8>(isa: Isa, shape @ [rows, columns, depth]: [usize; 3]) {
        let is_pairs = form::has_pairs_on_both_sides(FORM) || FORM == form::WIDENED;
        let left = match FORM {
            form::COLUMNS | form::COLUMN_PAIRS => matrix(depth, rows, is_pairs),
            form::WIDENED => matrix(rows, 2 * depth, false),
            _ => matrix(rows, depth, is_pairs),
        };
        let right = matrix(depth, columns, is_pairs);
        let mut sums = vec![1.0; rows * (columns + 1)];
        let placed = Placed(&mut sums, |row| row * (columns + 1));
        isa.run(multiply::<FORM>(placed, shape, |at| &left[at], |at: usize| &right[at][..]));
        for (row, sums) in sums.chunks(columns + 1).enumerate() {
            let term = |column: usize, step: usize| match (FORM, right[step][column]) {
                (form::ROWS, b) => left[row][step] * b,
                (form::COLUMNS, b) => left[step][row] * b,
                (form::WIDENED, b) => left[row][2 * step] * half(b, false) + left[row][2 * step + 1] * half(b, true),
                (form::PAIRS, b) => dot_of_pairs(left[row][step], b),
                (_, b) => dot_of_pairs(left[step][row], b),
            };
            let expected = (0..columns).map(|column| 1.0 + (0..depth).map(|step| term(column, step)).sum::<f32>());
            assert_eq!(sums, Vec::from_iter(expected.chain([1.0])), "{isa:?} {FORM} {shape:?}");
        }
    }

    #[test]
    fn every_instruction_set_multiplies_every_ragged_shape_and_writes_nothing_else() {
        for isa in Isa::available() {
            for (rows, columns) in (1..=13).flat_map(|rows| [1, 7, 16, 33, 64, 119].map(|columns| (rows, columns))) {
                check::<{ form::ROWS }>(isa, [rows, columns, 9]);
                check::<{ form::PAIRS }>(isa, [rows, columns, 9]);
                check::<{ form::COLUMNS }>(isa, [rows, columns, 9]);
                check::<{ form::WIDENED }>(isa, [rows, columns, 9]);
                check::<{ form::COLUMN_PAIRS }>(isa, [rows, columns, 9]);
            }
        }
    }
}
