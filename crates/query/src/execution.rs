//! From a script to its rows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use datafusion::common::config::Dialect;
use datafusion::datasource::MemTable;
use datafusion::error::DataFusionError;
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};
use rollbook_core::refuse;
use rollbook_store::File;
use serde_json::json;

use crate::columns::plain_columns;
use crate::describe::describe;
use crate::engine::ENGINE;
use crate::errors::explain;
use crate::feed::Feed;
use crate::files::{Files, Located};
use crate::params::bind;
use crate::script::Script;
use crate::session::{Effort, Leaf, config, session};
use crate::snapshot::{Rows, Snapshot};
use crate::views::with_views;

const MAX_QUERY_BYTES: usize = 1 << 20;

fn is_out_of_memory(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|error: &DataFusionError| matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)))
}

fn on_cluster(error: &anyhow::Error) -> anyhow::Error {
    let cause = format!("{error:#}");
    let reason = if cause.ends_with("Cancelled") { ", since the scheduler has no executor" } else { "" };
    anyhow::anyhow!("on the cluster: {cause}{reason}")
}

impl Snapshot {
    /// Runs one query. It cannot change the store or touch any other file.
    pub fn query(&self, script: &Script) -> Result<Rows> {
        tracing::trace!(script = script.place, files = self.files().len(), "query");
        if script.text.len() > MAX_QUERY_BYTES {
            refuse!("{}: a query can have at most {MAX_QUERY_BYTES} bytes", script.place);
        }
        if let Some(rows) = describe(&script.text)? {
            return Ok(rows);
        }
        let text = with_views(&script.text, |view| !self.stand_ins.contains_key(view));
        let is_fed = self.is_for_stage && (ENGINE.get().is_none() || self.files().is_empty());
        let run = |effort| {
            if is_fed { self.run_fed(script, &text, effort) } else { self.run_on_files(script, &text, effort) }
        };
        match run(Effort::Quick)
            .or_else(|error| if is_out_of_memory(&error) { run(Effort::Frugal) } else { Err(error) })
        {
            Err(error) if is_out_of_memory(&error) => {
                Err(error.context(format!("{} needs more memory than ROLLBOOK_SQL_MEMORY_MB allows", script.place)))
            }
            outcome => outcome.map_err(|error| explain(error, script)),
        }
    }

    fn run_fed(&self, script: &Script, text: &str, effort: Effort) -> Result<Rows> {
        let shape = json!([script.params, Vec::from_iter(self.stand_ins.keys())]);
        self.store.block_on(self.feed(format!("{effort:?} {shape} {}", script.text), effort, async || {
            let context = session(&self.store, config(true, effort))?;
            let frame = self.plan(&context, script, text, &|name, schema| Ok(Arc::new(Feed { name, schema }))).await?;
            Ok(frame.create_physical_plan().await?)
        }))
    }

    /// Files are nearly always published, and copies in place, so they are looked for only after a failure.
    fn run_on_files(&self, script: &Script, text: &str, effort: Effort) -> Result<Rows> {
        let originals = self.readable_by(text);
        let mut files = self.hoped_for(&originals);
        let mut is_located = false;
        loop {
            let leaf: Leaf<'_> = &|name, schema| match self.stand_ins.get(name) {
                Some(rows) => Ok(Arc::new(MemTable::try_new(schema, vec![rows.batches.clone()])?)),
                None => Ok(Arc::new(Files::of(name, schema, &files))),
            };
            let mut context = session(&self.store, config(self.is_for_stage, effort))?;
            if let Some(adapt) = ENGINE.get() {
                context = SessionContext::new_with_state(adapt(context.state())?);
            }
            let frame = self.store.block_on(self.plan(&context, script, text, leaf))?;
            let schema = frame.schema().inner().clone();
            let error = match self.store.block_on(frame.collect()) {
                Ok(batches) => return Ok(Rows::new(schema, batches)),
                Err(error) => error.into(),
            };
            // A writer may also publish a file, and clear its attempt, while it is being read.
            let paths = self.store.locate(&originals)?;
            let found = Vec::from_iter(originals.iter().zip(paths).map(|(file, path)| Located::new(file, file, path)));
            let is_same = std::mem::replace(&mut files, found) == files;
            if std::mem::replace(&mut is_located, true) && is_same {
                return Err(if ENGINE.get().is_some() { on_cluster(&error) } else { error });
            }
        }
    }

    fn readable_by(&self, text: &str) -> Vec<&File> {
        let is_stored = |table: &str| !self.stand_ins.contains_key(table);
        // A stage's `tasks` are narrowed by its rollouts.
        let is_named =
            |table| text.contains(table) || (table == "rollouts" && text.contains("tasks") && is_stored("tasks"));
        self.files()
            .iter()
            .filter(|file| file.table().is_some_and(|table| is_named(table) && is_stored(table)))
            .collect()
    }

    /// Each under its published name, or where a copy has it and others, that copy.
    fn hoped_for(&self, originals: &[&File]) -> Vec<Located> {
        let copies = self.copies.iter().flat_map(|copy| copy.sources.iter().map(move |path| (path, &copy.file)));
        let copies = HashMap::<_, _>::from_iter(copies);
        let mut seen = HashSet::new();
        let files =
            originals.iter().map(|&original| (original, copies.get(&original.path).copied().unwrap_or(original)));
        files
            .filter(|(_, file)| seen.insert(&file.path))
            .map(|(original, file)| Located::new(original, file, &file.path))
            .collect()
    }

    async fn plan(&self, context: &SessionContext, script: &Script, text: &str, leaf: Leaf<'_>) -> Result<DataFrame> {
        self.register(context, text, leaf).await?;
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
        plain_columns(context.execute_logical_plan(plan).await?)
    }
}
