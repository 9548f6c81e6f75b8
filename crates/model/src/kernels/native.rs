//! The kernels of `rollbook-kernels`, on the tensors of burn's CPU backend.

use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::TensorPrimitive;
use burn_flex::FlexTensor;
use rayon::prelude::*;
use rollbook_kernels::internal::{
    self, Activation, AttentionInputs, DeltaHeads, DeltaInputs, DeltaRule, DeltaStates, Quantised,
};
use rollbook_kernels::{self as cpu, Attention, Block, Heads, Packed, Softmax};

use super::separate::{self};
use super::{Cpu, Delta, Kernels, Scores, Separate, Shaping};
use crate::distribution::{Distribution, RequiresGrad};
use crate::draw::{Draw, Drawn, draw_on_host};
use crate::precision::Precision;
use crate::tensors::ReadRow;
use crate::tree::{Blocking, PrefixTree};

type Matrix = Tensor<Cpu, 2>;

/// rollbook's own kernels for CPUs.
#[derive(Clone)]
pub struct Native;

impl Native {
    /// The instructions that they use on this CPU.
    pub fn instruction_set() -> &'static str {
        cpu::instruction_set()
    }

    /// Measures the operations a second that products in `precision` could reach on all cores.
    #[doc(hidden)]
    pub fn arithmetic_limit(precision: Precision) -> f64 {
        internal::arithmetic_limit(precision == Precision::Bf16)
    }
}

/// A tensor's elements, row by row. They are copied only if it is a view.
struct Dense(FlexTensor);

impl std::ops::Deref for Dense {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.storage()
    }
}

/// Rows of values, each value alone or in a pair of bf16.
pub struct Words {
    words: Dense,
    shape: [usize; 2],
    is_bf16: bool,
}

impl Words {
    fn new(words: Vec<f32>, shape: [usize; 2], is_bf16: bool) -> Self {
        Self { words: dense(&matrix(words, shape[0])), shape, is_bf16 }
    }

    /// `make` is told whether to round.
    fn like<const N: usize>(
        rows: &Matrix,
        precision: Precision,
        make: impl FnOnce(bool) -> [Vec<f32>; N],
    ) -> [Self; N] {
        let shape = rows.dims();
        let is_bf16 = precision == Precision::Bf16;
        make(is_bf16).map(|words| Self::new(words, shape, is_bf16))
    }
}

fn dense(matrix: &Matrix) -> Dense {
    Dense(matrix.clone().into_primitive().tensor().to_contiguous())
}

fn matrix(values: Vec<f32>, rows: usize) -> Matrix {
    let shape = [rows, values.len() / rows];
    Tensor::from_primitive(TensorPrimitive::Float(FlexTensor::from_data(TensorData::new(values, shape))))
}

/// The elements are copied only if another tensor shares them.
fn in_place(matrix: Matrix, change: impl FnOnce(&mut [f32])) -> Matrix {
    let mut tensor = matrix.into_primitive().tensor().to_contiguous();
    change(tensor.storage_mut());
    Tensor::from_primitive(TensorPrimitive::Float(tensor))
}

fn with_rule<T>(delta: &Delta<'_, Native>, work: impl FnOnce(&DeltaRule<'_>) -> T) -> T {
    let inputs = delta.inputs.map(dense);
    let rates_and_biases = &dense(delta.rates_and_biases);
    work(&DeltaRule {
        heads: delta.heads,
        rates_and_biases,
        inputs: inputs.map(|rows| &**rows),
        stretches: delta.stretches,
    })
}

