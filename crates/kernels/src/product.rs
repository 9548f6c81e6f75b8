//! Matrix products, shared among the cores.

use rayon::prelude::*;

use crate::packed::Packed;
use crate::simd::{Isa, LANES, prefetch};
use crate::tile::{Placed, Sums, form, multiply};

/// These rows of an operand and these lines of a panel stay in the second-level cache together.
const ROWS_AT_ONCE: usize = 144;
const LINES_AT_ONCE: usize = 768;
/// Below this many multiplications, waking another core costs more than it saves.
const MIN_TASK: usize = 1 << 20;
/// With fewer rows than this, the time goes into reading the matrix.
const MEMORY_BOUND_ROWS: usize = 24;

/// Some rows, from a column on.
struct Window<'a, 'b>(&'a mut [&'b mut [f32]], usize);

impl Sums for Window<'_, '_> {
    #[inline(always)]
    fn row(&mut self, index: usize) -> &mut [f32] {
        &mut self.0[index][self.1..]
    }
}

/// Adds `rows · matrixᵀ` for each term to `sums`. The matrices all have the same outputs, and the
/// rows are words of their matrix's precision.
pub fn product(sums: &mut [f32], terms: &[(&[f32], &Packed)]) {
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
    tasks.into_par_iter().for_each(|(first_row, first_panel, mut sums)| {
        for (words, matrix) in terms {
            add_term(&mut sums, &words[first_row * matrix.depth..], matrix, first_panel);
        }
    });
}

fn add_term(sums: &mut [&mut [f32]], left: &[f32], matrix: &Packed, first_panel: usize) {
    let (&Packed { width, depth, .. }, rows, columns) = (matrix, sums.len(), sums[0].len());
    for first_line in (0..depth).step_by(LINES_AT_ONCE) {
        let lines = LINES_AT_ONCE.min(depth - first_line);
        for column in (0..columns).step_by(width) {
            let panel = &matrix.panel(first_panel + column / width)[first_line * width..][..lines * width];
            // While this panel is worked on, the next is fetched, a cache line at each step.
            let distance = if column + width < columns { depth * width } else { panel.len() };
            let (next, mut fetched) = (panel.as_ptr().wrapping_add(distance), 0);
            let right = move |line: usize| {
                prefetch(next.wrapping_add(fetched.min(panel.len())));
                fetched += LANES;
                &panel[line * width..]
            };
            let (sums, shape) = (Window(sums, column), [rows, width.min(columns - column), lines]);
            let left = |row: usize| &left[row * depth + first_line..];
            match matrix.is_bf16 {
                true => Isa::best().run(multiply::<{ form::PAIRS }>(sums, shape, left, right)),
                false => Isa::best().run(multiply::<{ form::ROWS }>(sums, shape, left, right)),
            }
        }
    }
}

/// `narrowᵀ · wide` in f32, for two matrices with the same rows: the gradient of a LoRA factor.
pub fn outer(narrow: &[f32], wide: &[f32], rows: usize) -> Vec<f32> {
    const ROWS_PER_TASK: usize = 256;
    const ROWS_PER_PASS: usize = 32;
    let (rank, width) = (narrow.len() / rows, wide.len() / rows);
    let parts =
        narrow.par_chunks(ROWS_PER_TASK * rank).zip(wide.par_chunks(ROWS_PER_TASK * width)).map(|(narrow, wide)| {
            let mut sums = vec![0.0; rank * width];
            for (narrow, wide) in narrow.chunks(ROWS_PER_PASS * rank).zip(wide.chunks(ROWS_PER_PASS * width)) {
                let (sums, shape) = (Placed(&mut sums, |row| row * width), [rank, width, narrow.len() / rank]);
                let (left, right) = (|row| &narrow[row * rank..], |row| &wide[row * width..]);
                Isa::best().run(multiply::<{ form::COLUMNS }>(sums, shape, left, right));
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
