//! Running a stage's query again on another snapshot, without planning it again.
//!
//! Planning takes far longer than running a query on one step. So a plan's tables are feeds, which hold no rows, and ask
//! the running task for its snapshot's.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::project_schema;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::TableType;
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::Expr;
use futures::{StreamExt, TryStreamExt, stream};

use crate::effort::Effort;
use crate::errors::boxed;
use crate::group_windows;
use crate::session::{config, runtime_for};
use crate::snapshot::{Rows, Snapshot};

/// The operators that are known to keep nothing from one run to the next, once they are reset.
const REUSABLE: [&str; 15] = [
    "AggregateExec",
    "BoundedWindowAggExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "CrossJoinExec",
    "FilterExec",
    "GlobalLimitExec",
    "HashJoinExec",
    "ProjectionExec",
    "SortExec",
    "StreamingTableExec",
    "UnionExec",
    "UnnestExec",
    "WindowAggExec",
    group_windows::NAME,
];
/// What these functions give is fixed when a query is planned.
const PLANNED_IN: [&str; 5] = ["now", "today", "current_date", "current_time", crate::functions::DECODE_TOKENS];
const MAX_PLANS: usize = 256;

static PLANS: LazyLock<Mutex<HashMap<String, Arc<dyn ExecutionPlan>>>> = LazyLock::new(Mutex::default);

/// Some columns of one of a snapshot's tables or stand-ins.
#[derive(Debug)]
pub(crate) struct Feed {
    pub name: &'static str,
    pub schema: SchemaRef,
}

#[async_trait::async_trait]
impl TableProvider for Feed {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let feed = Self { name: self.name, schema: project_schema(&self.schema, projection)? };
        Ok(Arc::new(StreamingTableExec::try_new(feed.schema.clone(), vec![Arc::new(feed)], None, None, false, limit)?))
    }
}

impl PartitionStream for Feed {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let name = self.name;
        let schema = self.schema.clone();
        let snapshot = task.session_config().get_extension::<Snapshot>();
        let parts = Vec::from_iter(
            snapshot
                .into_iter()
                .flat_map(|snapshot| snapshot.parts(name).into_iter().map(move |part| (snapshot.clone(), part))),
        );
        let parts =
            stream::iter(parts).then(move |(snapshot, part)| {
                let schema = schema.clone();
                async move {
                    snapshot.part(name, part, schema).await.map_err(|error| DataFusionError::External(boxed(error)))
                }
            });
        let batches = parts.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten();
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl Snapshot {
    /// The indices of a table's files, or `None` for its stand-in.
    fn parts(&self, name: &str) -> Vec<Option<usize>> {
        match self.stand_ins.contains_key(name) {
            true => vec![None],
            false => {
                (0..self.files().len()).filter(|&index| self.files()[index].table() == Some(name)).map(Some).collect()
            }
        }
    }

    async fn part(&self, name: &str, file: Option<usize>, schema: SchemaRef) -> Result<Vec<RecordBatch>> {
        let Some(index) = file else {
            let rows = &self.stand_ins[name];
            let columns = schema
                .fields()
                .iter()
                .map(|field| rows.schema.index_of(field.name()))
                .collect::<Result<Vec<_>, _>>()?;
            return rows.batches.iter().map(|batch| Ok(batch.project(&columns)?)).collect();
        };
        self.read_file(&self.files()[index], schema).await
    }

    /// Runs the plan that `key` stands for. If none is known, `plan` makes it.
    pub(crate) async fn feed(
        &self,
        key: String,
        effort: Effort,
        plan: impl AsyncFnOnce() -> Result<Arc<dyn ExecutionPlan>>,
    ) -> Result<Rows> {
        let plans = || PLANS.lock().unwrap_or_else(PoisonError::into_inner);
        let known = plans().get(&key).cloned();
        let plan = match known {
            Some(known) => reset_plan_states(known)?,
            None => {
                let plan = plan().await?;
                let text = key.to_lowercase();
                let is_fixed = text
                    .split(|c: char| !c.is_alphanumeric() && c != '_')
                    .any(|word| PLANNED_IN.contains(&word.trim_end_matches("stamp")));
                if !is_fixed && !plan.exists(|node| Ok(!REUSABLE.contains(&node.name())))? && plans().len() < MAX_PLANS
                {
                    plans().insert(key, reset_plan_states(plan.clone())?);
                }
                plan
            }
        };
        let task =
            TaskContext::default().with_session_config(config(true, effort).with_extension(Arc::new(self.clone())));
        let schema = plan.schema();
        let batches = collect(plan, Arc::new(task.with_runtime(runtime_for(&self.store, effort)?))).await?;
        Ok(Rows::new(schema, batches))
    }
}
