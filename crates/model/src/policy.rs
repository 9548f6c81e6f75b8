//! A model under an adapter, and the sums of that adapter's gradient.

use std::sync::Arc;

use anyhow::Result;
use burn::prelude::*;
use rayon::prelude::*;

use crate::adapter::{Adapter, Lora};
use crate::architecture::LayerKind;
use crate::base::Model;
use crate::factors::{Layout, Pitched};
use crate::kernels::{Cpu, Kernels};
use crate::linears::Coverage;
use crate::projections::Grouped;
use crate::projector::{FactorGradients, Factors};
use crate::tensors::matrix;

/// A model with an adapter's factors on its device. Clones share their memory.
#[derive(Clone)]
pub struct Policy<K: Kernels> {
    pub(crate) model: Model<K>,
    /// Each layer has its own, for each product that the adapter covers.
    pub(crate) factors: Arc<Vec<Grouped<Option<Factors<K>>>>>,
    pub(crate) lora: Lora,
    coverage: Coverage,
}

/// The gradient of a policy's factors, summed on its device over one or more passes.
pub struct Sums<K: Kernels>(pub(crate) Vec<Grouped<FactorGradients<K>>>);

impl<K: Kernels> Model<K> {
    /// The adapter may be on any device.
    #[doc(hidden)]
    pub fn under<B: Backend>(&self, adapter: &Adapter<B>) -> Policy<K> {
        let lora = adapter.lora;
        let coverage = adapter.coverage(&self.config);
        let layers = self.config.layers.iter().zip(adapter.by_layer(&self.config));
        let factors = K::map(layers.collect(), |(&layer, parameters)| {
            let load = |layout: Layout| {
                let read_a = |row, into: &mut [f32]| layout.read_a(&parameters, row, into);
                let read_b = |row, into: &mut [f32]| layout.read_b(&parameters, row, into);
                Factors {
                    a: K::load([layout.rank(), layout.product.inputs], &read_a, self.precision, &self.device),
                    b: K::load([layout.product.outputs(), layout.rank()], &read_b, self.precision, &self.device),
                }
            };
            let groups = self.layouts(layer, lora, coverage).into_iter();
            groups.map(|group| group.into_iter().map(|layout| layout.map(load)).collect()).collect()
        });
        Policy { model: self.clone(), factors: Arc::new(factors), lora, coverage }
    }

    fn layouts(&self, layer: LayerKind, lora: Lora, coverage: Coverage) -> Grouped<Option<Layout>> {
        let linears = self.config.linears(layer);
        let layout = |product| Layout::of(product, &linears, lora, coverage);
        let groups = self.config.products(layer, K::JOINS).into_iter();
        groups.map(|group| group.into_iter().map(layout).collect()).collect()
    }
}

impl<K: Kernels> Policy<K> {
    /// Starts the sums, before any pass.
    pub fn sums(&self) -> Sums<K> {
        let layer = |groups: &Grouped<_>| groups.iter().map(|group| vec![None; group.len()]).collect();
        Sums(self.factors.iter().map(layer).collect())
    }

    /// The gradient of each of the adapter's parameters, on the host.
    pub fn gradient(&self, Sums(sums): Sums<K>) -> Result<Vec<Tensor<Cpu, 2>>> {
        let config = &self.model.config;
        // An expert that no token went to has no sums.
        let mut layouts = Vec::new();
        let mut matrices = Vec::new();
        for (&layer, sums) in config.layers.iter().zip(sums) {
            let products = self.model.layouts(layer, self.lora, self.coverage).into_iter().flatten();
            let summed = products.zip(sums.into_iter().flatten()).filter_map(|(layout, sums)| layout.zip(sums));
            let (own_layouts, own_sums): (Vec<_>, Vec<_>) = summed.unzip();
            layouts.push(own_layouts);
            matrices.extend(own_sums.into_flattened());
        }
        let pitches = Vec::from_iter(matrices.iter().map(|matrix| matrix.dims()[1]));
        let mut found = K::read(matrices)?.into_iter().zip(pitches).map(|(values, pitch)| Pitched { values, pitch });

        let mut shapes = self.lora.shapes_under(config, self.coverage).into_iter().map(|(_, shape)| shape);
        let layers = layouts.into_iter().zip(self.coverage.parameter_counts(config)).map(|(layouts, count)| {
            let d_factors = Vec::from_iter(found.by_ref().take(2 * layouts.len()));
            (layouts, d_factors, Vec::from_iter(shapes.by_ref().take(count)))
        });
        let layers = Vec::from_iter(layers).into_par_iter();
        Ok(layers.flat_map_iter(|(layouts, d_factors, shapes)| of_parameters(&layouts, &d_factors, shapes)).collect())
    }
}

/// From the gradients of one layer's factors to those of its parameters, which have `shapes`.
fn of_parameters(layouts: &[Layout], d_factors: &[Pitched], shapes: Vec<[usize; 2]>) -> Vec<Tensor<Cpu, 2>> {
    let mut gradients = Vec::from_iter(shapes.iter().map(|[rows, width]| vec![0.0; rows * width]));
    for (layout, d_factors) in layouts.iter().zip(d_factors.as_chunks().0) {
        layout.add_gradients(d_factors, &mut gradients);
    }
    gradients.into_iter().zip(shapes).map(|(values, shape)| matrix(values, shape, &Default::default())).collect()
}
