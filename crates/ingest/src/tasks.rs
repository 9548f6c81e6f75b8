//! From task files to tasks: ids, prompts and expected answers.

use std::path::PathBuf;

use anyhow::Result;
use rollbook_core::{BlameInput, Record, Split, Task, refuse};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::prompts::Prompts;
use crate::records::{read_records, same_name, spelling, with_columns};
use crate::{columns, json, splits};

/// Where the tasks are, and what their columns mean.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TaskSettings {
    /// A CSV, TSV, JSONL, JSON or Parquet file. A `split` column in it is obeyed.
    pub path: Option<PathBuf>,
    /// Where to get the file, which the error says if it is missing.
    pub source: Option<String>,
    /// In place of `path`: a query over the store, or a `.sql` file of one, whose rows are the tasks.
    pub query: Option<String>,
    /// In place of `path`: a domain folder of SOP-Bench, which also brings the system message, tools and recordings.
    pub sop_bench: Option<PathBuf>,
    /// A file of validation tasks.
    pub val_path: Option<PathBuf>,
    /// A file of test tasks.
    pub test_path: Option<PathBuf>,
    /// The share of tasks held out for validation, if no file or column supplies any.
    #[serde(default = "a_tenth")]
    pub val_share: f64,
    /// The share of tasks held out for the test, if no file or column supplies any.
    #[serde(default = "a_tenth")]
    pub test_share: f64,
    /// In place of `val_share`: how many tasks to hold out.
    pub val_count: Option<usize>,
    /// In place of `test_share`: how many tasks to hold out.
    pub test_count: Option<usize>,
    /// A column whose equal values stay in one split, such as each task's database.
    pub split_by: Option<String>,
    /// The values of `split_by` that are held out for validation. With none, the seed picks them.
    #[serde(default)]
    pub val_values: Vec<Value>,
    /// Those that are held out for the test.
    #[serde(default)]
    pub test_values: Vec<Value>,
    /// The column of ids. By default `task_id` or `id`, and failing those a hash of the prompt.
    pub id: Option<String>,
    /// The column that says which kind of task each is.
    pub family: Option<String>,
    /// The system message of every task that has none of its own. It is plain text.
    pub system: Option<String>,
    /// Each task's own system message, as a Jinja template over its columns.
    pub system_template: Option<String>,
    /// The user's message, as a Jinja template over the task's columns. A column that stands alone may be a list of messages.
    #[serde(default = "prompt_column")]
    pub prompt: String,
    /// The column that holds the expected answer, or a list of columns that are its fields, which is empty for tasks that have none. The prompt cannot read them.
    #[serde(default = "expected_column")]
    pub expected: Expected,
    /// In place of `expected`: the column of a SQLite query, whose rows are the expected answer.
    pub gold_query: Option<String>,
}

impl Default for TaskSettings {
    fn default() -> Self {
        Self {
            path: None,
            source: None,
            query: None,
            sop_bench: None,
            val_path: None,
            test_path: None,
            val_share: a_tenth(),
            test_share: a_tenth(),
            val_count: None,
            test_count: None,
            split_by: None,
            val_values: Vec::new(),
            test_values: Vec::new(),
            id: None,
            family: None,
            system: None,
            system_template: None,
            prompt: prompt_column(),
            expected: expected_column(),
            gold_query: None,
        }
    }
}

/// Where the expected answer is.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a column's name, or a list of them")]
pub enum Expected {
    /// One column holds the whole answer.
    Column(String),
    /// The answer is an object of these columns.
    Fields(Vec<String>),
}

fn a_tenth() -> f64 {
    0.1
}

pub(crate) fn prompt_column() -> String {
    "{{ prompt }}".to_owned()
}

fn expected_column() -> Expected {
    Expected::Column("expected".to_owned())
}

