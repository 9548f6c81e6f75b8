//! The `[environment]` section of a pipeline file.

use std::path::PathBuf;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The tools that the agent can call, and the data that they read.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EnvironmentSettings {
    /// SQLite tables, by name.
    pub fixtures: IndexMap<String, FixtureSettings>,
    /// Tools, by name.
    pub tools: IndexMap<String, ToolSettings>,
}

/// One table that tools can query.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FixtureSettings {
    /// A CSV, JSONL, JSON or Parquet file.
    pub path: PathBuf,
    /// The columns to load, each as `text`, `integer` or `real`. A value that does not fit is an error.
    pub columns: IndexMap<String, ColumnType>,
}

/// A SQLite column type.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    /// Kept as written, leading zeros too.
    Text,
    /// A whole number.
    Integer,
    /// A floating-point number.
    Real,
}

/// One tool, as a parameterised query.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolSettings {
    /// What the model is told that the tool does.
    pub description: String,
    /// The JSON Schema of its arguments. Calls that do not fit it are not run.
    #[serde(default = "no_parameters")]
    pub parameters: Value,
    /// A read-only SQLite query, in which `:name` stands for the argument `name`.
    pub sql: String,
    /// Answer with the first row as an object, or with the error "not found", instead of with a list of rows.
    #[serde(default)]
    pub one_row: bool,
    /// The share of tasks for which the first call of this tool answers "busy, call again".
    #[serde(default)]
    pub busy_rate: f64,
}

fn no_parameters() -> Value {
    json!({"type": "object", "properties": {}})
}
