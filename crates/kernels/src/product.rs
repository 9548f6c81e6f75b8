//! Matrix products, shared among the cores.

use std::borrow::Cow;

use rayon::prelude::*;

use crate::packed::{Aligned, Packed, widen};
use crate::simd::{Isa, LANES, prefetch, scratch};
use crate::tile::{Lines, Sums, form, multiply};

/// These rows of an operand and these lines of a panel stay in the second-level cache together.
const ROWS_AT_ONCE: usize = 144;
const LINES_AT_ONCE: usize = 768;
/// Up to this many rows go through a panel in shorter parts. They finish a part before a long one could be fetched.
const FEW_ROWS: usize = 16;
const LINES_FOR_FEW_ROWS: usize = 96;
/// Below this many multiplications, waking another core costs more than it saves.
const MIN_TASK: usize = 1 << 18;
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
    // An adapter's A is one panel, so only its rows can be shared out.
    let least_blocks = if panels == 1 { rayon::current_num_threads().min(rows / FEW_ROWS) } else { 0 };
    let blocks = rows.div_ceil(ROWS_AT_ONCE).max(least_blocks);
    let block_rows = rows.div_ceil(blocks.max(1)).next_multiple_of(6).max(1);
    let work = block_rows.max(MEMORY_BOUND_ROWS) * outputs * terms.iter().map(|term| term.1.depth).sum::<usize>();
    let cuts = (12 * rayon::current_num_threads()).div_ceil(blocks.max(1)).min(work.div_ceil(MIN_TASK));
    let task_panels = panels.div_ceil(cuts);

    let lefts = Vec::from_iter(terms.iter().map(|&(words, matrix)| Left::new(words, matrix)));
    let mut tasks = Vec::new();
    for (index, block) in sums.chunks_mut(block_rows * outputs).enumerate() {
        let first_task = tasks.len();
        let task =
            |first_panel| Task { first_row: index * block_rows, first_panel, rows: Vec::with_capacity(block_rows) };
        tasks.extend((0..panels).step_by(task_panels).map(task));
        for row in block.chunks_mut(outputs) {
            let parts = row.chunks_mut(task_panels * width);
            tasks[first_task..].iter_mut().zip(parts).for_each(|(task, part)| task.rows.push(part));
        }
    }
    halve_odd_task(&mut tasks);
    // Left to itself, rayon hands out runs of tasks, and one core waits for the end of the last run.
    tasks.into_par_iter().with_max_len(1).for_each(|Task { first_row, first_panel, mut rows }| {
        let mut buffer = Aligned::default();
        for first_line in (0..terms.iter().map(|term| term.1.depth).max().unwrap_or(0)).step_by(LINES_AT_ONCE) {
            for column in (0..rows[0].len()).step_by(width) {
                for (index, (_, matrix)) in terms.iter().enumerate().filter(|(_, term)| first_line < term.1.depth) {
                    let sums = Window { rows: &mut rows, column, is_fresh: is_fresh && index == 0 && first_line == 0 };
                    let is_last_column = column + width >= sums.rows[0].len();
                    let stretch =
                        Stretch::of(matrix, first_panel + column / width, first_line, is_last_column, &mut buffer);
                    add_stretch(sums, &lefts[index], first_row, matrix, stretch);
                }
            }
        }
    });
}

/// What one core adds to: some rows, in some panels.
struct Task<'a> {
    first_row: usize,
    first_panel: usize,
    rows: Vec<&'a mut [f32]>,
}

/// Of nine tasks on two cores, the last would be done alone. Rayon parts the list in the middle, so the halves go there.
fn halve_odd_task(tasks: &mut Vec<Task<'_>>) {
    let middle = tasks.len() / 2;
    let is_odd = tasks.len() > 1 && tasks.len() % 2 == 1 && rayon::current_num_threads().is_multiple_of(2);
    if let Some(task) = tasks.get_mut(middle).filter(|task| is_odd && task.rows.len() >= MEMORY_BOUND_ROWS) {
        let rows = task.rows.split_off(task.rows.len() / 2);
        let half = Task { first_row: task.first_row + task.rows.len(), first_panel: task.first_panel, rows };
        tasks.insert(middle + 1, half);
    }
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

/// The right side of the inner loop. While tiles work on its lines, those that come next are fetched, evenly over all tiles.
struct Panel<'a, const WIDTH: usize> {
    lines: &'a [[f32; WIDTH]],
    next: *const f32,
    /// The words that are fetched at each step, which are a cache line at most.
    stride: usize,
}

