//! The safetensors files that a model is saved in.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memmap2::{Mmap, MmapOptions};
use rollbook_core::BlameInput;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use crate::tensors::{Saved, check_shape};

pub(crate) const EMBEDDING: &str = "embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
/// The names of all tensors but the head start with this, or where the model also reads images, with the next.
pub(crate) const TRUNK: &str = "model.";
const MULTIMODAL_TRUNK: &str = "model.language_model.";

/// Where each tensor is, by its name.
pub(crate) struct Shards<'a>(BTreeMap<String, Place<'a>>);

pub(crate) struct Place<'a> {
    pub path: &'a Path,
    pub info: TensorInfo,
    /// The length of all that precedes the file's tensors.
    header_bytes: usize,
}

impl Place<'_> {
    /// A tensor is mapped anew each time, so that what has been read does not stay in the process's memory.
    pub(crate) fn map(&self) -> Result<Mmap> {
        let (start, end) = self.info.data_offsets;
        map(self.path, MmapOptions::new().offset((self.header_bytes + start) as u64).len(end - start))
    }
}

impl<'a> Shards<'a> {
    pub(crate) fn new(paths: &'a [PathBuf]) -> Result<Self> {
        let mut places = BTreeMap::new();
        for path in paths {
            let (length, header) =
                SafeTensors::read_metadata(&map(path, &MmapOptions::new())?).blame(path.display())?;
            let header_bytes = size_of::<u64>() + length;
            let tensors = header.tensors().into_iter();
            places.extend(tensors.map(|(name, info)| (name, Place { path, info: info.clone(), header_bytes })));
        }
        Ok(Self(places))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&String, &Place<'a>)> {
        self.0.iter()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The whole name of a tensor of the trunk.
    pub(crate) fn in_trunk(&self, name: &str) -> String {
        let is_multimodal = self.has(&format!("{MULTIMODAL_TRUNK}{EMBEDDING}"));
        format!("{}{name}", if is_multimodal { MULTIMODAL_TRUNK } else { TRUNK })
    }

    pub(crate) fn place(&self, name: &str) -> Result<&Place<'a>> {
        self.0.get(name).with_context(|| format!("the tensor `{name}` is missing"))
    }

    pub(crate) fn floats(&self, name: &str, shape: &[usize]) -> Result<Saved<Mmap>> {
        let place = self.place(name)?;
        check_shape(name, &place.info.shape, shape)?;
        Saved::new(name, place.map()?, place.info.dtype)
    }

    pub(crate) fn bytes(&self, name: &str, shape: &[usize]) -> Result<Mmap> {
        let place = self.place(name)?;
        check_shape(name, &place.info.shape, shape)?;
        ensure!(
            place.info.dtype == Dtype::U8,
            "the tensor `{name}` holds {:?}, where U8 is expected",
            place.info.dtype
        );
        place.map()
    }

    /// Whether the files hold an output head that is not a copy of the embedding.
    pub(crate) fn has_own_head(&self) -> Result<bool> {
        let Some(head) = self.0.get(HEAD) else { return Ok(false) };
        Ok(head.map()?[..] != self.place(&self.in_trunk(EMBEDDING))?.map()?[..])
    }
}

#[allow(unsafe_code)]
fn map(path: &Path, options: &MmapOptions) -> Result<Mmap> {
    // SAFETY: the map is only read, and only while the weights load. Downloads are renamed into
    // place whole, so nothing of ours changes a weights file that is open.
    File::open(path).and_then(|file| unsafe { options.map(&file) }).blame(path.display())
}
