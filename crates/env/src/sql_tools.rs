//! Tools that are SQL: the pipeline's own statements with the agent's arguments, or the agent's statements.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use indexmap::IndexMap;
use rollbook_core::{BlameInput, Record, Task, ToolCall, ToolSpec, did_you_mean, refuse};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::{Batch, Connection};
use serde_json::{Value, json};

use crate::database::{self, Job, Table, quote};
use crate::settings::{EnvironmentSettings, Language, ToolSettings};
use crate::shared_database::SharedDatabase;
use crate::task_databases::{self, TaskDatabases};
use crate::{Allowance, Inputs, Live, Outcome, Toolset, specs, validate};

const MAX_SETUP_TIME: Duration = Duration::from_secs(600);

pub(crate) struct SqlTools {
    source: Source,
    declared: Vec<(ToolSpec, ToolSettings)>,
    task_setup: Option<String>,
    /// These are the queries as the pipeline gives them.
    final_state: IndexMap<String, String>,
    /// The tools that are known to change the database.
    pub writers: BTreeSet<String>,
    /// The columns that every task must have.
    pub task_columns: BTreeSet<String>,
    /// A hash of each fixture.
    pub hashes: Record,
}

/// Where an episode's database comes from.
enum Source {
    /// No episode can change the fixtures.
    Shared {
        database: Box<SharedDatabase>,
        final_state: IndexMap<String, String>,
    },
    /// Each episode gets a copy of the fixtures.
    Copied {
        image: Vec<u8>,
        final_state: IndexMap<String, String>,
    },
    Files(Box<TaskDatabases>),
}

/// What all of a pipeline's statements need and do, on one database.
struct Usage {
    writers: BTreeSet<String>,
    /// The pipeline's queries, or else one for each table that a tool can change.
    final_state: IndexMap<String, String>,
    task_columns: BTreeSet<String>,
}

/// What some statements need and do.
#[derive(Default)]
struct Survey {
    parameters: BTreeSet<String>,
    written: BTreeSet<String>,
    writes: bool,
}

