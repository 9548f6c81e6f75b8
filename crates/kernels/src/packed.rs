//! The two sides of a product, laid out for the inner loop.
//!
//! Both are made of words: an f32, or in its bits a pair of bf16 that are neighbours along the summed dimension.

use std::ops::Range;

use rayon::prelude::*;

use crate::coded_panels::CodedPanels;
use crate::quantised::Quantised;
use crate::rows::in_parts;
use crate::simd::{Isa, LANES, scratch, vectorised};
use crate::transpose::{PanelBlock, transpose_block};

/// The outputs of one panel: four of the widest vectors.
pub(crate) const PANEL: usize = 4 * LANES;

/// A matrix `[outputs, inputs]` that many rows will be multiplied by.
///
/// Its outputs are cut into panels. A panel is a run of lines, and a line has one word for each of its outputs.
pub struct Packed {
    pub(crate) outputs: usize,
    pub(crate) is_bf16: bool,
    /// The words in a line: 16, 32 or 64.
    pub(crate) width: usize,
    /// The lines in a panel.
    pub(crate) depth: usize,
    inputs: usize,
    panels: Panels,
}

enum Panels {
    Plain(Aligned),
    Coded(CodedPanels),
}

/// Words that start at a cache line.
#[derive(Default)]
pub(crate) struct Aligned {
    words: Vec<f32>,
    start: usize,
}

impl Aligned {
    /// Gives room for `count` words, whose values mean nothing.
    fn room(&mut self, count: usize) -> &mut [f32] {
        if self.words.len() < self.start + count {
            self.words = scratch(count + LANES);
            self.start = self.words.as_ptr().align_offset(4 * LANES);
        }
        &mut self.words[self.start..][..count]
    }
}

fn panel_width(outputs: usize) -> usize {
    outputs.next_power_of_two().clamp(LANES, PANEL)
}

#[inline(always)]
pub(crate) fn half(pair: f32, is_second: bool) -> f32 {
    f32::from_bits(if is_second { pair.to_bits() & 0xffff_0000 } else { pair.to_bits() << 16 })
}

/// Rounds both to the nearest bf16, with ties to even.
#[inline(always)]
pub(crate) fn pair(first: f32, second: f32) -> f32 {
    let round = |value: f32| match value.to_bits() {
        _ if value.is_nan() => 0x7fc0,
        bits => (bits + 0x7fff + (bits >> 16 & 1)) >> 16,
    };
    f32::from_bits(round(first) | round(second) << 16)
}

#[inline(always)]
pub(crate) fn to_pairs(values: &[f32], words: &mut [f32]) {
    let done = Isa::best().round_to_pairs(values, words);
    let words = &mut words[done..];
    let (pairs, rest) = values[2 * done..].as_chunks();
    for (word, &[first, second]) in words.iter_mut().zip(pairs) {
        *word = pair(first, second);
    }
    if let [last] = rest {
        words[pairs.len()] = pair(*last, 0.0);
    }
}

#[inline(always)]
pub(crate) fn from_pairs(pairs: &[f32], values: &mut [f32]) {
    for (both, &pair) in values.as_chunks_mut().0.iter_mut().zip(pairs) {
        *both = [half(pair, false), half(pair, true)];
    }
}

/// The words in a row of `width` values.
pub(crate) fn words_in(width: usize, is_bf16: bool) -> usize {
    if is_bf16 { width.div_ceil(2) } else { width }
}

/// Has `fill` write a row of values, and leaves it in `words`. `buffer` is as wide as the row.
#[inline(always)]
pub(crate) fn write_row(words: &mut [f32], buffer: &mut [f32], is_bf16: bool, fill: impl FnOnce(&mut [f32])) {
    fill(if is_bf16 { buffer } else { words });
    if is_bf16 {
        to_pairs(buffer, words);
    }
}

/// Rounds rows of `width` values into rows of words, for the left side of products in bf16.
pub fn to_bf16(values: &[f32], width: usize) -> Vec<f32> {
    let mut words = scratch(values.len() / width * words_in(width, true));
    in_parts(
        &mut words,
        words_in(width, true),
        #[inline(always)]
        |row, words| to_pairs(&values[row * width..][..width], words),
    );
    words
}

/// Both values of each pair, for rows of `depth` pairs.
pub(crate) fn widen(pairs: &[f32], depth: usize) -> Vec<f32> {
    let mut values = scratch(2 * pairs.len());
    in_parts(
        &mut values,
        2 * depth,
        #[inline(always)]
        |row, values| from_pairs(&pairs[row * depth..], values),
    );
    values
}

impl Packed {
    /// `read(output, row)` fills one row, so that the matrix never exists in any other layout.
    pub fn new(shape: [usize; 2], is_bf16: bool, read: &(dyn Fn(usize, &mut [f32]) + Sync)) -> Self {
        let [outputs, inputs] = shape;
        Self::from_panels(shape, is_bf16, |first, width, panel| {
            let mut values = vec![0.0; inputs];
            let mut pairs = vec![0.0; inputs.div_ceil(2)];
            for output in first..outputs.min(first + width) {
                read(output, &mut values);
                if is_bf16 {
                    vectorised(
                        #[inline(always)]
                        || to_pairs(&values, &mut pairs),
                    );
                }
                let words = if is_bf16 { &pairs } else { &values };
                panel.chunks_exact_mut(width).zip(words).for_each(|(line, &word)| line[output - first] = word);
            }
        })
    }

