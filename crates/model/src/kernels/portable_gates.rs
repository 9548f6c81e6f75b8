//! The kernels that scale values by a sigmoid, in burn's own operations.

use burn::prelude::*;
use burn::tensor::activation::sigmoid;
use rollbook_kernels::internal::Activation;

use crate::tensors::column;

type Rows<B> = Tensor<B, 2>;

pub(super) fn gate<B: Backend>(gates: &Rows<B>, values: &Rows<B>) -> Rows<B> {
    sigmoid(gates.clone()) * values.clone()
}

pub(super) fn gate_backward<B: Backend>(gradient: &Rows<B>, gates: &Rows<B>, values: &Rows<B>) -> [Rows<B>; 2] {
    let open = sigmoid(gates.clone());
    let d_values = gradient.clone() * open.clone();
    [d_values.clone() * values.clone() * (open.neg() + 1.0), d_values]
}

pub(super) fn add_sinks<B: Backend>([output, log_totals]: [Rows<B>; 2], sinks: &Rows<B>) -> [Rows<B>; 2] {
    let [rows, heads] = log_totals.dims();
    let margins = log_totals.clone() - sinks.clone();
    let by_head = output.clone().reshape([rows as i64, heads as i64, -1]);
    let scaled = (by_head * sigmoid(margins.clone()).unsqueeze_dim(2)).reshape(output.dims());
    [scaled, log_totals + margins.clone().neg().clamp_min(0.0) + margins.abs().neg().exp().log1p()]
}

/// An expert's gates and ups, before and after they are clamped.
struct Clamped<B: Backend> {
    raw_gates: Rows<B>,
    raw_ups: Rows<B>,
    gates: Rows<B>,
    /// They are shifted too.
    ups: Rows<B>,
    open: Rows<B>,
}

impl<B: Backend> Clamped<B> {
    fn new(gate_and_up: &Rows<B>, Activation { sharpness, limit, shift }: Activation) -> Self {
        let width = gate_and_up.dims()[1] / 2;
        let [raw_gates, raw_ups] = [0, width].map(|start| gate_and_up.clone().narrow(1, start, width));
        let gates = raw_gates.clone().clamp_max(limit);
        let ups = raw_ups.clone().clamp(-limit, limit) + shift;
        Self { open: sigmoid(gates.clone() * sharpness), raw_gates, raw_ups, gates, ups }
    }
}

pub(super) fn activate<B: Backend>(gate_and_up: &Rows<B>, weights: &[f32], activation: Activation) -> Rows<B> {
    let Clamped { gates, ups, open, .. } = Clamped::new(gate_and_up, activation);
    gates * open * ups * column(weights.iter().copied(), &gate_and_up.device())
}

/// The gradients of `gate_and_up` and of the weights.
pub(super) fn activate_backward<B: Backend>(
    gradient: &Rows<B>,
    gate_and_up: &Rows<B>,
    weights: &[f32],
    activation: Activation,
) -> [Rows<B>; 2] {
    let Clamped { raw_gates, raw_ups, gates, ups, open } = Clamped::new(gate_and_up, activation);
    let d_weights = (gradient.clone() * gates.clone() * open.clone() * ups.clone()).sum_dim(1);
    let passed = gradient.clone() * open.clone() * column(weights.iter().copied(), &gradient.device());
    let d_gates = passed.clone() * ups * (gates.clone() * (open.neg() + 1.0) * activation.sharpness + 1.0);
    let d_gates = d_gates.mask_fill(raw_gates.greater_elem(activation.limit), 0.0);
    let d_ups = (passed * gates).mask_fill(raw_ups.abs().greater_elem(activation.limit), 0.0);
    [Tensor::cat(vec![d_gates, d_ups], 1), d_weights]
}
