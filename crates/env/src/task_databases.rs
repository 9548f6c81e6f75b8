//! A SQLite file for each task.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use minijinja::UndefinedBehavior;
use minijinja::value::Serde;
use rollbook_core::{BlameInput, Record, Sha256Writer, refuse};
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::{Environment, database};

const KEY: &str = "environment.database";
const FUEL: u64 = 100_000;
/// An episode that can write gets a copy in memory.
const MAX_COPY_BYTES: u64 = 256 << 20;

pub(crate) struct TaskDatabases {
    templates: minijinja::Environment<'static>,
    folder: PathBuf,
    described: Mutex<HashMap<PathBuf, Description>>,
}

/// What is known of a task's database without running anything on it.
#[derive(Clone)]
pub struct Description {
    /// A hash of the file.
    pub hash: String,
    /// What a prompt can show of it: `schema`, which is its `CREATE` statements, and `tables`.
    pub variables: Record,
}

impl TaskDatabases {
    pub(crate) fn new(template: &str, folder: &Path) -> Result<Self> {
        let mut templates = minijinja::Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.set_fuel(Some(FUEL));
        templates.add_template_owned(KEY, template.to_owned()).blame(KEY)?;
        Ok(Self { templates, folder: folder.to_owned(), described: Mutex::default() })
    }

    /// The file of the task that has these columns.
    pub(crate) fn path(&self, columns: &Record) -> Result<PathBuf> {
        let path = self.templates.get_template(KEY)?.render(Serde(columns));
        Ok(self.folder.join(path.blame(format_args!("{KEY} cannot be filled in from this task"))?))
    }

    fn describe(&self, columns: &Record) -> Result<Description> {
        let path = self.path(columns)?;
        let mut described = self.described.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = described.get(&path) {
            return Ok(known.clone());
        }
        let description = describe(&path).blame(format_args!("{KEY}: {}", path.display()))?;
        described.insert(path, description.clone());
        Ok(description)
    }
}

/// A copy that an episode can change.
pub(crate) fn copy(file: &Connection, path: &Path) -> Result<Connection> {
    if path.metadata()?.len() > MAX_COPY_BYTES {
        refuse!(
            "each episode that can write needs a copy of it, and it is over the limit of {} MiB",
            MAX_COPY_BYTES >> 20
        );
    }
    let mut image = file.serialize("main")?.to_vec();
    // These two bytes ask for a write-ahead log, which a database in memory cannot have.
    image.get_mut(18..20).into_iter().for_each(|journal| journal.fill(1));
    database::open(Some(&image))
}

fn describe(path: &Path) -> Result<Description> {
    let mut hash = Sha256Writer::default();
    std::io::copy(&mut std::fs::File::open(path)?, &mut hash)?;
    let file = database::open_file(path)?;
    let select = |sql: &str, name: &str| -> Result<Vec<[Option<String>; 3]>> {
        let mut statement = file.prepare(sql)?;
        let rows = statement.query_map([name], |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]))?;
        Ok(rows.collect::<Result<_, _>>()?)
    };
    let own_tables = "select name, sql, type from sqlite_master where type in ('table', 'view') and name not glob ?";
    let mut statements = Vec::new();
    let mut tables = Vec::new();
    for [name, statement, _] in select(own_tables, "sqlite_*")? {
        let name = name.unwrap_or_default();
        let columns = select("select name, type, null from pragma_table_info(?)", &name)?;
        let keys = select(r#"select "from", "table", "to" from pragma_foreign_key_list(?)"#, &name)?;
        let keys = keys.into_iter().map(|[column, table, to]| json!({"column": column, "table": table, "to": to}));
        statements.extend(statement.map(|statement| format!("{statement};")));
        tables.push(json!({
            "name": name,
            "columns": Value::from_iter(columns.iter().map(|[name, ..]| name.clone())),
            "types": Value::from_iter(columns.iter().map(|[_, kind, _]| kind.clone())),
            "foreign_keys": Value::from_iter(keys),
        }));
    }
    let variables = [("schema".to_owned(), statements.join("\n").into()), ("tables".to_owned(), tables.into())];
    Ok(Description { hash: hash.finish(), variables: Record::from_iter(variables) })
}

impl Environment {
    /// The database of the task that has these columns, if each task has its own.
    pub fn describe_database(&self, columns: &Record) -> Result<Option<Description>> {
        self.sql.task_databases().map(|databases| databases.describe(columns)).transpose()
    }
}
