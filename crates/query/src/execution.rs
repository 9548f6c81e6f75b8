//! From a script to its rows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use datafusion::datasource::MemTable;
use datafusion::error::DataFusionError;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};
use rollbook_store::{File, Store, Table};
use serde_json::json;
use tokio::runtime::Handle;

use crate::chains::balance;
use crate::columns::plain_columns;
use crate::depth::{is_deep, on_large_stack};
use crate::describe::describe;
use crate::dialect::parse;
use crate::effort::Effort;
use crate::engine::ENGINE;
use crate::errors::explain;
use crate::feed::Feed;
use crate::files::{Files, Located};
use crate::group_windows::plan_with_group_windows;
use crate::locality::keeps_groups_apart;
use crate::params::bind;
use crate::script::Script;
use crate::session::{Leaf, config, runtime_for, session, session_in};
use crate::snapshot::{Rows, Snapshot};
use crate::views::{CURRENT_REWARDS, with_views};

/// How often a running query looks whether it is time to stop.
const LOOK_EVERY: Duration = Duration::from_millis(100);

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
        script.check_size()?;
        if let Some(rows) = describe(&script.text)? {
            return Ok(rows);
        }
        let outcome = is_deep(&script.text).and_then(|is_deep| match is_deep {
            true => on_large_stack(|runtime| self.run_within_memory(script, runtime)),
            false => self.run_within_memory(script, &self.store.block_on(async { Handle::current() })),
        });
        match outcome {
            Err(error) if is_out_of_memory(&error) => {
                Err(error.context(format!("{} needs more memory than ROLLBOOK_SQL_MEMORY_MB allows", script.place)))
            }
            outcome => outcome.map_err(|error| explain(error, script)),
        }
    }

    /// Whether a stage's script gives the same rows on several steps together as on each alone.
    #[doc(hidden)]
    pub fn keeps_groups_apart(store: &Store, script: &Script, sees_one_reward: bool) -> Result<bool> {
        // A cluster gives rows in an order of its own.
        if ENGINE.get().is_some() || is_deep(&script.text)? {
            return Ok(false);
        }
        // With these standing in, no table is a view.
        let mut plain = Self::for_stage(store, Vec::new());
        for (name, table) in [("tasks", "tasks"), (CURRENT_REWARDS.name, "rewards")] {
            plain = plain.with_table(name, Rows::new(Table::named(table)?.schema(), Vec::new()));
        }
        let text = with_views(&script.text, true, |view| view != CURRENT_REWARDS.name);
        let context = session(store, config(true, Effort::Quick))?;
        let frame =
            store.block_on(plain.plan(&context, script, &text, &|name, schema| Ok(Arc::new(Feed { name, schema }))));
        Ok(frame.is_ok_and(|frame| {
            frame.into_optimized_plan().is_ok_and(|plan| keeps_groups_apart(&plan, sees_one_reward))
        }))
    }

    fn run_within_memory(&self, script: &Script, runtime: &Handle) -> Result<Rows> {
        let text = with_views(&script.text, self.is_for_stage, |view| !self.stand_ins.contains_key(view));
        let is_fed = self.is_for_stage && (ENGINE.get().is_none() || self.files().is_empty());
        let run = |effort| match is_fed {
            true => self.run_fed(script, &text, effort, runtime),
            false => self.run_on_files(script, &text, effort, runtime),
        };
        let mut effort = Effort::first(&text);
        loop {
            let outcome = run(effort);
            let shortage = outcome.as_ref().err().filter(|error| is_out_of_memory(error));
            let Some(next) = shortage.and_then(|error| effort.next(&format!("{error:#}"))) else { return outcome };
            effort = next;
        }
    }

    /// Waits for `work`, unless it is given up because it is time to stop.
    fn wait_for<T>(&self, runtime: &Handle, work: impl Future<Output = T>) -> Result<T> {
        let started = Instant::now();
        runtime.block_on(async {
            let mut work = std::pin::pin!(work);
            loop {
                match tokio::time::timeout(LOOK_EVERY, &mut work).await {
                    Ok(done) => return Ok(done),
                    Err(_) => self.store.check_stop(started)?,
                }
            }
        })
    }

    fn run_fed(&self, script: &Script, text: &str, effort: Effort, runtime: &Handle) -> Result<Rows> {
        let shape = json!([script.params, Vec::from_iter(self.stand_ins.keys()), self.has_corrections()]);
        let rows = self.feed(format!("{effort:?} {shape} {}", script.text), effort, async || {
            let context = session(&self.store, config(true, effort))?;
            let frame = self.plan(&context, script, text, &|name, schema| Ok(Arc::new(Feed { name, schema }))).await?;
            Ok(plan_with_group_windows(frame).await?)
        });
        self.wait_for(runtime, rows)?
    }

    /// Files are nearly always published, and copies in place, so they are looked for only after a failure.
    fn run_on_files(&self, script: &Script, text: &str, effort: Effort, runtime: &Handle) -> Result<Rows> {
        let originals = self.readable_by(text);
        let mut files = self.hoped_for(&originals);
        let mut is_located = false;
        loop {
            let leaf: Leaf<'_> = &|name, schema| match self.stand_ins.get(name) {
                Some(rows) => Ok(Arc::new(MemTable::try_new(schema, vec![rows.batches.clone()])?)),
                None => Ok(Arc::new(Files::of(name, schema, &files))),
            };
            let mut context =
                session_in(runtime_for(&self.store, effort)?, &self.store, config(self.is_for_stage, effort))?;
            if let Some(adapt) = ENGINE.get() {
                context = SessionContext::new_with_state(adapt(context.state())?);
            }
            let frame = runtime.block_on(self.plan(&context, script, text, leaf))?;
            let is_explained = matches!(frame.logical_plan(), LogicalPlan::Explain(_) | LogicalPlan::Analyze(_));
            let frame = if self.max_rows.is_none() || is_explained { frame } else { frame.limit(0, self.max_rows)? };
            let schema = frame.schema().inner().clone();
            let error = match self.wait_for(runtime, frame.collect())? {
                Ok(batches) => return Ok(Rows::new(schema, batches)),
                Err(error) => error.into(),
            };
            if is_out_of_memory(&error) {
                return Err(error);
            }
            // A writer may also publish a file, and clear its attempt, while it is being read.
            let paths = self.store.locate(&originals)?;
            let found = Vec::from_iter(originals.iter().zip(paths).map(|(file, path)| Located::new(file, file, path)));
            let is_same = std::mem::replace(&mut files, found) == files;
            if std::mem::replace(&mut is_located, true) && is_same {
                // The Parquet reader turns its cause into text, and buries it.
                if let Some(file) = originals.iter().find(|file| format!("{error:#}").contains(&file.path)) {
                    self.store.read(file)?;
                }
                return Err(if ENGINE.get().is_some() { on_cluster(&error) } else { error });
            }
        }
    }

    fn readable_by(&self, text: &str) -> Vec<&File> {
        let is_stored = |table: &str| !self.stand_ins.contains_key(table);
        // A stage's `tasks` are narrowed by its rollouts, and anyone's are corrected.
        let shapes_tasks =
            |table| ["rollouts", "corrections"].contains(&table) && text.contains("tasks") && is_stored("tasks");
        let is_named = |table| text.contains(table) || shapes_tasks(table);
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
        let mut statement = parse(&script.text)?;
        balance(&mut statement);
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
