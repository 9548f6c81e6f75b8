//! Large files go to and from a bucket in parts, so that a failure costs one part and no request takes long.

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::store::{Store, found};

const PART_BYTES: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 4;

fn ranges(size: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..size).step_by(PART_BYTES).map(move |start| start..size.min(start + PART_BYTES))
}

impl Store {
    fn goes_in_parts(&self, size: usize) -> bool {
        self.folder.is_none() && size > PART_BYTES
    }

    pub(crate) async fn upload(&self, path: &str, bytes: Bytes) -> Result<()> {
        let written = match self.goes_in_parts(bytes.len()) {
            true => self.upload_parts(&path.into(), bytes).await,
            false => self.objects.put(&path.into(), bytes.into()).await.map(drop),
        };
        written.with_context(|| format!("cannot write {}", self.describe(path)))
    }

    async fn upload_parts(&self, path: &Path, bytes: Bytes) -> object_store::Result<()> {
        let mut upload = self.objects.put_multipart(path).await?;
        let parts = Vec::from_iter(ranges(bytes.len()).map(|range| upload.put_part(bytes.slice(range).into())));
        if let Err(error) = stream::iter(parts).buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await {
            // A bucket keeps, and bills for, the parts of an upload that was never ended.
            upload.abort().await.ok();
            return Err(error);
        }
        upload.complete().await.map(drop)
    }

    /// Reads an object that should have `size` bytes.
    pub(crate) async fn download_sized(&self, path: &str, size: usize) -> Result<Option<Bytes>> {
        if !self.goes_in_parts(size) {
            return self.download(path).await;
        }
        let location = &Path::from(path);
        let read = async {
            let size = self.objects.head(location).await?.size as usize;
            let requests = Vec::from_iter(
                ranges(size).map(|range| self.objects.get_range(location, range.start as u64..range.end as u64)),
            );
            let mut parts = stream::iter(requests).buffered(PARTS_AT_ONCE);
            let mut whole = Vec::with_capacity(size);
            while let Some(part) = parts.try_next().await? {
                whole.extend_from_slice(&part);
            }
            Ok(whole.into())
        };
        found(read.await).with_context(|| format!("cannot read {}", self.describe(path)))
    }
}
