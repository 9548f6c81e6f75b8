//! Rotary position encoding. The kernels pair element `j` of a head with element `j + size / 2`.
//!
//! Qwen3.5 rotates only the start of a head, and pairs the halves of that. So its queries and keys are read in
//! [another order](Rope::head_order), which changes no product of the two, and the other pairs turn by no angle.

use std::f64::consts::TAU;

use anyhow::Result;
use rayon::prelude::*;
use rollbook_core::{BlameInput, refuse};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::families::Family;

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// The angle per position of each pair of elements that turns.
    frequencies: Vec<f32>,
    /// Multiplies those pairs.
    magnitude: f32,
    head_size: usize,
}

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

/// YaRN (Peng et al., 2023), with the keys that transformers reads.
#[derive(Deserialize)]
struct Yarn {
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
}

impl Yarn {
    /// Slows the pairs that turn few times in the original context, and returns the magnitude.
    fn scale(&self, frequencies: &mut [f64], base: f64, context_length: f64) -> f64 {
        let size = 2.0 * frequencies.len() as f64;
        let original_length = self.original_max_position_embeddings.unwrap_or(context_length);
        let factor = self.factor.unwrap_or(context_length / original_length);
        let given = |value: Option<f64>| value.filter(|&value| value != 0.0);
        let pair_that_turns = |turns: f64| size * (original_length / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut low = pair_that_turns(given(self.beta_fast).unwrap_or(32.0));
        let mut high = pair_that_turns(given(self.beta_slow).unwrap_or(1.0));
        if self.truncate.unwrap_or(true) {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0);
        let high = high.min(size - 1.0);
        let span = if high == low { 0.001 } else { high - low };
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - low) / span).clamp(0.0, 1.0);
            *frequency *= slowed / factor + 1.0 - slowed;
        }
        let magnitude = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let weights = given(self.mscale).zip(given(self.mscale_all_dim));
        self.attention_factor.unwrap_or(weights.map_or(magnitude(1.0), |(own, all)| magnitude(own) / magnitude(all)))
    }
}

impl Rope {
    pub(crate) fn from_config(family: Family, config: &Value, head_size: usize) -> Result<Self> {
        // As in transformers, the older key replaces the newer one whole, unless it is empty.
        let has_older = config["rope_scaling"].as_object().is_some_and(|settings| !settings.is_empty());
        let mut settings = config[if has_older { "rope_scaling" } else { "rope_parameters" }].clone();
        if family == Family::GptOss && settings.is_null() {
            settings = json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
        }
        let number = |key: &str| settings[key].as_f64().or(config[key].as_f64());
        let base = number("rope_theta").unwrap_or(if family == Family::GptOss { 150_000.0 } else { 10_000.0 });
        let kind = settings["rope_type"].as_str().or(settings["type"].as_str()).unwrap_or("default");
        let share = match number("partial_rotary_factor") {
            share if family.is_qwen3_5() => share.unwrap_or(0.25),
            Some(share) if share != 1.0 && kind != "default" => {
                refuse!("`partial_rotary_factor` is {share}, which is not supported in this architecture")
            }
            _ => 1.0,
        };
        let rotated = (head_size as f64 * share) as usize;
        if rotated == 0 || rotated > head_size || !rotated.is_multiple_of(2) {
            refuse!("`partial_rotary_factor` is {share}, and must leave an even part of a head of {head_size}");
        }

        let mut frequencies =
            Vec::from_iter((0..rotated / 2).map(|pair| base.powf(-2.0 * pair as f64 / rotated as f64)));
        let mut magnitude = 1.0;
        match kind {
            "default" => {}
            "llama3" => {
                let scaling = Llama3Scaling::deserialize(&settings).blame("the RoPE scaling `llama3`")?;
                frequencies.iter_mut().for_each(|frequency| *frequency = scaling.scale(*frequency));
            }
            "yarn" => {
                let mut yarn = Yarn::deserialize(&settings).blame("the RoPE scaling `yarn`")?;
                let outer = config["original_max_position_embeddings"].as_f64();
                yarn.original_max_position_embeddings = outer.or(yarn.original_max_position_embeddings);
                magnitude =
                    yarn.scale(&mut frequencies, base, config["max_position_embeddings"].as_f64().unwrap_or(1.0));
            }
            other => refuse!("the RoPE scaling `{other}` is not supported"),
        }
        if !frequencies.iter().chain([&magnitude]).all(|value| value.is_finite()) {
            refuse!("`rope_theta` and the RoPE scaling `{kind}` give angles that are no numbers");
        }
        let frequencies = frequencies.into_iter().map(|frequency| frequency as f32).collect();
        Ok(Self { frequencies, magnitude: magnitude as f32, head_size })
    }

    /// For a model that encodes no positions.
    pub(crate) fn none(head_size: usize) -> Self {
        Self { frequencies: Vec::new(), magnitude: 1.0, head_size }
    }

    /// For each element of a head of queries or keys, its place in the saved head.
    pub(crate) fn head_order(&self) -> Vec<usize> {
        let pairs = self.frequencies.len();
        let middle_of_rest = pairs + self.head_size / 2;
        [0..pairs, 2 * pairs..middle_of_rest, pairs..2 * pairs, middle_of_rest..self.head_size]
            .into_iter()
            .flatten()
            .collect()
    }

    /// For each of `positions`, half a head of cosines and then their sines, all times `scale`.
    pub(crate) fn angles(&self, positions: &[usize], scale: f32) -> Vec<f32> {
        let mut rows = vec![0.0; positions.len() * self.head_size];
        rows.par_chunks_mut(self.head_size).zip(positions).with_min_len(256).for_each(|(row, &position)| {
            let (cosines, sines) = row.split_at_mut(self.head_size / 2);
            cosines.fill(scale);
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&self.frequencies) {
                let angle = position as f32 * frequency;
                *cosine = angle.cos() * self.magnitude * scale;
                *sine = angle.sin() * self.magnitude * scale;
            }
        });
        rows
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
            Rope::from_config(Family::Llama, &config, 4).unwrap().frequencies[1]
        };
        assert_eq!([json!({"rope_type": "default"}), json!({}), json!(null)].map(second_frequency), [0.5, 0.1, 0.1]);
    }
}
