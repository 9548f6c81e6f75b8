//! The frozen weights of a model, and reading them from one safetensors file or several.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn::prelude::*;
use memmap2::Mmap;
use rollbook_core::BlameInput;
use safetensors::{Dtype, SafeTensors};

use crate::config::Config;
use crate::files::ModelFiles;
use crate::kernels::{Kernels, Matrix, Precision};
use crate::projections::{Grouped, Product};
use crate::tensors::{Saved, matrix, scaled};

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
    pub head_norms: Option<[Matrix<K>; 2]>,
    pub linears: Grouped<Linear<K>>,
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

    /// Gives `read` the file of each tensor. Files are mapped anew each time, so that what has been read does not
    /// stay in the process's memory.
    fn open<T>(&self, names: &[&str], read: impl FnOnce(&[SafeTensors<'_>]) -> Result<T>) -> Result<T> {
        let mut maps = Vec::new();
        for &name in names {
            let path = self.0.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
            maps.push((path, map(path).blame(path.display())?));
        }
        let files = maps.iter().map(|(path, bytes)| SafeTensors::deserialize(bytes).blame(path.display()));
        read(&files.collect::<Result<Vec<_>>>()?)
    }

    fn vector(&self, name: &str, size: usize) -> Result<Vec<f32>> {
        self.open(&[name], |files| Ok(Saved::find(&files[0], name, &[size])?.values()))
    }
}

/// Whether the files hold an output head that is not a copy of the embedding.
pub(crate) fn has_own_head(paths: &[PathBuf]) -> Result<bool> {
    let shards = Shards::new(paths)?;
    if !shards.0.contains_key(HEAD) {
        return Ok(false);
    }
    shards.open(&[HEAD, EMBEDDING], |files| Ok(files[0].tensor(HEAD)? != files[1].tensor(EMBEDDING)?))
}

impl ModelFiles {
    /// bf16 if the weights were saved so, and otherwise f32: the least that changes none of them.
    pub fn saved_precision(&self) -> Result<Precision> {
        let format = Shards::new(&self.shards)?.open(&[EMBEDDING], |files| Ok(files[0].tensor(EMBEDDING)?.dtype()))?;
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
        let table = |name: &str| {
            shards.open(&[name], |files| {
                let shape = [config.vocab_size, config.hidden];
                let saved = Saved::find(&files[0], name, &shape)?;
                Ok(K::load(shape, &|row, values| saved.widen(row * config.hidden, values), precision, device))
            })
        };
        let row = |name: &str, size| anyhow::Ok(matrix(shards.vector(name, size)?, [1, size], device));

        let layer = |index| {
            let name = |suffix: &str| format!("model.layers.{index}.{suffix}");
            let head_norm = |suffix| row(&name(suffix), config.head_size);
            let head_norms =
                || anyhow::Ok([head_norm("self_attn.q_norm.weight")?, head_norm("self_attn.k_norm.weight")?]);
            let mut linears = Grouped::default();
            for (linears, products) in linears.iter_mut().zip(config.products(K::JOINS)) {
                for product in products {
                    linears.push(Linear::read(&shards, &name(""), &product, config, precision, device)?);
                }
            }
            Ok(LayerWeights {
                attention_norm: row(&name("input_layernorm.weight"), config.hidden)?,
                mlp_norm: row(&name("post_attention_layernorm.weight"), config.hidden)?,
                head_norms: config.head_norms.then(head_norms).transpose()?,
                linears,
            })
        };
        Ok(Self {
            norm: scaled(row("model.norm.weight", config.hidden)?, config.scales.output),
            embedding: table(EMBEDDING)?,
            head: (!config.tied_head).then(|| table(HEAD)).transpose()?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
        })
    }

    /// `[vocabulary, hidden]`.
    pub(crate) fn head(&self) -> &K::Frozen {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}

impl<K: Kernels> Linear<K> {
    /// `layer` starts the names of its tensors.
    fn read(
        shards: &Shards<'_>,
        layer: &str,
        product: &Product,
        config: &Config,
        precision: Precision,
        device: &Device<K::Backend>,
    ) -> Result<Self> {
        let linears = config.linears();
        let shapes = Vec::from_iter(product.projections.iter().map(|projection| &linears[projection.linear]));
        let names = Vec::from_iter(shapes.iter().map(|shape| format!("{layer}{}.weight", shape.name)));
        let weight = shards.open(&Vec::from_iter(names.iter().map(String::as_str)), |files| {
            let saved = files.iter().zip(&names).zip(&shapes);
            let saved = saved.map(|((file, name), shape)| Saved::find(file, name, &[shape.outputs, shape.inputs]));
            let saved = saved.collect::<Result<Vec<_>>>()?;
            let read = |output: usize, values: &mut [f32]| {
                let (place, row) = product.locate(output);
                saved[place].widen(row * product.inputs, values);
            };
            Ok(K::load([product.outputs(), product.inputs], &read, precision, device))
        })?;
        let mut bias = Vec::new();
        for (shape, projection) in shapes.iter().zip(&product.projections).filter(|(shape, _)| shape.has_bias) {
            bias.extend(
                &shards.vector(&format!("{layer}{}.bias", shape.name), shape.outputs)?[projection.rows.clone()],
            );
        }
        Ok(Self { weight, bias: (!bias.is_empty()).then(|| matrix(bias, [1, product.outputs()], device)) })
    }
}

#[allow(unsafe_code)]
pub(crate) fn map(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: the map is only read, and only while the weights load. Downloads are renamed into
    // place whole, so nothing of ours changes a weights file that is open.
    unsafe { Mmap::map(&File::open(path)?) }
}
