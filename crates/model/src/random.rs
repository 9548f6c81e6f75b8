//! Models of well-known shapes with random weights, for measuring speed with no download.

use std::path::Path;

use anyhow::Result;
use half::bf16;
use rayon::prelude::*;
use rollbook_core::{Rng, did_you_mean, refuse};
use rollbook_kernels::internal::{BLOCK, Code, DeltaHeads};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::architecture::{LayerKind, Mixer};
use crate::config::Config;
use crate::files::{CONFIG, INDEX};
use crate::linears::LinearShape;
use crate::shards::{EMBEDDING, HEAD, TRUNK};

/// Name, family, whether the head is tied, and then vocabulary, hidden size, MLP size, layers, heads, KV heads and head size.
const SHAPES: [(&str, &str, bool, [usize; 7]); 7] = [
    ("tiny", "qwen3", false, [1000, 48, 80, 2, 4, 2, 16]),
    ("smollm2-135m", "llama", true, [49_152, 576, 1536, 30, 9, 3, 64]),
    ("qwen3-0.6b", "qwen3", true, [151_936, 1024, 3072, 28, 16, 8, 128]),
    ("qwen3-4b", "qwen3", true, [151_936, 2560, 9728, 36, 32, 8, 128]),
    ("qwen3-8b", "qwen3", false, [151_936, 4096, 12_288, 36, 32, 8, 128]),
    ("qwen3.5-0.8b", "qwen3_5_text", true, [248_320, 1024, 3584, 24, 8, 2, 256]),
    ("gpt-oss-20b", "gpt_oss", false, [201_088, 2880, 2880, 24, 64, 8, 64]),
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
        let shape = Self::new(family, *is_tied, *sizes, 0.02);
        Ok(match *family {
            "gpt_oss" => shape.with_packed_experts(32, 4),
            "qwen3_5_text" => {
                shape.with_recurrence(DeltaHeads { key_heads: 16, key_size: 128, value_heads: 16, value_size: 128 })
            }
            _ => shape,
        })
    }

    /// One narrow layer for each kind of mixer that `config` has, with its heads, and an MLP that is wide enough to need every
    /// kind of product. Each token goes to every expert, so that rounding changes no route.
    #[doc(hidden)]
    pub fn sample_of(config: &Config) -> Self {
        let of = |family, layers, mlp| {
            Self::new(family, true, [500, 32, mlp, layers, config.heads / config.kv_heads, 1, config.head_size], 0.1)
        };
        let experts = json!({"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64});
        match (config.recurrence(), config.has_experts()) {
            (Some(recurrence), has_experts) => {
                let heads = DeltaHeads { key_heads: 1, value_heads: 2, ..recurrence.heads };
                let family = if has_experts { "qwen3_5_moe_text" } else { "qwen3_5_text" };
                of(family, 2, 64).with_recurrence(heads).with(experts).with(json!({"full_attention_interval": 2}))
            }
            _ if config.attention.sinks => {
                of("gpt_oss", 2, 64).with_packed_experts(2, 2).with(json!({"sliding_window": 40}))
            }
            (None, true) => of("qwen3_moe", 1, 64).with(experts),
            (None, false) => of(if config.attention.head_norms { "qwen3" } else { "llama" }, 1, 4096),
        }
    }

    fn with(mut self, settings: Value) -> Self {
        settings.as_object().into_iter().flatten().for_each(|(key, value)| self.config[key] = value.clone());
        self
    }

    fn with_packed_experts(self, count: usize, active: usize) -> Self {
        let packed = json!({"quant_method": "mxfp4"});
        self.with(json!({"num_local_experts": count, "num_experts_per_tok": active, "quantization_config": packed}))
    }

    fn with_recurrence(self, heads: DeltaHeads) -> Self {
        self.with(json!({
            "linear_num_key_heads": heads.key_heads, "linear_key_head_dim": heads.key_size, "linear_conv_kernel_dim": 4,
            "linear_num_value_heads": heads.value_heads, "linear_value_head_dim": heads.value_size,
        }))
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

    /// Writes the model in bf16, a layer to a shard, as transformers would start it: norms scale by 1, and the rest has a spread of 0.02.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let config = self.config()?;
        let table = |name: String| Random::new(name, [config.vocab_size, config.hidden], Fill::Weights);
        let norm = Random::new(format!("{TRUNK}norm.weight"), [config.hidden], norm_fill(&config));
        let mut shards = vec![vec![table(format!("{TRUNK}{EMBEDDING}")), norm]];
        shards.extend((!config.tied_head).then(|| vec![table(HEAD.to_owned())]));
        for (index, &layer) in config.layers.iter().enumerate() {
            let in_layer = |tensor: Random| Random { name: format!("{TRUNK}layers.{index}.{}", tensor.name), ..tensor };
            let linears = config.linears(layer).into_iter().flat_map(|linear| of_linear(&config, &linear));
            shards.push(linears.chain(vectors(&config, layer)).map(in_layer).collect());
        }
        let mut weight_map = Map::new();
        for (index, tensors) in shards.into_iter().enumerate() {
            let file = format!("model-{index:05}.safetensors");
            let data: Vec<_> = tensors.par_iter().map(|tensor| tensor.bytes(self.spread)).collect();
            weight_map.extend(tensors.iter().map(|tensor| (tensor.name.clone(), json!(file))));
            let views = tensors.into_iter().zip(&data).map(|(Random { name, shape, fill }, bytes)| {
                let format = if matches!(fill, Fill::Codes | Fill::Exponents) { Dtype::U8 } else { Dtype::BF16 };
                Ok((name, TensorView::new(format, shape, bytes)?))
            });
            safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, &folder.join(file))?;
        }
        std::fs::write(folder.join(INDEX), json!({"metadata": {}, "weight_map": weight_map}).to_string())?;
        Ok(std::fs::write(folder.join(CONFIG), self.config.to_string())?)
    }
}

