//! The kernels that work on each row alone: norm, rotation and SwiGLU, forwards and backwards, and moving rows.

use rayon::prelude::*;

use crate::exponential::{dot, exp};
use crate::packed::{words_in, write_row};
use crate::simd::{scratch, vectorised};

/// Up to this many floats, one core is as fast as several.
const PART: usize = 1 << 15;

/// The parts are equal, so that of two, neither core waits for the other.
fn rows_in_part(rows: usize, width: usize) -> usize {
    rows.div_ceil((rows * width).div_ceil(PART).max(1)).max(1)
}

/// Calls `work` with the index and the values of each row. Mark it `#[inline(always)]`, to have it vectorised.
pub(crate) fn in_parts(values: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let rows = rows_in_part(values.len() / width, width);
    values.par_chunks_mut(rows * width).with_max_len(1).enumerate().for_each(|(part, values)| {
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

/// `N` matrices of words, whose rows `fill` writes as values. They are rounded while they are in the nearest cache.
pub(crate) fn rows_of_words<const N: usize>(
    [rows, width]: [usize; 2],
    is_bf16: bool,
    fill: impl Fn(usize, usize, &mut [f32]) + Sync,
) -> [Vec<f32>; N] {
    let words = words_in(width, is_bf16);
    let part_rows = rows_in_part(rows, width);
    let mut matrices = [(); N].map(|()| scratch(rows * words));
    let mut parts = matrices.each_mut().map(|matrix| matrix.chunks_mut(part_rows * words));
    let parts = (0..rows)
        .step_by(part_rows)
        .map(|first| (first, parts.each_mut().map(|parts| parts.next().unwrap_or_default())));
    Vec::from_iter(parts).into_par_iter().with_max_len(1).for_each(|(first, parts)| {
        let mut buffer = scratch(width);
        vectorised(
            #[inline(always)]
            || {
                for (matrix, part) in parts.into_iter().enumerate() {
                    for (row, words) in part.chunks_mut(words).enumerate() {
                        write_row(
                            words,
                            &mut buffer,
                            is_bf16,
                            #[inline(always)]
                            |values| fill(matrix, first + row, values),
                        );
                    }
                }
            },
        );
    });
    matrices
}

#[inline(always)]
fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (dot(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

/// RMS normalisation of each run of `weight.len()` values, as rows of words.
pub fn normalise(input: &[f32], weight: &[f32], epsilon: f32, is_bf16: bool) -> Vec<f32> {
    let width = weight.len();
    let [output] = rows_of_words(
        [input.len() / width, width],
        is_bf16,
        #[inline(always)]
        |_, row, output| {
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
    let half = head_size / 2;
    let direction = if is_backward { -1.0 } else { 1.0 };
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
pub(crate) fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x >= 0.0 { 1.0 } else { small }) / (1.0 + small)
}

/// `silu(gate) · up`, as rows of words.
pub fn swiglu([gate, up]: [&[f32]; 2], width: usize, is_bf16: bool) -> Vec<f32> {
    let [output] = rows_of_words(
        [gate.len() / width, width],
        is_bf16,
        #[inline(always)]
        |_, row, output| {
            for (output, (&gate, up)) in output.iter_mut().zip(gate[row * width..].iter().zip(&up[row * width..])) {
                *output = gate * sigmoid(gate) * up;
            }
        },
    );
    output
}

/// The gradients of `gate` and `up`, as rows of words.
pub fn swiglu_backward(gradient: &[f32], [gate, up]: [&[f32]; 2], width: usize, is_bf16: bool) -> [Vec<f32>; 2] {
    rows_of_words(
        [gate.len() / width, width],
        is_bf16,
        #[inline(always)]
        |matrix, row, output| {
            let inputs = gate[row * width..].iter().zip(&up[row * width..]).zip(&gradient[row * width..]);
            for (output, ((&gate, up), gradient)) in output.iter_mut().zip(inputs) {
                let open = sigmoid(gate);
                *output = gradient * open * if matrix == 0 { up * (1.0 + gate * (1.0 - open)) } else { gate };
            }
        },
    )
}

/// The rows at `places`, one after another.
pub fn gather(table: &[f32], width: usize, places: &[usize]) -> Vec<f32> {
    let mut rows = scratch(places.len() * width);
    in_parts(&mut rows, width, |row, values| values.copy_from_slice(&table[places[row] * width..][..width]));
    rows
}

/// Adds each of `rows`, times its weight, to its place in `table`, in their order.
pub fn add_rows(table: &mut [f32], places: &[usize], rows: &[f32], weights: &[f32]) {
    let width = rows.len() / places.len();
    vectorised(
        #[inline(always)]
        || {
            for ((place, row), weight) in places.iter().zip(rows.chunks(width)).zip(weights) {
                for (sum, value) in table[place * width..].iter_mut().zip(row) {
                    *sum += value * weight;
                }
            }
        },
    );
}
