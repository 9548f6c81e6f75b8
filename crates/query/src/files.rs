//! A table made of exactly some committed files.
//!
//! DataFusion's `ListingTable` would look each file up again, and silently leave out one that it then misses or
//! that a bucket reports under its full key. Here a file is read or ruled out, or the query fails.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{ScalarValue, Statistics};
use datafusion::datasource::TableType;
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder};
use datafusion::error::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::prelude::Expr;
use rollbook_store::{Bounds, File};
use serde::{Deserialize, Serialize};

use crate::checked::checked_path;

/// What a session calls the store.
pub(crate) const STORE_URL: &str = "rollbook://store";

/// A file, where it lies now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Located {
    table: String,
    run: String,
    path: String,
    size: usize,
    bounds: Bounds,
}

impl Located {
    /// `file` has the rows of `original`, and perhaps those of others of its table and run.
    pub(crate) fn new(original: &File, file: &File, path: &str) -> Self {
        let part = |index| original.path.split('/').nth(index).unwrap_or_default().to_owned();
        let path = checked_path(path, file.size, file.sha256());
        Self { table: part(1), run: part(2), path, size: file.size, bounds: file.bounds.clone() }
    }

    /// With these, DataFusion does not open a file that a filter, or the other side of a join, rules out.
    fn statistics(&self, schema: &SchemaRef) -> Statistics {
        let mut statistics = Statistics::new_unknown(schema);
        let ranges: [(_, Option<[ScalarValue; 2]>); 3] = [
            ("run_id", Some([self.run.as_str(); 2].map(Into::into))),
            ("step", self.bounds.step.map(|steps| steps.map(Into::into))),
            ("rollout_id", self.bounds.rollout_id.clone().map(|ids| ids.map(Into::into))),
        ];
        for (index, [least, greatest]) in
            ranges.into_iter().filter_map(|(name, range)| schema.index_of(name).ok().zip(range))
        {
            let column = &mut statistics.column_statistics[index];
            column.min_value = Precision::Exact(least);
            column.max_value = Precision::Exact(greatest);
        }
        statistics
    }
}

/// A table of Parquet files.
#[derive(Debug)]
pub struct Files {
    /// Its columns.
    pub schema: SchemaRef,
    /// Its rows.
    pub files: Vec<Located>,
}

impl Files {
    pub(crate) fn of(table: &str, schema: SchemaRef, files: &[Located]) -> Self {
        Self { schema, files: files.iter().filter(|file| file.table == table).cloned().collect() }
    }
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
        if self.files.is_empty() {
            return Ok(Arc::new(EmptyExec::new(datafusion::common::project_schema(&self.schema, projection)?)));
        }
        let format = ParquetFormat::default();
        let files = self.files.iter();
        let files = files.map(|file| {
            PartitionedFile::new(&file.path, file.size as u64).with_statistics(Arc::new(file.statistics(&self.schema)))
        });
        let scan =
            FileScanConfigBuilder::new(ObjectStoreUrl::parse(STORE_URL)?, format.file_source(self.schema().into()))
                .with_file_groups(FileGroup::from_iter(files).split_files(session.config().target_partitions()))
                .with_projection_indices(projection.cloned())?
                .with_limit(limit);
        format.create_physical_plan(session, scan.build()).await
    }
}
