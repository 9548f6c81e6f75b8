//! A model's `config.json`, in both the current and the older spelling.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rollbook_core::{BlameInput, refuse};
use rollbook_kernels::Heads;
use serde_json::Value;

use crate::architecture::{AttentionExtras, Experts, FeedForward, LayerKind, Mixer, Recurrence};
use crate::families::{Family, flag_or, positive_or, size, size_or};
use crate::granite::{self, Scales};
use crate::kernels::Kernels;
use crate::linears::Coverage;
use crate::precision::Precision;
use crate::rope::Rope;

/// The shape of a supported model.
#[derive(Clone, Debug)]
pub struct Config {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The most tokens that the model can read.
    pub context_length: usize,
    pub(crate) family: Family,
    pub(crate) hidden: usize,
    pub(crate) layers: Vec<LayerKind>,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) attention: AttentionExtras,
    pub(crate) norm_eps: f32,
    pub(crate) tied_head: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) rope: Rope,
    pub(crate) scales: Scales,
    /// Whether the text model is one part of a model that also reads images.
    pub(crate) is_multimodal: bool,
    /// The bits that the layers' matrices are rounded to as they are read.
    pub(crate) quantize: Option<usize>,
    /// Whether a model in bf16 is to attend in bf16 too, where that is faster.
    bf16_attention: bool,
    /// What a new adapter covers.
    pub(crate) coverage: Coverage,
}

impl Config {
    /// Reads `config.json`, and refuses a model that would be computed wrongly.
    pub fn read(path: &Path) -> Result<Self> {
        let parse = || Self::parse(&serde_json::from_str(&std::fs::read_to_string(path)?)?);
        parse().blame(path.display())
    }

    pub(crate) fn parse(whole: &Value) -> Result<Self> {
        let family = Family::of(whole)?;
        let is_multimodal = family.is_qwen3_5() && whole["text_config"].is_object();
        let json = if is_multimodal { &whole["text_config"] } else { whole };
        let generates = |class: &str| {
            class.ends_with("ForCausalLM") || family.is_qwen3_5() && class.ends_with("ForConditionalGeneration")
        };
        if let Some(class) = whole["architectures"][0].as_str().filter(|class| !generates(class)) {
            refuse!("`{class}` does not generate text; use a causal language model");
        }
        check_quantisation(family, &whole["quantization_config"])?;
        check_quantisation(family, &json["quantization_config"])?;
        check_settings(family, json)?;

        let hidden = size(json, "hidden_size")?;
        let heads = size(json, "num_attention_heads")?;
        let kv_heads = size_or(json, "num_key_value_heads", heads)?;
        let head_size = size_or(json, "head_dim", hidden / heads)?;
        if head_size == 0 || !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            refuse!("{heads} heads of size {head_size} with {kv_heads} key-value heads is not a possible shape");
        }
        let scales = if family.is_granite() { Scales::of_granite(json, head_size)? } else { Scales::NONE };
        let has_positions = family != Family::Granite4 || json["position_embedding_type"] == "rope";
        let usual_epsilon = if family == Family::GptOss { 1e-5 } else { 1e-6 };
        Ok(Self {
            vocab_size: size(json, "vocab_size")?,
            context_length: size(json, "max_position_embeddings")?,
            family,
            hidden,
            layers: family.layers(json)?,
            heads,
            kv_heads,
            head_size,
            attention: family.attention(json)?,
            norm_eps: positive_or(json, "rms_norm_eps", usual_epsilon)? as f32 * scales.epsilon,
            tied_head: flag_or(json, "tie_word_embeddings", false)? || whole["tie_word_embeddings"] == true,
            mlp_bias: matches!(family, Family::Llama | Family::Granite) && flag_or(json, "mlp_bias", false)?,
            rope: if has_positions { Rope::from_config(family, json, head_size)? } else { Rope::none(head_size) },
            scales,
            is_multimodal,
            quantize: None,
            bf16_attention: false,
            coverage: Coverage::Linears,
        })
    }

    /// Has the layers' matrices rounded to 8 or 4 bits as they are read.
    #[doc(hidden)]
    pub fn quantize(&mut self, bits: Option<usize>) {
        self.quantize = bits;
    }

    #[doc(hidden)]
    pub fn quantized(&self) -> Option<usize> {
        self.quantize
    }

    /// Lets a model in bf16 attend in bf16 too, where that is faster.
    #[doc(hidden)]
    pub fn allow_bf16_attention(&mut self, is_allowed: bool) {
        self.bf16_attention = is_allowed;
    }

    /// Whether keys and values go through [`Kernels::round_heads`].
    pub(crate) fn attends_in_bf16<K: Kernels>(&self, precision: Precision) -> bool {
        self.bf16_attention && precision == Precision::Bf16 && K::gains_from_bf16_attention()
    }

    /// Has new adapters cover the experts too.
    #[doc(hidden)]
    pub fn adapt_experts(&mut self) -> Result<()> {
        if !self.has_experts() {
            refuse!("this model has no experts");
        }
        self.coverage = Coverage::LinearsAndExperts;
        Ok(())
    }

    #[doc(hidden)]
    pub fn has_experts(&self) -> bool {
        self.experts().is_some()
    }

    #[doc(hidden)]
    pub fn attention_heads(&self) -> Heads {
        Heads { kv: self.kv_heads, group: self.heads / self.kv_heads, size: self.head_size }
    }

    /// Fails unless `route` is empty, or one that a token can take through this model.
    #[doc(hidden)]
    pub fn check_route(&self, route: &[u16]) -> Result<()> {
        let Some(&largest) = route.iter().max() else { return Ok(()) };
        let Experts { active, count, .. } =
            self.experts().context("the sampler gave routes, and this model has no experts")?;
        let layers = self.layers.len();
        ensure!(
            route.len() == layers * active && usize::from(largest) < count,
            "the sampler's route for a token has {} experts, numbered up to {largest}, and this model takes {active} of {count} in each of {layers} layers",
            route.len()
        );
        Ok(())
    }

    /// All layers that have experts have the same kind.
    pub(crate) fn experts(&self) -> Option<Experts> {
        self.layers.iter().find_map(|layer| match layer.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Dense { .. } => None,
        })
    }

    /// All recurrent layers have one shape.
    pub(crate) fn recurrence(&self) -> Option<Recurrence> {
        self.layers.iter().find_map(|layer| match layer.mixer {
            Mixer::Recurrent(recurrence) => Some(recurrence),
            Mixer::Attention { .. } => None,
        })
    }
}

