//! A model under an adapter, and the sums of that adapter's gradient.

use std::sync::Arc;

use anyhow::Result;
use burn::prelude::*;
use rayon::prelude::*;

use crate::adapter::{Adapter, Lora};
use crate::base::Model;
use crate::config::Config;
use crate::factors::{Layout, Pitched};
use crate::kernels::{Cpu, Kernels, Matrix};
use crate::layer::{FactorGradients, Factors};
use crate::projections::Grouped;
use crate::tensors::matrix;

/// A model with an adapter's factors on its device. Clones share their memory.
#[derive(Clone)]
pub struct Policy<K: Kernels> {
    pub(crate) model: Model<K>,
    /// Each layer has its own.
    pub(crate) factors: Arc<Vec<Grouped<Factors<K>>>>,
    pub(crate) lora: Lora,
}

/// The gradient of a policy's factors, summed on its device over one or more passes.
pub struct Sums<K: Kernels>(pub(crate) Vec<FactorGradients<K>>);

impl<K: Kernels> Model<K> {
    /// The adapter may be on any device.
    #[doc(hidden)]
    pub fn under<B: Backend>(&self, adapter: &Adapter<B>) -> Policy<K> {
        let products = self.config.products(K::JOINS);
        let lora = adapter.lora;
        let layers = adapter.parameters.chunks(2 * self.config.linears().len());
        let factors = K::map(layers.collect(), |parameters| {
            let values = Vec::from_iter(parameters.iter().map(|parameter| floats(parameter.to_data())));
            products.each_ref().map(|group| {
                Vec::from_iter(group.iter().map(|product| {
                    let layout = Layout { product, lora };
                    let read_a = |row, into: &mut [f32]| layout.read_a(&values, row, into);
                    let read_b = |row, into: &mut [f32]| layout.read_b(&values, row, into);
                    Factors {
                        a: K::load([layout.rank(), product.inputs], &read_a, self.precision, &self.device),
                        b: K::load([product.outputs(), layout.rank()], &read_b, self.precision, &self.device),
                    }
                }))
            })
        });
        Policy { model: self.clone(), factors: Arc::new(factors), lora }
    }
}

fn floats(data: TensorData) -> Vec<f32> {
    data.convert::<f32>().into_vec().expect("it was just converted")
}

impl<K: Kernels> Policy<K> {
    /// Starts the sums, before any pass.
    pub fn sums(&self) -> Sums<K> {
        Sums(self.factors.iter().map(|_| Default::default()).collect())
    }

    /// The gradient of each of the adapter's parameters, on the host.
    pub fn gradient(&self, Sums(layers): Sums<K>) -> Result<Vec<Tensor<Cpu, 2>>> {
        let matrices: Vec<Matrix<K>> = layers.into_iter().flatten().flatten().flatten().collect();
        let pitches = Vec::from_iter(matrices.iter().map(|matrix| matrix.dims()[1]));
        let found = K::read(matrices)?.into_iter().zip(pitches).map(|(values, pitch)| Pitched { values, pitch });
        Ok(of_parameters(&Vec::from_iter(found), &self.model.config, self.lora, K::JOINS))
    }
}

fn of_parameters(found: &[Pitched], config: &Config, lora: Lora, is_joined: bool) -> Vec<Tensor<Cpu, 2>> {
    let products = config.products(is_joined).concat();
    let shapes = lora.shapes(config);
    let mut gradients = Vec::from_iter(shapes.iter().map(|(_, [rows, width])| vec![0.0; rows * width]));
    let layers = gradients.par_chunks_mut(2 * config.linears().len());
    layers.zip(found.as_chunks().0.par_chunks(products.len())).for_each(|(d_parameters, d_factors)| {
        for (product, d_factors) in products.iter().zip(d_factors) {
            Layout { product, lora }.add_gradients(d_factors, d_parameters);
        }
    });
    gradients.into_iter().zip(shapes).map(|(values, (_, shape))| matrix(values, shape, &Default::default())).collect()
}
