//! Models on the Hugging Face hub, in the cache that its Python clients use.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rollbook_core::{BadInput, refuse};

use crate::download::{Fetched, Remote};

/// No model works without these, so word that one is absent is never taken on trust.
const NEEDED: [&str; 2] = ["config.json", "tokenizer.json"];

/// Reports a file's name, the bytes received and the bytes in all.
pub(crate) type OnDownload<'a> = &'a dyn Fn(&str, u64, u64);

/// Where the hub and its cache are.
#[derive(Clone)]
pub(crate) struct Hub {
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
    is_offline: bool,
}

/// One model on the hub, at one commit.
pub(crate) struct Snapshot {
    hub: Hub,
    name: String,
    pub commit: String,
    pub folder: PathBuf,
    /// Holds an empty file for each that the commit is known to lack, so that a cached model needs no network.
    absent: PathBuf,
    /// The same for those that a mirror or a proxy only failed to find. They are asked for again.
    not_found: PathBuf,
}

impl Hub {
    pub(crate) fn from_environment() -> Result<Self> {
        Self::from_variables(&|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let offline = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")).unwrap_or_default();
        Ok(Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            cache: path("HF_HUB_CACHE")
                .or(path("HUGGINGFACE_HUB_CACHE"))
                .or(in_home("hub"))
                .context("there is no home folder to keep models in; set HF_HOME")?,
            is_offline: ["1", "on", "yes", "true"].contains(&offline.to_lowercase().as_str()),
        })
    }

    fn remote<'a>(&'a self, model: &'a str, revision: &str, file: &str) -> Remote<'a> {
        let revision = revision.replace('/', "%2F");
        let url = format!("{}/{model}/resolve/{revision}/{file}", self.endpoint.trim_end_matches('/'));
        Remote { url, token: self.token.as_deref(), model }
    }

    /// The commit that a branch or a tag points to. The cache's `refs` stand in for a hub that cannot be asked.
    fn resolve(&self, name: &str, revision: &str, refs: &Path) -> Result<String> {
        if revision.split('/').any(|part| ["", ".", ".."].contains(&part)) {
            refuse!("`{revision}` is not the name of a branch, a tag or a commit");
        }
        let path = refs.join(revision);
        let cached =
            std::fs::read_to_string(&path).ok().map(|text| text.trim().to_owned()).filter(|text| is_commit(text));
        if self.is_offline {
            let cause =
                format!("HF_HUB_OFFLINE is set, and {} has no `{name}` at revision `{revision}`", self.cache.display());
            return Ok(cached.ok_or(BadInput(cause))?);
        }
        match (self.remote(name, revision, "config.json").commit(), cached) {
            (Ok(Some(commit)), cached) if is_commit(&commit) => {
                // A cache that cannot be written to is still of use.
                if cached.as_ref() != Some(&commit) {
                    write_small(&path, &commit).ok();
                }
                Ok(commit)
            }
            (Ok(_), _) => refuse!("`{name}` is not a folder, and the hub has no such model at revision `{revision}`"),
            (Err(error), Some(commit)) if !error.is::<BadInput>() => Ok(commit),
            (Err(error), _) => Err(error.context(format!("cannot reach the Hugging Face hub for {name}"))),
        }
    }
}

impl Snapshot {
    /// Resolves `revision` (a branch, tag or commit). A full commit hash needs no network.
    pub(crate) fn find(hub: Hub, name: &str, revision: &str) -> Result<Self> {
        let repository = hub.cache.join(format!("models--{}", name.replace('/', "--")));
        let commit = if is_commit(revision) {
            revision.to_owned()
        } else {
            hub.resolve(name, revision, &repository.join("refs"))?
        };
        let folder = repository.join("snapshots").join(&commit);
        let absent = repository.join(".no_exist").join(&commit);
        let not_found = repository.join(".not_found").join(&commit);
        if hub.is_offline && !folder.exists() {
            refuse!("HF_HUB_OFFLINE is set, and {} has no `{name}` at commit {commit}", hub.cache.display());
        }
        Ok(Self { hub, name: name.to_owned(), commit, folder, absent, not_found })
    }

    /// Puts `file` in the snapshot's folder, unless it is there already or the model has none.
    pub(crate) fn fetch(&self, file: &str, on_download: OnDownload<'_>) -> Result<()> {
        let path = self.folder.join(file);
        let is_needed = NEEDED.contains(&file);
        if path.exists() || self.hub.is_offline || !is_needed && self.absent.join(file).exists() {
            return Ok(());
        }
        let remote = self.hub.remote(&self.name, &self.commit, file);
        match remote.save(&path, &|done, total| on_download(file, done, total)) {
            Ok(Fetched::Saved) => Ok(()),
            Ok(Fetched::NotInCommit) => Ok(write_small(&self.absent.join(file), "")?),
            Ok(Fetched::NotFound) => Ok(write_small(&self.not_found.join(file), "")?),
            // It was not there the last time that anyone could be asked.
            Err(_) if !is_needed && self.not_found.join(file).exists() => Ok(()),
            Err(error) => {
                Err(error.context(format!("cannot download {file} of {} to {}", self.name, self.folder.display())))
            }
        }
    }
}

fn write_small(path: &Path, text: &str) -> std::io::Result<()> {
    std::fs::create_dir_all(path.with_file_name(""))?;
    std::fs::write(path, text)
}

pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests;
