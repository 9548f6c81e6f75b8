//! An expert's activation, and attention's sinks. A block takes a row.

use burn::tensor::DType;
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;
use half::bf16;
use rollbook_kernels::internal::Activation;

use crate::buffer::{Buffer, grid, threads};
use crate::reduce::{Reduction, WARP, across_block, thread};
use crate::rows::{THREADS, row, sigmoid};

/// A row of `gate_and_up` has `width` gates and then as many ups. The rest is as in [`Activation`].
#[derive(CubeLaunch, CubeType)]
pub struct Inputs {
    gate_and_up: Array<f32>,
    weights: Array<f32>,
    width: usize,
    sharpness: f32,
    limit: f32,
    shift: f32,
}

fn inputs(gate_and_up: &Buffer, weights: &Buffer, activation: Activation) -> InputsLaunch<CudaRuntime> {
    let Activation { sharpness, limit, shift } = activation;
    InputsLaunch::new(gate_and_up.array(), weights.array(), gate_and_up.width() / 2, sharpness, limit, shift)
}

#[cube]
fn raw(inputs: &Inputs, column: usize) -> (f32, f32) {
    (inputs.gate_and_up[2 * row() * inputs.width + column], inputs.gate_and_up[(2 * row() + 1) * inputs.width + column])
}

/// A NaN stays one, which `min` would not see to.
#[cube]
fn clamped(inputs: &Inputs, column: usize) -> (f32, f32) {
    let (gate, up) = raw(inputs, column);
    let limit = inputs.limit;
    (select(gate > limit, limit, gate), select(up > limit, limit, select(up < -limit, -limit, up)) + inputs.shift)
}

#[cube(launch_unchecked)]
fn activation_forward(inputs: &Inputs, output: &mut Array<bf16>, pitch: usize) {
    for column in range_stepped(thread(), inputs.width, THREADS) {
        let (gate, up) = clamped(inputs, column);
        output[row() * pitch + column] =
            bf16::cast_from(gate * sigmoid(inputs.sharpness * gate) * up * inputs.weights[row()]);
    }
}

pub(crate) fn activate(gate_and_up: &Buffer, weights: &[f32], activation: Activation) -> Buffer {
    let weights = Buffer::floats(weights.iter().copied(), gate_and_up.device());
    let output = gate_and_up.blank([gate_and_up.rows(), gate_and_up.width() / 2], DType::BF16);
    let inputs = inputs(gate_and_up, &weights, activation);
    unsafe {
        activation_forward::launch_unchecked(
            output.client(),
            grid([output.rows()]),
            threads(THREADS),
            inputs,
            output.array(),
            output.width(),
        );
    }
    output
}

#[cube(launch_unchecked)]
fn activation_gradients(
    inputs: &Inputs,
    gradient: &Array<f32>,
    output: &mut Array<bf16>,
    d_weights: &mut Array<f32>,
    pitch: usize,
) {
    let mut overlap = 0.0f32;
    for column in range_stepped(thread(), inputs.width, THREADS) {
        let (raw_gate, raw_up) = raw(inputs, column);
        let (gate, up) = clamped(inputs, column);
        let open = sigmoid(inputs.sharpness * gate);
        let unweighted = gradient[row() * inputs.width + column] * open;
        let passed = unweighted * inputs.weights[row()];
        let d_gate = passed * up * (inputs.sharpness * gate * (1.0 - open) + 1.0);
        overlap += unweighted * gate * up;
        output[row() * pitch + column] = bf16::cast_from(select(raw_gate > inputs.limit, 0.0, d_gate));
        output[row() * pitch + inputs.width + column] =
            bf16::cast_from(select(f32::abs(raw_up) > inputs.limit, 0.0, passed * gate));
    }
    let d_weight = across_block(overlap, THREADS / WARP, Reduction::Sum);
    if thread() == 0 {
        d_weights[row()] = d_weight;
    }
}

/// The gradients of `gate_and_up` and of the weights.
pub(crate) fn activate_backward(
    gradient: &Buffer,
    gate_and_up: &Buffer,
    weights: &[f32],
    activation: Activation,
) -> [Buffer; 2] {
    let weights = Buffer::floats(weights.iter().copied(), gradient.device());
    let output = gradient.blank(gate_and_up.shape(), DType::BF16);
    let d_weights = gradient.blank([gradient.rows(), 1], DType::F32);
    unsafe {
        activation_gradients::launch_unchecked(
            output.client(),
            grid([output.rows()]),
            threads(THREADS),
            inputs(gate_and_up, &weights, activation),
            gradient.array(),
            output.array(),
            d_weights.array(),
            output.width(),
        );
    }
    [output, d_weights]
}

#[cube(launch_unchecked)]
fn attention_sinks(
    sinks: &Array<f32>,
    log_totals: &Array<f32>,
    output: &mut Array<bf16>,
    new_log_totals: &mut Array<f32>,
    heads: usize,
    size: usize,
    pitch: usize,
) {
    for column in range_stepped(thread(), heads * size, THREADS) {
        let head = column / size;
        let log_total = log_totals[row() * heads + head];
        let margin = log_total - sinks[head];
        output[row() * pitch + column] =
            bf16::cast_from(f32::cast_from(output[row() * pitch + column]) * sigmoid(margin));
        if column % size == 0 {
            new_log_totals[row() * heads + head] =
                max(log_total, sinks[head]) + f32::ln(1.0 + f32::exp(-f32::abs(margin)));
        }
    }
}

/// Scales attention's output in place, and gives the logs of the totals that count the sinks.
pub(crate) fn add_sinks(output: &Buffer, log_totals: &Buffer, sinks: &Buffer, head_size: usize) -> Buffer {
    let new_log_totals = log_totals.blank(log_totals.shape(), DType::F32);
    unsafe {
        attention_sinks::launch_unchecked(
            output.client(),
            grid([output.rows()]),
            threads(THREADS),
            sinks.array(),
            log_totals.array(),
            output.array(),
            new_log_totals.array(),
            log_totals.width(),
            head_size,
            output.width(),
        );
    }
    new_log_totals
}
