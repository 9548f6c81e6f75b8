//! Parquet files as records.

use std::fs::File;
use std::panic;
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use polars::prelude::{
    ArrowDataType, DataType, JsonFormat, JsonWriter, ParquetReader, SerReader, SerWriter, Series, TimeUnit,
};
use rollbook_core::{Record, refuse};
use serde_json::Value;

use crate::json_cells;
use crate::records::{MAX_FILE_BYTES, Numbered, same_name};

const MAX_ROWS: usize = 10_000_000;
/// Few, since a dictionary can give each row a long text at no cost in the file.
const ROWS_AT_ONCE: usize = 256;

/// Tasks use these if they have them.
const IMPLIED_COLUMNS: [&str; 3] = ["id", "task_id", "split"];
/// About 260,000 years either side of 1970.
const MAX_DAYS: f64 = 95e6;

fn check_size(rows: usize, bytes: usize) -> Result<()> {
    if rows > MAX_ROWS || bytes as u64 > MAX_FILE_BYTES {
        refuse!("unpacked, it is over the limit of {MAX_ROWS} rows and {} GiB", MAX_FILE_BYTES >> 30);
    }
    Ok(())
}

/// The rows of a file, and the columns that have no form in JSON.
pub(crate) struct Table {
    pub rows: Numbered,
    pub passed_over: Vec<String>,
}

/// Polars panics on many kinds of damage, in threads of its own. So for the time of a read, no panic is printed.
pub(crate) fn read(path: &Path, required: &[&str]) -> Result<Table> {
    static READING: Mutex<()> = Mutex::new(());
    let _alone = READING.lock();
    let usual = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(|| read_frame(path, required));
    panic::set_hook(usual);
    outcome.unwrap_or_else(|payload| {
        let cause = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        refuse!(
            "it is damaged, or uses a feature of Parquet that cannot be read: {}",
            cause.unwrap_or("no cause is known")
        )
    })
}

/// A column that cannot be read is passed over, unless something reads it.
fn read_frame(path: &Path, required: &[&str]) -> Result<Table> {
    let is_used = |column: &str| {
        required
            .iter()
            .chain(&IMPLIED_COLUMNS)
            .any(|name| same_name(name, column) || same_name(name.split('.').next().unwrap_or(name), column))
    };
    let mut reader = ParquetReader::new(File::open(path)?);
    let mut columns = Vec::new();
    let mut passed_over = Vec::new();
    let schema = reader.schema()?;
    let has_cells = |name: &str| schema.get(name).is_some_and(|field| json_cells::is_within(field.dtype()));
    for field in schema.iter_values() {
        if has_json_form(field.dtype()) {
            columns.push(field.name.to_string());
        } else if is_used(&field.name) {
            refuse!("the column `{}` holds {:?}; save it as text", field.name, field.dtype());
        } else {
            passed_over.push(field.name.to_string());
        }
    }
    if columns.iter().any(|name| has_cells(name)) {
        reader = json_cells::plain_reader(reader, File::open(path)?)?;
    }
    let groups = &reader.get_metadata()?.row_groups;
    let unpacked = groups.iter().map(|group| group.total_byte_size()).fold(0, usize::saturating_add);
    check_size(reader.num_rows()?, unpacked)?;
    let mut frame = reader.with_columns(Some(columns.clone())).finish()?;
    for name in columns.iter().filter(|name| has_cells(name)) {
        let column = frame.column(name)?;
        frame.with_column(column.cast(&json_cells::as_text(column.dtype()))?)?;
    }
    // Equal texts share their bytes so far, and the file's own figures count them once.
    let texts = frame.columns().iter().map(|column| text_bytes(column.as_materialized_series()));
    check_size(0, texts.sum::<Result<usize>>()?)?;
    for name in &columns {
        let column = frame.column(name)?.as_materialized_series();
        if is_in_calendar(column)? {
            continue;
        } else if is_used(name) {
            let row = (0..column.len())
                .position(|row| is_in_calendar(&column.slice(row as i64, 1)).is_ok_and(|is_in| !is_in));
            refuse!(
                "row {}: the column `{name}` holds a date too far off to be read; save it as text",
                row.unwrap_or(0) + 1
            );
        }
        frame.drop_in_place(name)?;
        passed_over.push(name.clone());
    }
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
    for field in schema.iter_values().filter(|field| has_cells(&field.name)) {
        let cells = records.iter_mut().filter_map(|record| record.get_mut(field.name.as_str()));
        cells.for_each(|cell| json_cells::decode(cell, field.dtype()));
    }
    Ok(Table { rows: (1..).zip(records).collect(), passed_over })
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
        Extension(_) => json_cells::is_within(kind),
        Dictionary(_, values, _) => has_json_form(values),
        _ => false,
    }
}

fn text_bytes(column: &Series) -> Result<usize> {
    match column.dtype() {
        DataType::String => Ok(column.str()?.iter().flatten().map(str::len).sum()),
        DataType::List(_) => text_bytes(&column.list()?.rechunk().get_inner()),
        DataType::Struct(_) => column.struct_()?.fields_as_series().iter().map(text_bytes).sum(),
        _ => Ok(0),
    }
}

/// Whether all its dates can be written. Databases save "infinity" as the largest number there is.
fn is_in_calendar(column: &Series) -> Result<bool> {
    let per_day = match column.dtype() {
        DataType::Date => 1.0,
        DataType::Datetime(TimeUnit::Milliseconds, _) => 864e5,
        DataType::Datetime(TimeUnit::Microseconds, _) => 864e8,
        // Spark's INT96 reaches further than nanoseconds do, and Polars gives the last one for any date beyond them.
        DataType::Datetime(TimeUnit::Nanoseconds, _) => {
            let times = column.to_physical_repr();
            return Ok(times.i64()?.iter().flatten().all(|time| time.unsigned_abs() < i64::MAX.unsigned_abs()));
        }
        DataType::List(_) => return is_in_calendar(&column.list()?.rechunk().get_inner()),
        DataType::Struct(_) => {
            return column
                .struct_()?
                .fields_as_series()
                .iter()
                .try_fold(true, |all, field| Ok(all && is_in_calendar(field)?));
        }
        _ => return Ok(true),
    };
    let times = column.to_physical_repr().cast(&DataType::Float64)?;
    Ok(times.f64()?.iter().flatten().all(|time| time.abs() / per_day <= MAX_DAYS))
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
