//! The kernels in burn's own operations. They run on a GPU, and the CPU's kernels are checked against them.
//!
//! None but `draw` reads from the device, so that a pass is queued without waiting, and its steps can be fused.

use std::marker::PhantomData;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, IndexingUpdateOp};
use half::bf16;
use rayon::prelude::*;
use rollbook_kernels::{Block, Heads};

use super::portable_attention::Plan;
use super::{Kernels, Precision, ReadRow, portable_draw};
use crate::draw::{Draw, Drawn};
use crate::head::Distribution;
use crate::tensors::{column, indices, rounded};
use crate::tree::Blocking;

/// Above this many rows, buckets grow by this step and no longer double.
const STEP: usize = 1024;
/// Far enough below any score, and still a number when it is multiplied by 0.
pub(super) const MASKED: f32 = -1e30;

/// The kernels for any burn backend.
#[derive(Clone)]
pub struct Portable<B>(PhantomData<B>);

/// One row for each run of values that is as wide as `weight`.
fn runs<B: Backend>(rows: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
    rows.reshape([-1, weight.dims()[1] as i64])
}

fn inverse_rms<B: Backend>(rows: &Tensor<B, 2>, epsilon: f32) -> Tensor<B, 2> {
    ((rows.clone() * rows.clone()).mean_dim(1) + epsilon).sqrt().recip()
}

impl<B: Backend> Kernels for Portable<B> {
    type Backend = B;
    type Frozen = Tensor<B, 2>;
    type Operand = Tensor<B, 2>;
    type Plan = Plan<B>;

    /// On a GPU, a masked score costs far less than a further launch.
    fn blocking(_: Heads) -> Blocking {
        Blocking { max_queries: STEP, max_waste: f64::INFINITY, max_pairs: STEP * 8192 }
    }

    fn bucket(rows: usize) -> usize {
        if rows <= STEP { rows.next_power_of_two().max(16) } else { rows.next_multiple_of(STEP) }
    }

    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U> {
        items.into_iter().map(compute).collect()
    }

    fn load(
        shape @ [rows, width]: [usize; 2],
        read: ReadRow<'_>,
        precision: Precision,
        device: &B::Device,
    ) -> Self::Frozen {
        let values = (0..rows).into_par_iter().flat_map_iter(|row| {
            let mut values = vec![0.0; width];
            read(row, &mut values);
            values
        });
        let data = match precision {
            Precision::F32 => TensorData::new(values.collect(), shape),
            Precision::Bf16 => TensorData::new(values.map(bf16::from_f32).collect(), shape),
        };
        let format = data.dtype;
        Tensor::from_data(data, (device, format))
    }

    fn freeze(matrix: Tensor<B, 2>, precision: Precision) -> Tensor<B, 2> {
        rounded(matrix, precision)
    }

    fn transposed(matrix: &Tensor<B, 2>) -> Tensor<B, 2> {
        matrix.clone().transpose()
    }

    fn select(matrix: &Tensor<B, 2>, rows: &[usize]) -> Tensor<B, 2> {
        matrix.clone().select(0, indices(rows, &matrix.device())).cast(DType::F32)
    }

    fn operand(rows: &Tensor<B, 2>, precision: Precision) -> Tensor<B, 2> {
        rounded(rows.clone(), precision)
    }

    fn product(onto: Option<Tensor<B, 2>>, terms: &[(&Tensor<B, 2>, &Tensor<B, 2>)]) -> Tensor<B, 2> {
        let term = |index: usize| terms[index].0.clone().matmul(terms[index].1.clone().transpose()).cast(DType::F32);
        let sum = (1..terms.len()).map(term).fold(term(0), Tensor::add);
        onto.into_iter().fold(sum, Tensor::add)
    }

    fn outer(narrow: &Tensor<B, 2>, wide: &Tensor<B, 2>) -> Tensor<B, 2> {
        narrow.clone().cast(wide.dtype()).transpose().matmul(wide.clone()).cast(DType::F32)
    }

    fn normalise(input: &Tensor<B, 2>, weight: &Tensor<B, 2>, epsilon: f32) -> Tensor<B, 2> {
        let rows = runs(input.clone(), weight);
        let scale = inverse_rms(&rows, epsilon);
        (rows * scale * weight.clone()).reshape(input.dims())
    }

    fn normalised_operand(
        input: &Tensor<B, 2>,
        weight: &Tensor<B, 2>,
        epsilon: f32,
        precision: Precision,
    ) -> Tensor<B, 2> {
        rounded(Self::normalise(input, weight, epsilon), precision)
    }

