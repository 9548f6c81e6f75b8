//! Matrix products, shared among the cores.

use rayon::prelude::*;

use crate::packed::Packed;
use crate::simd::{Isa, LANES, prefetch, scratch};
use crate::tile::{Sums, form, multiply};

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
    let (rows, panels) = (sums.len() / outputs, outputs.div_ceil(width));
    let blocks = rows.div_ceil(ROWS_AT_ONCE);
    let block_rows = rows.div_ceil(blocks.max(1)).next_multiple_of(6).max(1);
    let work = block_rows.max(MEMORY_BOUND_ROWS) * outputs * terms.iter().map(|term| term.1.depth).sum::<usize>();
    let cuts = (8 * rayon::current_num_threads()).div_ceil(blocks.max(1)).min(work.div_ceil(MIN_TASK));
    let task_panels = panels.div_ceil(cuts);

    let mut tasks = Vec::new();
    for (index, block) in sums.chunks_mut(block_rows * outputs).enumerate() {
        let first_task = tasks.len();
        tasks.extend((0..panels).step_by(task_panels).map(|panel| (index * block_rows, panel, Vec::new())));
        for row in block.chunks_mut(outputs) {
            let parts = row.chunks_mut(task_panels * width);
            tasks[first_task..].iter_mut().zip(parts).for_each(|((.., own), part)| own.push(part));
        }
    }
    tasks.into_par_iter().for_each(|(first_row, first_panel, mut rows): (_, _, Vec<&mut [f32]>)| {
        for first_line in (0..terms.iter().map(|term| term.1.depth).max().unwrap_or(0)).step_by(LINES_AT_ONCE) {
            for column in (0..rows[0].len()).step_by(width) {
                for (index, (words, matrix)) in terms.iter().enumerate().filter(|(_, term)| first_line < term.1.depth) {
                    let sums = Window { rows: &mut rows, column, is_fresh: is_fresh && index == 0 && first_line == 0 };
                    add_panel(
                        sums,
                        &words[first_row * matrix.depth..],
                        matrix,
                        first_panel + column / width,
                        first_line,
                    );
                }
            }
        }
    });
}

fn add_panel(sums: Window<'_, '_>, left: &[f32], matrix: &Packed, panel: usize, first_line: usize) {
    let (&Packed { width, depth, .. }, columns) = (matrix, sums.rows[0].len() - sums.column);
    let lines = LINES_AT_ONCE.min(depth - first_line);
    let (panel, shape) =
        (&matrix.panel(panel)[first_line * width..][..lines * width], [sums.rows.len(), width.min(columns), lines]);
    // While these lines are worked on, the next are fetched, a cache line at each step.
    let (next, mut fetched) =
        (panel.as_ptr().wrapping_add(if columns > width { depth * width } else { panel.len() }), 0);
    let right = move |line: usize| {
        prefetch(next.wrapping_add(fetched.min(panel.len())));
        fetched += LANES;
        &panel[line * width..]
    };
    let left = |row: usize| &left[row * depth + first_line..];
    match matrix.is_bf16 {
        true => Isa::best().run(multiply::<{ form::PAIRS }>(sums, shape, left, right)),
        false => Isa::best().run(multiply::<{ form::ROWS }>(sums, shape, left, right)),
    }
}
