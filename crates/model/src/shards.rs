//! The safetensors files that a model is saved in.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::Mmap;
use rollbook_core::BlameInput;
use safetensors::SafeTensors;

use crate::tensors::Saved;

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// The file that holds each tensor.
pub(crate) struct Shards<'a>(HashMap<String, &'a Path>);

impl<'a> Shards<'a> {
    pub(crate) fn new(paths: &'a [PathBuf]) -> Result<Self> {
        let mut holders = HashMap::new();
        for path in paths {
            let (_, header) = SafeTensors::read_metadata(&map(path).blame(path.display())?).blame(path.display())?;
            holders.extend(header.offset_keys().into_iter().map(|name| (name, path.as_path())));
        }
        Ok(Self(holders))
    }

    /// Gives `read` the file of each tensor. Files are mapped anew each time, so that what has been read does not
    /// stay in the process's memory.
    pub(crate) fn open<T>(&self, names: &[&str], read: impl FnOnce(&[SafeTensors<'_>]) -> Result<T>) -> Result<T> {
        let mut maps = Vec::new();
        for &name in names {
            let path = self.0.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
            maps.push((path, map(path).blame(path.display())?));
        }
        let files = maps.iter().map(|(path, bytes)| SafeTensors::deserialize(bytes).blame(path.display()));
        read(&files.collect::<Result<Vec<_>>>()?)
    }

    pub(crate) fn vector(&self, name: &str, size: usize) -> Result<Vec<f32>> {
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

#[allow(unsafe_code)]
pub(crate) fn map(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: the map is only read, and only while the weights load. Downloads are renamed into
    // place whole, so nothing of ours changes a weights file that is open.
    unsafe { Mmap::map(&File::open(path)?) }
}
