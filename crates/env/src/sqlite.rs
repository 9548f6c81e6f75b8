//! Tools that are parameterised, read-only queries over fixture tables in memory.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{BlameInput, CallStatus, Record, Rng, Task, ToolCall, ToolSpec, did_you_mean, fingerprint, refuse};
use rusqlite::limits::Limit;
use rusqlite::types::{Value as SqlValue, ValueRef};
use rusqlite::{Connection, ErrorCode, params_from_iter};
use serde_json::{Value, json};

use crate::settings::{EnvironmentSettings, FixtureSettings, ToolSettings};
use crate::validate::Validators;
use crate::{Environment, Outcome, Session};

/// Far more than fits any episode's token budget.
const MAX_RESULT_BYTES: usize = 1 << 20;

/// Concurrent episodes share their clock, so one slow call must not use up the time of them all.
const MAX_CALL_TIME: Duration = Duration::from_secs(10);

/// The rows of one fixture file, each with a description of where it stands in that file.
pub type Fixture = Vec<(String, Record)>;

/// Episodes share the database, since no tool can change it.
pub struct SqliteEnvironment {
    database: Connection,
    specs: Vec<ToolSpec>,
    tools: Vec<ToolSettings>,
    validators: Validators,
    fingerprint: String,
    seed: u64,
}

impl SqliteEnvironment {
    /// Loads each fixture through `read`, and checks every tool's query against the tables.
    pub fn new(
        settings: &EnvironmentSettings,
        seed: u64,
        read: impl Fn(&FixtureSettings) -> Result<Fixture>,
    ) -> Result<Self> {
        let database = Connection::open_in_memory()?;
        let mut tables = Record::new();
        for (name, fixture) in &settings.fixtures {
            tables.insert(name.clone(), load(&database, name, fixture, read(fixture)?)?.into());
        }
        database.pragma_update(None, "query_only", true)?;
        database.set_limit(Limit::SQLITE_LIMIT_LENGTH, 16 * MAX_RESULT_BYTES as i32)?;

        let mut specs = Vec::new();
        for (name, tool) in &settings.tools {
            check(&database, tool).blame(format!("environment.tools.{name}"))?;
            specs.push(ToolSpec {
                name: name.clone(),
                description: tool.description.clone(),
                parameters: tool.parameters.clone(),
            });
        }
        Ok(Self {
            database,
            validators: Validators::new(&specs)?,
            specs,
            tools: settings.tools.values().cloned().collect(),
            fingerprint: fingerprint(json!({"tools": settings.tools, "fixtures": tables})),
            seed,
        })
    }

    fn query(&self, tool: &ToolSettings, arguments: &Record) -> rusqlite::Result<Outcome> {
        let mut statement = self.database.prepare_cached(&tool.sql)?;
        let columns: Vec<String> = statement.column_names().into_iter().map(str::to_owned).collect();
        let names = (1..=statement.parameter_count()).filter_map(|index| statement.parameter_name(index));
        let values: Vec<_> = names.map(|name| to_sql(arguments.get(&name[1..]))).collect();
        let mut rows = statement.query(params_from_iter(values))?;
        let (mut answers, mut bytes) = (Vec::new(), 0);
        while let Some(row) = rows.next()? {
            let fields =
                columns.iter().enumerate().map(|(index, name)| Ok((name.clone(), to_json(row.get_ref(index)?))));
            let answer = Value::Object(fields.collect::<rusqlite::Result<_>>()?).to_string();
            bytes += answer.len();
            if bytes > MAX_RESULT_BYTES {
                return Ok(Outcome::error(CallStatus::Error, format!("the result is over {MAX_RESULT_BYTES} bytes")));
            }
            if tool.one_row {
                return Ok(Outcome { status: CallStatus::Ok, text: answer });
            }
            answers.push(answer);
        }
        Ok(match tool.one_row {
            true => Outcome::error(CallStatus::Error, "not found"),
            false => Outcome { status: CallStatus::Ok, text: format!("[{}]", answers.join(",")) },
        })
    }
}

impl Environment for SqliteEnvironment {
    fn tools(&self) -> &[ToolSpec] {
        &self.specs
    }

    fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Being busy is drawn per task and not per episode, so that a group's rollouts face the same luck.
    fn start(&self, task: &Task) -> Result<Box<dyn Session + '_>> {
        let draw = |name: &str| Rng::new(self.seed, format_args!("busy/{name}/{}", task.task_id)).uniform();
        let busy = (0..self.tools.len()).filter(|&index| draw(&self.specs[index].name) < self.tools[index].busy_rate);
        Ok(Box::new(SqliteSession { environment: self, busy: busy.collect() }))
    }
}