    /// The matrix stays in its few bits. `is_bf16` is the precision of the products with it.
    #[doc(hidden)]
    pub fn quantised(matrix: &Quantised, is_bf16: bool) -> Self {
        let [outputs, inputs] = matrix.shape;
        let width = panel_width(outputs);
        let panels = Panels::Coded(CodedPanels::new(matrix, width));
        Self { outputs, is_bf16, width, depth: words_in(inputs, is_bf16), inputs, panels }
    }

    /// `fill` is given a panel's first output, its width, and its words.
    fn from_panels(
        [outputs, inputs]: [usize; 2],
        is_bf16: bool,
        fill: impl Fn(usize, usize, &mut [f32]) + Sync,
    ) -> Self {
        let width = panel_width(outputs);
        let depth = words_in(inputs, is_bf16);
        let mut words = Aligned::default();
        let panels = words.room(outputs.next_multiple_of(width) * depth).par_chunks_mut(width * depth);
        panels.enumerate().for_each(|(index, panel)| {
            if (index + 1) * width > outputs {
                panel.fill(0.0);
            }
            fill(index * width, width, panel);
        });
        Self { outputs, is_bf16, width, depth, inputs, panels: Panels::Plain(words) }
    }

    pub(crate) fn is_quantised(&self) -> bool {
        matches!(self.panels, Panels::Coded(_))
    }

    /// Some lines of a panel, from an even one on. Those of a quantised matrix are widened into `buffer`.
    pub(crate) fn lines<'a>(&'a self, panel: usize, lines: Range<usize>, buffer: &'a mut Aligned) -> &'a [f32] {
        let count = lines.len() * self.width;
        match &self.panels {
            Panels::Plain(Aligned { words, start }) => {
                &words[start + (panel * self.depth + lines.start) * self.width..][..count]
            }
            Panels::Coded(coded) => {
                let words = buffer.room(count);
                coded.widen(panel, lines.start, self.is_bf16, words);
                words
            }
        }
    }

    /// Its rows for `outputs`, one after another.
    pub fn select(&self, outputs: &[usize]) -> Vec<f32> {
        let mut rows = scratch(outputs.len() * self.inputs);
        in_parts(&mut rows, self.inputs, |row, values| {
            let mut buffer = Aligned::default();
            let panel = self.lines(outputs[row] / self.width, 0..self.depth, &mut buffer);
            let words = panel[outputs[row] % self.width..].iter().step_by(self.width);
            for (values, &word) in values.chunks_mut(1 + usize::from(self.is_bf16)).zip(words) {
                for (index, value) in values.iter_mut().enumerate() {
                    *value = if self.is_bf16 { half(word, index == 1) } else { word };
                }
            }
        });
        rows
    }

    /// Transposes it for a backward pass. Making it anew costs about what 50 rows of a product do, and saves keeping the weights twice.
    pub fn transposed(&self) -> Self {
        Self::from_panels([self.inputs, self.outputs], self.is_bf16, |first, width, panel| {
            let per_word = 1 + usize::from(self.is_bf16);
            let own_lines = first / per_word..self.depth.min((first + width) / per_word);
            let mut buffers = [Aligned::default(), Aligned::default()];
            for (index, lines) in panel.chunks_mut(width * self.width / per_word).enumerate() {
                let [buffer, spare] = &mut buffers;
                let block = self.lines(index, own_lines.clone(), buffer);
                let has_next = (index + 1) * self.width < self.outputs && !self.is_quantised();
                let next = if has_next { self.lines(index + 1, own_lines.clone(), spare) } else { &[] };
                transpose_block(
                    PanelBlock { words: block, width: self.width, is_bf16: self.is_bf16 },
                    lines,
                    width,
                    next,
                );
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_to_the_nearest_and_ties_go_to_even() {
        let step = 2f32.powi(-7);
        for (value, rounded) in [(0.49, 0.0), (0.5, 0.0), (0.51, 1.0), (1.5, 2.0)] {
            let word = pair(1.0 + value * step, -1.0 - value * step);
            assert_eq!([half(word, false), -half(word, true)], [1.0 + rounded * step; 2]);
        }
        let word = pair(f32::from_bits(u32::MAX), f32::NEG_INFINITY);
        assert!(half(word, false).is_nan() && half(word, true) == f32::NEG_INFINITY);
    }

    #[test]
    fn whole_vectors_are_rounded_as_single_values_are() {
        let ties = [0x3f80_8000, 0x3f81_8000, 0x7f7f_8000];
        let subnormal = [0x0000_0001, 0x000b_0000, 0x807f_c000];
        let others = [0x8000_0000, 0x0080_0000, 0xff80_0000, 0xffc1_2345];
        for bits in ties.into_iter().chain(subnormal).chain(others) {
            for place in [0, 33, 50, 70] {
                let mut values = Vec::from_iter((0..72).map(|index| (index as f32).sin()));
                values[place] = f32::from_bits(bits);
                let expected = values.as_chunks().0.iter().map(|&[first, second]| pair(first, second).to_bits());
                assert!(to_bf16(&values, 72).into_iter().map(f32::to_bits).eq(expected), "{bits:x} at {place}");
            }
        }
    }
}
