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
use crate::factors::Pair;
use crate::files::{CONFIG, INDEX, ModelFiles};
use crate::kernels::Cpu;
use crate::linears::Coverage;
use crate::saved_linear::{Layout, Rows, SavedLinear, SavedMatrix};
use crate::shards::{Place, Shards};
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
            let base = Rows::new([outputs, inputs], self.bits, |output| (matrix, self.rows.start + output));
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

impl ModelFiles {
    /// Writes the configuration and the weights into `folder`, one tensor at a time. They are f32, because
    /// what RL changes is often smaller than a step of bf16. Experts in MXFP4 stay so, unless the adapter covers them.
    pub fn write_merged(&self, adapter: Option<&AdapterFiles>, folder: &Path) -> Result<()> {
        let config = &self.config;
        let adapter = adapter.map(|files| Adapter::<Cpu>::from_peft(files, config, &Default::default())).transpose()?;
        let adapter =
            adapter.unwrap_or_else(|| Adapter::new(config, Lora { rank: 1, alpha: 1.0 }, 0, &Default::default()));
        let parameters = adapter.by_layer(config);
        let shards = Shards::new(&self.shards)?;
        let mut weight_map = Map::new();
        let mut total_size = 0;
        for path in &self.shards {
            let tensors = self.merged_shard(&shards, path, &adapter, &parameters).blame(path.display())?;
            let file = path.file_name().unwrap_or_default();
            weight_map.extend(tensors.keys().map(|name| (name.clone(), file.to_string_lossy().into())));
            total_size += tensors.values().map(View::data_len).sum::<usize>();
            safetensors::serialize_to_file(tensors, Some(pytorch_metadata()), &folder.join(file))?;
        }
        if self.folder.join(INDEX).exists() {
            let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
            std::fs::write(folder.join(INDEX), serde_json::to_vec_pretty(&index)?)?;
        }
        let mut settings: Value = serde_json::from_slice(&std::fs::read(self.folder.join(CONFIG))?)?;
        let changes = json!({"dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": config.tied_head});
        for place in ["", "/text_config"] {
            if let Some(Value::Object(keys)) = settings.pointer_mut(place) {
                keys.extend(changes.as_object().cloned().unwrap_or_default());
                if adapter.coverage(config) == Coverage::LinearsAndExperts {
                    keys.shift_remove("quantization_config");
                }
            }
        }
        Ok(std::fs::write(folder.join(CONFIG), serde_json::to_vec_pretty(&settings)?)?)
    }

    fn merged_shard<'a>(
        &self,
        shards: &Shards<'_>,
        path: &Path,
        adapter: &Adapter<Cpu>,
        parameters: &'a [Vec<Vec<f32>>],
    ) -> Result<Shard<'a>> {
        let config = &self.config;
        let coverage = adapter.coverage(config);
        let mut tensors = Shard::new();
        let mut unpacked = Vec::new();
        for (layer, &kind) in config.layers.iter().enumerate() {
            let linears = config.linears(kind);
            for (index, shape) in linears.iter().enumerate() {
                let saved = SavedLinear::find(shards, config, layer, shape);
                let is_packed = saved.layout == Layout::Mxfp4;
                if is_packed && !shape.is_covered_by(coverage) {
                    continue;
                }
                let is_transposed = is_packed || saved.layout == Layout::Transposed;
                let sets = if saved.layout == Layout::Split { shape.matrices } else { 1 };
                for part in (0..sets).flat_map(|expert| saved.parts(expert)) {
                    let place =
                        shards.place(&if is_packed { format!("{}_blocks", part.name) } else { part.name.clone() })?;
                    if is_packed {
                        unpacked.extend(["blocks", "scales"].map(|end| format!("{}_{end}", part.name)));
                    }
                    if place.path != path {
                        continue;
                    }
                    let matrix =
                        |expert| Ok((saved.matrix(expert)?, Pair::of(&linears, index, expert, adapter.lora, coverage)));
                    let merged = Merged {
                        matrices: part.experts.map(matrix).collect::<Result<_>>()?,
                        rows: part.rows,
                        inputs: shape.inputs,
                        is_transposed,
                        bits: config.quantize.filter(|_| shape.may_be_quantised()),
                        lora: adapter.lora,
                        parameters: &parameters[layer],
                    };
                    let shape = if is_packed {
                        vec![shape.matrices, shape.inputs, shape.outputs]
                    } else {
                        place.info.shape.clone()
                    };
                    tensors.insert(part.name, Output { shape, source: Source::Merged(merged) });
                }
            }
        }
        for (name, place) in shards.all().filter(|(name, place)| place.path == path && !unpacked.contains(name)) {
            if !tensors.contains_key(name) {
                tensors.insert(name.clone(), Output::unchanged(name, place)?);
            }
        }
        Ok(tensors)
    }
}
