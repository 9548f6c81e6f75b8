//! The tables and functions that a snapshot's query sees.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::datasource::MemTable;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::prelude::*;
use rollbook_chat::Vocabulary;
use rollbook_store::{Table, to_batch};

use crate::files::{Located, STORE_URL, provider};
use crate::functions;
use crate::snapshot::{Rows, Snapshot};
use crate::views::{CURRENT_REWARDS, VIEWS};

impl Snapshot {
    pub(crate) async fn session(
        &self,
        text: &str,
        files: &[Located<'_>],
        vocabularies: HashMap<String, Vocabulary>,
    ) -> Result<SessionContext> {
        let mut config = SessionConfig::new().with_information_schema(true).with_collect_statistics(false);
        config.options_mut().sql_parser.collect_spans = true;
        if self.is_for_stage {
            config = config.with_target_partitions(1);
        }
        let mut context = SessionContext::new_with_config(config);
        datafusion_functions_json::register_all(&mut context)?;
        functions::all(vocabularies).into_iter().for_each(|function| context.register_udf(function));
        context.register_object_store(ObjectStoreUrl::parse(STORE_URL)?.as_ref(), self.store.objects());

        let chosen = self.only.as_ref().map(|ids| {
            let ids: ArrayRef = Arc::new(StringArray::from_iter_values(ids));
            context.read_batch(RecordBatch::try_from_iter([("chosen_id", ids)])?)
        });
        let chosen = chosen.transpose()?;
        // Planning is most of the time that a small query takes, so only what it could read is set up.
        let is_named = |name: &str| {
            text.contains(name) || text.contains("information_schema") || text.trim_start().starts_with("show")
        };
        for table in Table::all()? {
            let mut rows = provider(table, files)?;
            if let Some(chosen) = chosen.clone().filter(|_| table.columns.contains_key("rollout_id")) {
                rows = context
                    .read_table(rows)?
                    .join(chosen, JoinType::LeftSemi, &["rollout_id"], &["chosen_id"], None)?
                    .into_view();
            }
            context.register_table(table.name, rows)?;
        }
        if self.is_for_stage && is_named("tasks") {
            let (key, rollouts) = (["run_id", "task_id"], context.table("rollouts").await?);
            replace(
                &context,
                "tasks",
                context.table("tasks").await?.join(rollouts, JoinType::LeftSemi, &key, &key, None)?,
            )?;
        }
        if is_named(CURRENT_REWARDS.name) {
            context.register_table(CURRENT_REWARDS.name, context.sql(CURRENT_REWARDS.sql).await?.into_view())?;
        }
        if !self.rewards.is_empty() {
            let names: HashSet<&str> = self.rewards.iter().map(|row| row.reward_name.as_str()).collect();
            let is_other = col("reward_name").in_list(names.into_iter().map(lit).collect(), true);
            let given = context.read_batch(to_batch(&self.rewards)?)?;
            for name in ["rewards", CURRENT_REWARDS.name].into_iter().filter(|name| is_named(name)) {
                replace(&context, name, context.table(name).await?.filter(is_other.clone())?.union(given.clone())?)?;
            }
        }
        for (name, Rows { schema, batches }) in &self.stand_ins {
            context.deregister_table(*name)?;
            context.register_table(*name, Arc::new(MemTable::try_new(schema.clone(), vec![batches.clone()])?))?;
        }
        for view in
            VIEWS.iter().skip(1).filter(|view| text.contains(view.name) && !self.stand_ins.contains_key(view.name))
        {
            context.register_table(view.name, context.sql(view.sql).await?.into_view())?;
        }
        Ok(context)
    }
}

fn replace(context: &SessionContext, name: &str, rows: DataFrame) -> Result<()> {
    context.deregister_table(name)?;
    context.register_table(name, rows.into_view())?;
    Ok(())
}
