//! The place where everything is kept, and the operations on single objects that commits are built from.

use std::path::{Path as FolderPath, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode};
use rollbook_core::{BlameInput, refuse, sha256};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

use crate::location::Location;
use crate::log::{COMMITS, File, Log};
use crate::table::{Row, decode};

const FORMAT_FILE: &str = "_format.json";
const FORMAT_VERSION: u64 = 1;
const REQUESTS_AT_ONCE: usize = 32;

#[derive(Serialize, Deserialize)]
struct Format {
    format_version: u64,
    /// The release that created the store.
    created_by: String,
}

/// A handle to a store. Its methods block; clones share one runtime.
#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Set for a local store, whose writes we must sync to disk ourselves.
    folder: Option<PathBuf>,
    /// What the user called it.
    name: PathBuf,
    runtime: Arc<Runtime>,
}

impl Store {
    /// Opens the store in a folder or at a URL, and writes nothing.
    pub fn open(location: &FolderPath) -> Result<Self> {
        let found = match Location::parse(location)? {
            Location::Folder(folder) if !folder.is_dir() => None,
            found => Some(Self::at(found, location)?),
        };
        match found {
            Some(store) if store.get(FORMAT_FILE)?.is_some() => store.check_format().map(|()| store),
            _ => refuse!("there is no store at {}; name one with --store or ROLLBOOK_STORE", location.display()),
        }
    }

    /// Opens the store in a folder or at a URL, creating it if there is none.
    pub fn create(location: &FolderPath) -> Result<Self> {
        let found = Location::parse(location)?;
        if let Location::Folder(folder) = found {
            std::fs::create_dir_all(folder).blame(format!("cannot create the store {}", folder.display()))?;
        }
        Self::at(found, location)?.initialise()
    }

    /// Opens or creates a store on any object store that can create an object only if it is absent.
    pub fn create_on(objects: Arc<dyn ObjectStore>) -> Result<Self> {
        Self::at(Location::Bucket(objects), FolderPath::new(""))?.initialise()
    }

    fn at(location: Location<'_>, name: &FolderPath) -> Result<Self> {
        let (objects, folder): (Arc<dyn ObjectStore>, _) = match location {
            Location::Folder(folder) => (Arc::new(LocalFileSystem::new_with_prefix(folder)?), Some(folder.to_owned())),
            Location::Bucket(objects) => (objects, None),
        };
        Ok(Self { objects, folder, name: name.to_owned(), runtime: Arc::new(Runtime::new()?) })
    }

    fn initialise(self) -> Result<Self> {
        if self.get(FORMAT_FILE)?.is_none() {
            let format = Format { format_version: FORMAT_VERSION, created_by: env!("CARGO_PKG_VERSION").to_owned() };
            let created = self.put_if_absent(FORMAT_FILE, serde_json::to_vec(&format)?.into());
            if self.get(FORMAT_FILE)?.is_none() {
                created?;
            }
        }
        self.check_format()?;
        Ok(self)
    }

    fn check_format(&self) -> Result<()> {
        let place = self.describe(FORMAT_FILE);
        let format: Format = serde_json::from_slice(&self.get(FORMAT_FILE)?.unwrap_or_default()).blame(&place)?;
        if format.format_version > FORMAT_VERSION {
            refuse!(
                "{place}: the store has format version {}, from rollbook {}, and this release reads up to version {FORMAT_VERSION}; upgrade rollbook",
                format.format_version,
                format.created_by
            );
        }
        Ok(())
    }

    /// The objects, for a query engine to read.
    pub fn objects(&self) -> Arc<dyn ObjectStore> {
        self.objects.clone()
    }

    /// Waits for a future that uses [`Self::objects`].
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// The log of every run, in the order of their names.
    pub fn logs(&self) -> Result<Vec<Log>> {
        let listing = self.block_on(self.objects.list_with_delimiter(Some(&COMMITS.into())))?;
        let mut runs: Vec<_> = listing.common_prefixes.iter().filter_map(Path::filename).collect();
        runs.sort_unstable();
        runs.into_iter().map(|run| Log::open(self, run)).collect()
    }

    /// The content of a committed file, checked against the hash in its marker.
    pub fn read(&self, file: &File) -> Result<Bytes> {
        // The published name comes again last, since the attempt may be cleared between two reads.
        for path in [&file.path, &file.attempt_path, &file.path] {
            if let Some(bytes) = self.get(path)? {
                ensure!(
                    sha256(&bytes) == file.sha256,
                    "{} is damaged: its hash is not the committed one",
                    self.describe(path)
                );
                return Ok(bytes);
            }
        }
        anyhow::bail!("{} was committed and is missing", self.describe(&file.path))
    }