fn check_quantisation(family: Family, settings: &Value) -> Result<()> {
    let method = settings["quant_method"].as_str().unwrap_or("unnamed");
    if settings.is_null() || family == Family::GptOss && method == "mxfp4" {
        return Ok(());
    }
    refuse!(
        "weights that were quantised by `{method}` are not supported; use the model's bf16 or f32 release, \
         with model.quantize if it is too large"
    )
}

fn check_settings(family: Family, json: &Value) -> Result<()> {
    if family == Family::Granite4 {
        granite::check_dense(json)?;
    }
    if json["use_sliding_window"] == true {
        refuse!("`use_sliding_window` is set, and sliding-window attention is supported only in GPT-OSS");
    }
    if let Some(activation) = json["hidden_act"].as_str().filter(|&name| name != "silu") {
        refuse!("the activation `{activation}` is not supported");
    }
    if json["is_causal"] == false {
        refuse!("`is_causal` is false; use a causal language model");
    }
    if json["per_layer_config"].as_object().is_some_and(|layers| !layers.is_empty()) {
        refuse!("`per_layer_config` is not supported");
    }
    // transformers ignores this key, and would look for a gate that such a model does not have.
    if family.is_qwen3_5() && json["attn_output_gate"] == false {
        refuse!("`attn_output_gate` is false, which is not supported");
    }
    Ok(())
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
        assert!(Config::parse(&good).unwrap().attention.qkv_bias);
        for (key, value, cause) in [
            ("model_type", json!("qwen3_next"), "`qwen3_next` is not supported"),
            ("architectures", json!(["Qwen2ForSequenceClassification"]), "does not generate text"),
            ("quantization_config", json!({"bits": 4}), "quantised"),
            ("use_sliding_window", json!(true), "sliding-window"),
            ("rope_scaling", json!({"type": "dynamic", "factor": 4.0}), "`dynamic`"),
            ("quantization_config", json!({"quant_method": "mxfp4"}), "`mxfp4`"),
            ("num_hidden_layers", json!(1u64 << 40), "from 1 to 1024"),
            ("num_key_value_heads", json!(3), "not a possible shape"),
        ] {
            let mut config = good.clone();
            config[key] = value;
            let error = Config::parse(&config).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn kinds_of_layers_and_routing_that_are_not_implemented_are_refused_by_name() {
        let good = json!({
            "model_type": "gpt_oss", "vocab_size": 8, "max_position_embeddings": 8, "hidden_size": 8,
            "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "num_local_experts": 4,
            "num_experts_per_tok": 2,
        });
        let layers = Config::parse(&good).unwrap().layers;
        assert!(matches!(layers[0].mixer, Mixer::Attention { window: Some(128) }));
        assert!(matches!(layers[1].mixer, Mixer::Attention { window: None }));
        for (key, value, cause) in [
            ("layer_types", json!(["chunked_attention", "full_attention"]), "`chunked_attention`"),
            ("layer_types", json!(["full_attention"]), "what layer 1 is"),
            ("num_experts_per_tok", json!(5), "from 1 to 4"),
            ("quantization_config", json!({"quant_method": "bitsandbytes"}), "`bitsandbytes`"),
            ("partial_rotary_factor", json!(0.5), "`partial_rotary_factor`"),
            ("swiglu_limit", json!(null), "`swiglu_limit`"),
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
            "model_type": "granitemoehybrid", "vocab_size": 8, "max_position_embeddings": 8, "hidden_size": 8,
            "intermediate_size": 8, "shared_intermediate_size": 6, "num_hidden_layers": 2, "num_attention_heads": 2,
            "rms_norm_eps": 1e-6, "layer_types": ["attention", "full_attention"], "num_local_experts": 0,
        });
        assert!(matches!(Config::parse(&dense).unwrap().layers[0].feed_forward, FeedForward::Dense { width: 6 }));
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
