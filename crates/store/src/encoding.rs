//! Rows as Parquet, and back.

use anyhow::Result;
use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

/// A few dozen steps, so that a query can pass over most of a compacted file.
const ROWS_PER_GROUP: usize = 1 << 16;
const ROWS_PER_BATCH: usize = 8192;

/// Rows stay in the order in which they were made, by step, group and rollout, which puts repeated text side by side.
pub(crate) fn writer(schema: SchemaRef) -> Result<ArrowWriter<Vec<u8>>> {
    // Episodes are most of a store and are written once. Scores are small, and are written again with each reward.
    let level = if schema.column_with_name("reward_version").is_some() { 1 } else { 7 };
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(level)?))
        .set_max_row_group_row_count(Some(ROWS_PER_GROUP))
        .set_statistics_enabled(EnabledStatistics::Chunk);
    for field in schema.fields() {
        let list = || ColumnPath::new([field.name(), "list", "item"].map(String::from).to_vec());
        let (path, encoding) = match field.data_type() {
            // Exponents repeat, and the lower bits do not.
            DataType::List(item) if *item.data_type() == DataType::Float32 => (list(), Encoding::BYTE_STREAM_SPLIT),
            // A dictionary would pack tokens into odd bits, and so hide a repeated context from the compressor.
            // Splitting them by byte would save a further 3% of a store, but many readers take that only for floats.
            DataType::List(item) if *item.data_type() == DataType::UInt32 => (list(), Encoding::PLAIN),
            _ if field.name() == "seconds" => (field.name().as_str().into(), Encoding::BYTE_STREAM_SPLIT),
            _ if field.name() == "rollout_id" => (field.name().as_str().into(), Encoding::DELTA_BYTE_ARRAY),
            _ => continue,
        };
        properties = properties.set_column_dictionary_enabled(path.clone(), false).set_column_encoding(path, encoding);
    }
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(Vec::new(), schema, options)?)
}

pub(crate) fn encode(rows: &RecordBatch) -> Result<Bytes> {
    let mut writer = writer(rows.schema())?;
    writer.write(rows)?;
    Ok(writer.into_inner()?.into())
}

/// The columns of `schema`. One that was added after the file was written is null.
pub(crate) fn decode(bytes: Bytes, schema: SchemaRef) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(bytes)?.with_batch_size(ROWS_PER_BATCH);
    let wanted = schema.fields().iter().filter_map(|field| reader.schema().index_of(field.name()).ok());
    let mask = ProjectionMask::roots(reader.parquet_schema(), wanted);
    Ok(reader.with_projection(mask).build()?.map(move |stored| {
        let stored = stored?;
        let columns = schema.fields().iter().map(|field| match stored.column_by_name(field.name()) {
            Some(column) => column.clone(),
            None => new_null_array(field.data_type(), stored.num_rows()),
        });
        let options = arrow::array::RecordBatchOptions::new().with_row_count(Some(stored.num_rows()));
        Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect(), &options)?)
    }))
}
