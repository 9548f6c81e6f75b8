//! The frozen weights of a model, and reading them from one safetensors file or several.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn::prelude::*;
use memmap2::Mmap;
use rollbook_core::BlameInput;
use safetensors::{Dtype, SafeTensors};

use crate::config::Config;
use crate::files::ModelFiles;
use crate::kernels::{Kernels, Matrix, Precision};
use crate::tensors::{self, Saved};

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Vectors are kept as one-row matrices in f32.
pub(crate) struct Weights<K: Kernels> {
    /// `[vocabulary, hidden]`.
    pub embedding: K::Frozen,
    pub layers: Vec<LayerWeights<K>>,
    pub norm: Matrix<K>,
    /// `None` if it is the embedding.
    head: Option<K::Frozen>,
}

pub(crate) struct LayerWeights<K: Kernels> {
    pub attention_norm: Matrix<K>,
    pub mlp_norm: Matrix<K>,
    /// Of queries and of keys.
    pub head_norms: [Option<Matrix<K>>; 2],
    /// Indexed by `Projection`.
    pub linears: Vec<Linear<K>>,
}

pub(crate) struct Linear<K: Kernels> {
    pub weight: K::Frozen,
    pub bias: Option<Matrix<K>>,
}

/// The file that holds each tensor.
struct Shards<'a>(HashMap<String, &'a Path>);

impl<'a> Shards<'a> {
    fn new(paths: &'a [PathBuf]) -> Result<Self> {
        let mut holders = HashMap::new();
        for path in paths {
            let (_, header) = SafeTensors::read_metadata(&map(path).blame(path.display())?).blame(path.display())?;
            holders.extend(header.offset_keys().into_iter().map(|name| (name, path.as_path())));
        }
        Ok(Self(holders))
    }

    /// The file is mapped anew for each tensor, so that what has been read does not stay in the process's memory.
    fn open<T>(&self, name: &str, read: impl FnOnce(&SafeTensors<'_>) -> Result<T>) -> Result<T> {
        let path = self.0.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
        read(&SafeTensors::deserialize(&map(path).blame(path.display())?).blame(path.display())?)
    }
}

/// Whether the files hold an output head that is not a copy of the embedding.
pub(crate) fn has_own_head(paths: &[PathBuf]) -> Result<bool> {
    let shards = Shards::new(paths)?;
    if !shards.0.contains_key(HEAD) {
        return Ok(false);
    }
    shards.open(HEAD, |with_head| {
        shards.open(EMBEDDING, |with_embedding| Ok(with_head.tensor(HEAD)? != with_embedding.tensor(EMBEDDING)?))
    })
}

impl ModelFiles {
    /// bf16 if the weights were saved so, and otherwise f32: the least that changes none of them.
    pub fn saved_precision(&self) -> Result<Precision> {
        let format = Shards::new(&self.shards)?.open(EMBEDDING, |file| Ok(file.tensor(EMBEDDING)?.dtype()))?;
        Ok(if format == Dtype::BF16 { Precision::Bf16 } else { Precision::F32 })
    }
}

impl<K: Kernels> Weights<K> {
    pub(crate) fn read(
        paths: &[PathBuf],
        config: &Config,
        precision: Precision,
        device: &Device<K::Backend>,
    ) -> Result<Self> {
        let shards = Shards::new(paths)?;
        let some_rows = |name: &str, shape @ [_, width]: [usize; 2], rows: Range<usize>| {
            shards.open(name, |file| {
                let saved = Saved::find(file, name, &shape)?;
                let read = |row: usize, values: &mut [f32]| saved.widen((rows.start + row) * width, values);
                Ok(K::load([rows.len(), width], &read, precision, device))
            })
        };
        let table = |name: &str| some_rows(name, [config.vocab_size, config.hidden], 0..config.vocab_size);
        let row =
            |name: &str, size| shards.open(name, |file| Ok(tensors::read(file, name, [size], device)?.unsqueeze()));

        let layer = |index| {
            let name = |suffix: &str| format!("model.layers.{index}.{suffix}");
            let head_norm = |suffix| config.head_norms.then(|| row(&name(suffix), config.head_size)).transpose();
            let mut linears = Vec::new();
            for shape in config.linears() {
                let name = name(shape.name);
                let outputs = shape.outputs / shape.projections;
                for start in (0..shape.outputs).step_by(outputs) {
                    let rows = start..start + outputs;
                    linears.push(Linear {
                        weight: some_rows(&format!("{name}.weight"), [shape.outputs, shape.inputs], rows)?,
                        bias: shape.has_bias.then(|| row(&format!("{name}.bias"), outputs)).transpose()?,
                    });
                }
            }
            Ok(LayerWeights {
                attention_norm: row(&name("input_layernorm.weight"), config.hidden)?,
                mlp_norm: row(&name("post_attention_layernorm.weight"), config.hidden)?,
                head_norms: [head_norm("self_attn.q_norm.weight")?, head_norm("self_attn.k_norm.weight")?],
                linears,
            })
        };
        let norm: Matrix<K> = row("model.norm.weight", config.hidden)?;
        Ok(Self {
            embedding: table(EMBEDDING)?,
            head: (!config.tied_head).then(|| table(HEAD)).transpose()?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: norm * config.scales.output,
        })
    }

    /// `[vocabulary, hidden]`.
    pub(crate) fn head(&self) -> &K::Frozen {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}

#[allow(unsafe_code)]
pub(crate) fn map(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: the map is only read, and only while the weights load. Downloads are renamed into
    // place whole, so nothing of ours changes a weights file that is open.
    unsafe { Mmap::map(&File::open(path)?) }
}
