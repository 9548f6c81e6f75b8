//! `describe`, answered from the definitions of the tables, which say what things mean.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use rollbook_store::Table;

use crate::snapshot::Rows;
use crate::views::VIEWS;

/// `None` if `sql` is anything but `describe`, alone or with a table's name.
pub(crate) fn describe(sql: &str) -> Result<Option<Rows>> {
    let sql = sql.trim().trim_end_matches(';').to_lowercase();
    let tables = Table::all()?;
    match sql.split_whitespace().take(3).collect::<Vec<_>>()[..] {
        ["describe" | "desc"] => {
            let views = VIEWS.map(|view| [view.name, view.row].map(String::from));
            let rows = tables.iter().map(|table| [table.name.to_owned(), table.row.clone()]).chain(views);
            text_rows(["table_name", "row"], rows.collect()).map(Some)
        }
        ["describe" | "desc", name] => {
            let Some(table) = tables.iter().find(|table| table.name == name.replace("current_rewards", "rewards"))
            else {
                return Ok(None);
            };
            let rows = table.columns.iter().map(|(name, column)| {
                let kind = column.kind().to_string();
                [name.clone(), kind, if column.nullable { "yes" } else { "no" }.to_owned(), column.meaning.clone()]
            });
            text_rows(["column_name", "data_type", "is_nullable", "meaning"], rows.collect()).map(Some)
        }
        _ => Ok(None),
    }
}

fn text_rows<const N: usize>(names: [&str; N], rows: Vec<[String; N]>) -> Result<Rows> {
    let column = |index: usize| Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row[index]))) as ArrayRef;
    let batch = RecordBatch::try_from_iter(names.into_iter().enumerate().map(|(index, name)| (name, column(index))))?;
    Ok(Rows::of_batch(batch))
}
