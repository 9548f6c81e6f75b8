//! Takes on a PEFT adapter that was made elsewhere, and names one of ours as another program wants it.

use anyhow::{Context, Result, bail};
use rollbook_core::{fingerprint, sha256};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::adapter::{Adapter, AdapterFiles, LAYERS, Lora};
use crate::config::Config;
use crate::hub::is_commit;
use crate::kernels::Cpu;
use crate::linears::Coverage;
use crate::tensors;

/// Settings that do not change what a trained adapter computes, or that are read elsewhere. PEFT keeps gaining
/// variants of LoRA, so any other must be unset.
const HARMLESS: [&str; 26] = [
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_alpha",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "revision",
    "runtime_config",
    "target_modules",
    "target_parameters",
    "task_type",
    "unsloth_fixed",
    "use_rslora",
];
/// What [`LAYERS`] is where the model was loaded with its part for images.
const MULTIMODAL_LAYERS: &str = "base_model.model.model.language_model.layers.";
/// Others, such as PiSSA, change the base model's weights, and the adapter only fits the changed ones.
const PLAIN_INITIALISATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

impl AdapterFiles {
    /// A hash of both files.
    pub fn fingerprint(&self) -> String {
        fingerprint(json!([sha256(&self.config), sha256(&self.weights)]))
    }

    #[doc(hidden)]
    pub fn covers_experts(&self) -> bool {
        serde_json::from_slice(&self.config)
            .is_ok_and(|settings| Coverage::from_peft(&settings) == Coverage::LinearsAndExperts)
    }

