//! The frozen weights of a model, and reading them from one safetensors file or several.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn::backend::Autodiff;
use burn::prelude::*;
use memmap2::Mmap;
use rollbook_core::BlameInput;
use safetensors::SafeTensors;

use crate::config::Config;
use crate::tensors;

/// Vectors are kept as one-row matrices, ready to broadcast.
#[derive(Clone)]
pub(crate) struct Weights<B: Backend> {
    /// `[vocabulary, hidden]`.
    pub embedding: Tensor<B, 2>,
    pub layers: Vec<Layer<B>>,
    pub norm: Tensor<B, 2>,
    /// `[vocabulary, hidden]`; the same memory as `embedding` in a tied model.
    pub head: Tensor<B, 2>,
}

#[derive(Clone)]
pub(crate) struct Layer<B: Backend> {
    pub attention_norm: Tensor<B, 2>,
    pub mlp_norm: Tensor<B, 2>,
    pub query_norm: Option<Tensor<B, 2>>,
    pub key_norm: Option<Tensor<B, 2>>,
    /// Indexed by `Projection`.
    pub linears: Vec<Linear<B>>,
}

#[derive(Clone)]
pub(crate) struct Linear<B: Backend> {
    /// `[outputs, inputs]`.
    pub weight: Tensor<B, 2>,
    pub bias: Option<Tensor<B, 2>>,
}

impl<B: Backend> Weights<B> {
    pub(crate) fn read(paths: &[PathBuf], config: &Config, device: &B::Device) -> Result<Self> {
        let maps = paths.iter().map(|path| map(path).blame(path.display())).collect::<Result<Vec<_>>>()?;
        let shards = paths.iter().zip(&maps).map(|(path, map)| SafeTensors::deserialize(map).blame(path.display()));
        let shards = shards.collect::<Result<Vec<_>>>()?;
        let shard = |name: &str| {
            let holder = shards.iter().find(|shard| shard.tensor(name).is_ok());
            holder.with_context(|| format!("the tensor `{name}` is missing"))
        };
        let matrix = |name: &str, shape: [usize; 2]| tensors::read::<B, 2>(shard(name)?, name, shape, device);
        let row = |name: &str, size| anyhow::Ok(tensors::read::<B, 1>(shard(name)?, name, [size], device)?.unsqueeze());

        let layer = |index| {
            let name = |suffix: &str| format!("model.layers.{index}.{suffix}");
            let head_norm = |suffix| config.head_norms.then(|| row(&name(suffix), config.head_size)).transpose();
            let linears = config.linears().into_iter().map(|shape| {
                let name = name(shape.name);
                Ok(Linear {
                    weight: matrix(&format!("{name}.weight"), [shape.outputs, shape.inputs])?,
                    bias: shape.has_bias.then(|| row(&format!("{name}.bias"), shape.outputs)).transpose()?,
                })
            });
            Ok(Layer {
                attention_norm: row(&name("input_layernorm.weight"), config.hidden)?,
                mlp_norm: row(&name("post_attention_layernorm.weight"), config.hidden)?,
                query_norm: head_norm("self_attn.q_norm.weight")?,
                key_norm: head_norm("self_attn.k_norm.weight")?,
                linears: linears.collect::<Result<_>>()?,
            })
        };
        let table = [config.vocab_size, config.hidden];
        let embedding = matrix("model.embed_tokens.weight", table)?;
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: row("model.norm.weight", config.hidden)?,
            head: if config.tied_head { embedding.clone() } else { matrix("lm_head.weight", table)? },
            embedding,
        })
    }

    /// The same memory, as constants in a differentiable computation.
    pub(crate) fn frozen(&self) -> Weights<Autodiff<B>> {
        let lift = |tensor: &Tensor<B, 2>| Tensor::from_inner(tensor.clone());
        let linear = |linear: &Linear<B>| Linear { weight: lift(&linear.weight), bias: linear.bias.as_ref().map(lift) };
        let layers = self.layers.iter().map(|layer| Layer {
            attention_norm: lift(&layer.attention_norm),
            mlp_norm: lift(&layer.mlp_norm),
            query_norm: layer.query_norm.as_ref().map(lift),
            key_norm: layer.key_norm.as_ref().map(lift),
            linears: layer.linears.iter().map(linear).collect(),
        });
        Weights {
            embedding: lift(&self.embedding),
            layers: layers.collect(),
            norm: lift(&self.norm),
            head: lift(&self.head),
        }
    }
}

#[allow(unsafe_code)]
pub(crate) fn map(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: the map is only read, and only while the weights load. Downloads are renamed into
    // place whole, so nothing of ours changes a weights file that is open.
    unsafe { Mmap::map(&File::open(path)?) }
}