fn survey(database: &Connection, sql: &str) -> Result<Survey> {
    let written = Arc::new(Mutex::new(BTreeSet::new()));
    let mut survey = Survey::default();
    let seen = written.clone();
    database.authorizer(Some(move |context: AuthContext<'_>| match context.action {
        AuthAction::Insert { table_name }
        | AuthAction::Update { table_name, .. }
        | AuthAction::Delete { table_name } => {
            seen.lock().unwrap_or_else(PoisonError::into_inner).insert(table_name.to_owned());
            Authorization::Allow
        }
        AuthAction::Transaction { .. } | AuthAction::Savepoint { .. } => Authorization::Deny,
        _ => Authorization::Allow,
    }));
    let mut statements = Batch::new(database, sql);
    while let Some(statement) = statements.next()? {
        survey.writes |= !statement.readonly();
        for index in 1..=statement.parameter_count() {
            let Some(name) = statement.parameter_name(index).and_then(|name| name.strip_prefix(':')) else {
                refuse!("sql must name its parameters, as in `:order_id`");
            };
            survey.parameters.insert(name.to_owned());
        }
    }
    database.authorizer(None::<fn(AuthContext<'_>) -> Authorization>);
    survey.written.extend(written.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned());
    Ok(survey)
}

impl SqlTools {
    /// Loads each fixture, and checks every statement against the tables.
    pub(crate) fn new(
        settings: &EnvironmentSettings,
        declared: &[(&ToolSpec, &ToolSettings)],
        inputs: &Inputs<'_>,
    ) -> Result<Self> {
        let declared = Vec::from_iter(declared.iter().map(|&(spec, tool)| (spec.clone(), tool.clone())));
        let mut hashes = Record::new();
        let (source, writers, task_columns) = if let Some(template) = &settings.database {
            if !settings.fixtures.is_empty() || settings.setup.is_some() {
                refuse!("environment.database takes the place of fixtures and setup; use task_setup to add to it");
            }
            let writers = declared.iter().filter(|(_, tool)| tool.writes).map(|(spec, _)| spec.name.clone());
            (Source::Files(Box::new(TaskDatabases::new(template, inputs.folder)?)), writers.collect(), BTreeSet::new())
        } else {
            let seeded = database::open(None)?;
            for (name, fixture) in &settings.fixtures {
                let rows = (inputs.read)(&fixture.path, &Vec::from_iter(fixture.columns.keys().map(String::as_str)))?;
                hashes.insert(name.clone(), database::load(&seeded, name, fixture, rows)?.into());
            }
            seeded.execute_batch(settings.setup.as_deref().unwrap_or_default()).blame("environment.setup")?;
            let Usage { writers, final_state, task_columns } =
                usage(&seeded, &declared, &settings.final_state, settings.task_setup.as_deref())?;
            let source = match writers.is_empty() && settings.task_setup.is_none() {
                true => Source::Shared { database: Box::new(SharedDatabase::new(seeded)?), final_state },
                false => Source::Copied { image: database::image_of(&seeded), final_state },
            };
            (source, writers, task_columns)
        };
        let task_setup = settings.task_setup.clone();
        let final_state = settings.final_state.clone();
        Ok(Self { source, declared, task_setup, final_state, writers, task_columns, hashes })
    }

    /// Whether episodes can differ in their data.
    pub(crate) fn has_state(&self) -> bool {
        !matches!(self.source, Source::Shared { .. })
    }

    pub(crate) fn task_databases(&self) -> Option<&TaskDatabases> {
        if let Source::Files(databases) = &self.source { Some(databases) } else { None }
    }

    /// Checks every statement against each task's own file, and gives the columns that the statements read.
    pub(crate) fn check(&self, tasks: &[Task]) -> Result<BTreeSet<String>> {
        let Some(databases) = self.task_databases() else { return Ok(BTreeSet::new()) };
        let paths = tasks.iter().map(|task| databases.path(&task.input).blame(format!("the task `{}`", task.task_id)));
        let mut columns = BTreeSet::new();
        for path in paths.collect::<Result<BTreeSet<_>>>()? {
            columns.extend(self.open_file(&path).blame(path.display())?.1.task_columns);
        }
        Ok(columns)
    }

    /// The file itself if nothing can change it, and otherwise a copy.
    fn open_file(&self, path: &Path) -> Result<(Connection, Usage)> {
        let file = database::open_file(path)?;
        let usage = usage(&file, &self.declared, &self.final_state, self.task_setup.as_deref())?;
        let is_read_only = usage.writers.is_empty() && self.task_setup.is_none();
        Ok((if is_read_only { file } else { task_databases::copy(&file, path)? }, usage))
    }

    pub(crate) fn episode<'a>(&'a self, task: &'a Task) -> Result<Episode<'a>> {
        let (database, final_state) = match &self.source {
            Source::Shared { database, final_state } => (Database::Shared(database), final_state.clone()),
            Source::Copied { image, final_state } => (Database::Own(database::open(Some(image))?), final_state.clone()),
            Source::Files(databases) => {
                let path = databases.path(&task.input)?;
                let (own, usage) = self.open_file(&path).with_context(|| path.display().to_string())?;
                (Database::Own(own), usage.final_state)
            }
        };
        let episode = Episode { tools: self, task, database, final_state };
        if let Some(sql) = &self.task_setup {
            episode
                .run(Job::trusted(sql, &task.input), setup_allowance(usize::MAX))?
                .map_err(|told| anyhow!("environment.task_setup: {}", told.text))?;
        }
        Ok(episode)
    }
}

/// For statements that are not an agent's.
pub(crate) fn setup_allowance(bytes: usize) -> Allowance {
    Allowance { time: MAX_SETUP_TIME, deadline: Instant::now() + MAX_SETUP_TIME, bytes }
}

fn usage(
    database: &Connection,
    declared: &[(ToolSpec, ToolSettings)],
    final_state: &IndexMap<String, String>,
    task_setup: Option<&str>,
) -> Result<Usage> {
    let tables = "select name from pragma_table_list where schema = 'main' and type = 'table' and name not like 'sqlite%' order by 1";
    let tables: Vec<String> = database.prepare(tables)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
    let mut written = BTreeSet::new();
    let mut writers = BTreeSet::new();
    for (spec, tool) in declared {
        let place = format!("environment.tools.{}", spec.name);
        let found = survey(database, tool.sql.as_deref().unwrap_or_default()).blame(&place)?;
        if let Some(name) = found.parameters.iter().find(|name| !specs::arguments(spec).contains(&name.as_str())) {
            let hint = did_you_mean(name, specs::arguments(spec));
            refuse!("{place}: sql uses `:{name}`, which is not among parameters.properties{hint}");
        }
        writers.extend((found.writes || tool.writes).then(|| spec.name.clone()));
        written.extend(tables.iter().filter(|table| tool.writes || found.writes && found.written.contains(*table)));
    }
    let mut final_state = final_state.clone();
    if final_state.is_empty() {
        final_state.extend(written.into_iter().map(|table| (table.clone(), format!("select * from {}", quote(table)))));
    }
    let mut task_columns = BTreeSet::new();
    for (name, sql) in &final_state {
        let found = survey(database, sql).blame(format!("environment.final_state.{name}"))?;
        if found.writes {
            refuse!("environment.final_state.{name}: it must change nothing");
        }
        task_columns.extend(found.parameters);
    }
    task_columns.extend(survey(database, task_setup.unwrap_or_default()).blame("environment.task_setup")?.parameters);
    Ok(Usage { writers, final_state, task_columns })
}

impl Toolset for Arc<SqlTools> {
    fn start<'a>(&'a self, task: &'a Task) -> Result<Box<dyn Live + 'a>> {
        Ok(Box::new(self.episode(task)?))
    }
}

enum Database<'a> {
    Shared(&'a SharedDatabase),
    Own(Connection),
}

pub(crate) struct Episode<'a> {
    tools: &'a SqlTools,
    task: &'a Task,
    database: Database<'a>,
    final_state: IndexMap<String, String>,
}

