//! The frozen weights of a model, and reading them from one safetensors file or several.

use std::path::PathBuf;

use anyhow::Result;
use burn::prelude::*;

use crate::architecture::{LayerKind, Mixer, Recurrence};
use crate::config::Config;
use crate::kernels::{Kernels, Matrix};
use crate::linears::Role;
use crate::precision::Precision;
use crate::projections::{Grouped, Product};
use crate::saved_linear::{ProductWeights, SavedLinear};
use crate::shards::{EMBEDDING, HEAD, Shards};
use crate::tensors::{matrix, scaled};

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
    pub mixer_norm: Matrix<K>,
    pub mlp_norm: Matrix<K>,
    pub mixer: MixerWeights<K>,
    pub linears: Grouped<Linear<K>>,
    /// `[hidden, experts]`. An expert's weight multiplies its activations, so the bias of its output is added apart.
    pub expert_biases: Option<K::Frozen>,
}

pub(crate) enum MixerWeights<K: Kernels> {
    Attention(AttentionWeights<K>),
    Recurrent(RecurrentWeights<K>),
}

pub(crate) struct AttentionWeights<K: Kernels> {
    pub window: Option<usize>,
    /// These are the norms of queries and of keys.
    pub head_norms: Option<[Matrix<K>; 2]>,
    pub sinks: Option<Matrix<K>>,
}

pub(crate) struct RecurrentWeights<K: Kernels> {
    pub shape: Recurrence,
    /// For queries, keys and values: the weights of the token itself, and then those of each earlier one.
    pub convolutions: [Vec<Matrix<K>>; 3],
    /// With these weights, an RMS norm gives keys a length of 1, and queries one of `1 / √size`.
    pub head_norms: [Matrix<K>; 2],
    pub rates_and_biases: Matrix<K>,
    pub output_norm: Matrix<K>,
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
        let reader = Reader::<K> { shards: Shards::new(paths)?, config, precision, device };
        let layers = config.layers.iter().enumerate().map(|(index, &layer)| reader.layer(index, layer));
        Ok(Self {
            norm: scaled(reader.row(reader.norm("norm", config.hidden)?), config.scales.output),
            embedding: reader.table(&reader.shards.in_trunk(EMBEDDING))?,
            head: (!config.tied_head).then(|| reader.table(HEAD)).transpose()?,
            layers: layers.collect::<Result<_>>()?,
        })
    }

    /// `[vocabulary, hidden]`.
    pub(crate) fn head(&self) -> &K::Frozen {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}

struct Reader<'a, K: Kernels> {
    shards: Shards<'a>,
    config: &'a Config,
    precision: Precision,
    device: &'a Device<K::Backend>,
}

