//! A LoRA adapter on every linear layer of the transformer, and by choice on its experts, saved in PEFT's format.

use anyhow::{Context, Result, bail};
use burn::prelude::*;
use rollbook_core::Rng;
use serde_json::{Value, json};

use crate::config::Config;
use crate::linears::{Coverage, LinearShape};
use crate::tensors::{from_safetensors, to_safetensors};

const MAX_RANK: u64 = 1024;
/// The start of every parameter's name.
pub(crate) const LAYERS: &str = "base_model.model.model.layers.";

/// The size and strength of an adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lora {
    /// The inner size of each pair of matrices.
    pub rank: usize,
    /// The update is scaled by `alpha / rank`.
    pub alpha: f64,
}

/// The two files of a PEFT adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct AdapterFiles {
    /// `adapter_config.json`.
    pub config: Vec<u8>,
    /// `adapter_model.safetensors`.
    pub weights: Vec<u8>,
}

/// Adds `(alpha / rank) · B A x` to each linear layer's output.
#[derive(Clone)]
pub struct Adapter<B: Backend> {
    /// Its size and strength.
    pub lora: Lora,
    /// A `[rank, inputs]` then B `[outputs, rank]`, for each linear layer of each transformer layer.
    pub parameters: Vec<Tensor<B, 2>>,
}

impl Lora {
    /// Reads the settings of `adapter_config.json`.
    pub(crate) fn from_peft(settings: &Value) -> Result<Self> {
        let rank = settings["r"].as_u64().filter(|rank| (1..=MAX_RANK).contains(rank));
        let Some((rank, alpha)) = rank.zip(settings["lora_alpha"].as_f64()) else {
            bail!("adapter_config.json must have `lora_alpha`, and an `r` from 1 to {MAX_RANK}");
        };
        // Rank-stabilised LoRA divides by the root of the rank, which is the same as a larger alpha.
        let boost = if settings["use_rslora"] == true { (rank as f64).sqrt() } else { 1.0 };
        Ok(Self { rank: rank as usize, alpha: alpha * boost })
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// PEFT's name and the shape of each parameter of a new adapter, in the order of [`Adapter::parameters`].
    pub fn shapes(&self, config: &Config) -> Vec<(String, [usize; 2])> {
        self.shapes_under(config, config.coverage)
    }

    pub(crate) fn shapes_under(&self, config: &Config, coverage: Coverage) -> Vec<(String, [usize; 2])> {
        let mut shapes = Vec::new();
        for (layer, linear) in covered(config, coverage) {
            let name = |matrix| format!("{LAYERS}{layer}.{}.lora_{matrix}.weight", linear.peft_name());
            let inner = self.rank * linear.matrices;
            shapes.extend([(name('A'), [inner, linear.inputs]), (name('B'), [linear.outputs, inner])]);
        }
        shapes
    }
}

/// Each linear layer that an adapter covers, with the index of its layer.
fn covered(config: &Config, coverage: Coverage) -> impl Iterator<Item = (usize, LinearShape)> {
    let layers = config.layers.iter().enumerate();
    let linears =
        layers.flat_map(|(index, &layer)| config.linears(layer).into_iter().map(move |linear| (index, linear)));
    linears.filter(move |(_, linear)| linear.is_covered_by(coverage))
}

impl Coverage {
    /// What the adapter that has these settings covers.
    pub(crate) fn from_peft(settings: &Value) -> Self {
        let has_experts = settings["target_parameters"].as_array().is_some_and(|names| !names.is_empty());
        if has_experts { Self::LinearsAndExperts } else { Self::Linears }
    }

    /// How many of an adapter's parameters each layer has.
    pub(crate) fn parameter_counts(self, config: &Config) -> Vec<usize> {
        let mut counts = vec![0; config.layers.len()];
        covered(config, self).for_each(|(layer, _)| counts[layer] += 2);
        counts
    }
}

impl<B: Backend> Adapter<B> {
    /// An adapter that changes nothing yet. As in PEFT, A is uniform within `±1/√inputs` and B is zero.
    pub fn new(config: &Config, lora: Lora, seed: u64, device: &B::Device) -> Self {
        let parameters = lora.shapes(config).into_iter().enumerate().map(|(index, (name, shape))| {
            if index % 2 == 1 {
                return Tensor::zeros(shape, device);
            }
            let mut rng = Rng::new(seed, name);
            let bound = (shape[1] as f64).sqrt().recip();
            let values: Vec<f32> =
                (0..shape[0] * shape[1]).map(|_| ((2.0 * rng.uniform() - 1.0) * bound) as f32).collect();
            Tensor::from_data(TensorData::new(values, shape), device)
        });
        Self { lora, parameters: parameters.collect() }
    }

    /// Reads an adapter that covers every linear layer of `config`, and either all of its experts or none.
    pub fn from_peft(files: &AdapterFiles, config: &Config, device: &B::Device) -> Result<Self> {
        let settings = serde_json::from_slice(&files.config).context("adapter_config.json")?;
        let lora = Lora::from_peft(&settings)?;
        let shapes = lora.shapes_under(config, Coverage::from_peft(&settings));
        let parameters = from_safetensors(&files.weights, &shapes, device);
        Ok(Self { lora, parameters: parameters.context("adapter_model.safetensors")? })
    }

    pub(crate) fn coverage(&self, config: &Config) -> Coverage {
        let has_more = self.parameters.len() > Coverage::Linears.parameter_counts(config).into_iter().sum();
        if has_more { Coverage::LinearsAndExperts } else { Coverage::Linears }
    }

    /// PEFT's name and the shape of each of its parameters.
    #[doc(hidden)]
    pub fn shapes(&self, config: &Config) -> Vec<(String, [usize; 2])> {
        self.lora.shapes_under(config, self.coverage(config))
    }

    /// The elements of each layer's parameters, on the host.
    pub(crate) fn by_layer(&self, config: &Config) -> Vec<Vec<Vec<f32>>> {
        let floats =
            |parameter: &Tensor<B, 2>| parameter.to_data().convert::<f32>().into_vec().expect("it was just converted");
        let mut parameters = self.parameters.iter();
        let counts = self.coverage(config).parameter_counts(config).into_iter();
        counts.map(|count| parameters.by_ref().take(count).map(floats).collect()).collect()
    }

    /// The files that PEFT loads. `revision` is that of `base_model` on the Hugging Face hub.
    pub fn to_peft(&self, config: &Config, base_model: &str, revision: Option<&str>) -> Result<AdapterFiles> {
        let mut modules = Vec::new();
        let mut parameters = Vec::new();
        for (_, linear) in covered(config, self.coverage(config)) {
            // Beside experts, PEFT would take a bare `gate_proj` to mean theirs too, and at twice the rank.
            let name =
                if config.has_experts() { &linear.name } else { linear.name.rsplit('.').next().unwrap_or_default() };
            let targets = if linear.is_of_experts() { &mut parameters } else { &mut modules };
            if !targets.iter().any(|target| target == name) {
                targets.push(name.to_owned());
            }
        }
        let mut settings = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "revision": revision,
            "r": self.lora.rank,
            "lora_alpha": self.lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": modules,
            "inference_mode": true,
        });
        if !parameters.is_empty() {
            settings["target_parameters"] = parameters.into();
        }
        let names = self.shapes(config).into_iter().map(|(name, _)| name);
        Ok(AdapterFiles {
            config: serde_json::to_vec_pretty(&settings)?,
            weights: to_safetensors(names.zip(self.parameters.iter().cloned()))?,
        })
    }
}
