//! Sends a query's tables to the scheduler: a list of files, or the rows themselves.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, exec_datafusion_err, not_impl_err};
use datafusion::datasource::MemTable;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{Extension, LogicalPlan};
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use rollbook_query::engine::Files;

const FILES: u8 = b'f';
const ROWS: u8 = b'r';

#[derive(Debug)]
pub(crate) struct Codec;

impl LogicalExtensionCodec for Codec {
    fn try_decode(&self, _: &[u8], _: &[LogicalPlan], _: &TaskContext) -> Result<Extension> {
        not_impl_err!("a query of rollbook's has no extensions")
    }

    fn try_encode(&self, _: &Extension, _: &mut Vec<u8>) -> Result<()> {
        not_impl_err!("a query of rollbook's has no extensions")
    }

    fn try_decode_table_provider(
        &self,
        bytes: &[u8],
        name: &TableReference,
        schema: SchemaRef,
        _: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        match bytes {
            [FILES, json @ ..] => Ok(Arc::new(Files {
                schema,
                files: serde_json::from_slice(json).map_err(|cause| exec_datafusion_err!("{name}: {cause}"))?,
            })),
            [ROWS, rows @ ..] => Ok(Arc::new(MemTable::try_new(
                schema,
                vec![StreamReader::try_new(rows, None)?.collect::<Result<_, _>>()?],
            )?)),
            _ => not_impl_err!("the table {name} comes from another release of rollbook"),
        }
    }

    fn try_encode_table_provider(
        &self,
        name: &TableReference,
        table: Arc<dyn TableProvider>,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        if let Some(Files { files, .. }) = table.downcast_ref() {
            bytes.push(FILES);
            return serde_json::to_writer(bytes, files).map_err(|cause| exec_datafusion_err!("{name}: {cause}"));
        }
        let Some(MemTable { batches, .. }) = table.downcast_ref() else {
            return not_impl_err!("{name} cannot be sent to a cluster");
        };
        bytes.push(ROWS);
        let mut writer = StreamWriter::try_new(bytes, &table.schema())?;
        for partition in batches {
            let partition = partition.try_read().map_err(|cause| exec_datafusion_err!("{name}: {cause}"))?;
            partition.iter().try_for_each(|batch| writer.write(batch))?;
        }
        Ok(writer.finish()?)
    }
}
