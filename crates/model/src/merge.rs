//! Writes a model with an adapter added into its weights.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use rollbook_core::BlameInput;
use safetensors::SafeTensors;
use serde_json::Value;

use crate::adapter::{Adapter, AdapterFiles};
use crate::files::{CONFIG, INDEX, ModelFiles};
use crate::kernels::Cpu;
use crate::shards::map;
use crate::tensors::{Saved, serialize, to_floats};

impl ModelFiles {
    /// Writes the configuration and the weights into `folder`, one shard at a time. They are f32, because
    /// what RL changes is often smaller than a step of bf16.
    pub fn write_merged(&self, adapter: Option<&AdapterFiles>, folder: &Path) -> Result<()> {
        let adapter =
            adapter.map(|files| Adapter::<Cpu>::from_peft(files, &self.config, &Default::default())).transpose()?;
        let mut factors = HashMap::new();
        if let Some(Adapter { lora, parameters }) = &adapter {
            for (pair, shapes) in parameters.chunks(2).zip(lora.shapes(&self.config).chunks(2)) {
                let name = shapes[0].0.replace("base_model.model.", "").replace(".lora_A", "");
                factors.insert(name, (pair[1].clone() * lora.scale(), pair[0].clone()));
            }
        }
        for path in &self.shards {
            let bytes = map(path).blame(path.display())?;
            let shard = SafeTensors::deserialize(&bytes).blame(path.display())?;
            let tensors = shard.iter().map(|(name, view)| {
                let mut values = Saved::find(&shard, name, view.shape())?.values();
                if let Some((b, a)) = factors.remove(name) {
                    values.iter_mut().zip(to_floats(b.matmul(a))?).for_each(|(value, change)| *value += change);
                }
                Ok((name.to_owned(), view.shape().to_vec(), values))
            });
            std::fs::write(folder.join(path.file_name().unwrap_or_default()), serialize(tensors)?)?;
        }
        if self.folder.join(INDEX).exists() {
            std::fs::write(folder.join(INDEX), std::fs::read(self.folder.join(INDEX))?)?;
        }
        let mut config: Value = serde_json::from_slice(&std::fs::read(self.folder.join(CONFIG))?)?;
        (config["dtype"], config["torch_dtype"]) = ("float32".into(), "float32".into());
        config["tie_word_embeddings"] = self.config.tied_head.into();
        Ok(std::fs::write(folder.join(CONFIG), serde_json::to_vec_pretty(&config)?)?)
    }
}
