//! A model's `config.json`, in both the current and the older spelling.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use rollbook_kernels::Heads;
use serde::Deserialize;
use serde_json::Value;

use crate::granite::{self, Scales};
use crate::rope::Rope;

/// Granite 4, whose dense models have this type too.
const GRANITE_4: &str = "granitemoehybrid";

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
    /// Whether the gate and the up projection are saved, and so adapted, as one matrix.
    pub(crate) joined_mlp: bool,
    pub(crate) rope: Rope,
    pub(crate) scales: Scales,
}

#[derive(Deserialize)]
struct Saved {
    vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    shared_intermediate_size: Option<usize>,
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
        if !["llama", "qwen2", "qwen3", "granite", GRANITE_4].contains(&family) {
            refuse!("the architecture `{family}` is not supported; use a Llama, Qwen2, Qwen3 or dense Granite model");
        }
        if family == GRANITE_4 {
            granite::check_dense(json)?;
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
        let mlp = match family {
            GRANITE_4 => saved.shared_intermediate_size.unwrap_or(1024),
            _ => saved.intermediate_size,
        };
        let sizes = [heads, head_size, saved.vocab_size, saved.hidden_size, mlp];
        if sizes.contains(&0) || !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            refuse!("{heads} heads of size {head_size} with {kv_heads} key-value heads is not a possible shape");
        }
        let scales = if family.starts_with("granite") { Scales::of_granite(json, head_size)? } else { Scales::NONE };
        let has_positions = family != GRANITE_4 || json["position_embedding_type"] == "rope";
        let rope = if has_positions { Rope::from_config(json, head_size)? } else { Rope::none(head_size) };
        Ok(Self {
            vocab_size: saved.vocab_size,
            context_length: saved.max_position_embeddings,
            hidden: saved.hidden_size,
            mlp,
            layers: saved.num_hidden_layers,
            heads,
            kv_heads,
            head_size,
            norm_eps: saved.rms_norm_eps * scales.epsilon,
            tied_head: saved.tie_word_embeddings,
            qkv_bias: family == "qwen2" || saved.attention_bias,
            output_bias: family != "qwen2" && saved.attention_bias,
            mlp_bias: ["llama", "granite"].contains(&family) && saved.mlp_bias,
            head_norms: family == "qwen3",
            joined_mlp: family == GRANITE_4,
            rope,
            scales,
        })
    }

    #[doc(hidden)]
    pub fn attention_heads(&self) -> Heads {
        Heads { kv: self.kv_heads, group: self.heads / self.kv_heads, size: self.head_size }
    }

    /// The saved linear layers of one transformer layer, whose projections are in the order of [`Projection`].
    pub(crate) fn linears(&self) -> Vec<LinearShape> {
        let Self { hidden, mlp, .. } = *self;
        let queries = self.heads * self.head_size;
        let keys = self.kv_heads * self.head_size;
        let linear = |name, outputs, inputs, has_bias| LinearShape { name, outputs, inputs, has_bias, projections: 1 };
        let mut linears = vec![
            linear("self_attn.q_proj", queries, hidden, self.qkv_bias),
            linear("self_attn.k_proj", keys, hidden, self.qkv_bias),
            linear("self_attn.v_proj", keys, hidden, self.qkv_bias),
            linear("self_attn.o_proj", hidden, queries, self.output_bias),
        ];
        if self.joined_mlp {
            linears.extend([
                LinearShape { projections: 2, ..linear("shared_mlp.input_linear", 2 * mlp, hidden, false) },
                linear("shared_mlp.output_linear", hidden, mlp, false),
            ]);
        } else {
            linears.extend([
                linear("mlp.gate_proj", mlp, hidden, self.mlp_bias),
                linear("mlp.up_proj", mlp, hidden, self.mlp_bias),
                linear("mlp.down_proj", hidden, mlp, self.mlp_bias),
            ]);
        }
        linears
    }
}

/// A linear layer as it is saved.
pub(crate) struct LinearShape {
    pub name: &'static str,
    pub outputs: usize,
    pub inputs: usize,
    pub has_bias: bool,
    /// How many projections it holds, each as an equal run of its outputs.
    pub projections: usize,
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

    #[test]
    fn granite_4_is_read_only_if_it_is_dense() {
        let dense = json!({
            "model_type": GRANITE_4, "vocab_size": 8, "max_position_embeddings": 8, "hidden_size": 8,
            "intermediate_size": 8, "shared_intermediate_size": 6, "num_hidden_layers": 2, "num_attention_heads": 2,
            "rms_norm_eps": 1e-6, "layer_types": ["attention", "full_attention"], "num_local_experts": 0,
        });
        assert_eq!(Config::parse(&dense).unwrap().mlp, 6);
        for (key, value, cause) in [
            ("layer_types", json!(["attention", "mamba"]), "Mamba"),
            ("layer_types", json!(null), "Mamba"),
            ("num_local_experts", json!(4), "experts"),
            ("residual_multiplier", json!(0), "`residual_multiplier` is 0"),
        ] {
            let mut config = dense.clone();
            config[key] = value;
            let error = Config::parse(&config).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
