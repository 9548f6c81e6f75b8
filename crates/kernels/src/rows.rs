//! The kernels that work on each row alone: norm, rotation and SwiGLU, forwards and backwards.

use rayon::prelude::*;

use crate::exponential::{dot, exp};
use crate::simd::vectorised;

/// The floats that are worth handing to another core.
const PART: usize = 1 << 15;

/// Clearing a large buffer is a good share of the work of filling it, so the cores share that too.
pub fn zeros(count: usize) -> Vec<f32> {
    rayon::iter::repeat_n(0.0, count).with_min_len(PART).collect()
}

/// Calls `work` with the index and the values of each row. Mark it `#[inline(always)]`, to have it vectorised.
pub(crate) fn in_parts(values: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let rows = PART.div_ceil(width);
    values.par_chunks_mut(rows * width).enumerate().for_each(|(part, values)| {
        vectorised(
            #[inline(always)]
            || {
                for (row, values) in values.chunks_mut(width).enumerate() {
                    work(part * rows + row, values);
                }
            },
        );
    });
}

#[inline(always)]
fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (dot(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

/// RMS normalisation of each run of `weight.len()` values.
pub fn normalise(input: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    let (mut output, width) = (zeros(input.len()), weight.len());
    in_parts(
        &mut output,
        width,
        #[inline(always)]
        |row, output| {
            let input = &input[row * width..][..width];
            let scale = inverse_rms(input, epsilon);
            for (output, (input, weight)) in output.iter_mut().zip(input.iter().zip(weight)) {
                *output = input * scale * weight;
            }
        },
    );
    output
}

/// Turns `gradient` from that of the output into that of the input, and adds `beside` to it.
pub fn normalise_backward(gradient: &mut [f32], input: &[f32], weight: &[f32], epsilon: f32, beside: Option<&[f32]>) {
    let width = weight.len();
    in_parts(
        gradient,
        width,
        #[inline(always)]
        |row, gradient| {
            let input = &input[row * width..][..width];
            let scale = inverse_rms(input, epsilon);
            for (gradient, weight) in gradient.iter_mut().zip(weight) {
                *gradient *= weight * scale;
            }
            let along = dot(gradient, input) * scale * scale / width as f32;
            for (gradient, input) in gradient.iter_mut().zip(input) {
                *gradient -= along * input;
            }
            for (gradient, beside) in gradient.iter_mut().zip(beside.map_or(&[][..], |beside| &beside[row * width..])) {
                *gradient += beside;
            }
        },
    );
}

/// Rotates each head of each row. A row of `angles` has half a head of cosines, and then their sines.
pub fn rotate(values: &mut [f32], width: usize, angles: &[f32], head_size: usize, is_backward: bool) {
    let (half, direction) = (head_size / 2, if is_backward { -1.0 } else { 1.0 });
    in_parts(
        values,
        width,
        #[inline(always)]
        |row, values| {
            let (cos, sin) = angles[row * head_size..][..head_size].split_at(half);
            for head in values.chunks_mut(head_size) {
                let (first, second) = head.split_at_mut(half);
                for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                    let sin = direction * sin;
                    (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
                }
            }
        },
    );
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x >= 0.0 { 1.0 } else { small }) / (1.0 + small)
}

/// `silu(gate) · up`.
pub fn swiglu(gate: &[f32], up: &[f32]) -> Vec<f32> {
    let mut output = zeros(gate.len());
    in_parts(
        &mut output,
        PART,
        #[inline(always)]
        |part, output| {
            for (output, (&gate, up)) in output.iter_mut().zip(gate[part * PART..].iter().zip(&up[part * PART..])) {
                *output = gate * sigmoid(gate) * up;
            }
        },
    );
    output
}

/// Replaces `gate` and `up` with their gradients.
pub fn swiglu_backward(gate: &mut [f32], up: &mut [f32], gradient: &[f32]) {
    let parts = gate.par_chunks_mut(PART).zip(up.par_chunks_mut(PART)).zip(gradient.par_chunks(PART));
    parts.for_each(|((gate, up), gradient)| {
        vectorised(
            #[inline(always)]
            || {
                for ((gate, up), gradient) in gate.iter_mut().zip(up).zip(gradient) {
                    let open = sigmoid(*gate);
                    (*gate, *up) = (gradient * *up * open * (1.0 + *gate * (1.0 - open)), gradient * *gate * open);
                }
            },
        );
    });
}