/// A task that is ready for the store. Its first fields are the columns of `tasks`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct PreparedTask {
    pub task_id: String,
    pub split: Split,
    pub family: Option<String>,
    pub prompt: String,
    pub input: Record,
    pub expected: Option<Value>,
    pub content_hash: String,
    pub system: Option<String>,
    /// The columns of the expected answer, as the file has them.
    pub answer_columns: Record,
    /// Where it stands in its file.
    pub place: String,
    /// Whether its file gave it an id.
    pub(crate) has_id: bool,
    /// Whether the seed held it out, and not a file, a column or a list of values.
    #[doc(hidden)]
    pub is_drawn: bool,
    /// Its value in the column `split_by`, in lower case.
    pub split_value: Option<String>,
}

/// Variables for the templates that are not columns.
#[derive(Clone, Copy)]
pub struct Supplement<'a> {
    /// Their names.
    pub names: &'a [&'a str],
    /// Gives their values, from a task's columns.
    pub values: &'a dyn Fn(&Record) -> Result<Record>,
}

/// Reads every task, and gives each its split. `queried` holds the rows of `settings.query` or `settings.sop_bench`.
pub fn read_tasks(settings: &TaskSettings, queried: Option<Vec<Record>>, seed: u64) -> Result<Vec<PreparedTask>> {
    read_tasks_with(settings, queried, seed, Supplement { names: &[], values: &|_| Ok(Record::new()) })
}

/// The same, with further variables for the templates.
pub fn read_tasks_with(
    settings: &TaskSettings,
    queried: Option<Vec<Record>>,
    seed: u64,
    supplement: Supplement<'_>,
) -> Result<Vec<PreparedTask>> {
    let prompts = Prompts::new(settings)?;
    let answers = settings.gold_query.as_ref().map_or(settings.expected.columns(), std::slice::from_ref);
    let mut variables = prompts.variables(false);
    for (key, name) in variables.iter().chain(&prompts.variables(true)) {
        if answers.iter().any(|column| same_name(column, name)) {
            refuse!("{key} reads `{name}`, which holds the expected answer");
        }
    }
    variables.retain(|(_, name)| !supplement.names.contains(&name.as_str()));
    let named = [&settings.id, &settings.family, &settings.split_by].into_iter().flatten();
    let required =
        Vec::from_iter(variables.iter().map(|(_, name)| name).chain(answers).chain(named).map(String::as_str));
    if let Some((path, source)) = settings.path.as_ref().filter(|path| !path.exists()).zip(settings.source.as_ref()) {
        refuse!("{} is missing. {source}", path.display());
    }

    let mut tasks = Vec::new();
    let read = |path: &Option<PathBuf>| path.as_ref().map(|path| read_records(path, &required)).transpose();
    let rows = queried.map(|rows| (1..).zip(rows.into_iter().map(|row| as_in_a_file(row, answers))).collect());
    let queried = rows.map(|rows| with_columns("tasks.query", "row", rows, &required));
    for (records, split) in [
        (queried.transpose()?, None),
        (read(&settings.path)?, None),
        (read(&settings.val_path)?, Some(Split::Val)),
        (read(&settings.test_path)?, Some(Split::Test)),
    ] {
        for (place, record) in records.into_iter().flatten() {
            tasks.push(task(settings, &prompts, supplement, record, split, &place).blame(&place)?);
        }
    }
    splits::assign(&mut tasks, settings, seed)?;
    Ok(tasks)
}

/// The table `tasks` has null for a split that is not known, and holds an answer of plain text as JSON.
fn as_in_a_file(mut row: Record, answers: &[String]) -> Record {
    row.retain(|column, value| column != "split" || !value.is_null());
    for (_, answer) in row.iter_mut().filter(|(column, _)| answers.contains(column)) {
        if let Some(text) = answer.as_str().and_then(|json| serde_json::from_str::<String>(json).ok()) {
            *answer = text.into();
        }
    }
    row
}

