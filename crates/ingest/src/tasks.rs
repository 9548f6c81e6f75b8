//! From task files to tasks: ids, prompts and expected answers.

use std::path::PathBuf;

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{Environment, Template, UndefinedBehavior};
use rollbook_core::{BlameInput, Record, Split, content_hash, refuse};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::records::{read_records, same_name, spelling, with_columns};
use crate::splits;

/// Ends a prompt template that loops without end.
const FUEL: u64 = 1_000_000;

/// Where the tasks are, and what their columns mean.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TaskSettings {
    /// A CSV, TSV, JSONL, JSON or Parquet file. A `split` column in it is obeyed.
    pub path: Option<PathBuf>,
    /// In place of `path`: a query over the store, or a `.sql` file of one, whose rows are the tasks.
    pub query: Option<String>,
    /// In place of `path`: a domain folder of SOP-Bench, which also brings the system message, tools and recordings.
    pub sop_bench: Option<PathBuf>,
    /// A file of validation tasks.
    pub val_path: Option<PathBuf>,
    /// A file of test tasks.
    pub test_path: Option<PathBuf>,
    /// The share of tasks drawn for validation, if no file or column supplies any.
    #[serde(default = "a_tenth")]
    pub val_share: f64,
    /// The share of tasks drawn for the test, if no file or column supplies any.
    #[serde(default = "a_tenth")]
    pub test_share: f64,
    /// The column of ids. By default `task_id` or `id`, and failing those a hash of the prompt.
    pub id: Option<String>,
    /// The column that says which kind of task each is.
    pub family: Option<String>,
    /// The system message of every task.
    pub system: Option<String>,
    /// The first user message, as a Jinja template over the task's columns.
    #[serde(default = "prompt_column")]
    pub prompt: String,
    /// The column that holds the expected answer, or a list of columns that are its fields, which is empty for tasks that have none. The prompt cannot read them.
    #[serde(default = "expected_column")]
    pub expected: Expected,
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

fn prompt_column() -> String {
    "{{ prompt }}".to_owned()
}

fn expected_column() -> Expected {
    Expected::Column("expected".to_owned())
}

/// A task that is ready for the store. The fields are the columns of `tasks`.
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
    pub(crate) place: String,
}

/// Reads every task, and gives each its split. `queried` holds the rows of `settings.query` or `settings.sop_bench`.
pub fn read_tasks(settings: &TaskSettings, queried: Option<Vec<Record>>, seed: u64) -> Result<Vec<PreparedTask>> {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    jinja.set_fuel(Some(FUEL));
    let template = jinja.template_from_named_str("tasks.prompt", &settings.prompt).blame("tasks.prompt")?;
    let mut variables = Vec::from_iter(template.undeclared_variables(false));
    variables.retain(|name| jinja.globals().all(|(global, _)| global != name));
    variables.sort();

    let answers = settings.expected.columns();
    if let Some(leak) = variables.iter().find(|name| answers.iter().any(|column| same_name(column, name))) {
        refuse!("tasks.prompt reads `{leak}`, which holds the expected answer");
    }
    let required: Vec<&str> =
        variables.iter().chain(answers).chain(&settings.id).chain(&settings.family).map(String::as_str).collect();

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
            tasks.push(task(settings, &template, record, split, &place).blame(&place)?);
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
    template: &Template<'_, '_>,
    mut input: Record,
    split: Option<Split>,
    place: &str,
) -> Result<PreparedTask> {
    let id_column =
        settings.id.as_deref().or_else(|| ["task_id", "id"].into_iter().find_map(|name| spelling(&input, name)));
    let task_id = id_column.map(|column| text(&input, column)).transpose()?;
    let family = settings.family.as_ref().and_then(|column| text(&input, column).ok());
    let split = match (split, spelling(&input, "split")) {
        (Some(split), _) => split,
        (None, Some(column)) => named_split(&text(&input, column)?)?,
        (None, None) => Split::Train,
    };
    let expected = settings.expected.take_from(&mut input)?;

    // An empty value must fail the template, where Jinja would write "None".
    input.retain(|_, value| !value.is_null());
    input.sort_keys();
    if settings.prompt == prompt_column() {
        text(&input, "prompt")?;
    }
    let prompt = template.render(Serde(&input)).blame("tasks.prompt cannot be filled in from this row")?;
    let content_hash = content_hash(&prompt);
    let task_id = task_id.unwrap_or_else(|| content_hash.clone());
    Ok(PreparedTask { task_id, split, family, prompt, input, expected, content_hash, place: place.to_owned() })
}

pub(crate) fn text(record: &Record, column: &str) -> Result<String> {
    match record.get(column) {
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

    /// Removes the answer from `record`, so that nothing downstream can show it to the model.
    fn take_from(&self, record: &mut Record) -> Result<Option<Value>> {
        let mut take = |column: &String| match record.shift_remove(column) {
            None | Some(Value::Null) => {
                refuse!("the expected answer `{column}` is empty; if the reward needs none, set tasks.expected = []")
            }
            // A CSV cell can hold an object or a list only as JSON text.
            Some(Value::String(text)) if text.starts_with("{\"") => {
                serde_json::from_str(&text).blame(format!("`{column}` is not valid JSON"))
            }
            Some(Value::String(text)) if text.starts_with(['{', '[']) => {
                Ok(serde_json::from_str(&text).unwrap_or(Value::String(text)))
            }
            Some(value) => Ok(value),
        };
        let expected = match self {
            Self::Column(column) => take(column)?,
            Self::Fields(columns) if columns.is_empty() => return Ok(None),
            Self::Fields(columns) => {
                columns.iter().map(|column| Ok((column.clone(), take(column)?))).collect::<Result<_>>()?
            }
        };
        if expected.as_object().is_some_and(Record::is_empty) {
            refuse!("the expected answer has no fields");
        }
        Ok(Some(expected))
    }
}
