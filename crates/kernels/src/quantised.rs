//! Matrices in 8 or 4 bits.
//!
//! Each row is cut into blocks that have one scale each. A weight is its code's level times that scale, rounded to bf16.
//! So a quantised model is exactly the plain model that has those weights, in either precision and on any device.

use rayon::prelude::*;

use crate::exponential::{dot, larger};
use crate::packed::{half, pair};
use crate::simd::vectorised;

/// The weights that share a scale.
pub const BLOCK: usize = 32;

/// What the bits of a weight mean. Of two codes in one byte, the first is the lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// A signed byte.
    Int8,
    /// Sixteen levels, which lie closer together near 0, where most weights are.
    Curved4,
    /// A float of four bits, whose scale is a power of two.
    Mxfp4,
}

impl Code {
    /// The bytes of a block's codes.
    pub fn block_bytes(self) -> usize {
        if self == Self::Int8 { BLOCK } else { BLOCK / 2 }
    }

    /// It is computed, since looking it up would not vectorise.
    #[inline(always)]
    pub(crate) fn level(self, code: u8) -> f32 {
        match self {
            Self::Int8 => f32::from(code as i8),
            Self::Curved4 => {
                let step = (i32::from(code) - 8) as f32;
                step * (1.0 + step * step / 128.0)
            }
            Self::Mxfp4 => {
                // The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
                let index = i32::from(code & 7);
                let magnitude = index.max(2 * index - 4).max(4 * index - 16) as f32 / 2.0;
                f32::from_bits(magnitude.to_bits() | u32::from(code & 8) << 28)
            }
        }
    }
}

/// A matrix `[outputs, inputs]`, row by row. Each row is filled up to whole blocks.
pub struct Quantised {
    /// What its codes mean.
    pub code: Code,
    /// Its outputs and inputs.
    pub shape: [usize; 2],
    /// The codes of each block.
    pub codes: Vec<u8>,
    /// The scale of each block, as the bits of a bf16.
    pub scales: Vec<u16>,
}

