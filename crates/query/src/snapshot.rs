//! A read-only SQL session over a fixed list of committed files.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::datasource::MemTable;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::error::DataFusionError;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::prelude::*;
use rollbook_core::{BadInput, refuse};
use rollbook_store::{File, Store, Table};
use serde::de::DeserializeOwned;

use crate::functions;

const STORE_URL: &str = "rollbook://store";
const MAX_QUERY_BYTES: usize = 1 << 20;

/// Of each name and kind, the version that is newest to its run.
const CURRENT_REWARDS: &str = "
    select rewards.* from rewards left semi join (
        select run_id, reward_name, last_value(reward_version order by ordinal) as reward_version
        from reward_versions group by run_id, reward_name, kind
    ) as newest on rewards.run_id = newest.run_id and rewards.reward_name = newest.reward_name
        and rewards.reward_version = newest.reward_version";

/// The result of a query.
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
}

/// The tables as some commits left them. Later commits do not show in it.
pub struct Snapshot {
    pub(crate) store: Store,
    pub(crate) files: Vec<File>,
    is_for_stage: bool,
}

impl Snapshot {
    /// Everything that has been committed, in every run.
    pub fn of_store(store: &Store) -> Result<Self> {
        let logs = store.logs()?;
        let files = logs.iter().flat_map(|log| log.commits()).flat_map(|commit| commit.files.clone());
        Ok(Self { store: store.clone(), files: files.collect(), is_for_stage: false })
    }

    /// Only `files`, with `tasks` narrowed to those that their rollouts attempt. Queries run in one
    /// partition, so that the order of a sum never depends on timing.
    pub fn for_stage(store: &Store, files: Vec<File>) -> Self {
        Self { store: store.clone(), files, is_for_stage: true }
    }

    /// Runs one query. It cannot change the store or touch any other file.
    pub fn query(&self, sql: &str) -> Result<Rows> {
        if sql.len() > MAX_QUERY_BYTES {
            refuse!("a query can have at most {MAX_QUERY_BYTES} bytes");
        }
        let mut paths = self.locate()?;
        loop {
            let error = match self.store.block_on(self.execute(sql, &paths)) {
                Ok(rows) => return Ok(rows),
                Err(error) => error,
            };
            // A writer may have published a file, and cleared its attempt, while we were reading it.
            if std::mem::replace(&mut paths, self.locate()?) == paths {
                return Err(classify(error));
            }
        }
    }

    /// The table and the present path of each table file.
    fn locate(&self) -> Result<Vec<(&str, &str)>> {
        self.files
            .iter()
            .filter_map(|file| Some((file.table()?, file)))
            .map(|(table, file)| Ok((table, self.store.locate(file)?)))
            .collect()
    }

    async fn execute(&self, sql: &str, paths: &[(&str, &str)]) -> Result<Rows> {
        let mut config = SessionConfig::new().with_information_schema(true).with_collect_statistics(false);
        if self.is_for_stage {
            config = config.with_target_partitions(1);
        }
        let mut context = SessionContext::new_with_config(config);
        datafusion_functions_json::register_all(&mut context)?;
        functions::all().into_iter().for_each(|function| context.register_udf(function));
        context.register_object_store(ObjectStoreUrl::parse(STORE_URL)?.as_ref(), self.store.objects());

        for table in Table::all()? {
            let own = paths.iter().filter(|(name, _)| *name == table.name).map(|(_, path)| *path);
            context.register_table(table.name, provider(&table, own)?)?;
        }
        if self.is_for_stage {
            let key = ["run_id", "task_id"];
            let attempted = context.table("tasks").await?.join(
                context.table("rollouts").await?,
                JoinType::LeftSemi,
                &key,
                &key,
                None,
            )?;
            context.deregister_table("tasks")?;
            context.register_table("tasks", attempted.into_view())?;
        }
        context.register_table("current_rewards", context.sql(CURRENT_REWARDS).await?.into_view())?;

        let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
        let frame = context.sql_with_options(sql, read_only).await?;
        let planned = frame.schema().inner().clone();
        let batches = frame.collect().await?;
        Ok(Rows { schema: batches.first().map_or(planned, RecordBatch::schema), batches })
    }
}

/// Files are named one by one, because a folder may hold some that this snapshot must not see.
fn provider<'a>(table: &Table, paths: impl Iterator<Item = &'a str>) -> Result<Arc<dyn TableProvider>> {
    let urls =
        paths.map(|path| ListingTableUrl::parse(format!("{STORE_URL}/{path}"))).collect::<Result<Vec<_>, _>>()?;
    if urls.is_empty() {
        return Ok(Arc::new(MemTable::try_new(table.schema(), vec![Vec::new()])?));
    }
    let options = ListingOptions::new(Arc::new(ParquetFormat::default())).with_file_extension("");
    let config =
        ListingTableConfig::new_with_multi_paths(urls).with_listing_options(options).with_schema(table.schema());
    Ok(Arc::new(ListingTable::try_new(config)?))
}

/// Tells a mistake in the query from a failure of the store or the machine.
fn classify(error: anyhow::Error) -> anyhow::Error {
    use DataFusionError::{External, IoError, ObjectStore, ParquetError, ResourcesExhausted};
    match error.downcast_ref::<DataFusionError>().map(DataFusionError::find_root) {
        None | Some(External(_) | IoError(_) | ObjectStore(_) | ParquetError(_) | ResourcesExhausted(_)) => error,
        Some(cause) => BadInput(cause.to_string()).into(),
    }
}
