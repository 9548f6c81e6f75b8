//! Draws tokens on the device, so that two numbers come back for each, and not a row of logits.

use burn::prelude::*;

use super::portable_ops::pick;
use super::{Portable, padded};
use crate::draw::Draw;
use crate::tensors::{column, indices};

/// burn's running sum on a GPU is quadratic, so a run of tokens is drawn first, and then one of those.
const RUN: usize = 256;

/// A row of token and log-probability for each draw.
pub(super) fn pairs<B: Backend>(logits: Tensor<B, 2>, draws: &[Draw]) -> Tensor<B, 2> {
    let [_, vocabulary] = logits.dims();
    let device = logits.device();
    let draws: Vec<_> = padded::<Portable<B>>(0..draws.len()).into_iter().map(|index| &draws[index]).collect();
    let count = draws.len();
    let runs = vocabulary.div_ceil(RUN);
    let logits = pick(logits, 0, indices(&Vec::from_iter(draws.iter().map(|draw| draw.row)), &device));
    let temperatures = column(draws.iter().map(|draw| draw.temperature()), &device);
    let odds = ((logits.clone() - logits.clone().max_dim(1)) / temperatures).exp();
    let odds = Tensor::zeros([count, runs * RUN], &device).slice_assign([0..count, 0..vocabulary], odds);

    let of_runs = odds.clone().reshape([count, runs, RUN]).sum_dim(2).reshape([count, runs]);
    let total = of_runs.clone().sum_dim(1);
    let (run, rest) = reach(of_runs, column(draws.iter().map(|draw| draw.uniform as f32), &device) * total.clone());
    let starts = run * RUN as i32;
    let in_run = starts.clone() + Tensor::<B, 1, Int>::arange(0..RUN as i64, &device).unsqueeze();
    let tokens = starts + reach(odds.clone().gather(1, in_run), rest).0;

    let is_greedy = column::<B>(draws.iter().map(|draw| draw.sampling.temperature as f32), &device).equal_elem(0.0);
    // Broken logits must give an error, and no index out of bounds.
    let tokens = tokens.mask_where(is_greedy, logits.argmax(1)).clamp(0, vocabulary as i32 - 1);
    Tensor::cat(vec![tokens.clone().float(), (odds.gather(1, tokens) / total).log()], 1)
}

/// The last index with any odds that starts at or before `goal`, and how far into it the goal is.
fn reach<B: Backend>(odds: Tensor<B, 2>, goal: Tensor<B, 2>) -> (Tensor<B, 2, Int>, Tensor<B, 2>) {
    let [rows, width] = odds.dims();
    let device = odds.device();
    let starts =
        Tensor::zeros([rows, width + 1], &device).slice_assign([0..rows, 1..width + 1], odds.clone().cumsum(1));
    let rest = goal - starts.narrow(1, 0, width);
    let is_reached = rest.clone().greater_equal_elem(0.0).bool_and(odds.greater_elem(0.0));
    let index = (is_reached.int() * Tensor::<B, 1, Int>::arange(0..width as i64, &device).unsqueeze()).max_dim(1);
    (index.clone(), rest.gather(1, index))
}