/// Keys that are narrower than their heads come from [`Kernels::round_heads`].
fn with_attention_inputs<T>(plan: &Attention, inputs: &[Matrix; 3], work: impl FnOnce(AttentionInputs<'_>) -> T) -> T {
    let Heads { kv, size, .. } = plan.heads();
    let [_, key_width] = inputs[1].dims();
    let [queries, keys, values] = &inputs.each_ref().map(dense);
    work(AttentionInputs { queries, keys, values, is_bf16: key_width < kv * size })
}

impl Kernels for Native {
    type Backend = Cpu;
    type Frozen = Packed;
    type Operand = Words;
    type Plan = Attention;
    type States = DeltaStates;

    const IS_BATCH_INVARIANT: bool = true;

    fn rows_with_drafts() -> usize {
        internal::memory_bound_rows()
    }

    /// From outside the pool, each kernel would wake a worker and then be woken by it.
    fn hosting<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        rayon::scope(|_| work())
    }

    fn attention_bytes(heads: Heads, rows: usize) -> usize {
        separate::attention_bytes::<Self>(heads, rows)
    }

    fn bucket(rows: usize) -> usize {
        rows
    }

    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U> {
        items.into_par_iter().map(compute).collect()
    }

    fn load(shape: [usize; 2], read: ReadRow<'_>, precision: Precision, _: &Device<Cpu>) -> Packed {
        Packed::new(shape, precision == Precision::Bf16, read)
    }

    fn load_quantised(matrix: &Quantised, precision: Precision, _: &Device<Cpu>) -> Packed {
        Packed::quantised(matrix, precision == Precision::Bf16)
    }

    fn transposed(matrix: &Packed) -> Packed {
        matrix.transposed()
    }

    fn select(packed: &Packed, rows: &[usize]) -> Matrix {
        matrix(packed.select(rows), rows.len())
    }

    fn gather(table: &Matrix, rows: &[usize]) -> Matrix {
        matrix(internal::gather(&dense(table), table.dims()[1], rows), rows.len())
    }

    fn add_rows(table: Matrix, places: &[usize], rows: Matrix, weights: &[f32]) -> Matrix {
        in_place(table, |table| internal::add_rows(table, places, &dense(&rows), weights))
    }

    fn operand(rows: &Matrix, precision: Precision) -> Words {
        let values = dense(rows);
        let shape = rows.dims();
        let is_bf16 = precision == Precision::Bf16;
        Words {
            words: if is_bf16 { dense(&matrix(cpu::to_bf16(&values, shape[1]), shape[0])) } else { values },
            shape,
            is_bf16,
        }
    }

    fn product(onto: Option<Matrix>, terms: &[(&Words, &Packed)]) -> Matrix {
        let rows = terms[0].0.shape[0];
        let terms = Vec::from_iter(terms.iter().map(|&(left, right)| (&*left.words, right)));
        match onto {
            Some(sums) => in_place(sums, |sums| cpu::add_product(sums, &terms)),
            None => matrix(cpu::product(&terms), rows),
        }
    }

    fn add_outer(onto: Option<Matrix>, narrow: &Matrix, Words { words, shape, is_bf16 }: &Words) -> Matrix {
        let [_, rank] = narrow.dims();
        onto.into_iter().fold(matrix(cpu::outer(&dense(narrow), words, [rank, shape[1]], *is_bf16), rank), Tensor::add)
    }

    fn normalise(input: &Matrix, weight: &Matrix, epsilon: f32) -> Matrix {
        matrix(cpu::normalise(&dense(input), &dense(weight), epsilon, false), input.dims()[0])
    }

    fn normalised_operand(input: &Matrix, weight: &Matrix, epsilon: f32, precision: Precision) -> Words {
        let [words] =
            Words::like(input, precision, |is_bf16| [cpu::normalise(&dense(input), &dense(weight), epsilon, is_bf16)]);
        words
    }

    fn normalise_backward(
        gradient: Matrix,
        input: &Matrix,
        weight: &Matrix,
        epsilon: f32,
        beside: Option<&Matrix>,
    ) -> Matrix {
        let input = dense(input);
        let weight = dense(weight);
        let beside = beside.map(dense);
        in_place(gradient, |gradient| cpu::normalise_backward(gradient, &input, &weight, epsilon, beside.as_deref()))
    }

    fn shape_heads(projected: Vec<Matrix>, shaping: &Shaping<'_, Self>) -> ([Matrix; 3], Vec<Matrix>) {
        separate::shape_heads(projected, shaping)
    }

    fn shape_heads_backward(gradients: [Matrix; 3], kept: &[Matrix], shaping: &Shaping<'_, Self>) -> Vec<Words> {
        separate::shape_heads_backward(gradients, kept, shaping)
    }

    fn swiglu(gate_and_up: &[Matrix], precision: Precision) -> Words {
        let gate = &gate_and_up[0];
        let up = &gate_and_up[1];
        let [words] =
            Words::like(gate, precision, |is_bf16| [cpu::swiglu([&dense(gate), &dense(up)], gate.dims()[1], is_bf16)]);
        words
    }

    fn swiglu_input_gradients(gradient: &Matrix, gate_and_up: &[Matrix], precision: Precision) -> Vec<Words> {
        let gate = dense(&gate_and_up[0]);
        let up = dense(&gate_and_up[1]);
        let [_, width] = gradient.dims();
        Words::like(gradient, precision, |is_bf16| cpu::swiglu_backward(&dense(gradient), [&gate, &up], width, is_bf16))
            .into()
    }

    fn cache_precision(_: Precision) -> Precision {
        Precision::F32
    }

    fn gains_from_bf16_attention() -> bool {
        internal::multiplies_bf16()
    }

    fn round_heads(rows: Matrix, heads: Heads) -> Matrix {
        matrix(cpu::to_bf16(&dense(&rows), heads.size), rows.dims()[0])
    }

    /// burn's `slice_assign` would copy the whole table, which here is the KV cache.
    fn write_rows(table: Matrix, start: usize, rows: Matrix) -> Matrix {
        let [_, width] = rows.dims();
        let rows = dense(&rows);
        in_place(table, |table| table[start * width..][..rows.len()].copy_from_slice(&rows))
    }

    fn blocking(heads: Heads) -> Blocking {
        Blocking { max_queries: (64 / heads.group).max(1), max_waste: 1.3, max_pairs: usize::MAX }
    }

    fn rotate(rows: Matrix, angles: &Matrix, is_backward: bool) -> Matrix {
        let [_, width] = rows.dims();
        let [_, head_size] = angles.dims();
        in_place(rows, |values| cpu::rotate(values, width, &dense(angles), head_size, is_backward))
    }

    fn plan_attention(
        tree: &PrefixTree,
        nodes: Range<usize>,
        heads: Heads,
        window: Option<usize>,
        device: &Device<Cpu>,
    ) -> Attention {
        Self::plan_blocks(tree.blocks(nodes.clone(), window, Self::blocking(heads)), nodes.len(), heads, device)
    }

    fn attend(plan: &Attention, inputs: &[Matrix; 3]) -> [Matrix; 2] {
        let [rows, _] = inputs[0].dims();
        with_attention_inputs(plan, inputs, |inputs| plan.forward_from(inputs)).map(|values| matrix(values, rows))
    }

    fn attend_backward(
        plan: &Attention,
        gradient: &Matrix,
        inputs: &[Matrix; 3],
        attended: &[Matrix; 2],
    ) -> [Matrix; 3] {
        let [output, log_totals] = attended.each_ref().map(dense);
        let gradients = with_attention_inputs(plan, inputs, |inputs| {
            plan.backward_from(inputs, [&output, &log_totals], &dense(gradient))
        });
        gradients.map(|values| matrix(values, gradient.dims()[0]))
    }

    fn add_sinks([output, log_totals]: [Matrix; 2], sinks: &Matrix, _: Heads) -> [Matrix; 2] {
        let mut totals = dense(&log_totals).to_vec();
        let output = in_place(output, |output| internal::add_sinks(output, &mut totals, &dense(sinks)));
        [output, matrix(totals, log_totals.dims()[0])]
    }

    fn gate(gates: &Matrix, values: &Matrix) -> Matrix {
        let [rows, width] = gates.dims();
        matrix(internal::gate(&dense(gates), &dense(values), width), rows)
    }

    fn gate_backward(gradient: &Matrix, gates: &Matrix, values: &Matrix) -> [Matrix; 2] {
        let [rows, width] = gates.dims();
        internal::gate_backward(&dense(gradient), &dense(gates), &dense(values), width)
            .map(|values| matrix(values, rows))
    }

    fn activate(gate_and_up: &Matrix, weights: &[f32], activation: Activation, precision: Precision) -> Words {
        let [rows, width] = gate_and_up.dims();
        let is_bf16 = precision == Precision::Bf16;
        Words::new(activation.forward(&dense(gate_and_up), weights, is_bf16), [rows, width / 2], is_bf16)
    }

    fn activate_backward(
        gradient: &Matrix,
        gate_and_up: &Matrix,
        weights: &[f32],
        activation: Activation,
        precision: Precision,
    ) -> (Words, Matrix) {
        let is_bf16 = precision == Precision::Bf16;
        let [words, d_weights] = activation.backward(&dense(gradient), &dense(gate_and_up), weights, is_bf16);
        (Words::new(words, gate_and_up.dims(), is_bf16), matrix(d_weights, weights.len()))
    }

    fn scan_bytes(heads: DeltaHeads, rows: usize) -> usize {
        DeltaRule::backward_bytes(heads, rows)
    }

    fn scan(delta: &Delta<'_, Self>, states: &mut DeltaStates) -> Matrix {
        matrix(with_rule(delta, |rule| rule.forward(states)), delta.inputs.values.dims()[0])
    }

    fn scan_backward(delta: &Delta<'_, Self>, gradient: &Matrix) -> DeltaInputs<Matrix> {
        with_rule(delta, |rule| rule.backward(&dense(gradient)))
            .map(|values| matrix(values.clone(), gradient.dims()[0]))
    }

    fn score_rows(
        logits: Matrix,
        distributions: &[Distribution<'_>],
        requires_grad: RequiresGrad,
        precision: Precision,
    ) -> Scores<Self> {
        separate::score(logits, distributions, requires_grad, precision)
    }

    fn draw(logits: Matrix, draws: &[Draw]) -> Vec<Result<Drawn>> {
        draw_on_host(&dense(&logits), logits.dims()[1], draws)
    }
}

impl Separate for Native {
    /// A block's heads fill four vectors at most.
    fn plan_blocks(blocks: Vec<Block>, _: usize, heads: Heads, _: &Device<Cpu>) -> Attention {
        Attention::new(blocks, heads)
    }

    fn softmax(logits: Matrix, distributions: &[Distribution<'_>]) -> [Matrix; 3] {
        let [rows, vocabulary] = logits.dims();
        let mut scored = (Vec::new(), Vec::new());
        let residuals = in_place(logits, |logits| {
            scored = logits
                .par_chunks_mut(vocabulary)
                .zip(distributions)
                .map(|(row, distribution)| score_row(row, distribution))
                .unzip();
        });
        let (logprobs, entropies): (Vec<Vec<f32>>, _) = scored;
        let count = logprobs.iter().map(Vec::len).sum();
        [matrix(logprobs.concat(), count), matrix(entropies, rows), residuals]
    }
}

fn score_row(
    row: &mut [f32],
    Distribution { temperature, kept_ids, tokens, .. }: &Distribution<'_>,
) -> (Vec<f32>, f32) {
    if let Some(kept) = kept_ids {
        let logits: Vec<_> = kept.iter().map(|&id| row[id as usize]).collect();
        row.fill(f32::NEG_INFINITY);
        kept.iter().zip(logits).for_each(|(&id, logit)| row[id as usize] = logit);
    }
    let logits: Vec<_> = tokens.iter().map(|&token| row[token]).collect();
    let Softmax { largest, log_total, entropy } = cpu::softmax(row, *temperature);
    row[tokens[0]] -= 1.0;
    (logits.into_iter().map(|logit| (logit - largest) / temperature - log_total).collect(), entropy)
}
