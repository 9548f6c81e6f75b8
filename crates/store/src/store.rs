//! The place where everything is kept, and the operations on single objects that commits are built from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path as FolderPath, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use rollbook_core::{BlameInput, Damaged, Interrupted, refuse, sha256};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Handle, Runtime};

use crate::attempt::{attempt_path, new_id};
use crate::file::File;
use crate::location::{Bucket, Location};
use crate::log::{COMMITS, Log, is_run_name};
use crate::recent::Recent;

const FORMAT_FILE: &str = "_format.json";
const FORMAT_VERSION: u64 = 1;
pub(crate) const REQUESTS_AT_ONCE: usize = 32;
/// S3 copies at most 5 GiB, and a copy must end within a request's time.
const MAX_COPIED_BYTES: usize = 1 << 30;
/// Work that has run for less than this is never given up, so that a short time limit still lets a run advance.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Format {
    format_version: u64,
    /// The release that created the store.
    created_by: String,
}

/// A runtime that can be dropped on one of its own threads, as when a failed query's task holds the last handle to its store.
struct Workers {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Workers {
    fn new() -> Result<Self> {
        // Unchecked, a commit of thousands of local files starts hundreds of threads, each with its own stack.
        let threads = 2 * REQUESTS_AT_ONCE + 4 * std::thread::available_parallelism()?.get();
        let runtime = tokio::runtime::Builder::new_multi_thread().max_blocking_threads(threads).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// A handle to a store. Its methods block; clones share one runtime.
#[derive(Clone)]
pub struct Store {
    pub(crate) objects: Arc<dyn ObjectStore>,
    /// Set for a local store, whose writes we must sync to disk ourselves.
    pub(crate) folder: Option<PathBuf>,
    /// What the user called it.
    name: PathBuf,
    runtime: Arc<Workers>,
    pub(crate) recent: Recent,
    copies_at_once: bool,
    is_time_to_stop: Arc<dyn Fn() -> bool + Send + Sync>,
}

/// The runs of a store, as far as their logs can be read.
#[doc(hidden)]
#[derive(Default)]
pub struct Survey {
    pub logs: Vec<Log>,
    pub damaged: BTreeMap<String, Damaged>,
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
        let bucket = Bucket { first_contact: objects.clone(), objects, copies_at_once: true };
        Self::at(Location::Bucket(bucket), FolderPath::new(""))?.initialise()
    }

    fn at(location: Location<'_>, name: &FolderPath) -> Result<Self> {
        let (bucket, folder) = match location {
            Location::Folder(folder) => {
                let objects = Arc::new(LocalFileSystem::new_with_prefix(folder)?);
                (Bucket { first_contact: objects.clone(), objects, copies_at_once: true }, Some(folder.to_owned()))
            }
            Location::Bucket(bucket) => (bucket, None),
        };
        let store = Self {
            objects: bucket.first_contact,
            folder,
            name: name.to_owned(),
            runtime: Arc::new(Workers::new()?),
            recent: Recent::default(),
            copies_at_once: bucket.copies_at_once,
            is_time_to_stop: Arc::new(|| false),
        };
        store.get(FORMAT_FILE)?;
        Ok(Self { objects: bucket.objects, ..store })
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
        self.runtime.handle.block_on(future)
    }

    /// The log of every run, in the order of their names.
    pub fn logs(&self) -> Result<Vec<Log>> {
        self.runs()?.iter().map(|run| Log::open(self, run)).collect()
    }

    /// Reads every log that can be read, so that one run's damage does not keep the others from being used.
    #[doc(hidden)]
    pub fn survey(&self) -> Result<Survey> {
        let mut survey = Survey::default();
        for run in self.runs()? {
            match Log::open(self, &run) {
                Ok(log) => survey.logs.push(log),
                Err(error) => _ = survey.damaged.insert(run, error.downcast()?),
            }
        }
        Ok(survey)
    }

    /// A folder whose name no run could have was left there by another program.
    #[doc(hidden)]
    pub fn runs(&self) -> Result<BTreeSet<String>> {
        let listing = self.block_on(self.objects.list_with_delimiter(Some(&COMMITS.into())))?;
        let folders = listing.common_prefixes.iter().filter_map(Path::filename);
        Ok(folders.filter(|name| is_run_name(name)).map(str::to_owned).collect())
    }

    /// Lets queries and scorers that work through this handle be given up.
    #[doc(hidden)]
    pub fn stopping_when(self, is_time_to_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_time_to_stop: Arc::new(is_time_to_stop), ..self }
    }

    /// Fails if work that began at `started` should be given up.
    #[doc(hidden)]
    pub fn check_stop(&self, started: Instant) -> Result<(), Interrupted> {
        if started.elapsed() >= GRACE && (self.is_time_to_stop)() { Err(Interrupted) } else { Ok(()) }
    }

    /// A path within the store, as the user would find it.
    pub fn describe(&self, path: &str) -> String {
        self.folder.as_ref().unwrap_or(&self.name).join(path).display().to_string()
    }

    pub(crate) async fn exists(&self, path: &str) -> Result<bool> {
        Ok(found(self.objects.head(&path.into()).await)?.is_some())
    }

    pub(crate) fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.block_on(self.download(path))
    }

