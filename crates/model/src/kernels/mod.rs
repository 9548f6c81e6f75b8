//! The operations that the transformer is made of, each with its own backward pass.
//!
//! Autodiff would keep every intermediate result of every layer. With the backward passes written out, a
//! layer keeps a few, or only its input.

// The trait is public so that the trainer can be generic over it; nothing outside implements or calls it.
#![allow(private_interfaces)]

mod native;
mod portable;
mod portable_attention;
mod portable_draw;
#[cfg(test)]
mod tests;

use anyhow::Result;
use burn::prelude::*;
use rollbook_kernels::{Block, Heads};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::draw::{Draw, Drawn};
use crate::head::Distribution;
use crate::tree::Blocking;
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
pub(crate) type ReadRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// One implementation of the transformer's operations.
pub trait Kernels: Clone + Send + Sync + 'static {
    /// Holds the tensors.
    type Backend: Backend;
    /// A matrix `[outputs, inputs]`, laid out for products.
    type Frozen: Send + Sync;
    /// The left side of products, rounded to their precision.
    type Operand: Send + Sync;
    /// Which keys each query attends to.
    type Plan: Send + Sync;

    /// How to cut the tree for attention.
    fn blocking(heads: Heads) -> Blocking;

    /// How many rows to compute in place of `rows`, so that a device meets few shapes.
    fn bucket(rows: usize) -> usize;

    /// Computes independent pieces of work, and returns the results in order.
    fn map<T: Send, U: Send>(items: Vec<T>, compute: impl Fn(T) -> U + Sync + Send) -> Vec<U>;

    /// Reads a matrix onto the device.
    fn load(shape: [usize; 2], read: ReadRow<'_>, precision: Precision, device: &Device<Self::Backend>)
    -> Self::Frozen;

    /// Takes a matrix that is already there.
    fn freeze(matrix: Matrix<Self>, precision: Precision) -> Self::Frozen;

    /// For the backward pass.
    fn transposed(matrix: &Self::Frozen) -> Self::Frozen;

    /// Some of its rows.
    fn select(matrix: &Self::Frozen, rows: &[usize]) -> Matrix<Self>;

    /// Rounds `rows` once for all the products that they are the left side of.
    fn operand(rows: &Matrix<Self>, precision: Precision) -> Self::Operand;

    /// `onto + Σ rows · matrixᵀ` over one or more terms.
    fn product(onto: Option<Matrix<Self>>, terms: &[(&Self::Operand, &Self::Frozen)]) -> Matrix<Self>;

    /// `narrowᵀ · wide`.
    fn outer(narrow: &Matrix<Self>, wide: &Self::Operand) -> Matrix<Self>;

    /// RMS normalisation of each run of values that is as wide as `weight`.
    fn normalise(input: &Matrix<Self>, weight: &Matrix<Self>, epsilon: f32) -> Matrix<Self>;

    /// The same, of whole rows and for products.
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

    /// Rotates each head. A row of `angles` has half a head of cosines, and then their sines.
    fn rotate(rows: Matrix<Self>, angles: &Matrix<Self>, is_backward: bool) -> Matrix<Self>;

    /// `silu(gate) · up`.
    fn swiglu(gate_and_up: &[Matrix<Self>; 2], precision: Precision) -> Self::Operand;

    /// The gradients of `gate` and `up`.
    fn swiglu_backward(
        gradient: &Matrix<Self>,
        gate_and_up: [Matrix<Self>; 2],
        precision: Precision,
    ) -> [Self::Operand; 2];

    /// The format that keys and values are kept in, in a model of `precision`.
    fn cache_precision(precision: Precision) -> Precision;

    /// Overwrites the rows of `table` from `start` on.
    fn write_rows(table: Matrix<Self>, start: usize, rows: Matrix<Self>) -> Matrix<Self>;

    /// The blocks cover the first of `rows` queries, and the rest are padding.
    fn plan(blocks: Vec<Block>, rows: usize, heads: Heads, device: &Device<Self::Backend>) -> Self::Plan;

    /// From queries, keys and values: the output, and the log of each query head's sum of exponentials.
    fn attend(plan: &Self::Plan, inputs: &[Matrix<Self>; 3]) -> [Matrix<Self>; 2];

    /// The gradients of queries, keys and values.
    fn attend_backward(
        plan: &Self::Plan,
        gradient: &Matrix<Self>,
        inputs: &[Matrix<Self>; 3],
        attended: &[Matrix<Self>; 2],
    ) -> [Matrix<Self>; 3];

    /// From a row of logits for each distribution, and then padding: the log-probability of each of their tokens
    /// and the entropy of each row, as columns; and the probabilities, less 1 at each row's first token.
    fn score(logits: Matrix<Self>, distributions: &[Distribution<'_>]) -> [Matrix<Self>; 3];

    /// One token for each of `draws`.
    fn draw(logits: Matrix<Self>, draws: &[Draw]) -> Vec<Result<Drawn>>;
}

/// `values`, with the last repeated up to a bucket's length.
pub(crate) fn padded<K: Kernels>(values: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut values = Vec::from_iter(values);
    values.resize(K::bucket(values.len()), values.last().copied().unwrap_or(0));
    values
}
