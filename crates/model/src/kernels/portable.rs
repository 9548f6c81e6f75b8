//! The kernels in burn's own operations, which the other sets are checked against.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, IndexingUpdateOp};
use rollbook_kernels::internal::{Activation, DeltaHeads, DeltaInputs, DeltaStates, Quantised};
use rollbook_kernels::{Block, Heads};

use super::portable_attention::Plan;
use super::portable_ops::{self, MASKED, pick};
use super::separate::{self};
use super::{Cpu, Delta, Kernels, Native, Scores, Separate, Shaping, portable_draw, portable_gates};
use crate::distribution::{Distribution, RequiresGrad};
use crate::draw::{Draw, Drawn};
use crate::kernels::draw_anywhere;
use crate::precision::Precision;
use crate::tensors::{ReadRow, column, indices, read_rows, rounded};
use crate::tree::PrefixTree;

/// The kernels for any burn backend. The delta rule would take dozens of operations for each token, so it runs on the host.
#[derive(Clone)]
pub struct Portable<B>(PhantomData<B>);

/// One row for each run of values that is as wide as `weight`.
fn runs<B: Backend>(rows: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
    rows.reshape([-1, weight.dims()[1] as i64])
}

fn inverse_rms<B: Backend>(rows: &Tensor<B, 2>, epsilon: f32) -> Tensor<B, 2> {
    ((rows.clone() * rows.clone()).mean_dim(1) + epsilon).sqrt().recip()
}

/// Plans attention in burn's own operations, with no padding after the nodes.
pub fn plan_unpadded<B: Backend>(
    tree: &PrefixTree,
    nodes: Range<usize>,
    heads: Heads,
    window: Option<usize>,
    device: &B::Device,
) -> Plan<B> {
    Portable::<B>::plan_blocks(tree.blocks(nodes.clone(), window, portable_ops::blocking()), nodes.len(), heads, device)
}

fn moved<From: Backend, To: Backend>(rows: &Tensor<From, 2>, device: &To::Device) -> Tensor<To, 2> {
    Tensor::from_data(rows.to_data(), device)
}

fn on_host<B: Backend, T>(delta: &Delta<'_, Portable<B>>, work: impl FnOnce(&Delta<'_, Native>) -> T) -> T {
    let to_host = |rows| moved::<B, Cpu>(rows, &Default::default());
    let rates_and_biases = &to_host(delta.rates_and_biases);
    work(&Delta { heads: delta.heads, rates_and_biases, inputs: delta.inputs.map(to_host), stretches: delta.stretches })
}

impl<B: Backend> Kernels for Portable<B> {
    type Backend = B;
    type Frozen = Tensor<B, 2>;
    type Operand = Tensor<B, 2>;
    type Plan = Plan<B>;
    type States = DeltaStates;

    const KEEPS_QUANTISED: bool = false;

    fn attention_bytes(heads: Heads, rows: usize) -> usize {
        separate::attention_bytes::<Self>(heads, rows)
    }

    fn bucket(rows: usize) -> usize {
        portable_ops::bucket(rows)
    }

    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U> {
        items.into_iter().map(compute).collect()
    }

    fn load(shape: [usize; 2], read: ReadRow<'_>, precision: Precision, device: &B::Device) -> Self::Frozen {
        let data = read_rows(shape, shape[1], read, precision);
        let format = data.dtype;
        Tensor::from_data(data, (device, format))
    }