impl<K: Kernels> Reader<'_, K> {
    fn table(&self, name: &str) -> Result<K::Frozen> {
        let shape = [self.config.vocab_size, self.config.hidden];
        let saved = self.shards.floats(name, &shape)?;
        Ok(K::load(shape, &|row, values| saved.widen(row * values.len(), values), self.precision, self.device))
    }

    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.shards.floats(&self.shards.in_trunk(name), shape)?.values())
    }

    fn row(&self, values: Vec<f32>) -> Matrix<K> {
        let width = values.len();
        matrix(values, [1, width], self.device)
    }

    /// Qwen3.5 saves how far each weight is from 1.
    fn norm(&self, module: &str, size: usize) -> Result<Vec<f32>> {
        let offset = if self.config.family.is_qwen3_5() { 1.0 } else { 0.0 };
        Ok(self.values(&format!("{module}.weight"), &[size])?.into_iter().map(|weight| offset + weight).collect())
    }

    fn layer(&self, index: usize, layer: LayerKind) -> Result<LayerWeights<K>> {
        let config = self.config;
        let shapes = config.linears(layer);
        let saved = Vec::from_iter(shapes.iter().map(|shape| SavedLinear::find(&self.shards, config, index, shape)));
        let mut biases = saved.iter().map(SavedLinear::biases).collect::<Result<Vec<_>>>()?;
        let expert_biases =
            shapes.iter().position(|shape| shape.role == Role::ExpertsDown && shape.has_bias).map(|down| {
                let biases = std::mem::take(&mut biases[down]);
                let read = |output: usize, values: &mut [f32]| {
                    let column = biases[output..].iter().step_by(config.hidden);
                    values.iter_mut().zip(column).for_each(|(value, bias)| *value = *bias);
                };
                K::load([config.hidden, shapes[down].matrices], &read, self.precision, self.device)
            });
        let group =
            |products: Vec<Product>| products.iter().map(|product| self.linear(product, &saved, &biases)).collect();
        let norm = |module| anyhow::Ok(self.row(self.norm(&format!("layers.{index}.{module}"), config.hidden)?));
        Ok(LayerWeights {
            linears: config.products(layer, K::JOINS).into_iter().map(group).collect::<Result<_>>()?,
            mixer_norm: norm("input_layernorm")?,
            mlp_norm: norm("post_attention_layernorm")?,
            mixer: match layer.mixer {
                Mixer::Attention { window } => MixerWeights::Attention(self.attention(index, window)?),
                Mixer::Recurrent(shape) => MixerWeights::Recurrent(self.recurrent(index, shape)?),
            },
            expert_biases,
        })
    }

    /// `saved` and `biases` have a member for each of the layer's linear layers.
    fn linear(&self, product: &Product, saved: &[SavedLinear<'_>], biases: &[Vec<f32>]) -> Result<Linear<K>> {
        let matrices = product.projections.iter().map(|projection| saved[projection.linear].matrix(product.expert));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let shape = [product.outputs(), product.inputs];
        let bits = self.config.quantize.filter(|_| saved[product.projections[0].linear].shape.may_be_quantised());
        let locate = |output| {
            let (place, row) = product.locate(output);
            (&matrices[place], row)
        };
        let weight = match ProductWeights::new(shape, bits, locate) {
            ProductWeights::Exact(read) => K::load(shape, &*read, self.precision, self.device),
            ProductWeights::Quantised(matrix) => K::load_quantised(&matrix, self.precision, self.device),
        };
        let mut bias = Vec::new();
        for projection in product.projections.iter().filter(|projection| !biases[projection.linear].is_empty()) {
            let own = &biases[projection.linear][product.expert * saved[projection.linear].shape.outputs..];
            bias.extend(projection.rows.iter().map(|&row| own[row]));
        }
        Ok(Linear { weight, bias: (!bias.is_empty()).then(|| self.row(bias)) })
    }

    fn attention(&self, index: usize, window: Option<usize>) -> Result<AttentionWeights<K>> {
        let config = self.config;
        let head_norm = |module: &str| {
            let saved = self.norm(&format!("layers.{index}.self_attn.{module}"), config.head_size)?;
            anyhow::Ok(self.row(config.rope.head_order().into_iter().map(|element| saved[element]).collect()))
        };
        let head_norms = || anyhow::Ok([head_norm("q_norm")?, head_norm("k_norm")?]);
        let sinks = || anyhow::Ok(self.row(self.values(&format!("layers.{index}.self_attn.sinks"), &[config.heads])?));
        Ok(AttentionWeights {
            window,
            head_norms: config.attention.head_norms.then(head_norms).transpose()?,
            sinks: config.attention.sinks.then(sinks).transpose()?,
        })
    }

    fn recurrent(&self, index: usize, shape: Recurrence) -> Result<RecurrentWeights<K>> {
        let Recurrence { heads, lags } = shape;
        let values = |name: &str, shape: &[usize]| self.values(&format!("layers.{index}.linear_attn.{name}"), shape);
        let taps = values("conv1d.weight", &[shape.widths().iter().sum(), 1, lags + 1])?;
        let mut channels = taps.chunks(lags + 1);
        let convolutions = shape.widths().map(|width| {
            let own = Vec::from_iter(channels.by_ref().take(width));
            Vec::from_iter((0..=lags).map(|lag| self.row(own.iter().map(|taps| taps[lags - lag]).collect())))
        });
        let rates = values("A_log", &[heads.value_heads])?.into_iter().map(f32::exp);
        let size = heads.key_size as f32;
        Ok(RecurrentWeights {
            shape,
            convolutions,
            head_norms: [size, size.sqrt()].map(|divisor| self.row(vec![divisor.recip(); heads.key_size])),
            rates_and_biases: self.row(rates.chain(values("dt_bias", &[heads.value_heads])?).collect()),
            output_norm: self.row(values("norm.weight", &[heads.value_size])?),
        })
    }
}
