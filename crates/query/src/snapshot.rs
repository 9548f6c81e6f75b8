//! What a query sees: a fixed list of committed files, and rows that stand in for some.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::SchemaRef;
use rollbook_core::{Record, StopReason};
use rollbook_store::rows::RewardRow;
use rollbook_store::{Compacted, File, Log, Row, Store, Survey, Table, to_batch};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::members::Members;
use crate::pieces::Pieces;
use crate::views::CURRENT_REWARDS;

/// The stand-in, and its column, for the ids of the rollouts that a snapshot is narrowed to.
pub(crate) const CHOSEN: &str = "chosen_id";

/// What the contract of a stage needs to know of a rollout.
#[derive(Deserialize)]
pub struct Member {
    /// Its id.
    pub rollout_id: String,
    /// How it ended.
    pub stop_reason: StopReason,
    /// Its turns.
    pub turn_count: usize,
}

/// The result of a query.
#[derive(Clone)]
pub struct Rows {
    /// Its columns, also when there is no row.
    pub schema: SchemaRef,
    /// Its rows.
    pub batches: Vec<RecordBatch>,
}

impl Rows {
    /// `planned` can differ from what the batches have, in what may be null.
    pub(crate) fn new(planned: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        Self { schema: batches.first().map_or(planned, RecordBatch::schema), batches }
    }

    /// Holds one batch.
    #[doc(hidden)]
    pub fn of_batch(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: vec![batch] }
    }

    /// Each row as a struct whose fields are named after columns.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        for batch in &self.batches {
            rows.extend(serde_arrow::from_record_batch::<Vec<T>>(batch)?);
        }
        Ok(rows)
    }

    /// One JSON list of an object for each row.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        let mut writer = arrow::json::WriterBuilder::new()
            .with_explicit_nulls(true)
            .build::<_, arrow::json::writer::JsonArray>(Vec::new());
        self.batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.finish()?;
        Ok(writer.into_inner())
    }

    /// Each row by column name.
    pub fn records(&self) -> Result<Vec<Record>> {
        Ok(serde_json::from_slice(&self.to_json()?)?)
    }
}

/// The tables as some commits left them. Later commits do not show in it.
#[derive(Clone)]
pub struct Snapshot {
    pub(crate) store: Store,
    files: Arc<[File]>,
    /// What can be read in place of some of those.
    pub(crate) copies: Arc<[Compacted]>,
    pub(crate) is_for_stage: bool,
    /// The rollouts that it is narrowed to.
    pub(crate) only: Option<Arc<BTreeSet<String>>>,
    /// Where those are one piece of a set, its rows are found through this.
    piece: Option<(Arc<Pieces>, usize)>,
    pub(crate) members: Arc<OnceLock<Members>>,
    pub(crate) max_rows: Option<usize>,
    /// Rows that stand in for whole tables or views, and for [`CHOSEN`].
    pub(crate) stand_ins: BTreeMap<&'static str, Rows>,
}

impl Snapshot {
    /// Everything that has been committed, in every run.
    pub fn of_store(store: &Store) -> Result<Self> {
        Self::of_logs(store, &store.logs()?)
    }

    /// The same, less the runs whose logs are damaged. `warn` is told of each.
    #[doc(hidden)]
    pub fn of_readable(store: &Store, warn: impl Fn(&str)) -> Result<Self> {
        let Survey { logs, damaged } = store.survey()?;
        damaged.iter().for_each(|(run, cause)| warn(&format!("warning: the run `{run}` is left out: {cause}")));
        Self::of_logs(store, &logs)
    }

    #[doc(hidden)]
    pub fn of_logs(store: &Store, logs: &[Log]) -> Result<Self> {
        let copies = logs.iter().map(Log::compacted).collect::<Result<Vec<_>>>()?.concat().into();
        Ok(Self {
            is_for_stage: false,
            copies,
            ..Self::for_stage(store, logs.iter().flat_map(Log::files).cloned().collect())
        })
    }

    /// Only `files`, as a person's query sees them.
    #[doc(hidden)]
    pub fn of_files(store: &Store, files: Vec<File>) -> Self {
        Self { is_for_stage: false, ..Self::for_stage(store, files) }
    }

    /// Only `files`, with `tasks` narrowed to those that their rollouts attempt. Queries run in one
    /// partition, so that the order of a sum never depends on timing.
    pub fn for_stage(store: &Store, files: Vec<File>) -> Self {
        Self {
            store: store.clone(),
            files: files.into(),
            copies: Arc::default(),
            is_for_stage: true,
            only: None,
            piece: None,
            members: Arc::default(),
            max_rows: None,
            stand_ins: BTreeMap::new(),
        }
    }