    /// The same policy as an adapter on every linear layer. Those that it lacks start as in [`Adapter::new`].
    pub fn adopt(&self, config: &Config, seed: u64, base_model: &str, revision: Option<&str>) -> Result<Self> {
        let settings: Value = serde_json::from_slice(&self.config).context("adapter_config.json")?;
        check(&settings)?;
        check_base(&settings, base_model, revision)?;
        let lora = Lora::from_peft(&settings)?;
        let device = Default::default();
        let mut config = config.clone();
        if self.covers_experts() {
            config.coverage = Coverage::LinearsAndExperts;
        }
        let mut adapter = Adapter::<Cpu>::new(&config, lora, seed, &device);
        let file = SafeTensors::deserialize(&self.weights).context("adapter_model.safetensors")?;
        let mut shapes = lora.shapes(&config);
        if file.names().iter().any(|name| name.starts_with(MULTIMODAL_LAYERS)) {
            shapes.iter_mut().for_each(|(name, _)| *name = name.replace(LAYERS, MULTIMODAL_LAYERS));
        }
        if let Some(name) = file.names().into_iter().filter(|name| shapes.iter().all(|(known, _)| known != name)).min()
        {
            bail!("the tensor `{name}` is no LoRA matrix of this model's attention, MLP layers or experts");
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
        adapter.to_peft(&config, base_model, revision)
    }

    /// The adapter as a server must have it, if that differs. A server loads a model with its part for images, if it
    /// has one, and would pass over names that lack that.
    #[doc(hidden)]
    pub fn for_server(&self, config: &Config) -> Result<Option<Self>> {
        if !config.is_multimodal {
            return Ok(None);
        }
        let file = SafeTensors::deserialize(&self.weights).context("adapter_model.safetensors")?;
        let renamed = file.iter().map(|(name, tensor)| (name.replace(LAYERS, MULTIMODAL_LAYERS), tensor));
        Ok(Some(Self { weights: safetensors::serialize(renamed, None)?, config: self.config.clone() }))
    }
}

fn check(settings: &Value) -> Result<()> {
    if settings["peft_type"] != "LORA" {
        bail!("its `peft_type` is {}, and only LORA is supported", settings["peft_type"]);
    }
    let start = settings["init_lora_weights"].as_str().map(str::to_lowercase);
    if let Some(start) = start.filter(|start| !PLAIN_INITIALISATIONS.contains(&start.as_str())) {
        bail!("it was initialised by `{start}`, which changes the base model; convert it to plain LoRA with PEFT");
    }
    // PEFT names the two by their order, so one alone would be taken for the other.
    let parameters =
        Vec::from_iter(settings["target_parameters"].as_array().into_iter().flatten().filter_map(Value::as_str));
    for name in &parameters {
        let module = name.strip_suffix("gate_up_proj").or(name.strip_suffix("down_proj"));
        if !module.is_some_and(|module| {
            ["gate_up_proj", "down_proj"].iter().all(|end| parameters.contains(&&*format!("{module}{end}")))
        }) {
            bail!(
                "its `target_parameters` has `{name}`; of a layer's experts, cover both `gate_up_proj` and `down_proj`, and nothing else"
            );
        }
    }
    let unset = [json!(null), json!(false), json!([]), json!({}), json!("none")];
    let mut set = settings.as_object().into_iter().flatten().filter(|(_, value)| !unset.contains(value));
    if let Some((key, _)) = set.find(|(key, _)| !HARMLESS.contains(&key.as_str())) {
        bail!("it sets `{key}`, which is not supported; merge it into its model, and train that");
    }
    Ok(())
}

/// An adapter of another model of the same shape would load, and mean nothing. Models move between the hub and
/// folders, so only the last parts of their names are compared.
fn check_base(settings: &Value, base_model: &str, revision: Option<&str>) -> Result<()> {
    let Some(theirs) = settings["base_model_name_or_path"].as_str().filter(|name| !name.is_empty()) else {
        return Ok(());
    };
    let advice = "if they are the same weights, correct or remove that key in adapter_config.json";
    if short_name(theirs) != short_name(base_model) {
        bail!("its `base_model_name_or_path` is `{theirs}`, and the pipeline's model is `{base_model}`; {advice}");
    }
    let their_commit = settings["revision"].as_str().filter(|revision| is_commit(revision));
    if let Some((theirs, ours)) = their_commit.zip(revision).filter(|(theirs, ours)| theirs != ours) {
        bail!("its `revision` is {theirs}, and the pipeline's model is at {ours}; set model.revision, or {advice}");
    }
    Ok(())
}

/// `model`, from `owner/model`, from `/some/folder/model/`, or from its snapshot in the hub's cache.
fn short_name(name: &str) -> String {
    let cached = name.split_once("/snapshots/").and_then(|(repository, _)| repository.rsplit_once("--"));
    let name = cached.map_or(name, |(_, model)| model);
    name.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_that_are_known_to_be_plain_lora_may_be_set() {
        let with = |key: &str, value: Value| check(&json!({"peft_type": "LORA", "bias": "none", key: value}));
        assert!(with("use_new_variant", json!(false)).is_ok() && with("init_lora_weights", json!("gaussian")).is_ok());
        assert!(with("target_parameters", json!(["7.mlp.experts.down_proj", "7.mlp.experts.gate_up_proj"])).is_ok());
        for (key, value) in [
            ("use_new_variant", json!(true)),
            ("target_parameters", json!(["experts.down_proj"])),
            ("target_parameters", json!(["gate.weight"])),
            ("bias", json!("all")),
            ("init_lora_weights", json!("new")),
        ] {
            assert!(with(key, value).is_err(), "{key}");
        }
    }

    #[test]
    fn a_base_model_is_known_under_any_of_its_paths_and_at_no_other_commit() {
        let ours = "a".repeat(40);
        let fits = |name: &str, revision: &str| {
            check_base(&json!({"base_model_name_or_path": name, "revision": revision}), "owner/Model-1B", Some(&ours))
                .is_ok()
        };
        assert!(fits("/mnt/model-1b/", "main") && fits("/hub/models--owner--Model-1B/snapshots/abc", &ours));
        assert!(!fits("owner/Model-1B-Instruct", "main") && !fits("owner/Model-1B", &"b".repeat(40)));
    }
}
