//! The store as the engine reads it: no byte of a file is given out before the whole has been checked against its hash.
//!
//! Parquet's pages have no checksum here, so a flipped bit would be read as another number. A path carries its file's
//! size and hash, which lets the executors of a cluster check too.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use rollbook_store::Store;

use crate::errors::boxed;

/// The engine asks for several ranges of one file in turn, so the latest files are kept.
const MAX_KEPT_BYTES: usize = 16 << 20;

pub(crate) fn checked_path(path: &str, size: usize, hash: &str) -> String {
    format!("{size}/{hash}/{path}")
}

pub(crate) struct Checked {
    store: Store,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    sound: HashSet<Path>,
    latest: VecDeque<(Path, Bytes)>,
}

impl Checked {
    pub(crate) fn new(store: &Store) -> Self {
        Self { store: store.clone(), known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Known {
    fn add(&mut self, location: &Path, bytes: Bytes) {
        self.sound.insert(location.clone());
        self.latest.push_front((location.clone(), bytes));
        let mut room = MAX_KEPT_BYTES;
        self.latest.retain(|(_, bytes)| room.checked_sub(bytes.len()).map(|left| room = left).is_some());
    }
}

fn failure(cause: anyhow::Error) -> Error {
    Error::Generic { store: "rollbook", source: boxed(cause) }
}

fn only_reads<T>() -> Result<T> {
    Err(failure(anyhow::anyhow!("a query can only read committed files")))
}

#[async_trait::async_trait]
impl ObjectStore for Checked {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let parts = Vec::from_iter(location.as_ref().splitn(3, '/'));
        let (Some(size), &[_, hash, path]) = (parts[0].parse().ok(), &parts[..]) else {
            return self.store.objects().get_opts(location, options).await;
        };
        let kept = self.known().latest.iter().find(|(kept, _)| kept == location).map(|(_, bytes)| bytes.clone());
        let is_sound = self.known().sound.contains(location);
        let whole = match kept {
            Some(bytes) => bytes,
            None if is_sound => return self.store.objects().get_opts(&path.into(), options).await,
            None => {
                let found = self.store.fetch_checked(path, size, hash).await.map_err(failure)?;
                let bytes = found.ok_or_else(|| failure(anyhow::anyhow!("{path} is missing")))?;
                self.known().add(location, bytes.clone());
                bytes
            }
        };
        let size = whole.len() as u64;
        let range =
            options.range.map_or(Ok(0..size), |range| range.as_range(size)).map_err(|cause| failure(cause.into()))?;
        // A copy, or a footer would hold the whole file in memory.
        let bytes = Bytes::copy_from_slice(&whole[range.start as usize..range.end as usize]);
        Ok(GetResult {
            payload: GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed()),
            meta: ObjectMeta {
                location: location.clone(),
                last_modified: Default::default(),
                size,
                e_tag: None,
                version: None,
            },
            range,
            attributes: Default::default(),
        })
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        only_reads()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        only_reads()
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        only_reads()
    }

    fn delete_stream(&self, _: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        stream::iter([only_reads()]).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.objects().list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.objects().list_with_delimiter(prefix).await
    }
}

impl fmt::Debug for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the store")
    }
}