    fn with_batch(mut self, name: &'static str, batch: RecordBatch) -> Self {
        self.stand_ins.insert(name, Rows::of_batch(batch));
        self
    }

    /// Leaves out the rows of all other rollouts. `None` leaves out nothing.
    pub fn narrowed(self, rollout_ids: Option<Arc<BTreeSet<String>>>) -> Result<Self> {
        let Some(ids) = &rollout_ids else { return Ok(self) };
        let batch =
            RecordBatch::try_from_iter([(CHOSEN, Arc::new(StringArray::from_iter_values(&**ids)) as ArrayRef)])?;
        Ok(Self { only: rollout_ids, members: Arc::default(), ..self.with_batch(CHOSEN, batch) })
    }

    /// Tells one that is narrowed which of `pieces` its rollouts are.
    #[doc(hidden)]
    pub fn as_piece(self, pieces: &Arc<Pieces>, piece: usize) -> Self {
        Self { piece: Some((pieces.clone(), piece)), ..self }
    }

    /// Gives one that is narrowed in the same way, of other files.
    #[doc(hidden)]
    pub fn with_files(&self, files: Vec<File>) -> Self {
        Self { files: files.into(), members: Arc::default(), ..self.clone() }
    }

    /// Shows `rewards`, stored or not, if there are any, as the table and as the current ones.
    pub fn with_rewards(self, rewards: &[RewardRow]) -> Result<Self> {
        Ok(self.with_reward_columns(to_batch(rewards)?))
    }

    /// The same, for rows that have the table's Arrow schema.
    #[doc(hidden)]
    pub fn with_reward_columns(self, rewards: RecordBatch) -> Self {
        if rewards.num_rows() == 0 {
            return self;
        }
        self.with_batch(RewardRow::TABLE, rewards.clone()).with_batch(CURRENT_REWARDS.name, rewards)
    }

    /// Shows `rows`, if there are any, in place of their whole table.
    pub fn with_rows<R: Row>(self, rows: &[R]) -> Result<Self> {
        Ok(if rows.is_empty() { self } else { self.with_batch(R::TABLE, to_batch(rows)?) })
    }

    /// Shows `rows` as a further table.
    #[doc(hidden)]
    pub fn with_table(mut self, name: &'static str, rows: Rows) -> Self {
        self.stand_ins.insert(name, rows);
        self
    }

    /// Ends each query once it has given this many rows.
    #[doc(hidden)]
    pub fn limited(self, max_rows: Option<usize>) -> Self {
        Self { max_rows, ..self }
    }

    pub(crate) fn has_corrections(&self) -> bool {
        !self.stand_ins.contains_key("tasks") && self.files.iter().any(|file| file.table() == Some("corrections"))
    }

    /// Its files.
    pub fn files(&self) -> &[File] {
        &self.files
    }

    /// Its rollouts, in the order of their files.
    pub fn rollouts(&self) -> Result<Vec<Member>> {
        let members = self.members()?;
        let member = |place| {
            let rollout_id = members.ids.value(place).to_owned();
            Ok(Member { rollout_id, stop_reason: members.stop_reason(place)?, turn_count: members.turn_count(place) })
        };
        (0..members.count()).map(member).collect()
    }

    /// Reads some columns of a table's files, among them `rollout_id`, for its rollouts alone.
    #[doc(hidden)]
    pub fn columns(&self, table: &str, names: &[&str]) -> Result<RecordBatch> {
        let schema = Table::named(table)?.schema_of(names)?;
        let id = schema.index_of("rollout_id")?;
        let mut batches = Vec::new();
        for file in self.files.iter().filter(|file| file.table() == Some(table)) {
            for batch in self.store.block_on(self.read_file(file, schema.clone()))? {
                batches.push(match self.only.as_ref().filter(|_| self.piece.is_none()) {
                    None => batch,
                    Some(only) => {
                        let is_chosen =
                            BooleanArray::from_unary(batch.column(id).as_string::<i32>(), |id| only.contains(id));
                        filter_record_batch(&batch, &is_chosen)?
                    }
                });
            }
        }
        Ok(concat_batches(&schema, &batches)?)
    }

    /// It may give the rows of other rollouts too.
    pub(crate) async fn read_file(&self, file: &File, schema: SchemaRef) -> Result<Vec<RecordBatch>> {
        match &self.piece {
            Some((pieces, piece)) => pieces.read(&self.store, file, schema, *piece).await,
            None => self.store.batches(file, schema).await,
        }
    }
}
