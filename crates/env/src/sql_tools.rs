//! Tools that are SQL: the pipeline's own statements with the agent's arguments, or the agent's statements.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use indexmap::IndexMap;
use rollbook_core::{BlameInput, Record, Task, ToolCall, ToolSpec, did_you_mean, refuse};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::{Batch, Connection};
use serde_json::{Value, json};

use crate::database::{self, Job, Table, quote};
use crate::settings::{EnvironmentSettings, Language, ToolSettings};
use crate::{Allowance, Inputs, Live, Outcome, Toolset, specs, validate};

const MAX_SETUP_TIME: Duration = Duration::from_secs(600);

pub(crate) struct SqlTools {
    /// Episodes share it if none can change it, and otherwise each gets a copy of `image`.
    seeded: Mutex<Connection>,
    image: Option<Vec<u8>>,
    tools: HashMap<String, ToolSettings>,
    task_setup: Option<String>,
    final_state: IndexMap<String, String>,
    /// The tools that can change the database.
    pub writers: BTreeSet<String>,
    /// A hash of each fixture.
    pub hashes: Record,
}

/// What some statements need and do.
#[derive(Default)]
struct Survey {
    parameters: BTreeSet<String>,
    written: BTreeSet<String>,
    writes: bool,
}

fn survey(database: &Connection, sql: &str) -> Result<Survey> {
    let (written, mut survey) = (Arc::new(Mutex::new(BTreeSet::new())), Survey::default());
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
        let (seeded, mut hashes) = (database::open(None)?, Record::new());
        for (name, fixture) in &settings.fixtures {
            let rows = (inputs.read)(&fixture.path, &Vec::from_iter(fixture.columns.keys().map(String::as_str)))?;
            hashes.insert(name.clone(), database::load(&seeded, name, fixture, rows)?.into());
        }
        seeded.execute_batch(settings.setup.as_deref().unwrap_or_default()).blame("environment.setup")?;
        let tables = "select name from pragma_table_list where schema = 'main' and type = 'table' and name not like 'sqlite%' order by 1";
        let tables: Vec<String> = seeded.prepare(tables)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;

        let (mut written, mut writers) = (BTreeSet::new(), BTreeSet::new());
        for (spec, tool) in declared {
            let place = format!("environment.tools.{}", spec.name);
            let found = survey(&seeded, tool.sql.as_deref().unwrap_or_default()).blame(&place)?;
            if let Some(name) = found.parameters.iter().find(|name| !specs::arguments(spec).contains(&name.as_str())) {
                let hint = did_you_mean(name, specs::arguments(spec));
                refuse!("{place}: sql uses `:{name}`, which is not among parameters.properties{hint}");
            }
            writers.extend((found.writes || tool.writes).then(|| spec.name.clone()));
            written.extend(tables.iter().filter(|table| tool.writes || found.writes && found.written.contains(*table)));
        }
        let mut final_state = settings.final_state.clone();
        if final_state.is_empty() {
            final_state
                .extend(written.into_iter().map(|table| (table.clone(), format!("select * from {}", quote(table)))));
        }
        let tools = Self {
            image: (!writers.is_empty() || settings.task_setup.is_some())
                .then(|| seeded.serialize("main").map(|image| image.to_vec()).unwrap_or_default()),
            seeded: Mutex::new(seeded),
            tools: declared.iter().map(|(spec, tool)| (spec.name.clone(), (*tool).clone())).collect(),
            task_setup: settings.task_setup.clone(),
            final_state,
            writers,
            hashes,
        };
        tools.task_columns().map(|_| tools)
    }

    /// Whether episodes can differ in their data.
    pub(crate) fn has_state(&self) -> bool {
        self.image.is_some()
    }

    /// The columns that every task must have.
    pub(crate) fn task_columns(&self) -> Result<BTreeSet<String>> {
        let (seeded, mut columns) = (self.seeded.lock().unwrap_or_else(PoisonError::into_inner), BTreeSet::new());
        for (name, sql) in &self.final_state {
            let found = survey(&seeded, sql).blame(format!("environment.final_state.{name}"))?;
            if found.writes {
                refuse!("environment.final_state.{name}: it must change nothing");
            }
            columns.extend(found.parameters);
        }
        columns.extend(
            survey(&seeded, self.task_setup.as_deref().unwrap_or_default()).blame("environment.task_setup")?.parameters,
        );
        Ok(columns)
    }
}

impl Toolset for SqlTools {
    fn start<'a>(&'a self, task: &'a Task) -> Result<Box<dyn Live + 'a>> {
        let own = self.image.as_deref().map(|image| database::open(Some(image))).transpose()?;
        if let Some((own, sql)) = own.as_ref().zip(self.task_setup.as_ref()) {
            let allowance =
                Allowance { time: MAX_SETUP_TIME, deadline: Instant::now() + MAX_SETUP_TIME, bytes: usize::MAX };
            database::run(own, Job::trusted(sql, &task.input), allowance)?
                .map_err(|told| anyhow!("environment.task_setup: {}", told.text))?;
        }
        Ok(Box::new(Episode { tools: self, task, own }))
    }
}

struct Episode<'a> {
    tools: &'a SqlTools,
    task: &'a Task,
    own: Option<Connection>,
}

impl Episode<'_> {
    fn with_database<T>(&self, work: impl FnOnce(&Connection) -> T) -> T {
        match &self.own {
            Some(own) => work(own),
            None => work(&self.tools.seeded.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }
}

impl Live for Episode<'_> {
    fn call(&mut self, call: &ToolCall, allowance: Allowance) -> Result<Outcome> {
        let tool = &self.tools.tools[&call.name];
        let job = match (&tool.sql, validate::source(call, Language::Sql)) {
            (Some(sql), _) => {
                Job { most_rows: if tool.one_row { 1 } else { usize::MAX }, ..Job::trusted(sql, &call.arguments) }
            }
            (None, Ok(sql)) => Job { may_write: Some(tool.writes), ..Job::trusted(sql, &call.arguments) },
            (None, Err(refusal)) => return Ok(refusal),
        };
        let table = match self.with_database(|database| database::run(database, job, allowance))? {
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
        for (name, sql) in &self.tools.final_state {
            let table =
                self.with_database(|database| database::run(database, Job::trusted(sql, &self.task.input), allowance))?;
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
