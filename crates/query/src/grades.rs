//! Computes the graded views once, for the many rules that read them.
//!
//! As one query, `graded_rollouts` would hold a large run's texts three times over. So rollouts meet their scores a few
//! files at a time, and only the numbers go through the part that needs the whole run.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::compute::concat_batches;
use arrow::datatypes::Schema;
use rollbook_store::File;

use crate::script::Script;
use crate::snapshot::{Rows, Snapshot};
use crate::views::{GRADED, SCORED, SCORED_SQL};

/// Files of rollouts that take this much hold some ten thousands.
const CHUNK_BYTES: usize = 2 << 20;
/// `graded_rollouts` reads these columns of `scored_rollouts`, and drops the first.
const READ: [&str; 4] = ["reward_version", "run_id", "reward", "success"];

fn may_share_rollouts(one: &File, other: &File) -> bool {
    let bounds = one.bounds.rollout_id.as_ref().zip(other.bounds.rollout_id.as_ref());
    bounds.is_none_or(|([least, greatest], [other_least, other_greatest])| {
        least <= other_greatest && other_least <= greatest
    })
}

impl Snapshot {
    /// Computes the graded views once, for the many rules that read them.
    pub fn with_grades(mut self) -> Result<Self> {
        let whole = |snapshot: &Self, view| snapshot.query(&Script::new(view, &format!("select * from {view}")));
        let chunks = self.chunks();
        let is_plain = self.is_for_stage && self.only.is_none() && !self.stand_ins.contains_key("rollouts");
        let rollouts = if chunks.len() > 1 && is_plain { self.graded_by(chunks)? } else { whole(&self, GRADED[0])? };
        self.stand_ins.insert(GRADED[0], rollouts);
        self.stand_ins.insert(GRADED[1], whole(&self, GRADED[1])?);
        Ok(self)
    }

    /// Frees what [`Self::with_grades`] has computed, unless a clone holds it.
    #[doc(hidden)]
    pub fn without_grades(mut self) -> Self {
        self.stand_ins.retain(|name, _| !GRADED.contains(name));
        self
    }

    /// Cuts its files of rollouts into runs.
    fn chunks(&self) -> Vec<Vec<File>> {
        let mut chunks: Vec<Vec<File>> = Vec::new();
        let mut bytes = 0;
        for file in self.files().iter().filter(|file| file.table() == Some("rollouts")) {
            bytes += file.size;
            match chunks.last_mut().filter(|_| bytes <= CHUNK_BYTES) {
                Some(chunk) => chunk.push(file.clone()),
                None => {
                    chunks.push(vec![file.clone()]);
                    bytes = file.size;
                }
            }
        }
        chunks
    }

    fn scored(&self, rollouts: Vec<File>) -> Result<RecordBatch> {
        let others = self.files().iter().filter(|file| match file.table() {
            Some("rewards") => rollouts.iter().any(|own| may_share_rollouts(own, file)),
            table => matches!(table, Some("tasks" | "corrections")),
        });
        let chunk = self.with_files(others.chain(&rollouts).cloned().collect());
        let ids = BTreeSet::from_iter(chunk.members()?.ids.iter().flatten().map(str::to_owned));
        let Rows { schema, batches } = chunk.narrowed(Some(Arc::new(ids)))?.query(&Script::new(SCORED, SCORED_SQL))?;
        Ok(concat_batches(&schema, &batches)?)
    }

    fn graded_by(&self, chunks: Vec<Vec<File>>) -> Result<Rows> {
        let scored = chunks.into_iter().map(|chunk| self.scored(chunk)).collect::<Result<Vec<_>>>()?;
        let mut numbers = Vec::new();
        let mut count = 0;
        for batch in &scored {
            let places: ArrayRef = Arc::new(UInt64Array::from_iter_values((count as u64..).take(batch.num_rows())));
            let columns = READ.map(|name| (name, batch[name].clone())).into_iter().chain([("place", places)]);
            numbers.push(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, column)| (name, column, true)))?);
            count += batch.num_rows();
        }
        let numbers =
            Self::for_stage(&self.store, Vec::new()).with_table(SCORED, Rows::new(numbers[0].schema(), numbers));
        let sql = "select scaled_reward, is_overpaid from graded_rollouts order by place";
        let Rows { schema, batches } = numbers.query(&Script::new(GRADED[0], sql))?;
        let added = concat_batches(&schema, &batches)?;
        ensure!(added.num_rows() == count, "{} of {count} rollouts were graded", added.num_rows());

        let mut start = 0;
        let mut graded = Vec::new();
        for mut batch in scored {
            batch.remove_column(batch.schema().index_of(READ[0])?);
            let added = added.slice(start, batch.num_rows());
            let schema = Arc::new(Schema::new([batch.schema().fields().to_vec(), schema.fields().to_vec()].concat()));
            graded.push(RecordBatch::try_new(schema, [batch.columns(), added.columns()].concat())?);
            start += batch.num_rows();
        }
        Ok(Rows::new(schema, graded))
    }
}
