//! Rotary position encoding. Llama and Qwen pair element `j` of a head with element `j + size / 2`.

use std::f64::consts::TAU;

use anyhow::Result;
use rayon::prelude::*;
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
        // As in transformers, the older key replaces the newer one whole, unless it is empty.
        let has_older = config["rope_scaling"].as_object().is_some_and(|settings| !settings.is_empty());
        let settings = &config[if has_older { "rope_scaling" } else { "rope_parameters" }];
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

    /// For a model that encodes no positions.
    pub(crate) fn none(head_size: usize) -> Self {
        Self(vec![0.0; head_size / 2])
    }

    /// For each of `positions`, the cosines of its angles and then their sines, all times `scale`.
    pub(crate) fn angles(&self, positions: &[usize], scale: f32) -> Vec<f32> {
        let rows = positions.par_iter().with_min_len(256).flat_map_iter(|&position| {
            let angles = self.0.iter().map(move |frequency| position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(move |value| value * scale)
        });
        rows.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_older_key_wins_unless_it_is_empty() {
        let second_frequency = |older: Value| {
            let config = json!({"rope_theta": 4.0, "rope_scaling": older, "rope_parameters": {"rope_theta": 100.0}});
            Rope::from_config(&config, 4).unwrap().0[1]
        };
        assert_eq!([json!({"rope_type": "default"}), json!({}), json!(null)].map(second_frequency), [0.5, 0.1, 0.1]);
    }
}
