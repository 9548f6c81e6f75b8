//! The operations that the transformer is made of, each with its own backward pass.
//!
//! Autodiff would keep every intermediate result of every layer. With the backward passes written out, a
//! layer keeps a few, or only its input.

mod native;
mod portable;
mod portable_attention;
mod portable_draw;
mod separate;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use rollbook_kernels::Heads;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::draw::{Draw, Drawn};
use crate::head::{Distribution, Slopes};
use crate::tensors::{column, indices, to_floats};
use crate::tree::PrefixTree;
pub use native::Native;
pub use portable::Portable;

/// burn's backend for CPUs.
pub type Cpu = burn_flex::Flex;

/// Rows on the device of `K`. They are f32 unless said otherwise.
pub type Matrix<K> = Tensor<<K as Kernels>::Backend, 2>;

/// The number format of the frozen weights, and of both sides of a product with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    /// 32 bits.
    F32,
    /// 16 bits, with sums in f32.
    Bf16,
}

impl Precision {
    pub(crate) fn bytes(self) -> usize {
        if self == Self::Bf16 { 2 } else { 4 }
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

/// Fills one row of a matrix, given its index.
pub type ReadRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// What happens to heads between their projection and attention.
pub struct Shaping<'a, K: Kernels> {
    /// Their number and size.
    pub heads: Heads,
    /// The weights of the norms of queries and of keys, where the model has those.
    pub norms: Option<&'a [Matrix<K>; 2]>,
    /// For each row, half a head of cosines, and then their sines.
    pub angles: &'a Matrix<K>,
    /// Of the norms.
    pub epsilon: f32,
    /// The model's.
    pub precision: Precision,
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

/// One implementation of the transformer's operations. Only rollbook's own crates implement it or call its methods.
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

    /// Whether the linear layers that read one input are one matrix. A list of their outputs then has one member.
    const JOINS: bool = false;
    /// The most rows whose logits exist at once.
    const LOGIT_ROWS: usize = 128;
    /// The most new nodes in one pass of the sampler, which bounds the memory that long prompts take.
    const SAMPLER_ROWS: usize = 1024;

    /// The size of the buffers that attention works in, of which it has up to four.
    fn attention_bytes(heads: Heads, rows: usize) -> usize;

    /// How many rows to compute in place of `rows`, so that a device meets few shapes.
    fn bucket(rows: usize) -> usize;

    /// Computes independent pieces of work, and returns the results in order.
    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U>;

    /// Reads a matrix onto the device.
    fn load(shape: [usize; 2], read: ReadRow<'_>, precision: Precision, device: &Device<Self::Backend>)
    -> Self::Frozen;

    /// The elements of each matrix, on the host.
    fn read(matrices: Vec<Matrix<Self>>) -> Result<Vec<Vec<f32>>> {
        Self::map(matrices, to_floats).into_iter().collect()
    }

    /// For the backward pass.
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

    /// `rows · matrixᵀ`, for [`Self::operand`] and [`Self::outer`] alone.
    fn narrow_product(rows: &Self::Operand, matrix: &Self::Frozen) -> Matrix<Self> {
        Self::product(None, &[(rows, matrix)])
    }

    /// `onto + narrowᵀ · wide`.
    fn outer(onto: Option<Matrix<Self>>, narrow: &Matrix<Self>, wide: &Self::Operand) -> Matrix<Self>;

    /// RMS normalisation of each row. A set that keeps projections separate also takes rows of several heads.
    fn normalise(input: &Matrix<Self>, weight: &Matrix<Self>, epsilon: f32) -> Matrix<Self>;

    /// The same, for products.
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
    fn swiglu_backward(
        gradient: &Matrix<Self>,
        gate_and_up: &[Matrix<Self>],
        precision: Precision,
    ) -> Vec<Self::Operand>;

    /// The format that keys and values are kept in, in a model of `precision`.
    fn cache_precision(precision: Precision) -> Precision;

    /// Overwrites the rows of `table` from `start` on. Like [`Self::add_rows`], it may change its clones too.
    fn write_rows(table: Matrix<Self>, start: usize, rows: Matrix<Self>) -> Matrix<Self>;

    /// The queries are `nodes`, and then padding. A key's row is its node.
    fn plan(tree: &PrefixTree, nodes: Range<usize>, heads: Heads, device: &Device<Self::Backend>) -> Self::Plan;

    /// From queries, keys and values: the output, and the log of each query head's sum of exponentials.
    fn attend(plan: &Self::Plan, inputs: &[Matrix<Self>; 3]) -> [Matrix<Self>; 2];

    /// The gradients of queries, keys and values, if the plan is of a whole tree.
    fn attend_backward(
        plan: &Self::Plan,
        gradient: &Matrix<Self>,
        inputs: &[Matrix<Self>; 3],
        attended: &[Matrix<Self>; 2],
    ) -> [Matrix<Self>; 3];

    /// `logits` has a row for each distribution, and then padding.
    fn score(
        logits: Matrix<Self>,
        distributions: &[Distribution<'_>],
        slopes: Slopes,
        precision: Precision,
    ) -> Scores<Self>;

    /// One token for each of `draws`.
    fn draw(logits: Matrix<Self>, draws: &[Draw]) -> Vec<Result<Drawn>>;
}

/// `values`, with the last repeated up to a bucket's length.
pub(crate) fn padded<K: Kernels>(values: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut values = Vec::from_iter(values);
    values.resize(K::bucket(values.len()), values.last().copied().unwrap_or(0));
    values
}