struct SqliteSession<'a> {
    environment: &'a SqliteEnvironment,
    /// The tools whose next call is turned away.
    busy: HashSet<usize>,
}

impl Session for SqliteSession<'_> {
    fn call(&mut self, call: &ToolCall, deadline: Instant) -> Result<Outcome> {
        let environment = self.environment;
        let index = match environment.validators.check(call) {
            Ok(index) => index,
            Err(refusal) => return Ok(refusal),
        };
        if self.busy.remove(&index) {
            return Ok(Outcome::error(CallStatus::Busy, "busy, call again"));
        }
        let deadline = deadline.min(Instant::now() + MAX_CALL_TIME);
        environment.database.progress_handler(10_000, Some(move || Instant::now() >= deadline));
        environment.query(&environment.tools[index], &call.arguments).or_else(|error| match error.sqlite_error_code() {
            Some(ErrorCode::OperationInterrupted) => Ok(Outcome::error(CallStatus::Error, "out of time")),
            // The query was checked, so these come from the arguments.
            Some(ErrorCode::Unknown | ErrorCode::TypeMismatch | ErrorCode::TooBig) => {
                Ok(Outcome::error(CallStatus::Error, error))
            }
            _ => Err(error.into()),
        })
    }
}

/// Creates and fills a table, and returns a hash of its content. In a strict table, SQLite converts a
/// value only where nothing is lost.
fn load(database: &Connection, name: &str, fixture: &FixtureSettings, rows: Fixture) -> Result<String> {
    let quote = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
    let columns: Vec<_> = fixture.columns.iter().map(|(name, kind)| format!("{} {kind:?}", quote(name))).collect();
    let create = format!("create table {} ({}) strict", quote(name), columns.join(", "));
    database.execute(&create, []).blame(format!("environment.fixtures.{name}"))?;
    let mut insert =
        database.prepare(&format!("insert into {} values ({})", quote(name), vec!["?"; columns.len()].join(", ")))?;
    for (place, row) in &rows {
        if let Err(cause) =
            insert.execute(params_from_iter(fixture.columns.keys().map(|column| to_sql(row.get(column)))))
        {
            refuse!(
                "{place}: {cause}, in {}; write numbers plainly, as in 1234.5, or leave the cell empty",
                json!(row)
            );
        }
    }
    // Read back, so that the hash is the same whichever format the file had.
    let mut select = database.prepare(&format!("select * from {}", quote(name)))?;
    let stored =
        select.query_map([], |row| (0..columns.len()).map(|index| row.get_ref(index).map(to_json)).collect())?;
    Ok(fingerprint(json!([columns, stored.collect::<rusqlite::Result<Vec<Value>>>()?])))
}

fn check(database: &Connection, tool: &ToolSettings) -> Result<()> {
    if !(0.0..=1.0).contains(&tool.busy_rate) {
        refuse!("busy_rate is {}, and must be from 0 to 1", tool.busy_rate);
    }
    let statement = database.prepare(&tool.sql)?;
    if !statement.readonly() || statement.column_count() == 0 {
        refuse!("sql must be a query that returns rows and changes nothing");
    }
    let declared: Vec<&str> =
        tool.parameters["properties"].as_object().into_iter().flat_map(Record::keys).map(String::as_str).collect();
    for index in 1..=statement.parameter_count() {
        let Some(name) = statement.parameter_name(index).and_then(|name| name.strip_prefix(':')) else {
            refuse!("sql must name its parameters, as in `:order_id`");
        };
        if !declared.contains(&name) {
            refuse!("sql uses `:{name}`, which is not among parameters.properties{}", did_you_mean(name, declared));
        }
    }
    Ok(())
}

/// Lists and objects become JSON text, which SQLite's JSON functions read.
fn to_sql(value: Option<&Value>) -> SqlValue {
    match value {
        None | Some(Value::Null) => SqlValue::Null,
        Some(Value::Bool(truth)) => (*truth).into(),
        Some(Value::Number(number)) => number.as_i64().map_or_else(|| number.as_f64().into(), SqlValue::from),
        Some(Value::String(text)) => text.clone().into(),
        Some(nested) => nested.to_string().into(),
    }
}

fn to_json(value: ValueRef<'_>) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => number.into(),
        ValueRef::Real(number) => number.into(),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}
