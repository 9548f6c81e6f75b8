//! The operations that the transformer is made of, each with its own backward pass.
//!
//! Autodiff would keep every intermediate result of every layer. With the backward passes written out, a
//! layer keeps a few, or only its input.

mod device_draw;
mod native;
mod portable;
mod portable_attention;
mod portable_draw;
mod portable_gates;
mod portable_ops;
mod separate;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use rollbook_kernels::internal::{Activation, DeltaHeads, DeltaInputs, Quantised, Stretch};
use rollbook_kernels::{Block, Heads};

use crate::distribution::{Distribution, RequiresGrad};
use crate::draw::{Draw, Drawn};
use crate::precision::Precision;
use crate::tensors::{ReadRow, column, indices, to_floats};
use crate::tree::{Blocking, PrefixTree};

pub use device_draw::draw_anywhere;
pub(crate) use device_draw::for_each_request;
pub use native::Native;
pub use portable::{Portable, plan_unpadded};

/// burn's backend for CPUs.
pub type Cpu = burn_flex::Flex;

/// Rows on the device of `K`. They are f32 unless said otherwise.
pub type Matrix<K> = Tensor<<K as Kernels>::Backend, 2>;

/// What happens to heads between their projection and attention.
pub struct Shaping<'a, K: Kernels> {
    /// Their number and size.
    pub heads: Heads,
    /// The weights of the norms of queries and of keys, where the model has those.
    pub norms: Option<&'a [Matrix<K>; 2]>,
    /// For each row, half a head of cosines, and then their sines.
    pub angles: &'a Matrix<K>,
    /// The epsilon of the norms.
    pub epsilon: f32,
    /// The model's precision.
    pub precision: Precision,
}

/// One recurrent layer's delta rule, on some nodes.
pub struct Delta<'a, K: Kernels> {
    /// Its shape.
    pub heads: DeltaHeads,
    /// One row, with each value head's rate of decay, and then each one's bias.
    pub rates_and_biases: &'a Matrix<K>,
    /// The nodes' projections.
    pub inputs: DeltaInputs<Matrix<K>>,
    /// A stretch comes after the one that it starts from.
    pub stretches: &'a [Stretch],
}

/// What is kept of a row of logits for each distribution.
pub struct Scores<K: Kernels> {
    /// A column, with one for each of each distribution's tokens.
    pub logprobs: Matrix<K>,
    /// A column, with one for each distribution.
    pub entropies: Matrix<K>,
    /// For slopes: the probabilities, less 1 at each row's first token.
    pub residuals: Option<K::Operand>,
    /// For the entropies' slopes: their gradient by the tempered logits.
    pub d_entropies: Option<K::Operand>,
}

