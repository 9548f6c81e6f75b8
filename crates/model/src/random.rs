//! Models of well-known shapes with random weights, for measuring speed with no download.

use std::path::Path;

use anyhow::Result;
use half::bf16;
use rayon::prelude::*;
use rollbook_core::{Rng, did_you_mean, refuse};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::config::Config;
use crate::files::{CONFIG, INDEX};
use crate::shards::EMBEDDING;

/// Name, family, whether the head is tied, and then vocabulary, hidden size, MLP size, layers, heads, KV heads and head size.
const SHAPES: [(&str, &str, bool, [usize; 7]); 5] = [
    ("tiny", "qwen3", false, [1000, 48, 80, 2, 4, 2, 16]),
    ("smollm2-135m", "llama", true, [49_152, 576, 1536, 30, 9, 3, 64]),
    ("qwen3-0.6b", "qwen3", true, [151_936, 1024, 3072, 28, 16, 8, 128]),
    ("qwen3-4b", "qwen3", true, [151_936, 2560, 9728, 36, 32, 8, 128]),
    ("qwen3-8b", "qwen3", false, [151_936, 4096, 12_288, 36, 32, 8, 128]),
];

/// The `config.json` of a model.
pub struct Shape {
    config: Value,
    /// The standard deviation of the weights.
    spread: f32,
}

impl Shape {
    /// Finds a shape by its name, in any letter case.
    pub fn named(name: &str) -> Result<Self> {
        let Some((_, family, is_tied, sizes)) = SHAPES.iter().find(|shape| shape.0.eq_ignore_ascii_case(name)) else {
            let names = SHAPES.map(|shape| shape.0);
            refuse!("there is no shape `{name}`; the shapes are {}{}", names.join(", "), did_you_mean(name, names));
        };
        Ok(Self::new(family, *is_tied, *sizes, 0.02))
    }

    /// One narrow layer with the attention of `config`, whose MLP is wide enough to need every kind of product.
    #[doc(hidden)]
    pub fn sample_of(config: &Config) -> Self {
        let family = if config.head_norms { "qwen3" } else { "llama" };
        Self::new(family, true, [500, 32, 4096, 1, config.heads / config.kv_heads, 1, config.head_size], 0.1)
    }

    fn new(family: &str, is_tied: bool, sizes: [usize; 7], spread: f32) -> Self {
        let [vocabulary, hidden, mlp, layers, heads, kv_heads, head_size] = sizes;
        let config = json!({
            "model_type": family, "tie_word_embeddings": is_tied, "vocab_size": vocabulary, "hidden_size": hidden,
            "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "head_dim": head_size, "max_position_embeddings": 65_536,
            "rms_norm_eps": 1e-6, "rope_theta": 1e6,
        });
        Self { config, spread }
    }

    /// The same, as the model reads it.
    pub fn config(&self) -> Result<Config> {
        Config::parse(&self.config)
    }

    /// Writes the model in bf16, a layer to a shard, as transformers would start it: norms are 1, and the rest has a spread of 0.02.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let config = self.config()?;
        let table = |name: &str| (name.to_owned(), vec![config.vocab_size, config.hidden]);
        let mut shards = vec![vec![table(EMBEDDING), ("model.norm.weight".to_owned(), vec![config.hidden])]];
        shards.extend((!config.tied_head).then(|| vec![table("lm_head.weight")]));
        for layer in 0..config.layers {
            let mut tensors = Vec::from_iter(
                config.linears().iter().map(|linear| (linear.name, vec![linear.outputs, linear.inputs])),
            );
            tensors.extend(["input_layernorm", "post_attention_layernorm"].map(|name| (name, vec![config.hidden])));
            if config.head_norms {
                tensors.extend(["self_attn.q_norm", "self_attn.k_norm"].map(|name| (name, vec![config.head_size])));
            }
            shards.push(
                tensors
                    .into_iter()
                    .map(|(name, shape)| (format!("model.layers.{layer}.{name}.weight"), shape))
                    .collect(),
            );
        }
        let mut weight_map = Map::new();
        for (index, tensors) in shards.into_iter().enumerate() {
            let file = format!("model-{index:05}.safetensors");
            let data: Vec<_> = tensors.par_iter().map(|tensor| values(tensor, self.spread)).collect();
            weight_map.extend(tensors.iter().map(|(name, _)| (name.clone(), json!(file))));
            let views = tensors
                .into_iter()
                .zip(&data)
                .map(|((name, shape), bytes)| Ok((name, TensorView::new(Dtype::BF16, shape, bytes)?)));
            safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, &folder.join(file))?;
        }
        std::fs::write(folder.join(INDEX), json!({"metadata": {}, "weight_map": weight_map}).to_string())?;
        Ok(std::fs::write(folder.join(CONFIG), self.config.to_string())?)
    }
}

fn values((name, shape): &(String, Vec<usize>), spread: f32) -> Vec<u8> {
    let mut rng = Rng::new(0, name);
    let mut value = || if shape.len() == 1 { 1.0 } else { (rng.uniform() as f32 - 0.5) * spread * 12f32.sqrt() };
    (0..shape.iter().product::<usize>()).flat_map(|_| bf16::from_f32(value()).to_le_bytes()).collect()
}