#[inline(always)]
pub(crate) fn widen_scale(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

fn round_scale(scale: f32) -> u16 {
    pair(scale, 0.0).to_bits() as u16
}

impl Quantised {
    /// `fill` writes the codes and the scales of one row.
    pub fn from_rows(shape: [usize; 2], code: Code, fill: impl Fn(usize, &mut [u8], &mut [u16]) + Sync) -> Self {
        let [outputs, inputs] = shape;
        let blocks = inputs.div_ceil(BLOCK);
        let mut codes = vec![0; outputs * blocks * code.block_bytes()];
        let mut scales = vec![0; outputs * blocks];
        let rows = codes.par_chunks_mut(blocks * code.block_bytes()).zip(scales.par_chunks_mut(blocks));
        rows.enumerate().for_each(|(row, (codes, scales))| fill(row, codes, scales));
        Self { code, shape, codes, scales }
    }

    /// Rounds the rows that `read` fills to 8 bits, or else to 4.
    pub fn round(shape: [usize; 2], bits: usize, read: &(dyn Fn(usize, &mut [f32]) + Sync)) -> Self {
        let code = if bits == 8 { Code::Int8 } else { Code::Curved4 };
        Self::from_rows(shape, code, |row, codes, scales| {
            let mut values = vec![0.0; scales.len() * BLOCK];
            read(row, &mut values[..shape[1]]);
            let blocks = values.as_chunks().0.iter().zip(codes.chunks_mut(code.block_bytes()));
            vectorised(
                #[inline(always)]
                || {
                    for ((block, codes), scale) in blocks.zip(scales) {
                        *scale = if bits == 8 { round_to_bytes(block, codes) } else { round_to_curve(block, codes) };
                    }
                },
            );
        })
    }

    /// Fills `values` with the weights of one row.
    pub fn widen_row(&self, row: usize, values: &mut [f32]) {
        let blocks = self.shape[1].div_ceil(BLOCK);
        let codes = &self.codes[row * blocks * self.code.block_bytes()..];
        for (input, value) in values.iter_mut().enumerate() {
            let code = if self.code == Code::Int8 { codes[input] } else { codes[input / 2] >> (input % 2 * 4) & 15 };
            let scale = widen_scale(self.scales[row * blocks + input / BLOCK]);
            *value = half(pair(self.code.level(code) * scale, 0.0), false);
        }
    }
}

/// The value that is furthest from 0. A NaN wins, so that broken weights stay broken.
#[inline(always)]
fn peak(block: &[f32; BLOCK]) -> f32 {
    let largest = block.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    let is_positive = block.iter().fold(false, |is_found, value| is_found | (value.to_bits() == largest));
    if is_positive { f32::from_bits(largest) } else { -f32::from_bits(largest) }
}

#[inline(always)]
fn round_to_bytes(block: &[f32; BLOCK], codes: &mut [u8]) -> u16 {
    let scale = round_scale(peak(block).abs() / 127.0);
    let steps = larger(f32::MIN_POSITIVE, widen_scale(scale)).recip();
    for (code, value) in codes.iter_mut().zip(block) {
        *code = (value * steps).round_ties_even() as i8 as u8;
    }
    scale
}

/// Tries the peak at several places near either end of the curve, and fits the scale to each by least squares.
#[inline(always)]
fn round_to_curve(block: &[f32; BLOCK], codes: &mut [u8]) -> u16 {
    const PEAK_LEVELS: [f32; 4] = [-12.0, -13.2, -11.0, 10.0];
    let peak = peak(block);
    let mut best = [8; BLOCK];
    let mut best_scale = peak;
    let mut most_explained = 0.0;
    for peak_level in PEAK_LEVELS {
        let steps = peak_level / peak;
        let mut tried = [0i32; BLOCK];
        for code in 0..15 {
            let border = Code::Curved4.level(code).midpoint(Code::Curved4.level(code + 1));
            for (tried, value) in tried.iter_mut().zip(block) {
                *tried += i32::from(value * steps > border);
            }
        }
        let mut levels = [0.0; BLOCK];
        for (level, &code) in levels.iter_mut().zip(&tried) {
            *level = Code::Curved4.level(code as u8);
        }
        let overlap = dot(&levels, block);
        let scale = overlap / dot(&levels, &levels);
        if overlap * scale > most_explained {
            best = tried;
            best_scale = scale;
            most_explained = overlap * scale;
        }
    }
    for (byte, [first, second]) in codes.iter_mut().zip(best.as_chunks().0) {
        *byte = (first | second << 4) as u8;
    }
    round_scale(best_scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_levels_of_mxfp4_are_those_of_its_specification() {
        let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        let levels = Vec::from_iter((0..16).map(|code| Code::Mxfp4.level(code)));
        assert_eq!(levels, [magnitudes, magnitudes.map(|magnitude: f32| -magnitude)].concat());
    }

    /// The error of rounding one row, as a share of its norm.
    fn error(row: &[f32], bits: usize) -> f32 {
        let mut rounded = vec![0.0; row.len()];
        Quantised::round([1, row.len()], bits, &|_, into| into.copy_from_slice(row)).widen_row(0, &mut rounded);
        let gaps = Vec::from_iter(row.iter().zip(rounded).map(|(exact, rounded)| exact - rounded));
        (dot(&gaps, &gaps) / dot(row, row)).sqrt()
    }

    #[test]
    fn bell_shaped_weights_lose_little_beside_an_empty_block_and_a_short_one() {
        let uniform = |seed: u32| seed.wrapping_mul(2_654_435_761).wrapping_pow(3) as f32 / u32::MAX as f32 - 0.5;
        let bell = |index: u32| (0..6).map(|term| uniform(6 * index + term)).sum();
        let row = Vec::from_iter((0..4007).map(|index| if index < 32 { 0.0 } else { bell(index) }));
        assert!(error(&row, 8) < 0.006 && error(&row, 4) < 0.08, "{} {}", error(&row, 8), error(&row, 4));
    }

    #[test]
    fn a_broken_weight_stays_broken() {
        for bits in [8, 4] {
            let mut rounded = [0.0; 2];
            Quantised::round([1, 2], bits, &|_, into| into.copy_from_slice(&[1.0, f32::NAN]))
                .widen_row(0, &mut rounded);
            assert!(rounded[1].is_nan());
        }
    }
}
