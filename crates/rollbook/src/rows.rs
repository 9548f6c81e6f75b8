//! The rows of a query, in one of four formats.

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches_with_schema;
use parquet::arrow::ArrowWriter;
use rollbook_core::{one_line, refuse};
use rollbook_query::Rows;

use crate::args::Format;
use crate::text::{printable, spreadsheet_cell};

/// All in memory, so that an error prints no half result and a closed pipe is seen as one.
pub(crate) fn encode(rows: Rows, format: Format) -> Result<Vec<u8>> {
    let Rows { schema, batches } = &rows;
    let mut bytes = Vec::new();
    match format {
        Format::Table => {
            let batches = batches.iter().map(|batch| as_text(batch, printable)).collect::<Result<Vec<_>>>()?;
            let header = as_text(&RecordBatch::new_empty(schema.clone()), one_line)?.schema();
            writeln!(bytes, "{}", pretty_format_batches_with_schema(header, &batches)?)?;
        }
        Format::Csv => {
            let mut writer = arrow::csv::Writer::new(&mut bytes);
            for batch in [RecordBatch::new_empty(schema.clone())].iter().chain(batches) {
                writer.write(&as_text(batch, spreadsheet_cell)?)?;
            }
        }
        Format::Json => bytes = [rows.to_json()?, vec![b'\n']].concat(),
        Format::Parquet => {
            // The writer would panic.
            if let Some(field) =
                schema.flattened_fields().iter().find(|field| matches!(field.data_type(), DataType::Union(..)))
            {
                refuse!("Parquet cannot hold the values of mixed type in `{}`; use ->> in place of ->", field.name());
            }
            let mut writer = ArrowWriter::try_new(&mut bytes, schema.clone(), None)?;
            batches.iter().try_for_each(|batch| writer.write(batch))?;
            writer.close()?;
        }
    }
    Ok(bytes)
}

/// Turns every value and column name into text, passing all but numbers through `guard`.
fn as_text(batch: &RecordBatch, guard: fn(&str) -> String) -> Result<RecordBatch> {
    let mut fields = Vec::new();
    let mut columns = Vec::<ArrayRef>::new();
    for (field, column) in batch.schema().fields().iter().zip(batch.columns()) {
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::default())?;
        let cells = (0..column.len()).map(|row| formatter.value(row).to_string());
        let cells = StringArray::from_iter_values(
            cells.map(|cell| if field.data_type().is_numeric() { cell } else { guard(&cell) }),
        );
        fields.push(Field::new(guard(field.name()), DataType::Utf8, false));
        columns.push(Arc::new(cells));
    }
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}
