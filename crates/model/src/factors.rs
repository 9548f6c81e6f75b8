//! Between an adapter's parameters and the factors of each product, on the host.
//!
//! Where projections are joined, their A matrices are stacked, and their B matrices lie along the diagonal of one.

use crate::adapter::Lora;
use crate::projections::Product;

/// One product's share of a layer's parameters.
#[derive(Clone, Copy)]
pub(crate) struct Layout<'a> {
    pub product: &'a Product,
    pub lora: Lora,
}

/// A matrix's elements, row by row.
pub(crate) struct Pitched {
    pub values: Vec<f32>,
    /// The step from one row to the next.
    pub pitch: usize,
}

impl Layout<'_> {
    pub(crate) fn rank(&self) -> usize {
        self.lora.rank * self.product.projections.len()
    }

    /// `parameters` has A and then B of each of the layer's saved linear layers.
    pub(crate) fn read_a(&self, parameters: &[Vec<f32>], row: usize, into: &mut [f32]) {
        let a = &parameters[2 * self.product.projections[row / self.lora.rank].linear];
        into.copy_from_slice(&a[row % self.lora.rank * into.len()..][..into.len()]);
    }

    /// It includes the adapter's scale.
    pub(crate) fn read_b(&self, parameters: &[Vec<f32>], output: usize, into: &mut [f32]) {
        let rank = self.lora.rank;
        let scale = self.lora.scale() as f32;
        let (place, row) = self.product.locate(output);
        let b = &parameters[2 * self.product.projections[place].linear + 1];
        into.fill(0.0);
        into[place * rank..].iter_mut().zip(&b[row * rank..][..rank]).for_each(|(into, value)| *into = value * scale);
    }

    /// Adds the gradients of the factors, of which B's is transposed, to those of the layer's parameters.
    pub(crate) fn add_gradients(&self, [d_a, d_b]: &[Pitched; 2], d_parameters: &mut [Vec<f32>]) {
        let rank = self.lora.rank;
        let scale = self.lora.scale() as f32;
        let mut first_output = 0;
        for (place, projection) in self.product.projections.iter().enumerate() {
            for inner in 0..rank {
                let row = place * rank + inner;
                let sums =
                    &mut d_parameters[2 * projection.linear][inner * self.product.inputs..][..self.product.inputs];
                sums.iter_mut().zip(&d_a.values[row * d_a.pitch..]).for_each(|(sum, part)| *sum += part);
                let sums = &mut d_parameters[2 * projection.linear + 1];
                for (output, part) in projection.rows.clone().zip(&d_b.values[row * d_b.pitch + first_output..]) {
                    sums[output * rank + inner] += part * scale;
                }
            }
            first_output += projection.rows.len();
        }
    }
}
