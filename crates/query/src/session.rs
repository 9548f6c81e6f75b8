//! The tables, functions and limits that a snapshot's query has.

use std::sync::Arc;

use anyhow::Result;
use datafusion::catalog::TableProvider;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry, ObjectStoreUrl};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::*;
use rollbook_core::refuse;
use rollbook_store::{Store, Table};

use crate::checked::Checked;
use crate::effort::{Effort, SPILL_COPIES};
use crate::files::STORE_URL;
use crate::functions;
use crate::snapshot::{CHOSEN, Snapshot};
use crate::views::{CORRECTED_TASKS, CURRENT_REWARDS, GRADED, OWN_REWARDS, SCORED, SCORED_SQL, VIEWS};

const MEMORY_VARIABLE: &str = "ROLLBOOK_SQL_MEMORY_MB";
const DEFAULT_MEMORY_MB: usize = 2048;

pub(crate) fn config(is_for_stage: bool, effort: Effort) -> SessionConfig {
    let mut config = SessionConfig::new().with_information_schema(true).with_collect_statistics(false);
    let options = config.options_mut();
    options.sql_parser.collect_spans = true;
    // Only a join that is not partitioned tells the other side's scan which files it can pass over.
    options.optimizer.repartition_joins = effort == Effort::Frugal;
    if is_for_stage {
        options.execution.target_partitions = 1;
        // Such a filter would stay in a plan that is used again.
        options.set("datafusion.optimizer.enable_dynamic_filter_pushdown", "false").ok();
    }
    if matches!(effort, Effort::Piecemeal | Effort::Frugal) {
        options.set("datafusion.execution.batch_size", "1024").ok();
        options.execution.target_partitions = 1;
    }
    if effort == Effort::Frugal {
        // DataFusion sorts and merges only where there are several partitions.
        options.optimizer.prefer_hash_join = false;
        options.execution.target_partitions = 2;
    }
    config
}

/// It reaches the store and no other file, and spills past the limit on memory.
pub fn runtime(store: &Store) -> Result<Arc<RuntimeEnv>> {
    runtime_for(store, Effort::Quick)
}

pub(crate) fn runtime_for(store: &Store, effort: Effort) -> Result<Arc<RuntimeEnv>> {
    let limit = match std::env::var(MEMORY_VARIABLE).map(|text| text.trim().parse::<usize>()) {
        Err(_) => DEFAULT_MEMORY_MB,
        Ok(Ok(limit @ 16..=0xffff_ffff)) => limit,
        Ok(_) => refuse!("{MEMORY_VARIABLE} must be a whole number of megabytes, and at least 16"),
    };
    let stores = DefaultObjectStoreRegistry::new();
    stores.deregister_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    stores.register_store(ObjectStoreUrl::parse(STORE_URL)?.as_ref(), Arc::new(Checked::new(store)));
    let disk = if effort == Effort::InMemory { DiskManagerMode::Disabled } else { DiskManagerMode::OsTmpDirectory };
    let limit = if effort == Effort::Piecemeal { limit / SPILL_COPIES } else { limit };
    Ok(RuntimeEnvBuilder::new()
        .with_disk_manager_builder(DiskManagerBuilder::default().with_mode(disk))
        .with_object_store_registry(Arc::new(stores))
        .with_memory_pool(Arc::new(FairSpillPool::new(limit << 20)))
        .with_max_spill_merge_fan_in(8)
        .build_arc()?)
}

/// A session with every function, and no table.
pub fn session(store: &Store, config: SessionConfig) -> Result<SessionContext> {
    session_in(runtime(store)?, store, config)
}

pub(crate) fn session_in(runtime: Arc<RuntimeEnv>, store: &Store, config: SessionConfig) -> Result<SessionContext> {
    let state = SessionStateBuilder::new().with_config(config).with_runtime_env(runtime).with_default_features();
    let mut context = SessionContext::new_with_state(state.build());
    datafusion_functions_json::register_all(&mut context)?;
    functions::all(store).into_iter().for_each(|function| context.register_udf(function));
    Ok(context)
}

pub(crate) type Leaf<'a> =
    &'a (dyn Fn(&'static str, arrow::datatypes::SchemaRef) -> Result<Arc<dyn TableProvider>> + Sync);

impl Snapshot {
    /// Sets up whatever the query `text` could read. `leaf` gives the rows of a table or a stand-in.
    pub(crate) async fn register(&self, context: &SessionContext, text: &str, leaf: Leaf<'_>) -> Result<()> {
        let is_named = |name: &str| {
            text.contains(name) || text.contains("information_schema") || text.trim_start().starts_with("show")
        };
        let stand_in = |name| {
            self.stand_ins
                .get(name)
                .map(|rows| anyhow::Ok(context.read_table(leaf(name, rows.schema.clone())?)?))
                .transpose()
        };
        let chosen = stand_in(CHOSEN)?;
        for table in Table::all()?.iter().filter(|table| !self.stand_ins.contains_key(table.name)) {
            let mut rows = leaf(table.name, table.schema())?;
            if let Some(chosen) = chosen.clone().filter(|_| table.columns.contains_key("rollout_id")) {
                rows = chosen
                    .join(context.read_table(rows)?, JoinType::RightSemi, &[CHOSEN], &["rollout_id"], None)?
                    .into_view();
            }
            context.register_table(table.name, rows)?;
        }
        for (&name, rows) in self.stand_ins.iter().filter(|(name, _)| **name != CHOSEN) {
            context.register_table(name, leaf(name, rows.schema.clone())?)?;
        }
        if self.has_corrections() && is_named("tasks") {
            replace(context, "tasks", context.sql(CORRECTED_TASKS).await?)?;
        }
        if self.is_for_stage && is_named("tasks") && !self.stand_ins.contains_key("tasks") {
            let key = ["run_id", "task_id"];
            let rollouts = context.table("rollouts").await?;
            replace(
                context,
                "tasks",
                rollouts.join(context.table("tasks").await?, JoinType::RightSemi, &key, &key, None)?,
            )?;
        }
        if is_named(CURRENT_REWARDS.name) && !self.stand_ins.contains_key(CURRENT_REWARDS.name) {
            context.register_table(CURRENT_REWARDS.name, context.sql(CURRENT_REWARDS.sql).await?.into_view())?;
        }
        for view in
            VIEWS.iter().skip(1).filter(|view| text.contains(view.name) && !self.stand_ins.contains_key(view.name))
        {
            let all_rewards = context.table_provider("rewards").await?;
            if view.name == GRADED[0] && !self.is_for_stage {
                replace(context, "rewards", context.sql(OWN_REWARDS).await?)?;
            }
            if view.name == GRADED[0] && !self.stand_ins.contains_key(SCORED) {
                context.register_table(SCORED, context.sql(SCORED_SQL).await?.into_view())?;
            }
            context.register_table(view.name, context.sql(view.sql).await?.into_view())?;
            context.deregister_table(SCORED)?;
            context.deregister_table("rewards")?;
            context.register_table("rewards", all_rewards)?;
        }
        Ok(())
    }
}

fn replace(context: &SessionContext, name: &str, rows: DataFrame) -> Result<()> {
    context.deregister_table(name)?;
    context.register_table(name, rows.into_view())?;
    Ok(())
}
