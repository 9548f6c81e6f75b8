//! Finds the files of a model, in a folder or on the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_core::{BlameInput, Progress, Sha256Writer, refuse};
use safetensors::Dtype;
use serde::Deserialize;

use crate::config::Config;
use crate::hub::{Hub, OnDownload, Snapshot};
use crate::precision::Precision;
use crate::shards::{EMBEDDING, Shards};

pub(crate) const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The usual files of a model, besides its weights. A model may lack some.
pub const CHAT_FILES: [&str; 5] =
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json", CONFIG];
/// The templates that transformers chooses from by itself, of those that a model can have by name.
const NAMED_TEMPLATES: [&str; 2] =
    ["additional_chat_templates/tool_use.jinja", "additional_chat_templates/default.jinja"];

/// All of a model but its weights, by their paths in its folder. A model may lack some.
pub fn chat_files() -> impl Iterator<Item = &'static str> {
    CHAT_FILES.into_iter().chain(NAMED_TEMPLATES)
}

/// A supported model, whole, on the local disk.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    /// Holds the configuration, the tokenizer and the chat template.
    pub folder: PathBuf,
    /// The model's shape.
    pub config: Config,
    /// The safetensors files.
    pub shards: Vec<PathBuf>,
    /// A commit on the hub, or `sha256:` and a hash of a folder's files.
    pub revision: String,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl ModelFiles {
    /// The model in `folder`.
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let mut files = Self::gather(folder, String::new(), &|_| Ok(()))?;
        let mut hash = Sha256Writer::default();
        let small = chat_files().map(|name| folder.join(name)).filter(|path| path.exists());
        for path in small.chain(files.shards.iter().cloned()) {
            File::open(&path).and_then(|mut file| std::io::copy(&mut file, &mut hash)).blame(path.display())?;
        }
        files.revision = format!("sha256:{}", hash.finish());
        Ok(files)
    }

    /// The model `name` from the Hugging Face hub, downloading what the cache lacks. `on_download` is
    /// told a file's name, the bytes received and the bytes in all.
    pub fn from_hub(name: &str, revision: &str, on_download: OnDownload<'_>) -> Result<Self> {
        let snapshot = Snapshot::find(Hub::from_environment()?, name, revision)?;
        Self::gather(&snapshot.folder, snapshot.commit.clone(), &|file| snapshot.fetch(file, on_download))
    }

    /// As [`Self::from_hub`], with each download shown to `progress`.
    #[doc(hidden)]
    pub fn download(name: &str, revision: &str, progress: &dyn Progress) -> Result<Self> {
        Self::from_hub(name, revision, &|file, done, total| {
            progress.advance(&format!("download {file} (MiB)"), done.div_ceil(1 << 20), total.div_ceil(1 << 20));
        })
    }

    /// The very weights that the policy `policy_version` was trained on. `name` is a folder or a model on the hub.
    #[doc(hidden)]
    pub fn pinned(name: &str, revision: &str, policy_version: &str, progress: &dyn Progress) -> Result<Self> {
        if !revision.starts_with("sha256:") {
            return Self::download(name, revision, progress);
        }
        let files = Self::in_folder(Path::new(name))?;
        if files.revision != revision {
            refuse!("the model in {name} has changed since {policy_version} was trained on it");
        }
        Ok(files)
    }

    /// Gives bf16 if the weights were saved so, and otherwise f32: the least that changes none of them.
    pub fn saved_precision(&self) -> Result<Precision> {
        let shards = Shards::new(&self.shards)?;
        let format = shards.place(&shards.in_trunk(EMBEDDING))?.info.dtype;
        Ok(if format == Dtype::BF16 { Precision::Bf16 } else { Precision::F32 })
    }

    /// The configuration comes first, so that an unsupported model is refused before its weights are fetched.
    fn gather(folder: &Path, revision: String, fetch: &dyn Fn(&str) -> Result<()>) -> Result<Self> {
        let find = |file: &str| fetch(file).map(|()| Some(folder.join(file)).filter(|path| path.exists()));
        fetch(CONFIG)?;
        let mut config = Config::read(&folder.join(CONFIG))?;
        // Most models have none, and not every client notes that, so a cached model is not asked for them.
        if !folder.join("tokenizer_config.json").exists() {
            NAMED_TEMPLATES.into_iter().try_for_each(fetch)?;
        }
        CHAT_FILES.into_iter().try_for_each(fetch)?;

        let mut shards: Vec<PathBuf> = find(WEIGHTS)?.into_iter().collect();
        if shards.is_empty() {
            let Some(path) = find(INDEX)? else {
                refuse!(
                    "{} has neither {WEIGHTS} nor {INDEX}; only safetensors weights are supported",
                    folder.display()
                );
            };
            let index: Index = serde_json::from_slice(&std::fs::read(&path)?).blame(path.display())?;
            for name in index.weight_map.into_values().collect::<BTreeSet<_>>() {
                let is_plain_name = Path::new(&name).file_name().is_some_and(|plain| *plain == *name);
                match if is_plain_name { find(&name)? } else { None } {
                    Some(shard) => shards.push(shard),
                    None => refuse!("{} names the shard `{name}`, which is not beside it", path.display()),
                }
            }
        }
        // As in transformers, the weights win over a configuration that ties the two.
        let has_own_head = || Shards::new(&shards)?.has_own_head();
        config.tied_head = config.tied_head && !has_own_head().blame(folder.display())?;
        Ok(Self { folder: folder.to_owned(), config, shards, revision })
    }
}
