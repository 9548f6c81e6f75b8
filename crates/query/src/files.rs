//! A table made of exactly some committed files.
//!
//! DataFusion's `ListingTable` would look each file up again, and silently leave out one that it then misses or
//! that a bucket reports under its full key. Here a file is read, or the query fails.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder};
use datafusion::datasource::{MemTable, TableType};
use datafusion::error::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::Expr;
use rollbook_store::Table;

/// What a session calls the store.
pub(crate) const STORE_URL: &str = "rollbook://store";

/// A committed file, where it lies now.
#[derive(PartialEq)]
pub(crate) struct Located<'a> {
    pub table: &'a str,
    pub path: &'a str,
    pub size: usize,
}

#[derive(Debug)]
struct Files {
    schema: SchemaRef,
    files: FileGroup,
}

/// The rows of those `files` that belong to `table`.
pub(crate) fn provider(table: &Table, files: &[Located<'_>]) -> Result<Arc<dyn TableProvider>> {
    let own = files.iter().filter(|file| file.table == table.name);
    let files = FileGroup::from_iter(own.map(|file| PartitionedFile::new(file.path, file.size as u64)));
    if files.is_empty() {
        return Ok(Arc::new(MemTable::try_new(table.schema(), vec![Vec::new()])?));
    }
    Ok(Arc::new(Files { schema: table.schema(), files }))
}

#[async_trait::async_trait]
impl TableProvider for Files {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let format = ParquetFormat::default();
        let scan =
            FileScanConfigBuilder::new(ObjectStoreUrl::parse(STORE_URL)?, format.file_source(self.schema().into()))
                .with_file_groups(self.files.clone().split_files(session.config().target_partitions()))
                .with_projection_indices(projection.cloned())?
                .with_limit(limit);
        format.create_physical_plan(session, scan.build()).await
    }
}
