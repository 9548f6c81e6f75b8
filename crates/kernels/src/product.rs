//! Matrix products, shared among the cores.

use std::borrow::Cow;

use rayon::prelude::*;

use crate::packed::{Aligned, Packed, widen};
use crate::simd::{Isa, LANES, prefetch, scratch};
use crate::tile::{Lines, Sums, form, multiply};

/// These rows of an operand and these lines of a panel stay in the second-level cache together.
const ROWS_AT_ONCE: usize = 144;
const LINES_AT_ONCE: usize = 768;
/// Below this many multiplications, waking another core costs more than it saves.
const MIN_TASK: usize = 1 << 20;
/// With fewer rows than this, the time goes into reading the matrix.
const MEMORY_BOUND_ROWS: usize = 24;

/// Some rows, from a column on.
struct Window<'a, 'b> {
    rows: &'a mut [&'b mut [f32]],
    column: usize,
    is_fresh: bool,
}

impl Sums for Window<'_, '_> {
    #[inline(always)]
    fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    /// The rows lie far apart, so the next tile's are asked for while this one is computed.
    #[inline(always)]
    fn row(&mut self, index: usize) -> &mut [f32] {
        if let Some(next) = self.rows.get(index + 6) {
            (0..4).for_each(|line| prefetch(next.as_ptr().wrapping_add(self.column + line * LANES)));
        }
        &mut self.rows[index][self.column..]
    }
}

/// The sum of `rows · matrixᵀ` over one or more terms. The matrices all have the same outputs, and the rows are
/// words of their matrix's precision.
pub fn product(terms: &[(&[f32], &Packed)]) -> Vec<f32> {
    let mut sums = scratch(terms.first().map_or(0, |(words, matrix)| words.len() / matrix.depth * matrix.outputs));
    share_out(&mut sums, terms, true);
    sums
}

/// Adds that to `sums`.
pub fn add_product(sums: &mut [f32], terms: &[(&[f32], &Packed)]) {
    share_out(sums, terms, false);
}

fn share_out(sums: &mut [f32], terms: &[(&[f32], &Packed)], is_fresh: bool) {
    let Some(&(_, &Packed { outputs, width, .. })) = terms.first() else { return };
    let rows = sums.len() / outputs;
    let panels = outputs.div_ceil(width);
    let blocks = rows.div_ceil(ROWS_AT_ONCE);
    let block_rows = rows.div_ceil(blocks.max(1)).next_multiple_of(6).max(1);
    let work = block_rows.max(MEMORY_BOUND_ROWS) * outputs * terms.iter().map(|term| term.1.depth).sum::<usize>();
    let cuts = (12 * rayon::current_num_threads()).div_ceil(blocks.max(1)).min(work.div_ceil(MIN_TASK));
    let task_panels = panels.div_ceil(cuts);

    let lefts = Vec::from_iter(terms.iter().map(|&(words, matrix)| Left::new(words, matrix)));
    let mut tasks = Vec::new();
    for (index, block) in sums.chunks_mut(block_rows * outputs).enumerate() {
        let first_task = tasks.len();
        tasks.extend((0..panels).step_by(task_panels).map(|panel| (index * block_rows, panel, Vec::new())));
        for row in block.chunks_mut(outputs) {
            let parts = row.chunks_mut(task_panels * width);
            tasks[first_task..].iter_mut().zip(parts).for_each(|((.., pieces), part)| pieces.push(part));
        }
    }
    let add_panel = match width {
        16 => add_panel::<16>,
        32 => add_panel::<32>,
        _ => add_panel::<64>,
    };
    // Left to itself, rayon hands out runs of tasks, and one core waits for the end of the last run.
    tasks.into_par_iter().with_max_len(1).for_each(|(first_row, first_panel, mut rows): (_, _, Vec<&mut [f32]>)| {
        let mut buffer = Aligned::default();
        for first_line in (0..terms.iter().map(|term| term.1.depth).max().unwrap_or(0)).step_by(LINES_AT_ONCE) {
            for column in (0..rows[0].len()).step_by(width) {
                for (index, (_, matrix)) in terms.iter().enumerate().filter(|(_, term)| first_line < term.1.depth) {
                    let sums = Window { rows: &mut rows, column, is_fresh: is_fresh && index == 0 && first_line == 0 };
                    let panel = first_panel + column / width;
                    let lines =
                        matrix.lines(panel, first_line..matrix.depth.min(first_line + LINES_AT_ONCE), &mut buffer);
                    add_panel(sums, &lefts[index], first_row, matrix, lines, first_line);
                }
            }
        }
    });
}

/// The left side of a term, as the inner loop reads it.
struct Left<'a> {
    values: Cow<'a, [f32]>,
    /// The values of a row that go with one line of the matrix.
    per_line: usize,
}

impl<'a> Left<'a> {
    /// With no instruction for pairs of bf16, widening them inside the inner loop would halve its speed.
    fn new(words: &'a [f32], matrix: &Packed) -> Self {
        match matrix.is_bf16 && !Isa::best().has_bf16() {
            true => Self { values: widen(words, matrix.depth).into(), per_line: 2 },
            false => Self { values: words.into(), per_line: 1 },
        }
    }
}

/// Some lines of a panel. While the first tiles work on them, those that come next are fetched, a cache line at each step.
struct Panel<'a, const WIDTH: usize> {
    lines: &'a [[f32; WIDTH]],
    next: *const f32,
    fetched: usize,
}

impl<'a, const WIDTH: usize> Lines<'a> for Panel<'a, WIDTH> {
    #[inline(always)]
    fn for_tile(&mut self, column: usize, depth: usize) -> impl Fn(usize) -> &'a [f32] {
        let lines = &self.lines[..depth];
        let ahead = self.next.wrapping_add(self.fetched);
        let stride = if self.fetched < depth * WIDTH { LANES } else { 0 };
        self.fetched += depth * stride;
        move |step| {
            prefetch(ahead.wrapping_add(step * stride));
            &lines[step][column..]
        }
    }
}

/// With the width known, the inner loop has no bounds to check.
fn add_panel<const WIDTH: usize>(
    sums: Window<'_, '_>,
    left: &Left<'_>,
    first_row: usize,
    matrix: &Packed,
    lines: &[f32],
    first_line: usize,
) {
    let depth = matrix.depth;
    let columns = sums.rows[0].len() - sums.column;
    let lines = lines.as_chunks::<WIDTH>().0;
    let ahead = if columns > WIDTH { depth } else { lines.len() };
    // Lines that were just widened have nothing after them.
    let next = lines.as_ptr().wrapping_add(if matrix.is_quantised() { 0 } else { ahead }).cast();
    let shape = [sums.rows.len(), WIDTH.min(columns), lines.len()];
    let right = Panel { lines, next, fetched: 0 };
    let values = &*left.values;
    let per_line = left.per_line;
    let left = |row: usize| &values[((first_row + row) * depth + first_line) * per_line..];
    match matrix.is_bf16 {
        true if per_line == 2 => Isa::best().run(multiply::<{ form::WIDENED }>(sums, shape, left, right)),
        true => Isa::best().run(multiply::<{ form::PAIRS }>(sums, shape, left, right)),
        false => Isa::best().run(multiply::<{ form::ROWS }>(sums, shape, left, right)),
    }
}
