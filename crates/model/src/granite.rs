//! What Granite's `config.json` adds to Llama's: four multipliers, and in Granite 4 the kinds of its layers.
//!
//! No multiplier needs an operation of its own, and none is folded into a matrix, where it would be rounded
//! and would change what an adapter means:
//!
//! - A layer adds `r · f(norm(h))` to `h`. We carry `h / r`, to which it adds `f` itself. A norm gives the same
//!   for that, once its epsilon is divided by `r²`.
//! - Attention's multiplier, over the usual `1 / √size`, is shared between the rotations of queries and keys.
//! - The logits' divisor goes into the final norm's weights.

use anyhow::Result;
use rollbook_core::refuse;
use serde_json::Value;

/// How a model's values are scaled, in the terms in which we compute it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scales {
    /// Multiplies the embeddings.
    pub embedding: f32,
    /// Multiplies the epsilon of every norm of the residual stream.
    pub epsilon: f32,
    /// Multiplies both queries and keys.
    pub rotation: f32,
    /// Multiplies the final hidden states.
    pub output: f32,
}

impl Scales {
    pub(crate) const NONE: Self = Self { embedding: 1.0, epsilon: 1.0, rotation: 1.0, output: 1.0 };

    pub(crate) fn of_granite(json: &Value, head_size: usize) -> Result<Self> {
        let embedding = multiplier(json, "embedding_multiplier")?;
        let residual = multiplier(json, "residual_multiplier")?;
        let attention = multiplier(json, "attention_multiplier")?;
        let logits_divisor = multiplier(json, "logits_scaling")?;
        Ok(Self {
            embedding: (embedding / residual) as f32,
            epsilon: residual.powi(-2) as f32,
            rotation: (attention * (head_size as f64).sqrt()).sqrt() as f32,
            output: logits_divisor.recip() as f32,
        })
    }
}

fn multiplier(json: &Value, key: &str) -> Result<f64> {
    match json.get(key).map_or(Some(1.0), Value::as_f64) {
        Some(value) if (1e-6..=1e6).contains(&value) => Ok(value),
        _ => refuse!("`{key}` is {}, and must be a number from 1e-6 to 1e6", json[key]),
    }
}

/// Refuses the kinds of Granite 4 that are not dense. Where the file is silent, transformers assumes both.
pub(crate) fn check_dense(json: &Value) -> Result<()> {
    let kinds = json["layer_types"].as_array().or(json["layers_block_type"].as_array());
    if !kinds.is_some_and(|kinds| kinds.iter().all(|kind| kind == "attention" || kind == "full_attention")) {
        refuse!("Granite's Mamba layers are not supported; use a model with no `-h-` in its name");
    }
    if json["num_local_experts"] != 0 {
        refuse!("Granite 4's mixtures of experts are not supported; use a dense one, or one of Granite 3");
    }
    Ok(())
}
