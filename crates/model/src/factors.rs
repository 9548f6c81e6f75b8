//! Between an adapter's parameters and the factors of each product, on the host.
//!
//! Where projections are joined, their A matrices are stacked, and their B matrices lie along the diagonal of one.
//! PEFT keeps the factors of all experts in one pair: A has a run of rows for each, and their columns of B alternate.

use crate::adapter::Lora;
use crate::linears::{Coverage, LinearShape};
use crate::projections::Product;

/// Where one matrix's factors are among its layer's parameters, which are A and then B of each linear layer that is covered.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    /// The index of A.
    first: usize,
    expert: usize,
    experts: usize,
    rank: usize,
}

impl Pair {
    /// Gives `None` if the linear layer is not covered.
    pub(crate) fn of(
        linears: &[LinearShape],
        linear: usize,
        expert: usize,
        lora: Lora,
        coverage: Coverage,
    ) -> Option<Self> {
        let earlier = linears[..linear].iter().filter(|earlier| earlier.is_covered_by(coverage)).count();
        let pair = Self { first: 2 * earlier, expert, experts: linears[linear].matrices, rank: lora.rank };
        linears[linear].is_covered_by(coverage).then_some(pair)
    }

    fn a_start(self, inner: usize, inputs: usize) -> usize {
        (self.expert * self.rank + inner) * inputs
    }

    fn b_place(self, output: usize, inner: usize) -> usize {
        (output * self.rank + inner) * self.experts + self.expert
    }

    /// One row of A.
    pub(crate) fn a(self, parameters: &[Vec<f32>], inner: usize, inputs: usize) -> &[f32] {
        &parameters[self.first][self.a_start(inner, inputs)..][..inputs]
    }

    /// One element of B.
    pub(crate) fn b(self, parameters: &[Vec<f32>], output: usize, inner: usize) -> f32 {
        parameters[self.first + 1][self.b_place(output, inner)]
    }
}

/// One product's share of a layer's parameters.
pub(crate) struct Layout {
    pub product: Product,
    lora: Lora,
    /// Each projection has one.
    pairs: Vec<Pair>,
}

/// A matrix's elements, row by row.
pub(crate) struct Pitched {
    pub values: Vec<f32>,
    /// The step from one row to the next.
    pub pitch: usize,
}

impl Layout {
    /// Gives `None` if the product is not covered.
    pub(crate) fn of(product: Product, linears: &[LinearShape], lora: Lora, coverage: Coverage) -> Option<Self> {
        let pairs = product.projections.iter();
        let pairs = pairs.map(|projection| Pair::of(linears, projection.linear, product.expert, lora, coverage));
        Some(Self { pairs: pairs.collect::<Option<_>>()?, product, lora })
    }

    pub(crate) fn rank(&self) -> usize {
        self.lora.rank * self.pairs.len()
    }

    pub(crate) fn read_a(&self, parameters: &[Vec<f32>], row: usize, into: &mut [f32]) {
        into.copy_from_slice(self.pairs[row / self.lora.rank].a(parameters, row % self.lora.rank, into.len()));
    }

    /// It includes the adapter's scale.
    pub(crate) fn read_b(&self, parameters: &[Vec<f32>], output: usize, into: &mut [f32]) {
        let rank = self.lora.rank;
        let scale = self.lora.scale() as f32;
        let (place, row) = self.product.locate(output);
        into.fill(0.0);
        for (inner, value) in into[place * rank..][..rank].iter_mut().enumerate() {
            *value = self.pairs[place].b(parameters, row, inner) * scale;
        }
    }

    /// Adds the gradients of the factors, of which B's is transposed, to those of the layer's parameters.
    pub(crate) fn add_gradients(&self, [d_a, d_b]: &[Pitched; 2], d_parameters: &mut [Vec<f32>]) {
        let rank = self.lora.rank;
        let scale = self.lora.scale() as f32;
        let inputs = self.product.inputs;
        let mut first_output = 0;
        for (place, (projection, pair)) in self.product.projections.iter().zip(&self.pairs).enumerate() {
            for inner in 0..rank {
                let row = place * rank + inner;
                let sums = &mut d_parameters[pair.first][pair.a_start(inner, inputs)..][..inputs];
                sums.iter_mut().zip(&d_a.values[row * d_a.pitch..]).for_each(|(sum, part)| *sum += part);
                let sums = &mut d_parameters[pair.first + 1];
                for (&output, part) in projection.rows.iter().zip(&d_b.values[row * d_b.pitch + first_output..]) {
                    sums[pair.b_place(output, inner)] += part * scale;
                }
            }
            first_output += projection.rows.len();
        }
    }
}
