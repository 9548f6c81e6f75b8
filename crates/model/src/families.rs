//! The families of models that are supported, and the layers that each one's `config.json` describes.
//!
//! Where a file is silent on something that no tensor's shape would give away, the default is that of transformers.

use anyhow::Result;
use rollbook_core::refuse;
use rollbook_kernels::internal::{Activation, DeltaHeads};
use serde_json::Value;

use crate::architecture::{AttentionExtras, ExpertFamily, Experts, FeedForward, LayerKind, Mixer, Recurrence};

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 4096;
/// A GPU's warp holds a column of the state in its registers.
const MAX_RECURRENT_HEAD_SIZE: usize = 512;
const MAX_CONVOLUTION: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3_5,
    Qwen3_5Moe,
    Granite,
    GraniteMoe,
    /// Its dense models have the type of its hybrid ones.
    Granite4,
    GptOss,
}

const MODEL_TYPES: [(&str, Family); 12] = [
    ("llama", Family::Llama),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
    ("qwen3_moe", Family::Qwen3Moe),
    ("qwen3_5", Family::Qwen3_5),
    ("qwen3_5_text", Family::Qwen3_5),
    ("qwen3_5_moe", Family::Qwen3_5Moe),
    ("qwen3_5_moe_text", Family::Qwen3_5Moe),
    ("granite", Family::Granite),
    ("granitemoe", Family::GraniteMoe),
    ("granitemoehybrid", Family::Granite4),
    ("gpt_oss", Family::GptOss),
];

/// A whole number from 1 to `most`.
fn bounded(json: &Value, key: &str, most: usize) -> Result<usize> {
    match json[key].as_u64() {
        Some(value) if (1..=most as u64).contains(&value) => Ok(value as usize),
        _ if json.get(key).is_none() => refuse!("`{key}` is missing"),
        _ => refuse!("`{key}` is {}, and must be a whole number from 1 to {most}", json[key]),
    }
}

pub(crate) fn size(json: &Value, key: &str) -> Result<usize> {
    bounded(json, key, MAX_SIZE)
}

pub(crate) fn size_or(json: &Value, key: &str, default: usize) -> Result<usize> {
    if json[key].is_null() { Ok(default) } else { size(json, key) }
}

pub(crate) fn positive_or(json: &Value, key: &str, default: f64) -> Result<f64> {
    match json.get(key).map_or(Some(default), Value::as_f64) {
        Some(value) if value > 0.0 => Ok(value),
        _ => refuse!("`{key}` is {}, and must be a number above 0", json[key]),
    }
}

pub(crate) fn flag_or(json: &Value, key: &str, default: bool) -> Result<bool> {
    match json.get(key).map_or(Some(default), Value::as_bool) {
        Some(value) => Ok(value),
        None => refuse!("`{key}` is {}, and must be true or false", json[key]),
    }
}

impl Family {
    pub(crate) fn of(json: &Value) -> Result<Self> {
        let name = json["model_type"].as_str().unwrap_or("unnamed");
        match MODEL_TYPES.iter().find(|(known, _)| *known == name) {
            Some(&(_, family)) => Ok(family),
            None => {
                let known = MODEL_TYPES.map(|(known, _)| known).join(", ");
                refuse!("the architecture `{name}` is not supported; those that are supported are {known}")
            }
        }
    }

    pub(crate) fn is_granite(self) -> bool {
        matches!(self, Self::Granite | Self::GraniteMoe | Self::Granite4)
    }

    pub(crate) fn is_qwen3_5(self) -> bool {
        matches!(self, Self::Qwen3_5 | Self::Qwen3_5Moe)
    }

    pub(crate) fn attention(self, json: &Value) -> Result<AttentionExtras> {
        let has_biases = flag_or(json, "attention_bias", self == Self::GptOss)?;
        Ok(AttentionExtras {
            qkv_bias: self == Self::Qwen2 || has_biases,
            output_bias: self != Self::Qwen2 && has_biases,
            head_norms: matches!(self, Self::Qwen3 | Self::Qwen3Moe) || self.is_qwen3_5(),
            sinks: self == Self::GptOss,
            output_gate: self.is_qwen3_5(),
        })
    }

    pub(crate) fn layers(self, json: &Value) -> Result<Vec<LayerKind>> {
        let count = bounded(json, "num_hidden_layers", MAX_LAYERS)?;
        let layer =
            |index| Ok(LayerKind { mixer: self.mixer(json, index)?, feed_forward: self.feed_forward(json, index)? });
        (0..count).map(layer).collect()
    }