impl<'a, const WIDTH: usize> Lines<'a> for Panel<'a, WIDTH> {
    #[inline(always)]
    fn expect_tiles(&mut self, count: usize) {
        self.stride = WIDTH.div_ceil(count).min(LANES);
    }

    #[inline(always)]
    fn for_tile(&mut self, column: usize, depth: usize) -> impl Fn(usize) -> &'a [f32] {
        let lines = &self.lines[..depth];
        let ahead = self.next;
        let stride = self.stride;
        self.next = ahead.wrapping_add(depth * stride);
        move |step| {
            prefetch(ahead.wrapping_add(step * stride));
            &lines[step][column..]
        }
    }
}

/// Some lines of a panel, where they lie, and those that are likely to be read next.
struct Stretch<'a> {
    lines: &'a [f32],
    first_line: usize,
    next: *const f32,
}

impl<'a> Stretch<'a> {
    /// A task goes on to its next panel, and from its last one to deeper lines.
    fn of(matrix: &'a Packed, panel: usize, first_line: usize, is_last_of_task: bool, buffer: &'a mut Aligned) -> Self {
        let end_line = matrix.depth.min(first_line + LINES_AT_ONCE);
        let lines = matrix.lines(panel, first_line..end_line, buffer);
        let ends_matrix = (panel + 1) * matrix.width >= matrix.outputs && end_line == matrix.depth;
        let ahead = match is_last_of_task {
            // Lines that were just widened have nothing after them either.
            _ if ends_matrix || matrix.is_quantised() => 0,
            true => lines.len(),
            false => matrix.depth * matrix.width,
        };
        Self { lines, first_line, next: lines.as_ptr().wrapping_add(ahead) }
    }
}

fn add_stretch(sums: Window<'_, '_>, left: &Left<'_>, first_row: usize, matrix: &Packed, whole: Stretch<'_>) {
    let Window { rows, column, is_fresh } = sums;
    let add_panel = match matrix.width {
        16 => add_panel::<16>,
        32 => add_panel::<32>,
        _ => add_panel::<64>,
    };
    let at_once = if rows.len() <= FEW_ROWS { LINES_FOR_FEW_ROWS } else { LINES_AT_ONCE };
    let mut parts = whole.lines.chunks(at_once * matrix.width).zip((whole.first_line..).step_by(at_once)).peekable();
    while let Some((lines, first_line)) = parts.next() {
        let next = parts.peek().map_or(whole.next, |(lines, _)| lines.as_ptr());
        let sums = Window { rows, column, is_fresh: is_fresh && first_line == whole.first_line };
        add_panel(sums, left, first_row, matrix, Stretch { lines, first_line, next });
    }
}

/// With the width known, the inner loop has no bounds to check.
fn add_panel<const WIDTH: usize>(
    sums: Window<'_, '_>,
    left: &Left<'_>,
    first_row: usize,
    matrix: &Packed,
    Stretch { lines, first_line, next }: Stretch<'_>,
) {
    let depth = matrix.depth;
    let columns = sums.rows[0].len() - sums.column;
    let lines = lines.as_chunks::<WIDTH>().0;
    let shape = [sums.rows.len(), WIDTH.min(columns), lines.len()];
    let right = Panel { lines, next, stride: 0 };
    let values = &*left.values;
    let per_line = left.per_line;
    let left = |row: usize| &values[((first_row + row) * depth + first_line) * per_line..];
    match matrix.is_bf16 {
        true if per_line == 2 => Isa::best().run(multiply::<{ form::WIDENED }>(sums, shape, left, right)),
        true => Isa::best().run(multiply::<{ form::PAIRS }>(sums, shape, left, right)),
        false => Isa::best().run(multiply::<{ form::ROWS }>(sums, shape, left, right)),
    }
}
