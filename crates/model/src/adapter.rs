//! A LoRA adapter on every linear layer of the transformer, saved in PEFT's format.

use anyhow::{Context, Result, bail};
use burn::prelude::*;
use rollbook_core::Rng;
use serde_json::{Value, json};

use crate::config::Config;
use crate::tensors::{from_safetensors, to_safetensors};

const MAX_RANK: u64 = 1024;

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

    /// PEFT's name and the shape of each parameter, in the order of [`Adapter::parameters`].
    pub fn shapes(&self, config: &Config) -> Vec<(String, [usize; 2])> {
        let mut shapes = Vec::new();
        for layer in 0..config.layers {
            for linear in config.linears() {
                let name =
                    |matrix| format!("base_model.model.model.layers.{layer}.{}.lora_{matrix}.weight", linear.name);
                shapes.extend([(name('A'), [self.rank, linear.inputs]), (name('B'), [linear.outputs, self.rank])]);
            }
        }
        shapes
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

    /// Reads an adapter that covers every linear layer of `config`.
    pub fn from_peft(files: &AdapterFiles, config: &Config, device: &B::Device) -> Result<Self> {
        let lora = Lora::from_peft(&serde_json::from_slice(&files.config).context("adapter_config.json")?)?;
        let parameters = from_safetensors(&files.weights, &lora.shapes(config), device);
        Ok(Self { lora, parameters: parameters.context("adapter_model.safetensors")? })
    }

    /// The files that PEFT loads. `revision` is that of `base_model` on the Hugging Face hub.
    pub fn to_peft(&self, config: &Config, base_model: &str, revision: Option<&str>) -> Result<AdapterFiles> {
        let settings = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "revision": revision,
            "r": self.lora.rank,
            "lora_alpha": self.lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": Vec::from_iter(config.linears().iter().map(|linear| linear.name.rsplit('.').next())),
            "inference_mode": true,
        });
        let names = self.lora.shapes(config).into_iter().map(|(name, _)| name);
        Ok(AdapterFiles {
            config: serde_json::to_vec_pretty(&settings)?,
            weights: to_safetensors(names.zip(self.parameters.iter().cloned()))?,
        })
    }
}
