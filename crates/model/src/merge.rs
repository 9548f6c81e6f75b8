//! Writes a model with an adapter added into its weights.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use memmap2::Mmap;
use rayon::prelude::*;
use rollbook_core::BlameInput;
use safetensors::{Dtype, View};
use serde_json::{Map, Value, json};

use crate::adapter::{Adapter, AdapterFiles, Lora};
use crate::config::Config;
use crate::factors::Pair;
use crate::files::{CONFIG, INDEX, ModelFiles};
use crate::kernels::Cpu;
use crate::linears::{Coverage, LinearShape};
use crate::saved_linear::{ProductWeights, SavedLinear, SavedMatrix, Storage};
use crate::shards::{HEAD, Place, Shards};
use crate::tensors::{Saved, is_float, pytorch_metadata, to_bytes};

/// A tensor that is computed only as it is written, so that one at a time is in memory.
struct Output<'a> {
    shape: Vec<usize>,
    source: Source<'a>,
}

enum Source<'a> {
    Copied(Mmap, Dtype),
    Widened(Saved<Mmap>),
    Merged(Merged<'a>),
}

/// The same rows of one or more experts' matrices.
struct Merged<'a> {
    matrices: Vec<(SavedMatrix, Option<Pair>)>,
    rows: Range<usize>,
    inputs: usize,
    is_transposed: bool,
    bits: Option<usize>,
    lora: Lora,
    /// Those of its layer.
    parameters: &'a [Vec<f32>],
}

impl Merged<'_> {
    fn values(&self) -> Vec<f32> {
        let Self { inputs, lora, parameters, .. } = *self;
        let outputs = self.rows.len();
        let mut all = Vec::with_capacity(self.matrices.len() * outputs * inputs);
        for (matrix, pair) in &self.matrices {
            let base = ProductWeights::new([outputs, inputs], self.bits, |output| (matrix, self.rows.start + output));
            let mut values = vec![0.0; outputs * inputs];
            values.par_chunks_mut(inputs).enumerate().for_each(|(output, row)| {
                base.read(output, row);
                let Some(pair) = pair else { return };
                // The change is summed first, since each of its terms may be less than a step of the weight.
                let mut change = vec![0.0; inputs];
                for inner in 0..lora.rank {
                    let b = pair.b(parameters, self.rows.start + output, inner) * lora.scale() as f32;
                    change.iter_mut().zip(pair.a(parameters, inner, inputs)).for_each(|(sum, a)| *sum += b * a);
                }
                row.iter_mut().zip(change).for_each(|(weight, change)| *weight += change);
            });
            match self.is_transposed {
                true => all.extend((0..inputs).flat_map(|input| values[input..].iter().step_by(inputs))),
                false => all.append(&mut values),
            }
        }
        all
    }
}

impl View for Output<'_> {
    fn dtype(&self) -> Dtype {
        if let Source::Copied(_, format) = self.source { format } else { Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match &self.source {
            Source::Copied(bytes, _) => Cow::Borrowed(bytes),
            Source::Widened(saved) => to_bytes(saved.values()).into(),
            Source::Merged(merged) => to_bytes(merged.values()).into(),
        }
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

impl Output<'_> {
    fn unchanged(name: &str, place: &Place<'_>) -> Result<Self> {
        let format = place.info.dtype;
        let source = match is_float(format) {
            true => Source::Widened(Saved::new(name, place.map()?, format)?),
            false => Source::Copied(place.map()?, format),
        };
        Ok(Self { shape: place.info.shape.clone(), source })
    }
}

/// The tensors of one file, by name.
type Shard<'a> = BTreeMap<String, Output<'a>>;

/// A model's files, and the adapter that is added to them.
struct Merge<'a> {
    config: &'a Config,
    shards: Shards<'a>,
    lora: Lora,
    coverage: Coverage,
    /// Those of each layer.
    parameters: Vec<Vec<Vec<f32>>>,
}