    /// The rows in those of `files` that belong to the table of `R`, in order.
    pub fn rows<R: Row>(&self, files: &[File]) -> Result<Vec<R>> {
        let mut rows = Vec::new();
        for file in files.iter().filter(|file| file.table() == Some(R::TABLE)) {
            rows.extend(decode(self.read(file)?).with_context(|| self.describe(&file.path))?);
        }
        Ok(rows)
    }

    /// Where each of `files` can be read now: under its published name, or else in its attempt.
    pub fn locate<'a>(&self, files: &[&'a File]) -> Result<Vec<&'a str>> {
        let locate = async |file: &'a File| {
            for path in [&file.path, &file.attempt_path, &file.path] {
                if self.exists(path).await? {
                    return Ok(path.as_str());
                }
            }
            anyhow::bail!("{} was committed and is missing", self.describe(&file.path))
        };
        self.block_on(futures::stream::iter(files).map(|file| locate(file)).buffered(REQUESTS_AT_ONCE).try_collect())
    }

    /// A path within the store, as the user would find it.
    pub fn describe(&self, path: &str) -> String {
        self.folder.as_ref().unwrap_or(&self.name).join(path).display().to_string()
    }

    async fn exists(&self, path: &str) -> Result<bool> {
        Ok(found(self.objects.head(&path.into()).await)?.is_some())
    }

    pub(crate) fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let read = self.block_on(async { self.objects.get(&path.into()).await?.bytes().await });
        found(read).with_context(|| format!("cannot read {}", self.describe(path)))
    }

    pub(crate) fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let paths = self.objects.list(Some(&prefix.into())).map_ok(|object| object.location.to_string());
        self.block_on(paths.try_collect()).with_context(|| format!("cannot list {}", self.describe(prefix)))
    }

    pub(crate) fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        let written = self.block_on(self.objects.put(&path.into(), bytes.into()));
        written
            .map_err(anyhow::Error::from)
            .and_then(|_| self.sync(path))
            .with_context(|| format!("cannot write {}", self.describe(path)))
    }

    /// An error leaves it open whether the object was created, so read it back.
    pub(crate) fn put_if_absent(&self, path: &str, bytes: Bytes) -> Result<()> {
        if self.folder.is_none() {
            self.block_on(self.objects.put_opts(&path.into(), bytes.into(), PutMode::Create.into()))?;
            return Ok(());
        }
        // Linked from a synced copy, so that a power cut cannot leave the name without its content.
        let staged = crate::draft::attempt_path(&crate::draft::new_attempt(), "staged");
        self.put(&staged, bytes)?;
        let linked = self.block_on(self.objects.copy_if_not_exists(&staged.as_str().into(), &path.into()));
        self.delete(&staged)?;
        linked?;
        self.sync(path)
    }

    /// Gives `from` the further name `to`. It can be repeated, and raced.
    pub(crate) fn publish(&self, from: &str, to: &str) -> Result<()> {
        let (source, target) = (from.into(), to.into());
        let copied = match self.folder {
            Some(_) => self.block_on(self.objects.copy_if_not_exists(&source, &target)),
            None => self.block_on(self.objects.copy(&source, &target)),
        };
        if copied.is_err() && !self.block_on(self.exists(to))? {
            copied.with_context(|| format!("cannot publish {}", self.describe(to)))?;
        }
        self.sync(to)
    }

    /// Deletes an object, and its folder once that is empty.
    pub(crate) fn delete(&self, path: &str) -> Result<()> {
        found(self.block_on(self.objects.delete(&path.into())))
            .with_context(|| format!("cannot delete {}", self.describe(path)))?;
        if let Some(parent) = self.folder.as_ref().and_then(|folder| Some(folder.join(path).parent()?.to_owned())) {
            // This fails while other files remain, which is as it should be.
            std::fs::remove_dir(parent).ok();
        }
        Ok(())
    }

    /// Syncs a local file and the folders above it, which `object_store` never does.
    fn sync(&self, path: &str) -> Result<()> {
        if let Some(folder) = self.folder.as_ref().filter(|_| cfg!(unix)) {
            FolderPath::new(path)
                .ancestors()
                .try_for_each(|part| std::fs::File::open(folder.join(part))?.sync_all())?;
        }
        Ok(())
    }
}

fn found<T>(result: object_store::Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotFound { .. }) => Ok(None),
        other => Ok(Some(other?)),
    }
}