    pub(crate) async fn download(&self, path: &str) -> Result<Option<Bytes>> {
        let read = async { self.objects.get(&path.into()).await?.bytes().await };
        found(read.await).with_context(|| format!("cannot read {}", self.describe(path)))
    }

    pub(crate) fn list(&self, prefix: &str) -> Result<Vec<ObjectMeta>> {
        self.list_after(prefix, prefix)
    }

    /// Those under `prefix` whose paths sort after `last`.
    pub(crate) fn list_after(&self, prefix: &str, last: &str) -> Result<Vec<ObjectMeta>> {
        let objects = self.block_on(self.objects.list_with_offset(Some(&prefix.into()), &last.into()).try_collect());
        objects.with_context(|| format!("cannot list {}", self.describe(prefix)))
    }

    /// On a local disk, it survives a power cut only after [`Self::sync`].
    pub(crate) fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.block_on(self.upload(path, bytes))
    }

    /// An error leaves it open whether the object was created, so read it back.
    pub(crate) fn put_if_absent(&self, path: &str, bytes: Bytes) -> Result<()> {
        if self.folder.is_none() {
            self.block_on(self.objects.put_opts(&path.into(), bytes.into(), PutMode::Create.into()))?;
            return Ok(());
        }
        // Linked from a synced copy, so that a power cut cannot leave the name without its content.
        let staged = attempt_path(&new_id(), "staged");
        self.put(&staged, bytes)?;
        self.sync_each([FolderPath::new(&staged)].into())?;
        let linked = self.block_on(self.objects.copy_if_not_exists(&staged.as_str().into(), &path.into()));
        self.delete(&staged)?;
        linked?;
        self.sync_each(FolderPath::new(path).ancestors().skip(1).collect())
    }

    /// Gives each file its published name as well. It can be repeated, and raced.
    pub(crate) fn publish(&self, files: &[&File]) -> Result<()> {
        self.for_each(files, async |file| {
            let source = file.attempt_path.as_str().into();
            let target = file.path.as_str().into();
            let copied = match self.folder {
                Some(_) => self.objects.copy_if_not_exists(&source, &target).await,
                None if self.copies_at_once && file.size <= MAX_COPIED_BYTES => {
                    self.objects.copy(&source, &target).await
                }
                None => return self.upload(&file.path, self.fetch(file).await?).await,
            };
            let Err(error) = copied else { return Ok(()) };
            // The attempt is deleted next, so what is in its place must be the same.
            let place = self.describe(&file.path);
            let Some(found) = self.download(&file.path).await? else {
                return Err(error).context(format!("cannot publish {place}"));
            };
            ensure!(
                sha256(&found) == file.sha256,
                "cannot publish {place}: another file is there. If the run's newest markers were lost, restore them in _commits. \
                 Otherwise move away each file that `rollbook verify` names, and run this again"
            );
            Ok(())
        })?;
        self.sync_each(files.iter().flat_map(|file| FolderPath::new(&file.path).ancestors().skip(1)).collect())
    }

    pub(crate) fn delete(&self, path: &str) -> Result<()> {
        self.delete_all([&path.to_owned()])
    }

    /// Deletes objects, and their folders once those are empty.
    pub(crate) fn delete_all<'a>(&self, paths: impl IntoIterator<Item = &'a String>) -> Result<()> {
        let paths = Vec::from_iter(paths);
        self.for_each(&paths, async |path| {
            let deleted = found(self.objects.delete(&path.as_str().into()).await);
            deleted.map(drop).with_context(|| format!("cannot delete {}", self.describe(path)))
        })?;
        let parents: BTreeSet<_> = paths.into_iter().filter_map(|path| FolderPath::new(path).parent()).collect();
        for (folder, parent) in parents.into_iter().filter_map(|parent| Some((self.folder.as_ref()?, parent))) {
            // This fails while other files remain, which is as it should be.
            std::fs::remove_dir(folder.join(parent)).ok();
        }
        Ok(())
    }

    /// Syncs local files and the folders above them, which `object_store` never does.
    pub(crate) fn sync<'a>(&self, paths: impl IntoIterator<Item = &'a String>) -> Result<()> {
        self.sync_each(paths.into_iter().flat_map(|path| FolderPath::new(path).ancestors()).collect())
    }

    /// Side by side, so that the file system can serve many with one flush.
    fn sync_each(&self, paths: BTreeSet<&FolderPath>) -> Result<()> {
        let paths = Vec::from_iter(paths.into_iter().filter_map(|path| Some(self.folder.as_ref()?.join(path))));
        self.for_each(&paths, async |path| {
            let own = path.clone();
            let synced = tokio::task::spawn_blocking(|| std::fs::File::open(own)?.sync_all()).await?;
            synced.with_context(|| format!("cannot write {}", path.display()))
        })
    }

    fn for_each<T>(&self, items: &[T], request: impl AsyncFn(&T) -> Result<()>) -> Result<()> {
        let requests = futures::stream::iter(items).map(|item| request(item));
        self.block_on(requests.buffer_unordered(REQUESTS_AT_ONCE).try_collect())
    }
}

pub(crate) fn found<T>(result: object_store::Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotFound { .. }) => Ok(None),
        other => Ok(Some(other?)),
    }
}
