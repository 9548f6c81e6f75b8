//! Takes on a PEFT adapter that was made elsewhere.

use anyhow::{Context, Result, bail};
use rollbook_core::{fingerprint, sha256};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::adapter::{Adapter, AdapterFiles, Lora};
use crate::config::Config;
use crate::kernels::Cpu;
use crate::tensors;

/// Options under which PEFT computes something other than plain LoRA.
const UNSUPPORTED: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
];
/// These change the base model's weights, and the adapter only fits the changed ones.
const REWRITING_INITIALISATIONS: [&str; 4] = ["pissa", "olora", "corda", "loftq"];

impl AdapterFiles {
    /// A hash of both files.
    pub fn fingerprint(&self) -> String {
        fingerprint(json!([sha256(&self.config), sha256(&self.weights)]))
    }

    /// The same policy as an adapter on every linear layer. Those that it lacks start as in [`Adapter::new`].
    pub fn adopt(&self, config: &Config, seed: u64, base_model: &str, revision: Option<&str>) -> Result<Self> {
        let settings: Value = serde_json::from_slice(&self.config).context("adapter_config.json")?;
        check(&settings)?;
        let (lora, device) = (Lora::from_peft(&settings)?, Default::default());
        let (mut adapter, shapes) = (Adapter::<Cpu>::new(config, lora, seed, &device), lora.shapes(config));
        let file = SafeTensors::deserialize(&self.weights).context("adapter_model.safetensors")?;
        if let Some(name) = file.names().into_iter().filter(|name| shapes.iter().all(|(known, _)| known != name)).min()
        {
            bail!("the tensor `{name}` is no LoRA matrix of this model's attention or MLP layers");
        }
        if file.is_empty() {
            bail!("adapter_model.safetensors has no tensors");
        }
        for (pair, shapes) in adapter.parameters.chunks_mut(2).zip(shapes.chunks(2)) {
            if shapes.iter().any(|(name, _)| file.tensor(name).is_ok()) {
                for (parameter, (name, shape)) in pair.iter_mut().zip(shapes) {
                    *parameter = tensors::read(&file, name, *shape, &device)?;
                }
            }
        }
        adapter.to_peft(config, base_model, revision)
    }
}

fn check(settings: &Value) -> Result<()> {
    if settings["peft_type"] != "LORA" {
        bail!("its `peft_type` is {}, and only LORA is supported", settings["peft_type"]);
    }
    let is_set = |key: &&str| ![json!(null), json!(false), json!([]), json!({})].contains(&settings[*key]);
    if let Some(key) = UNSUPPORTED.into_iter().find(is_set) {
        bail!("it sets `{key}`, which is not supported; merge it into its model, and train that");
    }
    let start = settings["init_lora_weights"].as_str().unwrap_or_default().to_lowercase();
    if REWRITING_INITIALISATIONS.iter().any(|name| start.starts_with(name)) {
        bail!("it was initialised by `{start}`, which changes the base model; convert it to plain LoRA with PEFT");
    }
    Ok(())
}