fn task(
    settings: &TaskSettings,
    prompts: &Prompts<'_>,
    supplement: Supplement<'_>,
    mut input: Record,
    split: Option<Split>,
    place: &str,
) -> Result<PreparedTask> {
    let id_column =
        settings.id.as_deref().or_else(|| ["task_id", "id"].into_iter().find_map(|name| spelling(&input, name)));
    id_column.and_then(|column| columns::get(&input, column)).map_or(Ok(()), json::check_id)?;
    let task_id = id_column.map(|column| text(&input, column)).transpose()?;
    let family = settings.family.as_ref().and_then(|column| text(&input, column).ok());
    let split_value = settings.split_by.as_ref().map(|column| text(&input, column)).transpose()?;
    let split_value = split_value.as_deref().map(splits::plain);
    let split_column =
        spelling(&input, "split").filter(|column| settings.split_by.as_ref().is_none_or(|by| !same_name(by, column)));
    let split = match (split, split_column) {
        (Some(split), _) => split,
        (None, Some(column)) => named_split(&text(&input, column)?)?,
        (None, None) => Split::Train,
    };
    let answer = settings.gold_query.clone().map_or_else(|| settings.expected.clone(), Expected::Column);
    let answer_columns = answer.take_from(&mut input)?;
    let expected = answer.read(&answer_columns)?;

    // An empty value must fail the template, where Jinja would write "None".
    input.retain(|_, value| !value.is_null());
    input.sort_keys();
    let mut variables = (supplement.values)(&input)?;
    variables.extend(input.clone());
    let opening = prompts.opening(&variables)?;
    if !opening.history.is_empty() {
        input.insert(Task::HISTORY.to_owned(), serde_json::to_value(&opening.history)?);
    }
    Ok(PreparedTask {
        has_id: task_id.is_some(),
        task_id: task_id.unwrap_or_else(|| opening.id()),
        content_hash: opening.content_hash(),
        system: opening.system.or_else(|| settings.system.clone()),
        prompt: opening.prompt,
        place: place.to_owned(),
        split,
        family,
        input,
        expected,
        answer_columns,
        is_drawn: false,
        split_value,
    })
}

pub(crate) fn text(record: &Record, column: &str) -> Result<String> {
    match columns::get(record, column) {
        Some(Value::String(text)) if !text.trim().is_empty() => Ok(text.clone()),
        Some(scalar @ (Value::Number(_) | Value::Bool(_))) => Ok(scalar.to_string()),
        Some(Value::Array(_) | Value::Object(_)) => refuse!("`{column}` must be text, not a list or an object"),
        _ => refuse!("`{column}` is empty"),
    }
}

pub(crate) fn named_split(name: &str) -> Result<Split> {
    match name.trim().to_lowercase().as_str() {
        "train" | "training" => Ok(Split::Train),
        "val" | "valid" | "validation" | "dev" => Ok(Split::Val),
        "test" => Ok(Split::Test),
        _ => refuse!("the split `{name}` is not train, val or test"),
    }
}

impl Expected {
    fn columns(&self) -> &[String] {
        match self {
            Self::Column(column) => std::slice::from_ref(column),
            Self::Fields(columns) => columns,
        }
    }

    /// Removes the answer's columns from `record`, so that nothing downstream can show them to the model.
    fn take_from(&self, record: &mut Record) -> Result<Record> {
        let take = |column: &String| match columns::remove(record, column) {
            None | Some(Value::Null) => {
                refuse!("the expected answer `{column}` is empty; if the reward needs none, set tasks.expected = []")
            }
            Some(value) => Ok((column.clone(), value)),
        };
        self.columns().iter().map(take).collect()
    }

    /// The answer that those columns make.
    fn read(&self, taken: &Record) -> Result<Option<Value>> {
        let read = |column: &String| match &taken[column] {
            // A CSV cell can hold an object or a list only as JSON text.
            Value::String(text) if text.starts_with("{\"") => {
                serde_json::from_str(&json::exact(text)).blame(format!("`{column}` is not valid JSON"))
            }
            Value::String(text) if text.starts_with(['{', '[']) => {
                Ok(serde_json::from_str(&json::exact(text)).unwrap_or(text.as_str().into()))
            }
            value => Ok(value.clone()),
        };
        let expected: Value = match self {
            Self::Column(column) => read(column)?,
            Self::Fields(columns) if columns.is_empty() => return Ok(None),
            Self::Fields(columns) => {
                columns.iter().map(|column| Ok((column.clone(), read(column)?))).collect::<Result<_>>()?
            }
        };
        if expected.as_object().is_some_and(Record::is_empty) {
            refuse!("the expected answer has no fields");
        }
        Ok(Some(expected))
    }
}
