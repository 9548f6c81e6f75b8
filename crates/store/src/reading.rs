//! Reading committed files.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use rollbook_core::{Damaged, sha256};
use serde::de::DeserializeOwned;

use crate::encoding::decode;
use crate::file::File;
use crate::store::{REQUESTS_AT_ONCE, Store};
use crate::table::{Row, Table};

/// The tables that each query of a stage reads again.
const REREAD: [&str; 2] = ["rollouts", "tasks"];
const MAX_KEPT_FILES: usize = 24;
const MAX_KEPT_BYTES: usize = 16 << 20;

/// A file's content, and the sets of its columns that have been decoded.
struct Kept {
    bytes: Bytes,
    decoded: Mutex<Vec<(SchemaRef, Vec<RecordBatch>)>>,
}

/// The files that were read last, by their hashes. A committed file never changes.
#[derive(Clone, Default)]
pub(crate) struct Recent(Arc<Mutex<VecDeque<Entry>>>);

type Entry = (String, Arc<Kept>);

impl Recent {
    /// Gives the file if it is there or is `new`, and moves it to the front.
    fn touch(&self, file: &File, new: Option<Arc<Kept>>) -> Option<Arc<Kept>> {
        let mut files = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let old = files.iter().position(|(hash, _)| *hash == file.sha256).and_then(|at| files.remove(at));
        let entry = old.or_else(|| Some((file.sha256.clone(), new?)))?;
        files.push_front(entry.clone());
        files.truncate(MAX_KEPT_FILES);
        Some(entry.1)
    }
}

impl Store {
    /// The content of a committed file, checked against the hash in its marker.
    pub fn read(&self, file: &File) -> Result<Bytes> {
        self.block_on(self.fetch(file))
    }

    pub(crate) async fn fetch(&self, file: &File) -> Result<Bytes> {
        // The published name comes again last, since the attempt may be cleared between two reads.
        for path in [&file.path, &file.attempt_path, &file.path] {
            if let Some(bytes) = self.fetch_checked(path, file.size, &file.sha256).await? {
                return Ok(bytes);
            }
        }
        Err(self.missing(file))
    }

    /// Reads the object at `path`, if there is one, and fails unless it has that hash.
    #[doc(hidden)]
    pub async fn fetch_checked(&self, path: &str, size: usize, hash: &str) -> Result<Option<Bytes>> {
        let bytes = self.download_sized(path, size).await?;
        if bytes.as_ref().is_some_and(|bytes| sha256(bytes) != hash) {
            bail!(Damaged(format!("{} is damaged: its hash is not the committed one", self.describe(path))));
        }
        Ok(bytes)
    }

    fn missing(&self, file: &File) -> anyhow::Error {
        Damaged(format!("{} was committed and is missing", self.describe(&file.path))).into()
    }

    /// Some columns of a table's file.
    pub async fn batches(&self, file: &File, schema: SchemaRef) -> Result<Vec<RecordBatch>> {
        let decode = |bytes| {
            decode(bytes, schema.clone())
                .and_then(Iterator::collect::<Result<Vec<_>>>)
                .with_context(|| self.describe(&file.path))
        };
        if file.size > MAX_KEPT_BYTES || !file.table().is_some_and(|table| REREAD.contains(&table)) {
            return decode(self.fetch(file).await?);
        }
        let kept = match self.recent.touch(file, None) {
            Some(kept) => kept,
            None => Arc::new(Kept { bytes: self.fetch(file).await?, decoded: Mutex::default() }),
        };
        self.recent.touch(file, Some(kept.clone()));
        let mut decoded = kept.decoded.lock().unwrap_or_else(PoisonError::into_inner);
        let has_all = |known: &SchemaRef| {
            schema.fields().iter().map(|field| known.index_of(field.name()).ok()).collect::<Option<Vec<_>>>()
        };
        if let Some((indices, batches)) = decoded.iter().find_map(|(known, batches)| Some((has_all(known)?, batches))) {
            return batches.iter().map(|batch| Ok(batch.project(&indices)?)).collect();
        }
        let batches = decode(kept.bytes.clone())?;
        if batches.iter().map(RecordBatch::get_array_memory_size).sum::<usize>() <= MAX_KEPT_BYTES {
            decoded.push((schema.clone(), batches.clone()));
        }
        Ok(batches)
    }

    /// The rows in those of `files` that belong to the table of `R`, in order.
    pub fn rows<R: Row>(&self, files: &[File]) -> Result<Vec<R>> {
        self.rows_where(files, |_| true)
    }

    /// Reads the rows that `keep` picks. No others are held for long.
    pub fn rows_where<R: Row>(&self, files: &[File], keep: impl Fn(&R) -> bool) -> Result<Vec<R>> {
        self.columns(files, R::TABLE, &Vec::from_iter(Table::named(R::TABLE)?.columns.keys().map(String::as_str)), keep)
    }

    /// The same, of only some columns of a table, which are the fields of `T`.
    pub fn columns<T: DeserializeOwned>(
        &self,
        files: &[File],
        table: &str,
        names: &[&str],
        keep: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>> {
        let whole = Table::named(table)?.schema();
        let mut rows = Vec::new();
        let schema =
            Arc::new(whole.project(&names.iter().map(|name| whole.index_of(name)).collect::<Result<Vec<_>, _>>()?)?);
        for file in files.iter().filter(|file| file.table() == Some(table)) {
            for batch in self.block_on(self.batches(file, schema.clone()))? {
                let all: Vec<T> = serde_arrow::from_record_batch(&batch).with_context(|| self.describe(&file.path))?;
                rows.extend(all.into_iter().filter(&keep));
            }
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
            Err(self.missing(file))
        };
        self.block_on(futures::stream::iter(files).map(|file| locate(file)).buffered(REQUESTS_AT_ONCE).try_collect())
    }
}
