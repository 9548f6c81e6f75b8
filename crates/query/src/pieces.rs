//! A set that is too large for one query, cut into pieces.
//!
//! Each piece's rows may lie in any of the set's files. So the first reading of some columns of a file deals its rows out
//! to all pieces, through a temporary file, and the others take only their own.

use std::collections::BTreeSet;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::HashMap;
use rollbook_store::{File, Store, Table};

/// The pieces of one set.
#[derive(Default)]
pub struct Pieces {
    count: usize,
    of_rollout: HashMap<String, usize>,
    of_task: HashMap<String, BTreeSet<usize>>,
    dealt: Mutex<Dealt>,
}

#[derive(Default)]
struct Dealt {
    spill: Option<std::fs::File>,
    /// By a file's path and some of its columns: where each piece's rows are in the spill.
    ranges: HashMap<(String, SchemaRef), Vec<Range<u64>>>,
}

impl Pieces {
    /// Makes room for this many rollouts.
    pub fn with_capacity(rollouts: usize) -> Self {
        Self { of_rollout: HashMap::with_capacity(rollouts), ..Self::default() }
    }

    /// Puts a rollout into a piece.
    pub fn add(&mut self, piece: usize, rollout_id: &str, task_id: &str) {
        self.count = self.count.max(piece + 1);
        self.of_rollout.insert(rollout_id.into(), piece);
        self.of_task.entry_ref(task_id).or_default().insert(piece);
    }

    fn dealt(&self) -> MutexGuard<'_, Dealt> {
        self.dealt.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives some columns of a file, without the rollouts and tasks of other pieces.
    pub(crate) async fn read(
        &self,
        store: &Store,
        file: &File,
        schema: SchemaRef,
        piece: usize,
    ) -> Result<Vec<RecordBatch>> {
        let table = Table::named(file.table().unwrap_or_default())?;
        let key = if table.name == "tasks" { "task_id" } else { "rollout_id" };
        if !table.columns.contains_key(key) {
            return store.batches(file, schema).await;
        }
        let mut fields = schema.fields().to_vec();
        if schema.column_with_name(key).is_none() {
            fields.extend(table.schema_of(&[key])?.fields().iter().cloned());
        }
        let keyed = (file.path.clone(), SchemaRef::new(Schema::new(fields)));
        if !self.dealt().ranges.contains_key(&keyed) {
            let batches = store.batches(file, keyed.1.clone()).await?;
            self.deal(keyed.clone(), &batches, key).context("cannot write to the temporary folder")?;
        }
        let columns = Vec::from_iter(0..schema.fields().len());
        self.take(&keyed, piece)?.iter().map(|batch| Ok(batch.project(&columns)?)).collect()
    }

    fn deal(&self, keyed: (String, SchemaRef), batches: &[RecordBatch], key: &str) -> Result<()> {
        let key_column = keyed.1.index_of(key)?;
        let mut shares = vec![Vec::new(); self.count];
        for batch in batches {
            let mut rows = vec![Vec::new(); self.count];
            for (row, id) in (0..).zip(batch.column(key_column).as_string::<i32>().iter().flatten()) {
                match key {
                    "task_id" => self.of_task.get(id).into_iter().flatten().for_each(|&piece| rows[piece].push(row)),
                    _ => self.of_rollout.get(id).into_iter().for_each(|&piece| rows[piece].push(row)),
                }
            }
            for (share, rows) in shares.iter_mut().zip(rows).filter(|(_, rows)| !rows.is_empty()) {
                share.push(take_record_batch(batch, &UInt32Array::from(rows))?);
            }
        }
        let mut dealt = self.dealt();
        let mut spill = dealt.spill.take().map_or_else(tempfile::tempfile, Ok)?;
        let ranges = shares.iter().map(|share| {
            let start = spill.seek(SeekFrom::End(0))?;
            if !share.is_empty() {
                let mut writer = StreamWriter::try_new(Vec::new(), &keyed.1)?;
                share.iter().try_for_each(|batch| writer.write(batch))?;
                spill.write_all(&writer.into_inner()?)?;
            }
            Ok(start..spill.stream_position()?)
        });
        let ranges = ranges.collect::<Result<_>>();
        dealt.spill = Some(spill);
        dealt.ranges.insert(keyed, ranges?);
        Ok(())
    }

    fn take(&self, keyed: &(String, SchemaRef), piece: usize) -> Result<Vec<RecordBatch>> {
        let Dealt { spill, ranges } = &mut *self.dealt();
        let range = &ranges[keyed][piece];
        let Some(spill) = spill.as_mut().filter(|_| !range.is_empty()) else { return Ok(Vec::new()) };
        spill.seek(SeekFrom::Start(range.start))?;
        Ok(StreamReader::try_new_buffered(spill.take(range.end - range.start), None)?.collect::<Result<_, _>>()?)
    }
}