/// A tensor that is still to be drawn.
struct Random {
    name: String,
    shape: Vec<usize>,
    fill: Fill,
}

#[derive(Clone, Copy)]
enum Fill {
    Weights,
    Constant(f32),
    /// These two are of weights in MXFP4.
    Codes,
    Exponents,
}

impl Random {
    fn new<const N: usize>(name: impl Into<String>, shape: [usize; N], fill: Fill) -> Self {
        Self { name: name.into(), shape: shape.into(), fill }
    }

    fn bytes(&self, spread: f32) -> Vec<u8> {
        /// The standard deviation of MXFP4's levels.
        const LEVELS: f32 = 2.9;
        let count = self.shape.iter().product();
        let mut rng = Rng::new(0, &self.name);
        let mut weight = || bf16::from_f32((rng.uniform() as f32 - 0.5) * spread * 12f32.sqrt());
        match self.fill {
            Fill::Weights => (0..count).flat_map(|_| weight().to_le_bytes()).collect(),
            Fill::Constant(value) => bf16::from_f32(value).to_le_bytes().repeat(count),
            Fill::Codes => (0..count / 8).flat_map(|_| rng.bits().to_le_bytes()).collect(),
            Fill::Exponents => vec![(127.0 + (spread / LEVELS).log2().round()) as u8; count],
        }
    }
}

fn norm_fill(config: &Config) -> Fill {
    Fill::Constant(if config.family.is_qwen3_5() { 0.0 } else { 1.0 })
}

fn of_linear(config: &Config, linear: &LinearShape) -> Vec<Random> {
    let LinearShape { ref name, outputs, inputs, matrices, has_bias, .. } = *linear;
    let (mut tensors, bias) = match config.experts().filter(|_| linear.is_of_experts()) {
        None => (
            vec![Random::new(format!("{name}.weight"), [outputs, inputs], Fill::Weights)],
            Random::new(format!("{name}.bias"), [outputs], Fill::Weights),
        ),
        Some(experts) => {
            let codes_shape = [matrices, outputs, inputs / BLOCK, Code::Mxfp4.block_bytes()];
            let weights = match experts.is_mxfp4 {
                true => vec![
                    Random::new(format!("{name}_blocks"), codes_shape, Fill::Codes),
                    Random::new(format!("{name}_scales"), [matrices, outputs, inputs / BLOCK], Fill::Exponents),
                ],
                false => vec![Random::new(name, [matrices, outputs, inputs], Fill::Weights)],
            };
            (weights, Random::new(format!("{name}_bias"), [matrices, outputs], Fill::Weights))
        }
    };
    tensors.extend(has_bias.then_some(bias));
    tensors
}

/// A layer's tensors that are no part of a linear layer.
fn vectors(config: &Config, layer: LayerKind) -> Vec<Random> {
    let norm = |module: &str, size| Random::new(format!("{module}.weight"), [size], norm_fill(config));
    let mut tensors = vec![norm("input_layernorm", config.hidden), norm("post_attention_layernorm", config.hidden)];
    if let Mixer::Recurrent(recurrence) = layer.mixer {
        let heads = recurrence.heads;
        tensors.extend([
            Random::new(
                "linear_attn.conv1d.weight",
                [recurrence.widths().iter().sum(), 1, recurrence.lags + 1],
                Fill::Constant(0.4),
            ),
            Random::new("linear_attn.A_log", [heads.value_heads], Fill::Constant(-2.0)),
            Random::new("linear_attn.dt_bias", [heads.value_heads], Fill::Weights),
            Random::new("linear_attn.norm.weight", [heads.value_size], Fill::Constant(1.0)),
        ]);
        return tensors;
    }
    if config.attention.head_norms {
        tensors.extend(["self_attn.q_norm", "self_attn.k_norm"].map(|module| norm(module, config.head_size)));
    }
    tensors.extend(config.attention.sinks.then(|| Random::new("self_attn.sinks", [config.heads], Fill::Constant(2.0))));
    tensors
}
