//! An object store on which one chosen write or read goes wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::stream::{BoxStream, StreamExt};
use object_store::path::Path;
use object_store::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// The write fails.
    Refused,
    /// The write is made, and reports an error.
    ReplyLost,
    /// That write and every later one fail, as if the process had died.
    Killed,
    /// The read of that number fails, and no write does.
    ReadRefused,
}

#[derive(Clone, Debug)]
pub(crate) struct Faulty {
    inner: Arc<dyn ObjectStore>,
    fault: Fault,
    /// Counted from 0.
    at_request: usize,
    writes: Arc<AtomicUsize>,
    reads: Arc<AtomicUsize>,
}

impl Faulty {
    pub(crate) fn new(inner: Arc<dyn ObjectStore>, fault: Fault, at_request: usize) -> Self {
        Self { inner, fault, at_request, writes: Arc::default(), reads: Arc::default() }
    }

    /// Reads, listings and writes. A listing counts once for each thousand objects, as in S3.
    pub(crate) fn requests(&self) -> usize {
        self.reads.load(Ordering::SeqCst) + self.writes.load(Ordering::SeqCst)
    }

    fn count(&self, listing: BoxStream<'static, Result<ObjectMeta>>) -> BoxStream<'static, Result<ObjectMeta>> {
        let reads = self.reads.clone();
        if let Err(error) = self.read() {
            return futures::stream::iter([Err(error)]).boxed();
        }
        listing
            .enumerate()
            .map(move |(index, object)| (reads.fetch_add(usize::from(index % 1000 == 999), Ordering::SeqCst), object).1)
            .boxed()
    }

    pub(crate) fn has_struck(&self) -> bool {
        let requests = if self.fault == Fault::ReadRefused { &self.reads } else { &self.writes };
        requests.load(Ordering::SeqCst) > self.at_request
    }

    fn read(&self) -> Result<()> {
        match self.reads.fetch_add(1, Ordering::SeqCst) == self.at_request && self.fault == Fault::ReadRefused {
            true => Err(Error::Generic { store: "faulty", source: "injected".into() }),
            false => Ok(()),
        }
    }

    async fn write<T>(&self, write: impl Future<Output = Result<T>>) -> Result<T> {
        let number = self.writes.fetch_add(1, Ordering::SeqCst);
        if self.fault == Fault::ReadRefused
            || number < self.at_request
            || (number > self.at_request && self.fault != Fault::Killed)
        {
            return write.await;
        }
        if self.fault == Fault::ReplyLost {
            write.await?;
        }
        Err(Error::Generic { store: "faulty", source: "injected".into() })
    }
}

impl std::fmt::Display for Faulty {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("faulty")
    }
}

#[async_trait::async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.write(self.inner.put_opts(location, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.write(self.inner.put_multipart_opts(location, options)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.write(self.inner.copy_opts(from, to, options)).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |location: Result<Path>| {
            let store = store.clone();
            async move {
                let location = location?;
                store.write(store.inner.delete(&location)).await.map(|()| location)
            }
        };
        locations.then(delete).boxed()
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.read()?;
        self.inner.get_opts(location, options).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.count(self.inner.list(prefix))
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.count(self.inner.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.read()?;
        self.inner.list_with_delimiter(prefix).await
    }
}