    fn mixer(self, json: &Value, index: usize) -> Result<Mixer> {
        let (other_kind, interval) = match self {
            Self::GptOss => ("sliding_attention", 2),
            Self::Qwen3_5 | Self::Qwen3_5Moe => ("linear_attention", size_or(json, "full_attention_interval", 4)?),
            _ => return Ok(Mixer::Attention { window: None }),
        };
        let usual = if (index + 1).is_multiple_of(interval) { "full_attention" } else { other_kind };
        let listed = &json["layer_types"];
        match if listed.is_null() { Some(usual) } else { listed[index].as_str() } {
            Some("full_attention") => Ok(Mixer::Attention { window: None }),
            Some(kind) if kind != other_kind => {
                refuse!("`layer_types` has `{kind}`, which is not supported in this architecture")
            }
            Some(_) if self == Self::GptOss && json.get("sliding_window") == Some(&Value::Null) => {
                refuse!("`sliding_window` is null, and layer {index} needs one")
            }
            Some(_) if self == Self::GptOss => {
                Ok(Mixer::Attention { window: Some(size_or(json, "sliding_window", 128)?) })
            }
            Some(_) => Ok(Mixer::Recurrent(recurrence(json)?)),
            None => refuse!("`layer_types` does not say what layer {index} is"),
        }
    }

    fn feed_forward(self, json: &Value, index: usize) -> Result<FeedForward> {
        let has_experts = match self {
            Self::Qwen3Moe => {
                let is_listed = json["mlp_only_layers"].as_array().is_some_and(|dense| dense.contains(&index.into()));
                let has_any = json[expert_count_key(json)] != 0;
                has_any && !is_listed && (index + 1).is_multiple_of(size_or(json, "decoder_sparse_step", 1)?)
            }
            _ => matches!(self, Self::Qwen3_5Moe | Self::GraniteMoe | Self::GptOss),
        };
        Ok(match self {
            _ if has_experts => FeedForward::Experts(self.experts(json)?),
            Self::Granite4 => FeedForward::Dense { width: size_or(json, "shared_intermediate_size", 1024)? },
            _ => FeedForward::Dense { width: size(json, "intermediate_size")? },
        })
    }

    fn experts(self, json: &Value) -> Result<Experts> {
        let family = match self {
            Self::GraniteMoe => ExpertFamily::Granite,
            Self::GptOss => ExpertFamily::GptOss,
            _ => ExpertFamily::Qwen,
        };
        let count = bounded(json, expert_count_key(json), MAX_EXPERTS)?;
        let activation = match family {
            ExpertFamily::GptOss => Activation {
                sharpness: positive_or(json, "swiglu_alpha", 1.702)? as f32,
                limit: positive_or(json, "swiglu_limit", 7.0)? as f32,
                shift: 1.0,
            },
            _ => Activation::SWIGLU,
        };
        Ok(Experts {
            family,
            count,
            active: bounded(json, "num_experts_per_tok", count)?,
            width: size(
                json,
                if family == ExpertFamily::Qwen { "moe_intermediate_size" } else { "intermediate_size" },
            )?,
            is_normalised: self != Self::Qwen3Moe || flag_or(json, "norm_topk_prob", false)?,
            shared_width: (self == Self::Qwen3_5Moe)
                .then(|| size(json, "shared_expert_intermediate_size"))
                .transpose()?,
            activation,
            is_mxfp4: json["quantization_config"]["quant_method"] == "mxfp4",
        })
    }
}

/// transformers takes either name.
fn expert_count_key(json: &Value) -> &'static str {
    if json.get("num_experts").is_some() { "num_experts" } else { "num_local_experts" }
}

fn recurrence(json: &Value) -> Result<Recurrence> {
    let heads = DeltaHeads {
        key_heads: size(json, "linear_num_key_heads")?,
        key_size: bounded(json, "linear_key_head_dim", MAX_RECURRENT_HEAD_SIZE)?,
        value_heads: size(json, "linear_num_value_heads")?,
        value_size: bounded(json, "linear_value_head_dim", MAX_RECURRENT_HEAD_SIZE)?,
    };
    if !heads.value_heads.is_multiple_of(heads.key_heads) {
        refuse!("`linear_num_value_heads` must be a multiple of `linear_num_key_heads`");
    }
    Ok(Recurrence { heads, lags: bounded(json, "linear_conv_kernel_dim", MAX_CONVOLUTION)? - 1 })
}
