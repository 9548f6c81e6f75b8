//! What the files of the portable kernels have in common.

use burn::prelude::*;
use burn::tensor::activation::sigmoid;

use crate::tree::Blocking;

/// Above this many rows, buckets grow by this step and no longer double.
const STEP: usize = 1024;
/// Far enough below any score, and still a number when it is multiplied by 0.
pub(super) const MASKED: f32 = -1e30;

/// As `select`, whose kernel on a GPU reads past the end of `places` when another dimension is longer.
pub(super) fn pick<B: Backend, const D: usize>(
    from: Tensor<B, D>,
    dim: usize,
    places: Tensor<B, 1, Int>,
) -> Tensor<B, D> {
    let mut shape = from.dims();
    let mut along = [1; D];
    [shape[dim], along[dim]] = [places.dims()[0]; 2];
    from.gather(dim, places.reshape(along).expand(shape))
}

pub(super) fn bucket(rows: usize) -> usize {
    if rows <= STEP { rows.next_power_of_two().max(16) } else { rows.next_multiple_of(STEP) }
}

pub(super) fn blocking() -> Blocking {
    Blocking { max_queries: STEP, max_waste: f64::INFINITY, max_pairs: STEP * 8192 }
}

pub(super) fn rotate<B: Backend>(rows: Tensor<B, 2>, angles: &Tensor<B, 2>, is_backward: bool) -> Tensor<B, 2> {
    let [count, width] = rows.dims();
    let [_, size] = angles.dims();
    let halves = |all: Tensor<B, 3>| [0, size / 2].map(|start| all.clone().narrow(2, start, size / 2));
    let [first, second] = halves(rows.reshape([count, width / size, size]));
    let [cos, sin] = halves(angles.clone().unsqueeze_dim(1));
    let sin = if is_backward { sin.neg() } else { sin };
    let rotated = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
    Tensor::cat(rotated, 2).reshape([count, width])
}

/// Gives the gradients of `gate` and `up`.
pub(super) fn swiglu_backward<B: Backend>(
    gradient: &Tensor<B, 2>,
    gate: Tensor<B, 2>,
    up: Tensor<B, 2>,
) -> [Tensor<B, 2>; 2] {
    let open = sigmoid(gate.clone());
    let passed = gradient.clone() * open.clone();
    [passed.clone() * up * (gate.clone() * (open.neg() + 1.0) + 1.0), passed * gate]
}
