//! Gives a result columns that every output format can hold.

use anyhow::Result;
use datafusion::common::Column;
use datafusion::prelude::{DataFrame, Expr};
use datafusion_functions_json::JSON_UNION_DATA_TYPE;
use datafusion_functions_json::udfs::json_union_to_text_udf;

/// What `->` gives becomes JSON text, and columns that share a name are named with their tables.
pub(crate) fn plain_columns(frame: DataFrame) -> Result<DataFrame> {
    let schema = frame.schema();
    let mut is_changed = false;
    let columns = schema.iter().map(|(table, field)| {
        let column = Column::from((table, field));
        let is_json = *field.data_type() == *JSON_UNION_DATA_TYPE;
        let is_repeated = schema.fields().iter().filter(|other| other.name() == field.name()).count() > 1;
        let name = if is_repeated { column.flat_name() } else { field.name().clone() };
        let value = Expr::Column(column);
        is_changed |= is_json || is_repeated;
        if is_json { json_union_to_text_udf().call(vec![value]) } else { value }.alias(name)
    });
    let columns: Vec<_> = columns.collect();
    Ok(if is_changed { frame.select(columns)? } else { frame })
}
