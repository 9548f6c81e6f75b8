//! Turns words the other way, so that a product can sum over what were rows.

use crate::packed::PANEL;
use crate::simd::{LANES, prefetch, prefetch_all, scratch, vectorised};

/// The words of a whole block of bf16, which has as many inputs as outputs.
const SQUARE: usize = PANEL * PANEL / 2;
/// This many lines of one vector each are transposed in registers.
const PATCH: usize = LANES / 2;
const PATCHES_IN_LINE: usize = PANEL / LANES;

/// Some lines of a panel.
pub(crate) struct PanelBlock<'a> {
    pub words: &'a [f32],
    /// The words in a line.
    pub width: usize,
    pub is_bf16: bool,
}

/// Transposes two by two bf16: from two words, to the words of their firsts and of their seconds.
#[inline(always)]
fn cross(a: f32, b: f32) -> [f32; 2] {
    let a = a.to_bits();
    let b = b.to_bits();
    [f32::from_bits(a & 0xffff | b << 16), f32::from_bits(a >> 16 | b & 0xffff_0000)]
}

/// For each two rows of words, a line whose words pair their values. An odd last row is paired with zeros.
pub(crate) fn cross_rows<'a>(mut rows: impl ExactSizeIterator<Item = &'a [f32]>, stride: usize) -> Vec<f32> {
    let mut lines = scratch(rows.len().div_ceil(2) * stride);
    vectorised(
        #[inline(always)]
        || {
            for line in lines.chunks_exact_mut(stride) {
                let line = line.as_chunks_mut().0.iter_mut().zip(rows.next().unwrap_or_default());
                match rows.next() {
                    Some(second) => line.zip(second).for_each(|((crossed, &a), &b)| *crossed = cross(a, b)),
                    None => line.for_each(|(crossed, &a)| *crossed = cross(a, 0.0)),
                }
            }
        },
    );
    lines
}

/// Fills `lines` of `width` words, and meanwhile fetches the `next` block.
pub(crate) fn transpose_block(block: PanelBlock<'_>, lines: &mut [f32], width: usize, next: &[f32]) {
    if block.is_bf16
        && let Ok(words) = block.words.try_into()
        && let Ok(lines) = lines.try_into()
    {
        return transpose_square(words, lines, next);
    }
    let mut ahead = next.chunks(width);
    for (at, line) in lines.chunks_exact_mut(width).enumerate() {
        prefetch_all(ahead.next().unwrap_or_default());
        let sources = block.words.chunks_exact(block.width);
        if block.is_bf16 {
            for (words, source) in line.as_chunks_mut().0.iter_mut().zip(sources) {
                let [a, b] = source.as_chunks().0[at];
                *words = cross(a, b);
            }
        } else {
            line.iter_mut().zip(sources).for_each(|(word, source)| *word = source[at]);
        }
    }
}

/// With its sizes known, this compiles to shuffles of whole vectors.
fn transpose_square(block: &[f32; SQUARE], lines: &mut [f32; SQUARE], next: &[f32]) {
    // The lines are written out of order, so the hardware would not fetch those that follow.
    let mut following_lines = lines.as_ptr_range().end;
    let mut ahead = next.chunks(PATCH * LANES);
    let lines = lines.as_chunks_mut::<2>().0.as_chunks_mut::<PATCH>().0.as_chunks_mut::<PATCHES_IN_LINE>().0;
    let block = block.as_chunks::<2>().0.as_chunks::<PATCH>().0.as_chunks::<PATCHES_IN_LINE>().0;
    vectorised(
        #[inline(always)]
        || {
            for (source_column, lines) in lines.as_chunks_mut::<PATCH>().0.iter_mut().enumerate() {
                for (column, sources) in block.as_chunks::<PATCH>().0.iter().enumerate() {
                    prefetch_all(ahead.next().unwrap_or_default());
                    (0..PATCH).for_each(|line| prefetch(following_lines.wrapping_add(line * LANES)));
                    following_lines = following_lines.wrapping_add(PATCH * LANES);
                    let patch: [_; PATCH] = std::array::from_fn(|row| sources[row][source_column]);
                    for (at, line) in lines.iter_mut().enumerate() {
                        line[column] = std::array::from_fn(|row| cross(patch[row][at][0], patch[row][at][1]));
                    }
                }
            }
        },
    );
}
