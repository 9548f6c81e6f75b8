//! The transformer's forward pass over the nodes of a prefix tree.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::backend::Autodiff;
use burn::prelude::*;
use burn::tensor::activation::silu;

use crate::adapter::Adapter;
use crate::config::{Config, Projection};
use crate::tensors::indices;
use crate::tree::PrefixTree;
use crate::weights::Weights;

/// Up to this many rows, rearranging a weight matrix for a product costs about as much as the product.
const FEW_ROWS: usize = 128;

/// A base model on a device. Clones share their memory.
#[derive(Clone)]
pub struct Model<B: Backend> {
    /// Its shape.
    pub config: Config,
    /// Where its weights are.
    pub device: B::Device,
    pub(crate) weights: Weights<B>,
}

impl<B: Backend> Model<B> {
    /// Reads the weights from their safetensors files.
    pub fn read(config: Config, shards: &[PathBuf], device: B::Device) -> Result<Self> {
        Ok(Self { weights: Weights::read(shards, &config, &device)?, config, device })
    }

    pub(crate) fn frozen(&self) -> Model<Autodiff<B>> {
        Model { config: self.config.clone(), device: self.device.clone(), weights: self.weights.frozen() }
    }

    /// Checks that the model can read `ids`, as a mismatched tokenizer would otherwise crash a kernel.
    pub(crate) fn check(&self, ids: &[u32]) -> Result<()> {
        let Config { vocab_size, context_length, .. } = self.config;
        ensure!(ids.len() <= context_length, "{} tokens exceed the model's context of {context_length}", ids.len());
        let largest = ids.iter().max().map_or(0, |&id| id as usize);
        ensure!(largest < vocab_size, "token {largest} is outside the model's vocabulary of {vocab_size}");
        Ok(())
    }

    /// The final hidden state of each of `nodes`, as `[nodes, hidden]`.
    ///
    /// `attend` takes a layer's index and the nodes' queries, keys and values. It is the only part that
    /// differs between training and sampling, where earlier nodes' keys come from a cache.
    pub(crate) fn forward(
        &self,
        adapter: Option<&Adapter<B>>,
        tree: &PrefixTree,
        nodes: Range<usize>,
        mut attend: impl FnMut(usize, [Tensor<B, 2>; 3]) -> Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        let Self { config, device, weights } = self;
        let positions = tree.positions(nodes.clone());
        let query_rotation = config.rope.at(&positions, config.heads, device);
        let key_rotation = config.rope.at(&positions, config.kv_heads, device);

        let mut hidden = weights.embedding.clone().select(0, indices(tree.tokens(nodes), device));
        for (index, layer) in weights.layers.iter().enumerate() {
            let project = |projection: Projection, input: &Tensor<B, 2>| {
                let linear = &layer.linears[projection as usize];
                let mut output = product(input.clone(), &linear.weight);
                if let Some(bias) = &linear.bias {
                    output = output + bias.clone();
                }
                match adapter {
                    Some(adapter) => output + adapter.delta(index, projection, input.clone()),
                    None => output,
                }
            };

            let input = self.normalise(hidden.clone(), &layer.attention_norm);
            let [q, k] = [
                (Projection::Query, &layer.query_norm, &query_rotation),
                (Projection::Key, &layer.key_norm, &key_rotation),
            ]
            .map(|(projection, norm, rotation)| {
                let output = project(projection, &input);
                let [tokens, width] = output.dims();
                let mut heads = output.reshape([tokens * width / config.head_size, config.head_size]);
                if let Some(norm) = norm {
                    heads = self.normalise(heads, norm);
                }
                rotation.apply(heads).reshape([tokens, width])
            });
            let attended = attend(index, [q, k, project(Projection::Value, &input)]);
            hidden = project(Projection::Output, &attended) + hidden;

            let input = self.normalise(hidden.clone(), &layer.mlp_norm);
            let gated = silu(project(Projection::Gate, &input)) * project(Projection::Up, &input);
            hidden = project(Projection::Down, &gated) + hidden;
        }
        self.normalise(hidden, &weights.norm)
    }

    /// RMS normalisation of each row.
    fn normalise(&self, rows: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
        let scale = ((rows.clone() * rows.clone()).mean_dim(1) + self.config.norm_eps).sqrt().recip();
        rows * scale * weight.clone()
    }

    /// `[rows, vocabulary]` from final hidden states.
    pub(crate) fn logits(&self, hidden: Tensor<B, 2>) -> Tensor<B, 2> {
        product(hidden, &self.weights.head)
    }
}

/// `input · weightᵀ`. The CPU's matrix product rearranges its right side on every call, so for few rows
/// the input goes there, and the weights are only read.
fn product<B: Backend>(input: Tensor<B, 2>, weight: &Tensor<B, 2>) -> Tensor<B, 2> {
    let ([rows, _], [outputs, _]) = (input.dims(), weight.dims());
    if rows > FEW_ROWS {
        return input.matmul(weight.clone().transpose());
    }
    // Flattening lays the transpose out row by row, which is what later operations are quick on.
    weight.clone().matmul(input.transpose()).transpose().reshape([rows * outputs]).reshape([rows, outputs])
}
