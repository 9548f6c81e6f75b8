//! Parquet cells of Arrow's JSON type, which `datasets` writes wherever rows differ in shape, as messages with and without calls do.
//!
//! Polars refuses that type. So the file is read by its Parquet types alone, which gives those cells as bytes.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use polars::prelude::{ArrowDataType, DataType, Field, ParquetReader, SerReader};
use serde_json::Value;

use crate::json;

pub(crate) fn is_within(kind: &ArrowDataType) -> bool {
    match kind {
        ArrowDataType::Extension(extension) => extension.name == "arrow.json",
        ArrowDataType::List(item) | ArrowDataType::LargeList(item) => is_within(item.dtype()),
        ArrowDataType::Struct(fields) => fields.iter().any(|field| is_within(field.dtype())),
        _ => false,
    }
}

/// Gives a reader of the same file that does not know its Arrow schema.
pub(crate) fn plain_reader(mut reader: ParquetReader<File>, file: File) -> Result<ParquetReader<File>> {
    let metadata = reader.get_metadata()?.clone();
    drop(reader);
    let mut metadata = Arc::into_inner(metadata).context("the file's metadata is still in use")?;
    metadata.key_value_metadata = None;
    let mut reader = ParquetReader::new(file);
    reader.set_metadata(Arc::new(metadata));
    Ok(reader)
}

pub(crate) fn as_text(kind: &DataType) -> DataType {
    match kind {
        DataType::Binary => DataType::String,
        DataType::List(item) => DataType::List(as_text(item).into()),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| Field::new(field.name.clone(), as_text(&field.dtype))).collect())
        }
        other => other.clone(),
    }
}

/// Parses the text that stands wherever `kind` has JSON.
pub(crate) fn decode(cell: &mut Value, kind: &ArrowDataType) {
    match (kind, &mut *cell) {
        (ArrowDataType::Extension(_), Value::String(text)) => {
            if let Ok(parsed) = serde_json::from_str(&json::exact(text)) {
                *cell = parsed;
            }
        }
        (ArrowDataType::List(item) | ArrowDataType::LargeList(item), Value::Array(items)) => {
            items.iter_mut().for_each(|inner| decode(inner, item.dtype()));
        }
        (ArrowDataType::Struct(fields), Value::Object(values)) => {
            for field in fields {
                values.get_mut(field.name.as_str()).into_iter().for_each(|inner| decode(inner, field.dtype()));
            }
        }
        _ => {}
    }
}