impl ModelFiles {
    /// Writes the configuration and the weights of the text model into `folder`, one tensor at a time. They are f32, because
    /// what RL changes is often smaller than a step of bf16. Experts in MXFP4 stay so, unless the adapter covers them.
    pub fn write_merged(&self, adapter: Option<&AdapterFiles>, folder: &Path) -> Result<()> {
        let config = &self.config;
        let adapter = match adapter {
            Some(files) => Adapter::<Cpu>::from_peft(files, config, &Default::default())?,
            None => Adapter::new(config, Lora { rank: 1, alpha: 1.0 }, 0, &Default::default()),
        };
        let merge = Merge {
            config,
            shards: Shards::new(&self.shards)?,
            lora: adapter.lora,
            coverage: adapter.coverage(config),
            parameters: adapter.by_layer(config),
        };
        let mut weight_map = Map::new();
        let mut total_size = 0;
        for path in &self.shards {
            let tensors = merge.shard(path).blame(path.display())?;
            let file = path.file_name().unwrap_or_default();
            weight_map.extend(tensors.keys().map(|name| (name.clone(), file.to_string_lossy().into())));
            total_size += tensors.values().map(View::data_len).sum::<usize>();
            safetensors::serialize_to_file(tensors, Some(pytorch_metadata()), &folder.join(file))?;
        }
        if self.folder.join(INDEX).exists() {
            let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
            std::fs::write(folder.join(INDEX), serde_json::to_vec_pretty(&index)?)?;
        }
        let settings = merge.settings(serde_json::from_slice(&std::fs::read(self.folder.join(CONFIG))?)?);
        Ok(std::fs::write(folder.join(CONFIG), serde_json::to_vec_pretty(&settings)?)?)
    }
}

impl Merge<'_> {
    /// From the base model's `config.json` to the merged one's.
    fn settings(&self, mut settings: Value) -> Value {
        if self.config.is_multimodal {
            let has_experts = self.config.has_experts();
            settings = settings["text_config"].take();
            settings["model_type"] = json!(if has_experts { "qwen3_5_moe_text" } else { "qwen3_5_text" });
            settings["architectures"] =
                json!([if has_experts { "Qwen3_5MoeForCausalLM" } else { "Qwen3_5ForCausalLM" }]);
        }
        settings["dtype"] = "float32".into();
        settings["torch_dtype"] = "float32".into();
        settings["tie_word_embeddings"] = self.config.tied_head.into();
        if let Some(keys) = settings.as_object_mut().filter(|_| self.coverage == Coverage::LinearsAndExperts) {
            keys.shift_remove("quantization_config");
        }
        settings
    }

    /// What takes the place of the file at `path`.
    fn shard(&self, path: &Path) -> Result<Shard<'_>> {
        let mut tensors = Shard::new();
        for (layer, &kind) in self.config.layers.iter().enumerate() {
            let linears = self.config.linears(kind);
            for index in 0..linears.len() {
                tensors.extend(self.linear(layer, &linears, index, path)?);
            }
        }
        let is_unpacked = |name: &str| {
            self.coverage == Coverage::LinearsAndExperts && (name.ends_with("_blocks") || name.ends_with("_scales"))
        };
        let is_of_text =
            |name: &str| !self.config.is_multimodal || name == HEAD || name.starts_with(&self.shards.in_trunk(""));
        for (name, place) in self.shards.all().filter(|(_, place)| place.path == path) {
            if is_of_text(name) && !is_unpacked(name) && !tensors.contains_key(name) {
                tensors.insert(name.clone(), Output::unchanged(name, place)?);
            }
        }
        Ok(tensors)
    }

    /// The tensors that one of a layer's `linears` has in the file at `path`.
    fn linear(&self, layer: usize, linears: &[LinearShape], index: usize, path: &Path) -> Result<Shard<'_>> {
        let linear = &linears[index];
        let saved = SavedLinear::find(&self.shards, self.config, layer, linear);
        let is_packed = saved.storage == Storage::Mxfp4;
        let mut tensors = Shard::new();
        if is_packed && !linear.is_covered_by(self.coverage) {
            return Ok(tensors);
        }
        let experts_apart = if saved.storage == Storage::Split { linear.matrices } else { 1 };
        for part in (0..experts_apart).flat_map(|expert| saved.parts(expert)) {
            let place = self.shards.place(&format!("{}{}", part.name, if is_packed { "_blocks" } else { "" }))?;
            if place.path != path {
                continue;
            }
            let matrix =
                |expert| Ok((saved.matrix(expert)?, Pair::of(linears, index, expert, self.lora, self.coverage)));
            let merged = Merged {
                matrices: part.experts.map(matrix).collect::<Result<_>>()?,
                rows: part.rows,
                inputs: linear.inputs,
                is_transposed: is_packed || saved.storage == Storage::Transposed,
                bits: self.config.quantize.filter(|_| linear.may_be_quantised()),
                lora: self.lora,
                parameters: &self.parameters[layer],
            };
            let shape =
                if is_packed { vec![linear.matrices, linear.inputs, linear.outputs] } else { place.info.shape.clone() };
            tensors.insert(part.name, Output { shape, source: Source::Merged(merged) });
        }
        Ok(tensors)
    }
}
