//! Reading committed files.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use rollbook_core::{Damaged, sha256};
use serde::de::DeserializeOwned;

use crate::encoding::Opened;
use crate::file::File;
use crate::recent::{Kept, MAX_FILE_BYTES};
use crate::store::{REQUESTS_AT_ONCE, Store};
use crate::table::{Row, Table};

/// The tables that each query of a stage reads again.
const REREAD: [&str; 2] = ["rollouts", "tasks"];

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
        let place = || self.describe(&file.path);
        if file.size > MAX_FILE_BYTES || !file.table().is_some_and(|table| REREAD.contains(&table)) {
            let batches = Opened::new(self.fetch(file).await?).and_then(|opened| opened.decode(schema)?.collect());
            return batches.with_context(place);
        }
        let kept = match self.recent.touch(&file.sha256, None) {
            Some(kept) => kept,
            None => {
                let kept = Arc::new(Kept::new(self.fetch(file).await?).with_context(place)?);
                self.recent.touch(&file.sha256, Some(kept.clone()));
                kept
            }
        };
        kept.batches(schema).with_context(place)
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
        let mut rows = Vec::new();
        let schema = Table::named(table)?.schema_of(names)?;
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
