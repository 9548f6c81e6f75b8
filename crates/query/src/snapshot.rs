//! Read-only queries over a fixed list of committed files.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::config::Dialect;
use datafusion::prelude::SQLOptions;
use rollbook_chat::Vocabulary;
use rollbook_core::{Record, refuse};
use rollbook_store::rows::{RewardRow, RolloutRow};
use rollbook_store::{File, Row, Store, to_batch};
use serde::de::DeserializeOwned;

use crate::columns::plain_columns;
use crate::describe::describe;
use crate::errors::explain;
use crate::files::Located;
use crate::functions::DECODE_TOKENS;
use crate::params::bind;
use crate::script::Script;
use crate::views::{GRADED, with_views};

const MAX_QUERY_BYTES: usize = 1 << 20;

/// The result of a query.
#[derive(Clone)]
pub struct Rows {
    /// Its columns, also when there is no row.
    pub schema: SchemaRef,
    /// Its rows.
    pub batches: Vec<RecordBatch>,
}

impl Rows {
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
    files: Vec<File>,
    pub(crate) is_for_stage: bool,
    /// The rollouts that it is narrowed to.
    pub(crate) only: Option<BTreeSet<String>>,
    /// Rows that stand in for the stored rewards of their names.
    pub(crate) rewards: Vec<RewardRow>,
    /// Rows that stand in for whole tables or views.
    pub(crate) stand_ins: HashMap<&'static str, Rows>,
}

impl Snapshot {
    /// Everything that has been committed, in every run.
    pub fn of_store(store: &Store) -> Result<Self> {
        let logs = store.logs()?;
        let files = logs.iter().flat_map(|log| log.commits()).flat_map(|commit| commit.files.clone());
        Ok(Self { is_for_stage: false, ..Self::for_stage(store, files.collect()) })
    }

    /// Only `files`, with `tasks` narrowed to those that their rollouts attempt. Queries run in one
    /// partition, so that the order of a sum never depends on timing.
    pub fn for_stage(store: &Store, files: Vec<File>) -> Self {
        Self {
            store: store.clone(),
            files,
            is_for_stage: true,
            only: None,
            rewards: Vec::new(),
            stand_ins: HashMap::new(),
        }
    }

    /// Leaves out the rows of all other rollouts. `None` leaves out nothing.
    pub fn narrowed(self, rollout_ids: Option<BTreeSet<String>>) -> Self {
        Self { only: rollout_ids, ..self }
    }

    /// Shows `rewards`, stored or not, in place of all stored rewards that have one of their names.
    pub fn with_rewards(self, rewards: Vec<RewardRow>) -> Self {
        Self { rewards, ..self }
    }

    /// Shows `rows`, if there are any, in place of their whole table.
    pub fn with_rows<R: Row>(mut self, rows: &[R]) -> Result<Self> {
        if !rows.is_empty() {
            let batch = to_batch(rows)?;
            self.stand_ins.insert(R::TABLE, Rows { schema: batch.schema(), batches: vec![batch] });
        }
        Ok(self)
    }

    /// Computes the graded views once, for the many rules that read them.
    pub fn with_grades(mut self) -> Result<Self> {
        for view in GRADED {
            let rows = self.query(&Script::new(view, &format!("select * from {view}")))?;
            self.stand_ins.insert(view, rows);
        }
        Ok(self)
    }

    fn with_views(&self, script: &Script) -> String {
        with_views(&script.text, |view| !self.stand_ins.contains_key(view))
    }

    /// Its files.
    pub fn files(&self) -> &[File] {
        &self.files
    }

    /// Its rollouts, in the order of their files.
    pub fn rollouts(&self) -> Result<Vec<RolloutRow>> {
        let mut rollouts: Vec<RolloutRow> = self.store.rows(&self.files)?;
        rollouts.retain(|row| self.only.as_ref().is_none_or(|only| only.contains(&row.rollout_id)));
        Ok(rollouts)
    }

    /// Runs one query. It cannot change the store or touch any other file.
    pub fn query(&self, script: &Script) -> Result<Rows> {
        if script.text.len() > MAX_QUERY_BYTES {
            refuse!("{}: a query can have at most {MAX_QUERY_BYTES} bytes", script.place);
        }
        if let Some(rows) = describe(&script.text)? {
            return Ok(rows);
        }
        let text = self.with_views(script);
        let mut files = self.locate(&text)?;
        loop {
            let vocabularies = if text.contains(DECODE_TOKENS) { self.vocabularies()? } else { HashMap::new() };
            let error = match self.store.block_on(self.execute(script, &files, vocabularies)) {
                Ok(rows) => return Ok(rows),
                Err(error) => error,
            };
            // A writer may have published a file, and cleared its attempt, while we were reading it.
            if std::mem::replace(&mut files, self.locate(&text)?) == files {
                return Err(explain(error, script));
            }
        }
    }

    /// The files that the query `text` could read.
    fn locate(&self, text: &str) -> Result<Vec<Located<'_>>> {
        let is_stored = |table| !self.stand_ins.contains_key(table);
        // A stage's `tasks` are narrowed by its rollouts.
        let is_named =
            |table| text.contains(table) || (table == "rollouts" && text.contains("tasks") && is_stored("tasks"));
        let files = self.files.iter().filter_map(|file| Some((file.table()?, file)));
        let (tables, files): (Vec<_>, Vec<_>) = files.filter(|&(table, _)| is_named(table) && is_stored(table)).unzip();
        let located = tables.into_iter().zip(self.store.locate(&files)?).zip(files);
        Ok(located.map(|((table, path), file)| Located { table, path, size: file.size }).collect())
    }

    fn vocabularies(&self) -> Result<HashMap<String, Vocabulary>> {
        let files = self.files.iter().filter_map(|file| Some((file.tokenizer_of()?, file)));
        files.map(|(run, file)| Ok((run.to_owned(), Vocabulary::from_json(&self.store.read(file)?)?))).collect()
    }

    async fn execute(
        &self,
        script: &Script,
        files: &[Located<'_>],
        vocabularies: HashMap<String, Vocabulary>,
    ) -> Result<Rows> {
        let context = self.session(&self.with_views(script), files, vocabularies).await?;
        let state = context.state();
        // The default dialect has more shorthands, but reads `a ->> 'b' = 'c'` as `a ->> ('b' = 'c')`.
        let dialect = if script.text.contains("->") { Dialect::PostgreSQL } else { Dialect::Generic };
        let mut statement = state.sql_to_statement(&script.text, &dialect)?;
        bind(&mut statement, &script.params)?;
        let plan = state.statement_to_plan(statement).await?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)?;
        let frame = plain_columns(context.execute_logical_plan(plan).await?)?;
        let planned = frame.schema().inner().clone();
        let batches = frame.collect().await?;
        Ok(Rows { schema: batches.first().map_or(planned, RecordBatch::schema), batches })
    }
}
