//! RMS normalisation of whole rows. A block takes a row.

use burn::tensor::DType;
use cubecl::prelude::*;
use half::bf16;

use crate::buffer::{Buffer, grid, threads};
use crate::reduce::{Reduction, WARP, across_block, thread};
use crate::rows::{THREADS, row};

const WARPS: usize = THREADS / WARP;

#[cube]
pub fn inverse_rms(squares: f32, width: usize, epsilon: f32) -> f32 {
    f32::inverse_sqrt(squares / width as f32 + epsilon)
}

#[cube(launch_unchecked)]
fn norm_forward<O: Float>(
    input: &Array<f32>,
    weight: &Array<f32>,
    output: &mut Array<O>,
    width: usize,
    pitch: usize,
    epsilon: f32,
) {
    let start = row() * width;
    let mut squares = 0.0f32;
    for column in range_stepped(thread(), width, THREADS) {
        squares += input[start + column] * input[start + column];
    }
    let scale = inverse_rms(across_block(squares, WARPS, Reduction::Sum), width, epsilon);
    for column in range_stepped(thread(), width, THREADS) {
        output[row() * pitch + column] = O::cast_from(input[start + column] * scale * weight[column]);
    }
}

pub(crate) fn forward(input: &Buffer, weight: &Buffer, epsilon: f32, format: DType) -> Buffer {
    let output = input.blank(input.shape(), format);
    let launch = match format {
        DType::F32 => norm_forward::launch_unchecked::<f32, _>,
        _ => norm_forward::launch_unchecked::<bf16, _>,
    };
    unsafe {
        launch(
            input.client(),
            grid([input.rows()]),
            threads(THREADS),
            input.array(),
            weight.array(),
            output.array(),
            input.width(),
            output.width(),
            epsilon,
        );
    }
    output
}

#[cube(launch_unchecked)]
fn norm_gradient(
    gradient: &Array<f32>,
    input: &Array<f32>,
    weight: &Array<f32>,
    beside: &Array<f32>,
    output: &mut Array<f32>,
    width: usize,
    epsilon: f32,
    has_beside: u32,
) {
    let start = row() * width;
    let mut squares = 0.0f32;
    let mut overlap = 0.0f32;
    for column in range_stepped(thread(), width, THREADS) {
        let value = input[start + column];
        squares += value * value;
        overlap += value * gradient[start + column] * weight[column];
    }
    let scale = inverse_rms(across_block(squares, WARPS, Reduction::Sum), width, epsilon);
    let along = across_block(overlap, WARPS, Reduction::Sum) * scale * scale / width as f32;
    for column in range_stepped(thread(), width, THREADS) {
        let mut result = (gradient[start + column] * weight[column] - input[start + column] * along) * scale;
        if has_beside != 0 {
            result += beside[start + column];
        }
        output[start + column] = result;
    }
}

pub(crate) fn backward(
    gradient: &Buffer,
    input: &Buffer,
    weight: &Buffer,
    epsilon: f32,
    beside: Option<&Buffer>,
) -> Buffer {
    let output = input.blank(input.shape(), DType::F32);
    unsafe {
        norm_gradient::launch_unchecked(
            input.client(),
            grid([input.rows()]),
            threads(THREADS),
            gradient.array(),
            input.array(),
            weight.array(),
            beside.unwrap_or(input).array(),
            output.array(),
            input.width(),
            epsilon,
            beside.is_some().into(),
        );
    }
    output
}
