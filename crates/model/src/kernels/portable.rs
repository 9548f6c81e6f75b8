//! The kernels in burn's own operations, which the other sets are checked against.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, IndexingUpdateOp};
use rollbook_kernels::Heads;

use super::portable_attention::Plan;
use super::separate::{self, Separate};
use super::{Kernels, Precision, ReadRow, Scores, Shaping, portable_draw};
use crate::draw::{Draw, Drawn, draw_anywhere};
use crate::head::{Distribution, Slopes};
use crate::tensors::{column, indices, read_rows, rounded};
use crate::tree::{Blocking, PrefixTree};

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

/// As `select`, whose kernel on a GPU reads past the end of `places` when another dimension is longer.
pub(super) fn pick<B: Backend, const D: usize>(
    from: Tensor<B, D>,
    dim: usize,
    places: Tensor<B, 1, Int>,
) -> Tensor<B, D> {
    let (mut shape, mut along) = (from.dims(), [1; D]);
    [shape[dim], along[dim]] = [places.dims()[0]; 2];
    from.gather(dim, places.reshape(along).expand(shape))
}

fn inverse_rms<B: Backend>(rows: &Tensor<B, 2>, epsilon: f32) -> Tensor<B, 2> {
    ((rows.clone() * rows.clone()).mean_dim(1) + epsilon).sqrt().recip()
}

impl<B: Backend> Kernels for Portable<B> {
    type Backend = B;
    type Frozen = Tensor<B, 2>;
    type Operand = Tensor<B, 2>;
    type Plan = Plan<B>;

    fn attention_bytes(heads: Heads, rows: usize) -> usize {
        separate::attention_bytes::<Self>(heads, rows)
    }

    fn bucket(rows: usize) -> usize {
        if rows <= STEP { rows.next_power_of_two().max(16) } else { rows.next_multiple_of(STEP) }
    }

    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U> {
        items.into_iter().map(compute).collect()
    }

    fn load(shape: [usize; 2], read: ReadRow<'_>, precision: Precision, device: &B::Device) -> Self::Frozen {
        let data = read_rows(shape, shape[1], read, precision);
        let format = data.dtype;
        Tensor::from_data(data, (device, format))
    }

    fn transposed(matrix: &Tensor<B, 2>) -> Tensor<B, 2> {
        matrix.clone().transpose()
    }

    fn select(matrix: &Tensor<B, 2>, rows: &[usize]) -> Tensor<B, 2> {
        Self::gather(matrix, rows).cast(DType::F32)
    }

    fn gather(matrix: &Tensor<B, 2>, rows: &[usize]) -> Tensor<B, 2> {
        pick(matrix.clone(), 0, indices(rows, &matrix.device()))
    }

    fn operand(rows: &Tensor<B, 2>, precision: Precision) -> Tensor<B, 2> {
        rounded(rows.clone(), precision)
    }

    fn product(onto: Option<Tensor<B, 2>>, terms: &[(&Tensor<B, 2>, &Tensor<B, 2>)]) -> Tensor<B, 2> {
        let term = |index: usize| terms[index].0.clone().matmul(terms[index].1.clone().transpose()).cast(DType::F32);
        let sum = (1..terms.len()).map(term).fold(term(0), Tensor::add);
        onto.into_iter().fold(sum, Tensor::add)
    }

    fn outer(onto: Option<Tensor<B, 2>>, narrow: &Tensor<B, 2>, wide: &Tensor<B, 2>) -> Tensor<B, 2> {
        let product = narrow.clone().cast(wide.dtype()).transpose().matmul(wide.clone()).cast(DType::F32);
        onto.into_iter().fold(product, Tensor::add)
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

    fn shape_heads(
        projected: Vec<Tensor<B, 2>>,
        shaping: &Shaping<'_, Self>,
    ) -> ([Tensor<B, 2>; 3], Vec<Tensor<B, 2>>) {
        separate::shape_heads(projected, shaping)
    }

    fn shape_heads_backward(
        gradients: [Tensor<B, 2>; 3],
        kept: &[Tensor<B, 2>],
        shaping: &Shaping<'_, Self>,
    ) -> Vec<Tensor<B, 2>> {
        separate::shape_heads_backward(gradients, kept, shaping)
    }

    fn swiglu(gate_and_up: &[Tensor<B, 2>], precision: Precision) -> Tensor<B, 2> {
        let (gate, up) = (&gate_and_up[0], &gate_and_up[1]);
        rounded(gate.clone() * sigmoid(gate.clone()) * up.clone(), precision)
    }

    fn swiglu_backward(
        gradient: &Tensor<B, 2>,
        gate_and_up: &[Tensor<B, 2>],
        precision: Precision,
    ) -> Vec<Tensor<B, 2>> {
        let (gate, up) = (gate_and_up[0].clone(), gate_and_up[1].clone());
        let open = sigmoid(gate.clone());
        let passed = gradient.clone() * open.clone();
        [passed.clone() * up * (gate.clone() * (open.neg() + 1.0) + 1.0), passed * gate]
            .map(|rows| rounded(rows, precision))
            .into()
    }

    fn cache_precision(precision: Precision) -> Precision {
        precision
    }

    fn write_rows(table: Tensor<B, 2>, start: usize, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let [count, width] = rows.dims();
        table.slice_assign([start..start + count, 0..width], rows)
    }

    fn plan(tree: &PrefixTree, nodes: Range<usize>, heads: Heads, device: &B::Device) -> Plan<B> {
        let rows = Self::bucket(nodes.len());
        Plan::new(tree.blocks(nodes, Self::blocking(heads)), rows, heads, device)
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

    fn score(
        logits: Tensor<B, 2>,
        distributions: &[Distribution<'_>],
        slopes: Slopes,
        precision: Precision,
    ) -> Scores<Self> {
        separate::score(logits, distributions, slopes, precision)
    }

    fn draw(logits: Tensor<B, 2>, draws: &[Draw]) -> Vec<Result<Drawn>> {
        draw_anywhere::<Self>(logits, draws, |logits| portable_draw::pairs(logits, draws))
    }
}

impl<B: Backend> Separate for Portable<B> {
    /// On a GPU, a masked score costs far less than a further launch.
    fn blocking(_: Heads) -> Blocking {
        Blocking { max_queries: STEP, max_waste: f64::INFINITY, max_pairs: STEP * 8192 }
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

    fn softmax(mut logits: Tensor<B, 2>, distributions: &[Distribution<'_>]) -> [Tensor<B, 2>; 3] {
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
}
