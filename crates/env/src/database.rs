//! SQLite: opening databases, loading fixtures, and running statements within an allowance.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use rollbook_core::{BlameInput, Record, fingerprint, refuse};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::{Value as SqlValue, ValueRef};
use rusqlite::{Batch, Connection, ErrorCode, OpenFlags, Statement, params_from_iter};
use serde_json::{Value, json};

use crate::settings::FixtureSettings;
use crate::{Allowance, Outcome, Rows};

const MAX_VALUE_BYTES: i32 = 16 << 20;
/// This limits the agent's own statements. No deadline can interrupt one call of a function, and some take quadratic time.
const MAX_AGENT_VALUE_BYTES: i32 = 256 << 10;
/// How far an episode can grow its database, in pages of 4 KiB.
const MAX_NEW_PAGES: usize = 16_384;

/// An empty database, or a copy of a serialised one. It can reach no file.
pub(crate) fn open(image: Option<&[u8]>) -> Result<Connection> {
    let mut database = Connection::open_in_memory()?;
    if let Some(image) = image.filter(|image| !image.is_empty()) {
        database.deserialize_read_exact("main", image, image.len(), false)?;
    }
    if let Some(image) = image {
        database.pragma_update(None, "max_page_count", image.len() / 4096 + MAX_NEW_PAGES)?;
    }
    database.pragma_update(None, "foreign_keys", true)?;
    confined(database)
}

/// A database with no table has an empty image.
pub(crate) fn image_of(database: &Connection) -> Vec<u8> {
    database.serialize("main").map(|image| image.to_vec()).unwrap_or_default()
}

/// A user's file, which cannot be written to.
pub(crate) fn open_file(path: &Path) -> Result<Connection> {
    confined(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?)
}

fn confined(database: Connection) -> Result<Connection> {
    database.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)?;
    database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    Ok(database)
}

pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Creates and fills a table, and returns a hash of its content. In a strict table, SQLite converts a
/// value only where nothing is lost.
pub(crate) fn load(database: &Connection, name: &str, fixture: &FixtureSettings, rows: Rows) -> Result<String> {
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

/// What one statement gave.
#[derive(Default)]
pub(crate) struct Table {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
    pub changed: u64,
}

impl Table {
    pub(crate) fn objects(self) -> Vec<Value> {
        self.rows.into_iter().map(|row| self.columns.iter().cloned().zip(row).collect()).collect()
    }
}

/// Statements to run as one transaction.
pub(crate) struct Job<'a> {
    pub sql: &'a str,
    /// These are the values of their parameters.
    pub values: &'a Record,
    pub most_rows: usize,
    /// If the agent wrote them: whether they may write.
    pub may_write: Option<bool>,
}

impl<'a> Job<'a> {
    /// Statements from the pipeline file.
    pub(crate) fn trusted(sql: &'a str, values: &'a Record) -> Self {
        Self { sql, values, most_rows: usize::MAX, may_write: None }
    }
}

fn is_allowed(action: AuthAction<'_>, may_write: bool) -> bool {
    match action {
        AuthAction::Select | AuthAction::Read { .. } | AuthAction::Recursive | AuthAction::Function { .. } => true,
        AuthAction::Pragma { pragma_name, .. } => {
            ["table_info", "table_list", "foreign_key_list", "data_version"].contains(&&*pragma_name.to_lowercase())
        }
        AuthAction::Insert { .. } | AuthAction::Update { .. } | AuthAction::Delete { .. } => may_write,
        _ => false,
    }
}

/// Gives the rows of the last statement, or what to tell the model.
pub(crate) fn run(database: &Connection, job: Job<'_>, allowance: Allowance) -> Result<Result<Table, Outcome>> {
    let Job { sql, values, most_rows, may_write } = job;
    let transaction = database.unchecked_transaction()?;
    let end = allowance.end();
    let (steps, length) = if may_write.is_some() { (16, MAX_AGENT_VALUE_BYTES) } else { (10_000, MAX_VALUE_BYTES) };
    database.set_limit(Limit::SQLITE_LIMIT_LENGTH, length)?;
    database.progress_handler(steps, Some(move || Instant::now() >= end));
    database.authorizer(may_write.map(|may_write| {
        move |context: AuthContext<'_>| {
            if is_allowed(context.action, may_write) { Authorization::Allow } else { Authorization::Deny }
        }
    }));
    let mut statements =
        Batch::new(database, sql).map(|statement| read(database, statement, values, most_rows, allowance.bytes));
    let last =
        statements.try_fold(Some(Table::default()), |earlier, table| Ok::<_, rusqlite::Error>(earlier.and(table)));
    database.authorizer(None::<fn(AuthContext<'_>) -> Authorization>);
    database.progress_handler(0, None::<fn() -> bool>);
    let failure =
        match last.and_then(|last| if last.is_some() { transaction.commit().map(|()| last) } else { Ok(None) }) {
            Ok(last) => return Ok(last.ok_or(allowance.too_long())),
            Err(failure) => failure,
        };
    match (failure.sqlite_error_code(), &failure) {
        (Some(ErrorCode::OperationInterrupted), _) => Ok(Err(Allowance::out_of_time())),
        (Some(ErrorCode::OutOfMemory | ErrorCode::SystemIoFailure | ErrorCode::DatabaseCorrupt), _) => {
            Err(failure.into())
        }
        (_, rusqlite::Error::SqlInputError { msg, .. }) => Ok(Err(Outcome::failed(msg))),
        _ => Ok(Err(Outcome::failed(failure))),
    }
}

/// `None` if the rows take more than `most_bytes`.
fn read(
    database: &Connection,
    mut statement: Statement<'_>,
    values: &Record,
    most_rows: usize,
    most_bytes: usize,
) -> rusqlite::Result<Option<Table>> {
    let columns = Vec::from_iter(statement.column_names().into_iter().map(str::to_owned));
    let names = (1..=statement.parameter_count()).map(|index| statement.parameter_name(index));
    let bound = Vec::from_iter(names.map(|name| to_sql(name.and_then(|name| values.get(&name[1..])))));
    let mut found = statement.query(params_from_iter(bound))?;
    let mut rows = Vec::new();
    let mut bytes = 0;
    while rows.len() < most_rows
        && let Some(row) = found.next()?
    {
        let mut cells = Vec::new();
        for index in 0..columns.len() {
            cells.push(to_json(row.get_ref(index)?));
            bytes += cells[index].as_str().map_or(0, str::len) + 2;
            if bytes > most_bytes {
                return Ok(None);
            }
        }
        rows.push(cells);
    }
    Ok(Some(Table { columns, rows, changed: database.changes() }))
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
