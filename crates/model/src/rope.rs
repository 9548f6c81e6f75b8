//! Rotary position encoding. Llama and Qwen pair element `j` of a head with element `j + size / 2`.

use std::f64::consts::TAU;

use anyhow::Result;
use burn::prelude::*;
use rollbook_core::refuse;
use serde::Deserialize;
use serde_json::Value;

/// The angle per position of each pair of elements.
#[derive(Clone, Debug)]
pub(crate) struct Rope(Vec<f32>);

#[derive(Deserialize)]
struct Llama3Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Llama3Scaling {
    /// Slows the low frequencies by `factor`, keeps the high ones, and blends those between.
    fn scale(&self, frequency: f64) -> f64 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}

impl Rope {
    pub(crate) fn from_config(config: &Value, head_size: usize) -> Result<Self> {
        let settings = &config[if config["rope_parameters"].is_object() { "rope_parameters" } else { "rope_scaling" }];
        let base = settings["rope_theta"].as_f64().or(config["rope_theta"].as_f64()).unwrap_or(10_000.0);
        let scaling = match settings["rope_type"].as_str().or(settings["type"].as_str()) {
            None | Some("default") => None,
            Some("llama3") => Some(Llama3Scaling::deserialize(settings)?),
            Some(other) => refuse!("the RoPE scaling `{other}` is not supported"),
        };
        let frequencies = (0..head_size / 2)
            .map(|pair| base.powf(-2.0 * pair as f64 / head_size as f64))
            .map(|frequency| scaling.as_ref().map_or(frequency, |scaling| scaling.scale(frequency)) as f32);
        Ok(Self(frequencies.collect()))
    }

    /// The rotation of `heads` heads at each of `positions`.
    pub(crate) fn at<B: Backend>(&self, positions: &[usize], heads: usize, device: &B::Device) -> Rotation<B> {
        let size = 2 * self.0.len();
        let (mut cos, mut sin) = (Vec::new(), Vec::new());
        for &position in positions {
            let angles = || self.0.iter().map(|frequency| position as f32 * frequency);
            let head_cos: Vec<f32> = angles().chain(angles()).map(f32::cos).collect();
            let head_sin: Vec<f32> = angles().map(|angle| -angle.sin()).chain(angles().map(f32::sin)).collect();
            cos.extend(head_cos.repeat(heads));
            sin.extend(head_sin.repeat(heads));
        }
        let table = |values| Tensor::from_data(TensorData::new(values, [positions.len() * heads, size]), device);
        let swap: Vec<f32> =
            (0..size * size).map(|cell| f32::from(cell % size == (cell / size + size / 2) % size)).collect();
        Rotation {
            cos: table(cos),
            sin: table(sin),
            swap: Tensor::from_data(TensorData::new(swap, [size, size]), device),
        }
    }
}

/// Tables with one row per token and head, made once and used by every layer.
pub(crate) struct Rotation<B: Backend> {
    cos: Tensor<B, 2>,
    sin: Tensor<B, 2>,
    /// Swaps the halves of a head. A product is cheaper than slicing and joining, above all backwards.
    swap: Tensor<B, 2>,
}

impl<B: Backend> Rotation<B> {
    /// Rotates `[tokens × heads, head size]`.
    pub(crate) fn apply(&self, heads: Tensor<B, 2>) -> Tensor<B, 2> {
        heads.clone().matmul(self.swap.clone()) * self.sin.clone() + heads * self.cos.clone()
    }
}