    fn normalise_backward(
        gradient: Tensor<B, 2>,
        input: &Tensor<B, 2>,
        weight: &Tensor<B, 2>,
        epsilon: f32,
        beside: Option<&Tensor<B, 2>>,
    ) -> Tensor<B, 2> {
        let rows = runs(input.clone(), weight);
        let scale = inverse_rms(&rows, epsilon);
        let (unit, gradient) = (rows * scale.clone(), runs(gradient, weight) * weight.clone() * scale);
        let along = (gradient.clone() * unit.clone()).mean_dim(1);
        beside.into_iter().cloned().fold((gradient - unit * along).reshape(input.dims()), Tensor::add)
    }

    fn rotate(rows: Tensor<B, 2>, angles: &Tensor<B, 2>, is_backward: bool) -> Tensor<B, 2> {
        let ([count, width], [_, size]) = (rows.dims(), angles.dims());
        let halves = |all: Tensor<B, 3>| [0, size / 2].map(|start| all.clone().narrow(2, start, size / 2));
        let [first, second] = halves(rows.reshape([count, width / size, size]));
        let [cos, sin] = halves(angles.clone().unsqueeze_dim(1));
        let sin = if is_backward { sin.neg() } else { sin };
        let rotated = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
        Tensor::cat(rotated, 2).reshape([count, width])
    }

    fn swiglu([gate, up]: &[Tensor<B, 2>; 2], precision: Precision) -> Tensor<B, 2> {
        rounded(gate.clone() * sigmoid(gate.clone()) * up.clone(), precision)
    }

    fn swiglu_backward(
        gradient: &Tensor<B, 2>,
        [gate, up]: [Tensor<B, 2>; 2],
        precision: Precision,
    ) -> [Tensor<B, 2>; 2] {
        let open = sigmoid(gate.clone());
        let passed = gradient.clone() * open.clone();
        [passed.clone() * up * (gate.clone() * (open.neg() + 1.0) + 1.0), passed * gate]
            .map(|rows| rounded(rows, precision))
    }

    fn cache_precision(precision: Precision) -> Precision {
        precision
    }

    fn write_rows(table: Tensor<B, 2>, start: usize, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let [count, width] = rows.dims();
        table.slice_assign([start..start + count, 0..width], rows)
    }

    fn plan(blocks: Vec<Block>, rows: usize, heads: Heads, device: &B::Device) -> Plan<B> {
        Plan::new(blocks, rows, heads, device)
    }

    fn attend(plan: &Plan<B>, inputs: &[Tensor<B, 2>; 3]) -> [Tensor<B, 2>; 2] {
        plan.forward(inputs)
    }

    fn attend_backward(
        plan: &Plan<B>,
        gradient: &Tensor<B, 2>,
        inputs: &[Tensor<B, 2>; 3],
        attended: &[Tensor<B, 2>; 2],
    ) -> [Tensor<B, 2>; 3] {
        plan.backward(gradient, inputs, attended)
    }

    fn score(mut logits: Tensor<B, 2>, distributions: &[Distribution<'_>]) -> [Tensor<B, 2>; 3] {
        let ([rows, vocabulary], device) = (logits.dims(), logits.device());
        let of_rows = || (0..rows).map(|row| &distributions[row.min(distributions.len() - 1)]);
        if distributions.iter().any(|own| own.kept_ids.is_some()) {
            let mut mask = vec![0.0; rows * vocabulary];
            for (row, kept) in
                mask.chunks_mut(vocabulary).zip(of_rows()).filter_map(|(row, own)| Some((row, own.kept_ids?)))
            {
                row.fill(MASKED);
                kept.iter().for_each(|&id| row[id as usize] = 0.0);
            }
            logits = logits + Tensor::from_data(TensorData::new(mask, [rows, vocabulary]), &device);
        }
        let exponents = (logits.clone() - logits.max_dim(1)) / column(of_rows().map(|own| own.temperature), &device);
        let logprobs = exponents.clone() - exponents.exp().sum_dim(1).log();
        let probabilities = logprobs.clone().exp();
        let entropies = (probabilities.clone() * logprobs.clone()).sum_dim(1).neg();

        let cells =
            distributions.iter().zip(0..).flat_map(|(own, row)| own.tokens.iter().map(move |id| row * vocabulary + id));
        let picked = logprobs.reshape([rows * vocabulary, 1]).select(0, indices(&Vec::from_iter(cells), &device));
        let firsts = indices(&Vec::from_iter(of_rows().map(|own| own.tokens[0])), &device).unsqueeze_dim(1);
        let residuals = probabilities.scatter(1, firsts, Tensor::full([rows, 1], -1.0, &device), IndexingUpdateOp::Add);
        [picked, entropies.narrow(0, 0, distributions.len()), residuals]
    }

    fn draw(logits: Tensor<B, 2>, draws: &[Draw]) -> Vec<Result<Drawn>> {
        portable_draw::draw(logits, draws)
    }
}
