//! The tables, as `schemas/tables/` defines them.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

macro_rules! definitions {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../schemas/tables/", $name, ".toml")))),*]
    };
}

const DEFINITIONS: &[(&str, &str)] = &definitions![
    "tasks",
    "answers",
    "corrections",
    "draws",
    "rollouts",
    "messages",
    "tool_calls",
    "turns",
    "routes",
    "imports",
    "splits",
    "rewards",
    "reward_versions",
    "verdicts",
    "advantages",
    "batches",
    "policies",
    "metrics",
    "findings",
    "behaviours",
    "promotions",
    "marks"
];

/// A row of one table.
pub trait Row: Serialize + DeserializeOwned {
    /// The table's name.
    const TABLE: &str;
}

/// The definition of a table.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// Its name in SQL, and its folder under `tables/`.
    #[serde(skip)]
    pub name: &'static str,
    /// What one row is.
    pub row: String,
    /// The columns that no two rows share.
    pub key: Vec<String>,
    /// Its columns, by name.
    pub columns: IndexMap<String, Column>,
}

/// The definition of a column.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Column {
    #[serde(rename = "type")]
    kind: Kind,
    /// Whether it can be null.
    #[serde(default)]
    pub nullable: bool,
    /// What it holds.
    pub meaning: String,
}

impl Column {
    /// Its type, as the table's definition spells it.
    pub fn kind(&self) -> impl std::fmt::Display {
        std::fmt::from_fn(|f| self.kind.serialize(f))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Text,
    /// Text that holds JSON.
    Json,
    Boolean,
    Integer,
    Float,
    Floats,
    Doubles,
    Integers,
    Tokens,
    TokenSets,
}

impl Kind {
    fn data_type(self) -> DataType {
        match self {
            Self::Text | Self::Json => DataType::Utf8,
            Self::Integer => DataType::Int64,
            Self::Boolean => DataType::Boolean,
            Self::Float => DataType::Float64,
            Self::Floats => DataType::new_list(DataType::Float32, true),
            Self::Doubles => DataType::new_list(DataType::Float64, true),
            Self::Integers | Self::Tokens => DataType::new_list(DataType::UInt32, true),
            Self::TokenSets => DataType::new_list(Self::Tokens.data_type(), true),
        }
    }
}

impl Table {
    /// Every table.
    pub fn all() -> Result<&'static [Self]> {
        static TABLES: LazyLock<Result<Vec<Table>>> = LazyLock::new(|| {
            let read = |&(name, text)| {
                Ok(Table { name, ..toml::from_str(text).with_context(|| format!("schemas/tables/{name}.toml"))? })
            };
            DEFINITIONS.iter().map(read).collect()
        });
        TABLES.as_deref().map_err(|error| anyhow::anyhow!("{error:#}"))
    }

    /// The one of that name.
    pub fn named(name: &str) -> Result<&'static Self> {
        Self::all()?.iter().find(|table| table.name == name).context("no such table")
    }

    /// Its Arrow schema.
    pub fn schema(&self) -> SchemaRef {
        let fields =
            self.columns.iter().map(|(name, column)| Field::new(name, column.kind.data_type(), column.nullable));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// That of some of its columns.
    #[doc(hidden)]
    pub fn schema_of(&self, names: &[&str]) -> Result<SchemaRef> {
        let whole = self.schema();
        Ok(Arc::new(whole.project(&names.iter().map(|name| whole.index_of(name)).collect::<Result<Vec<_>, _>>()?)?))
    }
}

/// `rows` in the Arrow schema of their table.
pub fn to_batch<R: Row>(rows: &[R]) -> Result<RecordBatch> {
    Ok(serde_arrow::to_record_batch(Table::named(R::TABLE)?.schema().fields(), &rows)?)
}
