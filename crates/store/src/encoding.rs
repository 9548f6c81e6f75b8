//! Rows as Parquet, and back.

use anyhow::Result;
use arrow::array::{Array, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

/// A few dozen steps, so that a query can pass over most of a compacted file.
const ROWS_PER_GROUP: usize = 1 << 16;
const ROWS_PER_BATCH: usize = 8192;
/// A value of up to this many bytes is not worth compressing.
const SHORT_VALUE: usize = 80;

/// Rows stay in the order in which they were made, by step, group and rollout, which puts repeated text side by side.
pub(crate) fn writer(schema: SchemaRef) -> Result<ArrowWriter<Vec<u8>>> {
    writer_for(schema, |_| false)
}

/// `is_trivial` is given each column's index.
fn writer_for(schema: SchemaRef, is_trivial: impl Fn(usize) -> bool) -> Result<ArrowWriter<Vec<u8>>> {
    // Episodes are most of a store and are written once. Scores are small, and are written again with each reward.
    let level = if schema.column_with_name("reward_version").is_some() { 1 } else { 7 };
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(level)?))
        .set_max_row_group_row_count(Some(ROWS_PER_GROUP))
        .set_statistics_enabled(EnabledStatistics::Chunk);
    for (index, field) in schema.fields().iter().enumerate() {
        // No query passes over rows by these, so their bounds are not worth finding.
        if ["components", "kind", "method_version", "content", "final_text"].contains(&field.name().as_str()) {
            properties =
                properties.set_column_statistics_enabled(field.name().as_str().into(), EnabledStatistics::None);
        }
        let list = || ColumnPath::new([field.name(), "list", "item"].map(String::from).to_vec());
        let (path, encoding) = match field.data_type() {
            // Exponents repeat, and the lower bits do not.
            DataType::List(item) if *item.data_type() == DataType::Float32 => (list(), Encoding::BYTE_STREAM_SPLIT),
            // A dictionary would pack tokens into odd bits, and so hide a repeated context from the compressor.
            // Splitting them by byte would save a further 3% of a store, but many readers take that only for floats.
            DataType::List(item) if *item.data_type() == DataType::UInt32 => (list(), Encoding::PLAIN),
            _ if field.name() == "seconds" => (field.name().as_str().into(), Encoding::BYTE_STREAM_SPLIT),
            _ if field.name() == "rollout_id" => (field.name().as_str().into(), Encoding::DELTA_BYTE_ARRAY),
            // Its dictionary leaves a few bytes, and zstd would take longer to start than they take to write or to read.
            _ if is_trivial(index) => {
                properties = properties.set_column_compression(field.name().as_str().into(), Compression::UNCOMPRESSED);
                properties = properties.set_column_compression(list(), Compression::UNCOMPRESSED);
                continue;
            }
            _ => continue,
        };
        properties = properties.set_column_dictionary_enabled(path.clone(), false).set_column_encoding(path, encoding);
    }
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(Vec::new(), schema, options)?)
}

/// Whether a column is all null, or repeats one short value.
fn is_trivial(column: &dyn Array) -> bool {
    if column.null_count() == column.len() {
        return true;
    }
    let is_short = column.slice(0, 1).to_data().get_slice_memory_size().is_ok_and(|bytes| bytes <= SHORT_VALUE);
    let others = column.len() - 1;
    !column.data_type().is_nested() && is_short && *column.slice(0, others) == *column.slice(1, others)
}

pub(crate) fn encode(rows: &RecordBatch) -> Result<Bytes> {
    let mut writer = writer_for(rows.schema(), |index| is_trivial(rows.column(index)))?;
    writer.write(rows)?;
    Ok(writer.into_inner()?.into())
}

/// A file whose footer has been read.
pub(crate) struct Opened {
    bytes: Bytes,
    footer: ArrowReaderMetadata,
}

impl Opened {
    pub(crate) fn new(bytes: Bytes) -> Result<Self> {
        Ok(Self { footer: ArrowReaderMetadata::load(&bytes, Default::default())?, bytes })
    }

    /// The columns of `schema`. One that was added after the file was written is null.
    pub(crate) fn decode(&self, schema: SchemaRef) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(self.bytes.clone(), self.footer.clone());
        let reader = reader.with_batch_size(ROWS_PER_BATCH);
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
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Float64Array, StringArray};

    use super::*;

    #[test]
    fn only_columns_with_nothing_to_compress_are_left_as_they_are() {
        let long = "and so on ".repeat(50);
        let texts = |values: [Option<&str>; 3]| Arc::new(StringArray::from(values.to_vec())) as ArrayRef;
        let columns = [
            ("alike", texts([Some("rl"); 3]), false),
            ("null", texts([None; 3]), false),
            ("number", Arc::new(Float64Array::from(vec![1.0; 3])), false),
            ("long", texts([Some(&long); 3]), true),
            ("inner", texts([Some("rl"), Some(&long), Some("rl")]), true),
            ("late", texts([None, None, Some(&long)]), true),
            ("seconds", Arc::new(Float64Array::from(vec![1.0; 3])), true),
        ];
        let rows = RecordBatch::try_from_iter(columns.iter().map(|(name, values, _)| (name, values.clone()))).unwrap();
        let file = Opened::new(encode(&rows).unwrap()).unwrap();
        for (chunk, (name, _, is_compressed)) in file.footer.metadata().row_group(0).columns().iter().zip(columns) {
            assert_eq!(chunk.compression() != Compression::UNCOMPRESSED, is_compressed, "{name}");
        }
        assert_eq!(file.decode(rows.schema()).unwrap().next().unwrap().unwrap(), rows);
        encode(&rows.slice(0, 0)).unwrap();
    }
}
