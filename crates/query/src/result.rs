//! The columns of a stage's result, as the types that its contract asks for.

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use rollbook_core::refuse;

/// A query's whole result.
pub(crate) struct Columns(pub RecordBatch);

/// Booleans count, as 0 and 1.
fn is_numeric(kind: &DataType) -> bool {
    kind.is_numeric() || matches!(kind, DataType::Boolean | DataType::Null)
}

impl Columns {
    fn column(&self, name: &str) -> Result<&ArrayRef> {
        let names: Vec<_> = self.0.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
        match self.0.column_by_name(name) {
            Some(column) => Ok(column),
            None => refuse!("it must return a column named `{name}`, and returns only: {}", names.join(", ")),
        }
    }

    pub(crate) fn numbers(&self, name: &str) -> Result<Vec<Option<f64>>> {
        let column = self.column(name)?;
        if !is_numeric(column.data_type()) {
            refuse!("its column `{name}` must be a number, and is {}", column.data_type());
        }
        Ok(cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().iter().collect())
    }

    /// A column that may be absent.
    pub(crate) fn whole_numbers(&self, name: &str) -> Result<Vec<Option<usize>>> {
        if self.0.column_by_name(name).is_none() {
            return Ok(vec![None; self.0.num_rows()]);
        }
        let whole = |value: f64| match value >= 0.0 && value.fract() == 0.0 {
            true => Ok(value as usize),
            false => refuse!("its column `{name}` must count from 0, and holds {value}"),
        };
        self.numbers(name)?.into_iter().map(|value| value.map(whole).transpose()).collect()
    }

    pub(crate) fn text_column(&self, name: &str) -> Result<StringArray> {
        Ok(cast(self.column(name)?, &DataType::Utf8)?.as_string().clone())
    }

    pub(crate) fn texts(&self, name: &str) -> Result<Vec<Option<String>>> {
        Ok(self.text_column(name)?.iter().map(|text| text.map(str::to_owned)).collect())
    }

    pub(crate) fn numeric_columns(&self) -> Result<Vec<(String, Vec<Option<f64>>)>> {
        let fields = self.0.schema_ref().fields().iter().filter(|field| is_numeric(field.data_type()));
        fields.map(|field| Ok((field.name().clone(), self.numbers(field.name())?))).collect()
    }
}
