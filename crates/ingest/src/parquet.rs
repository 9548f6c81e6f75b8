//! Parquet files as records.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use polars::prelude::{ArrowDataType, JsonFormat, JsonWriter, ParquetReader, SerReader, SerWriter};
use rollbook_core::{Record, refuse};
use serde_json::Value;

use crate::records::{MAX_FILE_BYTES, Numbered, same_name};

const MAX_ROWS: usize = 10_000_000;
/// Few, since a dictionary can give each row a long text at no cost in the file.
const ROWS_AT_ONCE: usize = 256;

fn check_size(rows: usize, bytes: usize) -> Result<()> {
    if rows > MAX_ROWS || bytes as u64 > MAX_FILE_BYTES {
        refuse!("unpacked, it is over the limit of {MAX_ROWS} rows and {} GiB", MAX_FILE_BYTES >> 30);
    }
    Ok(())
}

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
    let groups = &reader.get_metadata()?.row_groups;
    let unpacked = groups.iter().map(|group| group.total_byte_size()).fold(0, usize::saturating_add);
    check_size(reader.num_rows()?, unpacked)?;
    let frame = reader.with_columns(Some(columns)).finish()?;
    let as_json = |start: usize| {
        let mut json = Vec::new();
        JsonWriter::new(&mut json)
            .with_json_format(JsonFormat::Json)
            .finish(&mut frame.slice(start as i64, ROWS_AT_ONCE))?;
        anyhow::Ok(json)
    };
    // Measured before any is kept.
    let starts = (0..frame.height()).step_by(ROWS_AT_ONCE);
    let mut bytes = 0;
    let mut records = Vec::<Record>::new();
    for start in starts.clone() {
        bytes += as_json(start)?.len();
        check_size(0, bytes)?;
    }
    for start in starts {
        records.append(&mut serde_json::from_slice(&as_json(start)?)?);
    }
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
