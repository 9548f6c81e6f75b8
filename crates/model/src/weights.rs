//! The frozen weights of a model, and reading them from one safetensors file or several.

use std::path::PathBuf;

use anyhow::Result;
use burn::prelude::*;

use crate::config::Config;
use crate::kernels::{Kernels, Matrix};
use crate::precision::Precision;
use crate::projections::{Grouped, Product};
use crate::shards::{EMBEDDING, HEAD, Shards};
use crate::tensors::{Saved, matrix, scaled};

/// Vectors are kept as one-row matrices in f32.
pub(crate) struct Weights<K: Kernels> {
    /// `[vocabulary, hidden]`.
    pub embedding: K::Frozen,
    pub layers: Vec<LayerWeights<K>>,
    pub norm: Matrix<K>,
    /// `None` if it is the embedding.
    head: Option<K::Frozen>,
}

pub(crate) struct LayerWeights<K: Kernels> {
    pub attention_norm: Matrix<K>,
    pub mlp_norm: Matrix<K>,
    /// These are the norms of queries and of keys.
    pub head_norms: Option<[Matrix<K>; 2]>,
    pub linears: Grouped<Linear<K>>,
}

pub(crate) struct Linear<K: Kernels> {
    pub weight: K::Frozen,
    pub bias: Option<Matrix<K>>,
}

impl<K: Kernels> Weights<K> {
    pub(crate) fn read(
        paths: &[PathBuf],
        config: &Config,
        precision: Precision,
        device: &Device<K::Backend>,
    ) -> Result<Self> {
        let shards = Shards::new(paths)?;
        let table = |name: &str| {
            shards.open(&[name], |files| {
                let shape = [config.vocab_size, config.hidden];
                let saved = Saved::find(&files[0], name, &shape)?;
                Ok(K::load(shape, &|row, values| saved.widen(row * config.hidden, values), precision, device))
            })
        };
        let row = |name: &str, size| anyhow::Ok(matrix(shards.vector(name, size)?, [1, size], device));

        let layer = |index| {
            let name = |suffix: &str| format!("model.layers.{index}.{suffix}");
            let head_norm = |suffix| row(&name(suffix), config.head_size);
            let head_norms =
                || anyhow::Ok([head_norm("self_attn.q_norm.weight")?, head_norm("self_attn.k_norm.weight")?]);
            let mut linears = Grouped::default();
            for (linears, products) in linears.iter_mut().zip(config.products(K::JOINS)) {
                for product in products {
                    linears.push(Linear::read(&shards, &name(""), &product, config, precision, device)?);
                }
            }
            Ok(LayerWeights {
                attention_norm: row(&name("input_layernorm.weight"), config.hidden)?,
                mlp_norm: row(&name("post_attention_layernorm.weight"), config.hidden)?,
                head_norms: config.head_norms.then(head_norms).transpose()?,
                linears,
            })
        };
        Ok(Self {
            norm: scaled(row("model.norm.weight", config.hidden)?, config.scales.output),
            embedding: table(EMBEDDING)?,
            head: (!config.tied_head).then(|| table(HEAD)).transpose()?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
        })
    }

    /// `[vocabulary, hidden]`.
    pub(crate) fn head(&self) -> &K::Frozen {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}

impl<K: Kernels> Linear<K> {
    /// `layer` starts the names of its tensors.
    fn read(
        shards: &Shards<'_>,
        layer: &str,
        product: &Product,
        config: &Config,
        precision: Precision,
        device: &Device<K::Backend>,
    ) -> Result<Self> {
        let linears = config.linears();
        let shapes = Vec::from_iter(product.projections.iter().map(|projection| &linears[projection.linear]));
        let names = Vec::from_iter(shapes.iter().map(|shape| format!("{layer}{}.weight", shape.name)));
        let weight = shards.open(&Vec::from_iter(names.iter().map(String::as_str)), |files| {
            let saved = files.iter().zip(&names).zip(&shapes);
            let saved = saved.map(|((file, name), shape)| Saved::find(file, name, &[shape.outputs, shape.inputs]));
            let saved = saved.collect::<Result<Vec<_>>>()?;
            let read = |output: usize, values: &mut [f32]| {
                let (place, row) = product.locate(output);
                saved[place].widen(row * product.inputs, values);
            };
            Ok(K::load([product.outputs(), product.inputs], &read, precision, device))
        })?;
        let mut bias = Vec::new();
        for (shape, projection) in shapes.iter().zip(&product.projections).filter(|(shape, _)| shape.has_bias) {
            bias.extend(
                &shards.vector(&format!("{layer}{}.bias", shape.name), shape.outputs)?[projection.rows.clone()],
            );
        }
        Ok(Self { weight, bias: (!bias.is_empty()).then(|| matrix(bias, [1, product.outputs()], device)) })
    }
}