    fn load_quantised(matrix: &Quantised, precision: Precision, device: &B::Device) -> Self::Frozen {
        Self::load(matrix.shape, &|row, values| matrix.widen_row(row, values), precision, device)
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

    fn add_outer(onto: Option<Tensor<B, 2>>, narrow: &Tensor<B, 2>, wide: &Tensor<B, 2>) -> Tensor<B, 2> {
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
        let unit = rows * scale.clone();
        let gradient = runs(gradient, weight) * weight.clone() * scale;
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
        let gate = &gate_and_up[0];
        let up = &gate_and_up[1];
        rounded(gate.clone() * sigmoid(gate.clone()) * up.clone(), precision)
    }

    fn swiglu_input_gradients(
        gradient: &Tensor<B, 2>,
        gate_and_up: &[Tensor<B, 2>],
        precision: Precision,
    ) -> Vec<Tensor<B, 2>> {
        let gradients = portable_ops::swiglu_backward(gradient, gate_and_up[0].clone(), gate_and_up[1].clone());
        gradients.map(|rows| rounded(rows, precision)).into()
    }

    fn cache_precision(precision: Precision) -> Precision {
        precision
    }

    fn write_rows(table: Tensor<B, 2>, start: usize, rows: Tensor<B, 2>) -> Tensor<B, 2> {
        let [count, width] = rows.dims();
        table.slice_assign([start..start + count, 0..width], rows)
    }

    fn plan_attention(
        tree: &PrefixTree,
        nodes: Range<usize>,
        heads: Heads,
        window: Option<usize>,
        device: &B::Device,
    ) -> Plan<B> {
        let rows = Self::bucket(nodes.len());
        Self::plan_blocks(tree.blocks(nodes, window, Self::blocking(heads)), rows, heads, device)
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

    fn add_sinks(attended: [Tensor<B, 2>; 2], sinks: &Tensor<B, 2>, _: Heads) -> [Tensor<B, 2>; 2] {
        portable_gates::add_sinks(attended, sinks)
    }

    fn activate(
        gate_and_up: &Tensor<B, 2>,
        weights: &[f32],
        activation: Activation,
        precision: Precision,
    ) -> Tensor<B, 2> {
        rounded(portable_gates::activate(gate_and_up, weights, activation), precision)
    }

    fn activate_backward(
        gradient: &Tensor<B, 2>,
        gate_and_up: &Tensor<B, 2>,
        weights: &[f32],
        activation: Activation,
        precision: Precision,
    ) -> (Tensor<B, 2>, Tensor<B, 2>) {
        let [d_gate_and_up, d_weights] = portable_gates::activate_backward(gradient, gate_and_up, weights, activation);
        (rounded(d_gate_and_up, precision), d_weights)
    }

    fn scan_bytes(heads: DeltaHeads, rows: usize) -> usize {
        Native::scan_bytes(heads, rows)
    }

    fn scan(delta: &Delta<'_, Self>, states: &mut DeltaStates) -> Tensor<B, 2> {
        moved(&on_host(delta, |delta| Native::scan(delta, states)), &delta.inputs.values.device())
    }

    fn scan_backward(delta: &Delta<'_, Self>, gradient: &Tensor<B, 2>) -> DeltaInputs<Tensor<B, 2>> {
        let d_inputs = on_host(delta, |delta| Native::scan_backward(delta, &moved(gradient, &Default::default())));
        d_inputs.map(|rows| moved(rows, &gradient.device()))
    }

    fn score_rows(
        logits: Tensor<B, 2>,
        distributions: &[Distribution<'_>],
        requires_grad: RequiresGrad,
        precision: Precision,
    ) -> Scores<Self> {
        separate::score(logits, distributions, requires_grad, precision)
    }

    fn draw(logits: Tensor<B, 2>, draws: &[Draw]) -> Vec<Result<Drawn>> {
        draw_anywhere::<Self>(logits, draws, |logits| portable_draw::pairs(logits, draws))
    }
}

impl<B: Backend> Separate for Portable<B> {
    /// On a GPU, a masked score costs far less than a further launch.
    fn plan_blocks(blocks: Vec<Block>, rows: usize, heads: Heads, device: &B::Device) -> Plan<B> {
        Plan::new(blocks, rows, heads, device)
    }

    fn softmax(mut logits: Tensor<B, 2>, distributions: &[Distribution<'_>]) -> [Tensor<B, 2>; 3] {
        let [rows, vocabulary] = logits.dims();
        let device = logits.device();
        let of_rows = || (0..rows).map(|row| &distributions[row.min(distributions.len() - 1)]);
        if distributions.iter().any(|distribution| distribution.kept_ids.is_some()) {
            let mut mask = vec![0.0; rows * vocabulary];
            for (row, kept) in mask
                .chunks_mut(vocabulary)
                .zip(of_rows())
                .filter_map(|(row, distribution)| Some((row, distribution.kept_ids?)))
            {
                row.fill(MASKED);
                kept.iter().for_each(|&id| row[id as usize] = 0.0);
            }
            logits = logits + Tensor::from_data(TensorData::new(mask, [rows, vocabulary]), &device);
        }
        let exponents = (logits.clone() - logits.max_dim(1))
            / column(of_rows().map(|distribution| distribution.temperature), &device);
        let logprobs = exponents.clone() - exponents.exp().sum_dim(1).log();
        let probabilities = logprobs.clone().exp();
        let entropies = (probabilities.clone() * logprobs.clone()).sum_dim(1).neg();

        let cells = distributions
            .iter()
            .zip(0..)
            .flat_map(|(distribution, row)| distribution.tokens.iter().map(move |id| row * vocabulary + id));
        let picked = logprobs.reshape([rows * vocabulary, 1]).select(0, indices(&Vec::from_iter(cells), &device));
        let firsts =
            indices(&Vec::from_iter(of_rows().map(|distribution| distribution.tokens[0])), &device).unsqueeze_dim(1);
        let residuals = probabilities.scatter(1, firsts, Tensor::full([rows, 1], -1.0, &device), IndexingUpdateOp::Add);
        [picked, entropies.narrow(0, 0, distributions.len()), residuals]
    }
}
