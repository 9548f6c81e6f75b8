//! Parquet files as records.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use polars::prelude::{ArrowDataType, JsonFormat, JsonWriter, ParquetReader, SerReader, SerWriter};
use rollbook_core::{Record, refuse};
use serde_json::Value;

use crate::records::{Numbered, same_name};

pub(crate) fn read(path: &Path, required: &[&str]) -> Result<Numbered> {
    let mut reader = ParquetReader::new(File::open(path)?);
    let mut columns = Vec::new();
    for field in reader.schema()?.iter_values() {
        if has_json_form(field.dtype()) {
            columns.push(field.name.to_string());
        } else if required.iter().any(|name| same_name(name, &field.name)) {
            refuse!("the column `{}` holds {:?}; save it as text", field.name, field.dtype());
        }
    }
    let mut json = Vec::new();
    let mut frame = reader.with_columns(Some(columns)).finish()?;
    JsonWriter::new(&mut json).with_json_format(JsonFormat::Json).finish(&mut frame)?;
    let mut records: Vec<Record> = serde_json::from_slice(&json)?;
    records.iter_mut().flat_map(Record::values_mut).for_each(drop_null_fields);
    Ok((1..).zip(records).collect())
}

/// Polars panics on some of the other types.
fn has_json_form(kind: &ArrowDataType) -> bool {
    use ArrowDataType::*;
    match kind {
        Null
        | Boolean
        | Utf8
        | LargeUtf8
        | Utf8View
        | Float32
        | Float64
        | Decimal(..)
        | Date32
        | Timestamp(_, None) => true,
        Int8 | Int16 | Int32 | Int64 | UInt8 | UInt16 | UInt32 | UInt64 => true,
        List(item) | LargeList(item) => has_json_form(item.dtype()),
        Struct(fields) => fields.iter().all(|field| has_json_form(field.dtype())),
        Dictionary(_, values, _) => has_json_form(values),
        _ => false,
    }
}

/// A struct column gives every row the fields of all rows, and no answer could match the surplus.
fn drop_null_fields(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_null_fields),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_null_fields);
        }
        _ => {}
    }
}