impl Episode<'_> {
    pub(crate) fn run(&self, job: Job<'_>, allowance: Allowance) -> Result<Result<Table, Outcome>> {
        match &self.database {
            Database::Own(own) => database::run(own, job, allowance),
            Database::Shared(shared) => shared.with(|connection| database::run(connection, job, allowance)),
        }
    }
}

impl Live for Episode<'_> {
    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        let (_, tool) = self.tools.declared.iter().find(|(spec, _)| spec.name == call.name).context("no such tool")?;
        let job = match (&tool.sql, validate::source(call, Language::Sql)) {
            (Some(sql), _) => {
                Job { most_rows: if tool.one_row { 1 } else { usize::MAX }, ..Job::trusted(sql, &call.arguments) }
            }
            (None, Ok(sql)) => Job { may_write: Some(tool.writes), ..Job::trusted(sql, &call.arguments) },
            (None, Err(refusal)) => return Ok(refusal),
        };
        let table = match self.run(job, allowance)? {
            Ok(table) => table,
            Err(told) => return Ok(told),
        };
        let answer = match table {
            Table { columns, changed, .. } if columns.is_empty() => json!({"changed": changed}),
            // As lists, the rows of two queries are equal whatever their columns are called.
            Table { columns, rows, .. } if tool.sql.is_none() => json!({"columns": columns, "rows": rows}),
            table if tool.one_row => match table.objects().pop() {
                Some(row) => row,
                None => return Ok(Outcome::failed("not found")),
            },
            table => table.objects().into(),
        };
        Ok(Outcome::ok(answer.to_string()))
    }

    fn final_state(&mut self, allowance: Allowance) -> Result<Option<String>> {
        let mut state = Record::new();
        for (name, sql) in &self.final_state {
            let table = self.run(Job::trusted(sql, &self.task.input), allowance)?;
            let table = table.map_err(|told| {
                anyhow!("the final state of `{name}`: {}; narrow it in environment.final_state", told.text)
            })?;
            state.insert(name.clone(), table.objects().into());
        }
        let text = (!state.is_empty()).then(|| Value::from(state).to_string());
        ensure!(
            text.as_ref().is_none_or(|text| text.len() <= allowance.bytes),
            "the final state is over {} bytes; narrow it in environment.final_state",
            allowance.bytes
        );
        Ok(text)
    }
}
