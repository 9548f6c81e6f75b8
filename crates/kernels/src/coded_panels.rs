//! The panels of a quantised matrix, which are widened a few lines at a time, just before a product reads them.

use rayon::prelude::*;

use crate::packed::{half, pair};
use crate::quantised::{BLOCK, Code, Quantised, widen_scale};
use crate::simd::{LANES, vectorised};

/// In each panel, a run of `width` bytes or scales has one for each output.
pub(crate) struct CodedPanels {
    code: Code,
    width: usize,
    /// The blocks in a row.
    blocks: usize,
    codes: Vec<u8>,
    scales: Vec<u16>,
}

/// From rows of `length` items to panels of `width` rows, each of which is transposed.
fn to_panels<T: Copy + Default + Send + Sync>(rows: &[T], length: usize, width: usize) -> Vec<T> {
    let mut panels = vec![T::default(); rows.len().next_multiple_of(length * width)];
    panels.par_chunks_mut(length * width).zip(rows.par_chunks(length * width)).for_each(|(panel, rows)| {
        for (output, row) in rows.chunks(length).enumerate() {
            panel.chunks_exact_mut(width).zip(row).for_each(|(run, &item)| run[output] = item);
        }
    });
    panels
}

impl CodedPanels {
    pub(crate) fn new(matrix: &Quantised, width: usize) -> Self {
        let blocks = matrix.shape[1].div_ceil(BLOCK);
        Self {
            code: matrix.code,
            width,
            blocks,
            codes: to_panels(&matrix.codes, blocks * matrix.code.block_bytes(), width),
            scales: to_panels(&matrix.scales, blocks, width),
        }
    }

    /// Fills `words` with a panel's lines from `first_line` on, which is even.
    pub(crate) fn widen(&self, panel: usize, first_line: usize, is_bf16: bool, words: &mut [f32]) {
        if is_bf16 {
            return self.widen_to_pairs(panel, first_line, words);
        }
        let mut pairs = vec![0.0; self.width];
        for (index, lines) in words.chunks_mut(2 * self.width).enumerate() {
            self.widen_to_pairs(panel, first_line / 2 + index, &mut pairs);
            for (line, is_second) in lines.chunks_mut(self.width).zip([false, true]) {
                line.iter_mut().zip(&pairs).for_each(|(word, &pair)| *word = half(pair, is_second));
            }
        }
    }

    fn widen_to_pairs(&self, panel: usize, first_line: usize, words: &mut [f32]) {
        let first_line = panel * self.blocks * BLOCK / 2 + first_line;
        vectorised(
            #[inline(always)]
            || match self.code {
                Code::Int8 => self.fill(Code::Int8, first_line, words),
                Code::Curved4 => self.fill(Code::Curved4, first_line, words),
                Code::Mxfp4 => self.fill(Code::Mxfp4, first_line, words),
            },
        );
    }

    /// With `code` a constant, the inner loop has no branch. Lines are counted through all panels.
    #[inline(always)]
    fn fill(&self, code: Code, first_line: usize, words: &mut [f32]) {
        let width = self.width;
        let bytes_in_pair = if code == Code::Int8 { 2 } else { 1 };
        for (line, words) in (first_line..).zip(words.chunks_exact_mut(width)) {
            let scales = self.scales[line / (BLOCK / 2) * width..][..width].as_chunks::<LANES>().0;
            let bytes = &self.codes[line * bytes_in_pair * width..][..bytes_in_pair * width];
            let firsts = bytes[..width].as_chunks::<LANES>().0;
            let seconds = bytes[bytes.len() - width..].as_chunks::<LANES>().0;
            for (index, words) in words.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let scales = scales[index];
                let firsts = firsts[index];
                let seconds = seconds[index];
                for lane in 0..LANES {
                    let scale = widen_scale(scales[lane]);
                    let first = if code == Code::Int8 { firsts[lane] } else { firsts[lane] & 15 };
                    let second = if code == Code::Int8 { seconds[lane] } else { seconds[lane] >> 4 };
                    words[lane] = pair(code.level(first) * scale, code.level(second) * scale);
                }
            }
        }
    }
}
