//! Registers rollbook's SQL functions. `docs/sql.md` describes them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, StringArray};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

use crate::answer::{field_match, tagged};
use crate::rates::{pass_at_k, pass_power_k, wilson};

/// Part of every script's version. Raise it whenever a function's result changes for any input.
pub(crate) const VERSION: u32 = 1;

pub(crate) fn all() -> Vec<ScalarUDF> {
    vec![
        of_texts("tagged", DataType::Utf8, |rows| {
            Arc::new(rows.map(|(text, tag)| tagged(text?, tag?)).collect::<StringArray>())
        }),
        of_texts("field_match", DataType::Float64, |rows| {
            Arc::new(rows.map(|(answer, expected)| field_match(answer, expected?)).collect::<Float64Array>())
        }),
        of_texts("exact_match", DataType::Boolean, |rows| {
            Arc::new(
                rows.map(|(answer, expected)| Some(field_match(answer, expected?)? == 1.0)).collect::<BooleanArray>(),
            )
        }),
        of_numbers("pass_at_k", |[n, c, k]| pass_at_k(n, c, k)),
        of_numbers("pass_power_k", |[n, c, k]| pass_power_k(n, c, k)),
        of_numbers("wilson_low", |[successes, trials]| Some(wilson(successes, trials)?[0])),
        of_numbers("wilson_high", |[successes, trials]| Some(wilson(successes, trials)?[1])),
    ]
}

type TextPairs<'a, 'b> = &'b mut dyn Iterator<Item = (Option<&'a str>, Option<&'a str>)>;

fn of_texts(name: &str, result: DataType, compute: fn(TextPairs<'_, '_>) -> ArrayRef) -> ScalarUDF {
    of_arrays(name, vec![DataType::Utf8; 2], result, move |columns| {
        compute(&mut columns[0].as_string::<i32>().iter().zip(columns[1].as_string::<i32>()))
    })
}

/// A function that is null where any argument is.
fn of_numbers<const N: usize>(name: &str, compute: fn([f64; N]) -> Option<f64>) -> ScalarUDF {
    of_arrays(name, vec![DataType::Float64; N], DataType::Float64, move |columns| {
        let results = (0..columns[0].len()).map(|row| {
            let arguments = std::array::from_fn(|index| columns[index].as_primitive::<Float64Type>().value(row));
            columns.iter().all(|column| column.is_valid(row)).then(|| compute(arguments))?
        });
        Arc::new(results.collect::<Float64Array>())
    })
}

fn of_arrays(
    name: &str,
    arguments: Vec<DataType>,
    result: DataType,
    compute: impl Fn(&[ArrayRef]) -> ArrayRef + Send + Sync + 'static,
) -> ScalarUDF {
    let invoke = move |values: &[ColumnarValue]| Ok(compute(&ColumnarValue::values_to_arrays(values)?).into());
    create_udf(name, arguments, result, Volatility::Immutable, Arc::new(invoke))
}