/// One implementation of the transformer's operations. Only rollbook's own crates can implement it.
///
/// A matrix that only these methods read may be rounded, and wider than its values.
pub trait Kernels: Clone + Send + Sync + 'static {
    /// Holds the tensors.
    type Backend: Backend;
    /// A matrix `[outputs, inputs]`, laid out for products.
    type Frozen: Send + Sync;
    /// The left side of products, rounded to their precision.
    type Operand: Send + Sync;
    /// Which keys each query attends to.
    type Plan: Send + Sync;
    /// A recurrent layer's state in each slot.
    #[doc(hidden)]
    type States: Default + Send + Sync;

    /// Whether the linear layers that read one input are one matrix. A list of their outputs then has one member.
    const JOINS: bool = false;
    /// The most rows whose logits exist at once.
    const LOGIT_ROWS: usize = 128;
    /// The most new nodes in one pass of the sampler, which bounds the memory that long prompts take.
    const SAMPLER_ROWS: usize = 1024;
    /// Whether a quantised matrix stays in its few bits.
    #[doc(hidden)]
    const KEEPS_QUANTISED: bool = true;

    /// Whether a row's result is the same to the last bit, whatever rows are computed beside it.
    #[doc(hidden)]
    const IS_BATCH_INVARIANT: bool = false;

    /// The sampler fills a pass up to this many rows with drafted tokens.
    #[doc(hidden)]
    fn rows_with_drafts() -> usize {
        0
    }

    /// Does `work`, which calls many kernels, where those are quickest to start.
    #[doc(hidden)]
    fn hosting<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        work()
    }

    /// The size of the buffers that attention works in, of which it has up to four.
    fn attention_bytes(heads: Heads, rows: usize) -> usize;

    /// How many rows to compute in place of `rows`, so that a device meets few shapes.
    fn bucket(rows: usize) -> usize;

    /// Computes independent pieces of work, and returns the results in order.
    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U>;

    /// Reads a matrix onto the device.
    fn load(shape: [usize; 2], read: ReadRow<'_>, precision: Precision, device: &Device<Self::Backend>)
    -> Self::Frozen;

    /// The same, for a quantised matrix.
    #[doc(hidden)]
    fn load_quantised(matrix: &Quantised, precision: Precision, device: &Device<Self::Backend>) -> Self::Frozen;

    /// The elements of each matrix, on the host.
    fn read(matrices: Vec<Matrix<Self>>) -> Result<Vec<Vec<f32>>> {
        Self::map(matrices, to_floats).into_iter().collect()
    }

    /// Transposes a matrix for the backward pass.
    fn transposed(matrix: &Self::Frozen) -> Self::Frozen;

    /// Some of its rows.
    fn select(matrix: &Self::Frozen, rows: &[usize]) -> Matrix<Self>;

    /// The same, of a matrix that is not frozen.
    fn gather(matrix: &Matrix<Self>, rows: &[usize]) -> Matrix<Self> {
        matrix.clone().select(0, indices(rows, &matrix.device()))
    }

    /// Adds each of `rows`, times its weight, to its place in `table`. Places may repeat.
    fn add_rows(table: Matrix<Self>, places: &[usize], rows: Matrix<Self>, weights: &[f32]) -> Matrix<Self> {
        let device = table.device();
        let weighted = rows * column(weights.iter().copied(), &device);
        table.select_assign(0, indices(places, &device), weighted, IndexingUpdateOp::Add)
    }

    /// Rounds `rows` once for all the products that they are the left side of.
    fn operand(rows: &Matrix<Self>, precision: Precision) -> Self::Operand;

    /// `onto + Σ rows · matrixᵀ` over one or more terms.
    fn product(onto: Option<Matrix<Self>>, terms: &[(&Self::Operand, &Self::Frozen)]) -> Matrix<Self>;

    /// `rows · matrixᵀ`, for [`Self::operand`] and [`Self::add_outer`] alone.
    fn narrow_product(rows: &Self::Operand, matrix: &Self::Frozen) -> Matrix<Self> {
        Self::product(None, &[(rows, matrix)])
    }

    /// `onto + narrowᵀ · wide`.
    fn add_outer(onto: Option<Matrix<Self>>, narrow: &Matrix<Self>, wide: &Self::Operand) -> Matrix<Self>;

    /// RMS normalisation of each row. A set that keeps projections separate also takes rows of several heads.
    fn normalise(input: &Matrix<Self>, weight: &Matrix<Self>, epsilon: f32) -> Matrix<Self>;

    /// Normalises rows, and rounds them for products.
    fn normalised_operand(
        input: &Matrix<Self>,
        weight: &Matrix<Self>,
        epsilon: f32,
        precision: Precision,
    ) -> Self::Operand;

    /// The gradient of the input, plus `beside`.
    fn normalise_backward(
        gradient: Matrix<Self>,
        input: &Matrix<Self>,
        weight: &Matrix<Self>,
        epsilon: f32,
        beside: Option<&Matrix<Self>>,
    ) -> Matrix<Self>;

    /// From the projections: queries, keys and values as attention reads them, and what the backward pass needs.
    fn shape_heads(projected: Vec<Matrix<Self>>, shaping: &Shaping<'_, Self>)
    -> ([Matrix<Self>; 3], Vec<Matrix<Self>>);

    /// The gradients of the projections.
    fn shape_heads_backward(
        gradients: [Matrix<Self>; 3],
        kept: &[Matrix<Self>],
        shaping: &Shaping<'_, Self>,
    ) -> Vec<Self::Operand>;

    /// `silu(gate) · up`.
    fn swiglu(gate_and_up: &[Matrix<Self>], precision: Precision) -> Self::Operand;

    /// The gradients of `gate` and `up`.
    fn swiglu_input_gradients(
        gradient: &Matrix<Self>,
        gate_and_up: &[Matrix<Self>],
        precision: Precision,
    ) -> Vec<Self::Operand>;

    /// The format that keys and values are kept in, in a model of `precision`.
    fn cache_precision(precision: Precision) -> Precision;

    /// Whether attention is faster on what [`Self::round_heads`] gives.
    #[doc(hidden)]
    fn gains_from_bf16_attention() -> bool {
        false
    }

    /// Rounds keys or values to pairs of bf16, in rows of half the width.
    #[doc(hidden)]
    fn round_heads(rows: Matrix<Self>, _: Heads) -> Matrix<Self> {
        rows
    }

    /// Overwrites the rows of `table` from `start` on. Like [`Self::add_rows`], it may change its clones too.
    fn write_rows(table: Matrix<Self>, start: usize, rows: Matrix<Self>) -> Matrix<Self>;

    /// The queries are `nodes`, and then padding. A key's row is its node. With a `window`, a query sees only that many keys.
    fn plan_attention(
        tree: &PrefixTree,
        nodes: Range<usize>,
        heads: Heads,
        window: Option<usize>,
        device: &Device<Self::Backend>,
    ) -> Self::Plan;

    /// From queries, keys and values: the output, and the log of each query head's sum of exponentials.
    fn attend(plan: &Self::Plan, inputs: &[Matrix<Self>; 3]) -> [Matrix<Self>; 2];

    /// The gradients of queries, keys and values, if the plan is of a whole tree.
    fn attend_backward(
        plan: &Self::Plan,
        gradient: &Matrix<Self>,
        inputs: &[Matrix<Self>; 3],
        attended: &[Matrix<Self>; 2],
    ) -> [Matrix<Self>; 3];

    /// What [`Self::attend`] would have given with one more score for each head, whose value is 0.
    #[doc(hidden)]
    fn add_sinks(attended: [Matrix<Self>; 2], sinks: &Matrix<Self>, heads: Heads) -> [Matrix<Self>; 2];

    /// `values · sigmoid(gates)`.
    #[doc(hidden)]
    fn gate(gates: &Matrix<Self>, values: &Matrix<Self>) -> Matrix<Self> {
        portable_gates::gate(gates, values)
    }

    /// The gradients of `gates` and of `values`.
    #[doc(hidden)]
    fn gate_backward(gradient: &Matrix<Self>, gates: &Matrix<Self>, values: &Matrix<Self>) -> [Matrix<Self>; 2] {
        portable_gates::gate_backward(gradient, gates, values)
    }

    /// An expert's activations. Each row has its gates and then its ups, and is multiplied by its weight.
    #[doc(hidden)]
    fn activate(
        gate_and_up: &Matrix<Self>,
        weights: &[f32],
        activation: Activation,
        precision: Precision,
    ) -> Self::Operand;

    /// The gradient of `gate_and_up`, and a column with that of the weights.
    #[doc(hidden)]
    fn activate_backward(
        gradient: &Matrix<Self>,
        gate_and_up: &Matrix<Self>,
        weights: &[f32],
        activation: Activation,
        precision: Precision,
    ) -> (Self::Operand, Matrix<Self>);

    /// The size of the states that the backward pass of the delta rule holds, in two buffers or more.
    #[doc(hidden)]
    fn scan_bytes(heads: DeltaHeads, rows: usize) -> usize;

    /// The outputs of the delta rule.
    #[doc(hidden)]
    fn scan(delta: &Delta<'_, Self>, states: &mut Self::States) -> Matrix<Self>;

    /// The gradients of its inputs, if its stretches are a whole tree.
    #[doc(hidden)]
    fn scan_backward(delta: &Delta<'_, Self>, gradient: &Matrix<Self>) -> DeltaInputs<Matrix<Self>>;

    /// `logits` has a row for each distribution, and then padding.
    fn score_rows(
        logits: Matrix<Self>,
        distributions: &[Distribution<'_>],
        requires_grad: RequiresGrad,
        precision: Precision,
    ) -> Scores<Self>;

    /// One token for each of `draws`.
    fn draw(logits: Matrix<Self>, draws: &[Draw]) -> Vec<Result<Drawn>>;

    /// Says how to cut the tree, for a set whose attention works in blocks.
    fn blocking(_: Heads) -> Blocking {
        portable_ops::blocking()
    }

    /// Rotates each head. A row of `angles` has half a head of cosines, and then their sines.
    fn rotate(rows: Matrix<Self>, angles: &Matrix<Self>, is_backward: bool) -> Matrix<Self> {
        portable_ops::rotate(rows, angles, is_backward)
    }

    // The transformer does not call the rest. They were released, and so they stay.

    #[doc(hidden)]
    fn freeze(matrix: Matrix<Self>, precision: Precision) -> Self::Frozen {
        let shape @ [_, width] = matrix.dims();
        let values = Vec::from_iter(matrix.to_data().iter::<f32>());
        Self::load(
            shape,
            &|row, into| into.copy_from_slice(&values[row * width..][..width]),
            precision,
            &matrix.device(),
        )
    }

    #[doc(hidden)]
    fn outer(narrow: &Matrix<Self>, wide: &Self::Operand) -> Matrix<Self> {
        Self::add_outer(None, narrow, wide)
    }

    #[doc(hidden)]
    fn swiglu_backward(
        gradient: &Matrix<Self>,
        gate_and_up: [Matrix<Self>; 2],
        precision: Precision,
    ) -> [Self::Operand; 2] {
        let [gate, up] = gate_and_up;
        portable_ops::swiglu_backward(gradient, gate, up).map(|rows| Self::operand(&rows, precision))
    }

    #[doc(hidden)]
    fn plan(blocks: Vec<Block>, rows: usize, heads: Heads, device: &Device<Self::Backend>) -> Self::Plan
    where
        Self: Separate,
    {
        Self::plan_blocks(blocks, rows, heads, device)
    }
}

/// A set of kernels that keeps each projection separate, and takes several steps over a row.
pub trait Separate: Kernels {
    /// The blocks cover the first of `rows` queries, and the rest are padding.
    fn plan_blocks(blocks: Vec<Block>, rows: usize, heads: Heads, device: &Device<Self::Backend>) -> Self::Plan;

    /// Gives the log-probabilities, the entropies and the residuals of [`Scores`].
    fn softmax(logits: Matrix<Self>, distributions: &[Distribution<'_>]) -> [Matrix<Self>; 3];
}

/// `values`, with the last repeated up to a bucket's length.
pub(crate) fn padded<K: Kernels>(values: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut values = Vec::from_iter(values);
    values.resize(K::bucket(values.len()), values.last().copied().unwrap_or(0));
    values
}
