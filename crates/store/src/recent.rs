//! The files that were read last, with the columns that have been decoded of each. A committed file never changes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;

use crate::encoding::Opened;

/// A larger file is not kept, and nor are the columns of one reading that take more.
pub(crate) const MAX_FILE_BYTES: usize = 16 << 20;
const MAX_FILES: usize = 256;
const MAX_BYTES: usize = 32 << 20;

pub(crate) struct Kept {
    file: Opened,
    /// Each has an array for each of the file's batches.
    columns: Mutex<HashMap<String, Vec<ArrayRef>>>,
    bytes: AtomicUsize,
}

/// Each file is after its hash, and the latest is first.
#[derive(Clone, Default)]
pub(crate) struct Recent(Arc<Mutex<Vec<Entry>>>);

type Entry = (String, Arc<Kept>);

impl Recent {
    /// Gives the file if it is there or is `new`, and moves it to the front.
    pub(crate) fn touch(&self, hash: &str, new: Option<Arc<Kept>>) -> Option<Arc<Kept>> {
        let mut files = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let old = files.iter().position(|(known, _)| known == hash).map(|at| files.remove(at));
        let entry = old.or_else(|| Some((hash.to_owned(), new?)))?;
        let mut bytes = 0;
        let fits = |(_, kept): &&Entry| {
            bytes += kept.bytes.load(Ordering::Relaxed);
            bytes <= MAX_BYTES
        };
        let count = files.iter().take(MAX_FILES - 1).take_while(fits).count();
        files.truncate(count);
        files.insert(0, entry.clone());
        Some(entry.1)
    }
}

impl Kept {
    pub(crate) fn new(bytes: Bytes) -> Result<Self> {
        Ok(Self { bytes: bytes.len().into(), file: Opened::new(bytes)?, columns: Mutex::default() })
    }

    pub(crate) fn batches(&self, schema: SchemaRef) -> Result<Vec<RecordBatch>> {
        let mut columns = self.columns.lock().unwrap_or_else(PoisonError::into_inner);
        let lacking = schema.fields().iter().filter(|field| !columns.contains_key(field.name()));
        let lacking = Arc::new(Schema::new(Vec::from_iter(lacking.cloned())));
        if schema.fields().is_empty() {
            return self.file.decode(schema)?.collect();
        }
        let mut decoded = Vec::new();
        if !lacking.fields().is_empty() {
            decoded = self.file.decode(lacking.clone())?.collect::<Result<_>>()?;
        }
        for (index, field) in lacking.fields().iter().enumerate() {
            columns.insert(field.name().clone(), decoded.iter().map(|batch| batch.column(index).clone()).collect());
        }
        let wanted = Vec::from_iter(schema.fields().iter().map(|field| &columns[field.name()]));
        let batches = (0..wanted[0].len()).map(|index| {
            let arrays = wanted.iter().map(|column| column[index].clone()).collect();
            Ok(RecordBatch::try_new(schema.clone(), arrays)?)
        });
        let batches = batches.collect();
        match decoded.iter().map(RecordBatch::get_array_memory_size).sum() {
            bytes @ ..=MAX_FILE_BYTES => _ = self.bytes.fetch_add(bytes, Ordering::Relaxed),
            _ => lacking.fields().iter().for_each(|field| _ = columns.remove(field.name())),
        }
        batches
    }
}
