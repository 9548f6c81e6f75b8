//! A model's `config.json`, in both the current and the older spelling.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use rollbook_kernels::Heads;
use serde::Deserialize;
use serde_json::Value;

use crate::rope::Rope;

/// The shape of a supported model.
#[derive(Clone, Debug)]
pub struct Config {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The most tokens that the model can read.
    pub context_length: usize,
    pub(crate) hidden: usize,
    pub(crate) mlp: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) norm_eps: f32,
    pub(crate) tied_head: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) head_norms: bool,
    pub(crate) rope: Rope,
}

#[derive(Deserialize)]
struct Saved {
    vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

impl Config {
    /// Reads `config.json`, and refuses a model that would be computed wrongly.
    pub fn read(path: &Path) -> Result<Self> {
        let parse = || Self::parse(&serde_json::from_str(&std::fs::read_to_string(path)?)?);
        parse().blame(path.display())
    }

    pub(crate) fn parse(json: &Value) -> Result<Self> {
        let family = json["model_type"].as_str().unwrap_or("unnamed");
        if !["llama", "qwen2", "qwen3"].contains(&family) {
            refuse!("the architecture `{family}` is not supported; use a Llama, Qwen2 or Qwen3 model");
        }
        if let Some(class) = json["architectures"][0].as_str().filter(|class| !class.ends_with("ForCausalLM")) {
            refuse!("`{class}` does not generate text; use a causal language model");
        }
        if !json["quantization_config"].is_null() {
            refuse!("quantised weights are not supported; use the model's bf16 or f32 release");
        }
        if json["use_sliding_window"] == true {
            refuse!("sliding-window attention is not supported");
        }
        if let Some(activation) = json["hidden_act"].as_str().filter(|&name| name != "silu") {
            refuse!("the activation `{activation}` is not supported");
        }
        let saved = Saved::deserialize(json)?;
        let heads = saved.num_attention_heads;
        let kv_heads = saved.num_key_value_heads.unwrap_or(heads);
        let head_size = saved.head_dim.or(saved.hidden_size.checked_div(heads)).unwrap_or(0);
        let sizes = [heads, head_size, saved.vocab_size, saved.hidden_size, saved.intermediate_size];
        if sizes.contains(&0) || !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            refuse!("{heads} heads of size {head_size} with {kv_heads} key-value heads is not a possible shape");
        }
        Ok(Self {
            vocab_size: saved.vocab_size,
            context_length: saved.max_position_embeddings,
            hidden: saved.hidden_size,
            mlp: saved.intermediate_size,
            layers: saved.num_hidden_layers,
            heads,
            kv_heads,
            head_size,
            norm_eps: saved.rms_norm_eps,
            tied_head: saved.tie_word_embeddings,
            qkv_bias: family == "qwen2" || saved.attention_bias,
            output_bias: family != "qwen2" && saved.attention_bias,
            mlp_bias: family == "llama" && saved.mlp_bias,
            head_norms: family == "qwen3",
            rope: Rope::from_config(json, head_size)?,
        })
    }

    pub(crate) fn attention_heads(&self) -> Heads {
        Heads { kv: self.kv_heads, group: self.heads / self.kv_heads, size: self.head_size }
    }

    /// The linear layers of one transformer layer, in the order of [`Projection`].
    pub(crate) fn linears(&self) -> [LinearShape; Projection::COUNT] {
        let (queries, keys) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        [
            ("self_attn.q_proj", queries, self.hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, self.hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, self.hidden, self.qkv_bias),
            ("self_attn.o_proj", self.hidden, queries, self.output_bias),
            ("mlp.gate_proj", self.mlp, self.hidden, self.mlp_bias),
            ("mlp.up_proj", self.mlp, self.hidden, self.mlp_bias),
            ("mlp.down_proj", self.hidden, self.mlp, self.mlp_bias),
        ]
        .map(|(name, outputs, inputs, has_bias)| LinearShape { name, outputs, inputs, has_bias })
    }
}

/// Indexes the linear layers of one transformer layer.
#[derive(Clone, Copy)]
pub(crate) enum Projection {
    Query,
    Key,
    Value,
    Output,
    Gate,
    Up,
    Down,
}

impl Projection {
    pub(crate) const COUNT: usize = Self::Down as usize + 1;
}

pub(crate) struct LinearShape {
    pub name: &'static str,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn models_that_would_be_computed_wrongly_are_refused_by_cause() {
        let good = json!({
            "model_type": "qwen2", "vocab_size": 8, "max_position_embeddings": 8, "hidden_size": 8,
            "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "rms_norm_eps": 1e-6,
        });
        assert!(Config::parse(&good).unwrap().qkv_bias);
        for (key, value, cause) in [
            ("model_type", json!("qwen3_moe"), "`qwen3_moe` is not supported"),
            ("architectures", json!(["Qwen2ForSequenceClassification"]), "does not generate text"),
            ("quantization_config", json!({"bits": 4}), "quantised"),
            ("use_sliding_window", json!(true), "sliding-window"),
            ("rope_scaling", json!({"type": "yarn", "factor": 4.0}), "`yarn`"),
            ("num_key_value_heads", json!(0), "not a possible shape"),
        ] {
            let mut config = good.clone();
            config[key] = value;
            let error = Config::parse(&config).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
