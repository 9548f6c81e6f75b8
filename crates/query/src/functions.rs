//! Registers rollbook's SQL functions. `docs/sql.md` describes them.
//!
//! A change to what one gives needs a new revision in `version.rs`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, ListArray, ListBuilder, StringArray, StringBuilder,
    StructArray,
};
use arrow::datatypes::DataType::{self, Boolean, Float64, UInt32, Utf8};
use arrow::datatypes::{Field, Fields, Float64Type, UInt32Type};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Signature, SimpleScalarUDF, TypeSignature, Volatility};
use rollbook_core::{Rng, tagged};
use rollbook_store::Store;

use crate::answer::{called_in_order, field_matches, last_json};
use crate::exact_match::ExactMatch;
use crate::numbers::{after_hashes, boxed, numeric_match};
use crate::rates::{pass_at_k, pass_power_k, wilson};
use crate::result_rows::{Found, rows_match};
use crate::returns::returns_to_go;
use crate::statistics::{Point, estimate, shift};
use crate::vocabularies::Vocabularies;

pub(crate) const DECODE_TOKENS: &str = "decode_tokens";
/// Bounds the work that one row can ask for.
const MAX_TURNS: f64 = 1e6;

pub(crate) fn all(store: &Store) -> Vec<ScalarUDF> {
    let list = |item| DataType::new_list(item, true);
    let vocabularies = Vocabularies::new(store);
    let field_match = function("field_match", &[&[Utf8, Utf8]], Float64, |columns| {
        Ok(field_matches(text_pairs(columns)).collect::<Float64Array>())
    });
    vec![
        function("tagged", &[&[Utf8, Utf8]], Utf8, |columns| {
            Ok(text_pairs(columns).map(|(text, tag)| tagged(text?, tag?)).collect::<StringArray>())
        }),
        function("last_json", &[&[Utf8]], Utf8, |columns| {
            Ok(texts(&columns[0]).map(|text| last_json(text?)).collect::<StringArray>())
        }),
        field_match.clone(),
        ExactMatch(field_match).into(),
        function("numeric_match", &[&[Utf8, Utf8], &[Utf8, Utf8, Float64]], Boolean, |columns| {
            let matches = text_pairs(columns).enumerate().map(|(row, (answer, expected))| {
                let tolerance = columns.get(2).map_or(Some(None), |column| number(column, row).map(Some))?;
                numeric_match(answer, expected?, tolerance)
            });
            Ok(matches.collect::<BooleanArray>())
        }),
        function("boxed", &[&[Utf8]], Utf8, |columns| {
            Ok(texts(&columns[0]).map(|text| boxed(text?)).collect::<StringArray>())
        }),
        function("after_hashes", &[&[Utf8]], Utf8, |columns| {
            Ok(texts(&columns[0]).map(|text| after_hashes(text?)).collect::<StringArray>())
        }),
        function("rows_match", &[&[Utf8, Utf8]], Boolean, |columns| {
            let read = |json: Option<&str>| serde_json::from_str::<Found>(json?).ok();
            let matches = text_pairs(columns).map(|(result, expected)| {
                let gold = read(expected)?;
                Some(read(result).is_some_and(|given| rows_match(&given, &gold)))
            });
            Ok(matches.collect::<BooleanArray>())
        }),
        function("json_schema_valid", &[&[Utf8, Utf8]], Boolean, json_schema_valid),
        function("called_in_order", &[&[list(Utf8), list(Utf8)]], Boolean, |columns| {
            let rows = columns[0].as_list::<i32>().iter().zip(columns[1].as_list::<i32>().iter());
            let checks = rows.map(|(calls, required)| {
                let required = required?;
                Some(called_in_order(
                    calls.iter().flat_map(texts).flatten(),
                    &texts(&required).flatten().collect::<Vec<_>>(),
                ))
            });
            Ok(checks.collect::<BooleanArray>())
        }),
        function(DECODE_TOKENS, &[&[list(UInt32), Utf8]], Utf8, move |columns| decode_tokens(columns, &vocabularies)),
        function("returns_to_go", &[&[list(Float64), Float64, Float64, Float64]], list(Float64), |columns| {
            let rows = columns[0].as_list::<i32>().iter().enumerate().map(|(row, parts)| {
                let parts = Vec::from_iter(
                    parts.iter().flat_map(|parts| parts.as_primitive::<Float64Type>()).map(Option::unwrap_or_default),
                );
                let turns = number(&columns[2], row).filter(|turns| (0.0..=MAX_TURNS).contains(turns))?;
                let returns =
                    returns_to_go(&parts, number(&columns[1], row)?, turns as usize, number(&columns[3], row)?);
                Some(returns.into_iter().map(Some))
            });
            Ok(ListArray::from_iter_primitive::<Float64Type, _, _>(rows))
        }),
        function("seeded_random", &[&[Utf8]], Float64, |columns| {
            Ok(texts(&columns[0]).map(|name| Some(Rng::named(name?).uniform())).collect::<Float64Array>())
        }),
        function("seeded_shuffle", &[&[list(Utf8), Utf8]], list(Utf8), |columns| {
            let mut lists = ListBuilder::new(StringBuilder::new());
            for (items, name) in columns[0].as_list::<i32>().iter().zip(texts(&columns[1])) {
                let mut shuffled = items.as_ref().zip(name).map(|(items, name)| (Vec::from_iter(texts(items)), name));
                shuffled.iter_mut().for_each(|(items, name)| Rng::named(name).shuffle(items));
                lists.append_option(shuffled.map(|(items, _)| items));
            }
            Ok(lists.finish())
        }),
        function("require", &[&[Boolean, Utf8]], Boolean, |columns| {
            match columns[0].as_boolean().iter().zip(texts(&columns[1])).find(|(holds, _)| *holds != Some(true)) {
                Some((_, message)) => Err(exec_datafusion_err!("{}", message.unwrap_or("a requirement does not hold"))),
                None => Ok(columns[0].as_boolean().clone()),
            }
        }),
        of_points("estimate", &[list(Float64), list(Utf8)], ["mean", "low", "high"], |points, _| estimate(&points)),
        of_points(
            "shift",
            &[list(Float64), list(Utf8), list(Float64), Float64],
            ["step", "before", "after", "z"],
            shift,
        ),
        of_numbers("pass_at_k", |[n, c, k]| pass_at_k(n, c, k)),
        of_numbers("pass_power_k", |[n, c, k]| pass_power_k(n, c, k)),
        of_numbers("wilson_low", |[successes, trials]| Some(wilson(successes, trials)?[0])),
        of_numbers("wilson_high", |[successes, trials]| Some(wilson(successes, trials)?[1])),
    ]
}

fn json_schema_valid(columns: &[ArrayRef]) -> Result<BooleanArray> {
    let mut validators = HashMap::new();
    let checks = text_pairs(columns).map(|(json, schema)| {
        let Some(schema) = schema else { return Ok(None) };
        let validator = match validators.entry(schema) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let parsed = serde_json::from_str(schema).map_err(|cause| cause.to_string());
                let built =
                    parsed.and_then(|schema| jsonschema::validator_for(&schema).map_err(|cause| cause.to_string()));
                new.insert(
                    built.map_err(|cause| exec_datafusion_err!("json_schema_valid was given a bad schema: {cause}"))?,
                )
            }
        };
        Ok(Some(json.and_then(|json| serde_json::from_str(json).ok()).is_some_and(|json| validator.is_valid(&json))))
    });
    checks.collect()
}

fn decode_tokens(columns: &[ArrayRef], vocabularies: &Vocabularies) -> Result<StringArray> {
    let rows = columns[0].as_list::<i32>().iter().zip(texts(&columns[1])).map(|(ids, run)| {
        let Some((ids, run)) = ids.zip(run) else { return Ok(None) };
        let vocabulary = vocabularies.of(run).map_err(|cause| exec_datafusion_err!("{cause:#}"))?;
        let ids: Vec<u32> = ids.as_primitive::<UInt32Type>().iter().flatten().collect();
        vocabulary.decode(&ids).map(Some).map_err(|cause| exec_datafusion_err!("{cause}"))
    });
    rows.collect()
}

fn texts(column: &ArrayRef) -> impl Iterator<Item = Option<&str>> {
    column.as_string::<i32>().iter()
}

fn text_pairs(columns: &[ArrayRef]) -> impl Iterator<Item = (Option<&str>, Option<&str>)> {
    texts(&columns[0]).zip(texts(&columns[1]))
}

fn number(column: &ArrayRef, row: usize) -> Option<f64> {
    column.is_valid(row).then(|| column.as_primitive::<Float64Type>().value(row))
}

/// A function of lists of values, tasks and perhaps steps, and then perhaps a number. Null values are left out.
fn of_points<const N: usize>(
    name: &str,
    arguments: &[DataType],
    names: [&str; N],
    compute: fn(Vec<Point<'_>>, f64) -> Option<[f64; N]>,
) -> ScalarUDF {
    let fields = Fields::from_iter(names.map(|name| Field::new(name, Float64, true)));
    function(name, &[arguments], DataType::Struct(fields.clone()), move |columns| {
        let results = Vec::from_iter((0..columns[0].len()).map(|row| {
            let list = |index: usize| {
                columns
                    .get(index)
                    .filter(|values| values.is_valid(row))
                    .map(|values| values.as_list::<i32>().value(row))
            };
            let values = list(0)?;
            let tasks = list(1)?;
            let steps = list(2);
            let step = |at| steps.as_ref().map_or(Some(0.0), |steps| number(steps, at));
            let count = steps.iter().map(|steps| steps.len()).fold(values.len(), usize::min);
            let points = texts(&tasks)
                .take(count)
                .enumerate()
                .filter_map(|(at, task)| Some((step(at)?, number(&values, at)?, task?)));
            compute(points.collect(), columns.get(3).and_then(|values| number(values, row)).unwrap_or(1.0))
        }));
        let field = |index: usize| {
            Arc::new(Float64Array::from_iter(results.iter().map(|result| Some(result.as_ref()?[index])))) as ArrayRef
        };
        Ok(StructArray::try_new(fields.clone(), (0..N).map(field).collect(), None)?)
    })
}

/// A function that is null where any argument is.
fn of_numbers<const N: usize>(name: &str, compute: fn([f64; N]) -> Option<f64>) -> ScalarUDF {
    function(name, &[&vec![Float64; N]], Float64, move |columns| {
        let results = (0..columns[0].len()).map(|row| {
            let arguments: [_; N] = std::array::from_fn(|index| number(&columns[index], row));
            arguments.iter().all(Option::is_some).then(|| compute(arguments.map(Option::unwrap_or_default)))?
        });
        Ok(results.collect::<Float64Array>())
    })
}

fn function<A: Array + 'static>(
    name: &str,
    signatures: &[&[DataType]],
    result: DataType,
    compute: impl Fn(&[ArrayRef]) -> Result<A> + Send + Sync + 'static,
) -> ScalarUDF {
    let invoke = move |values: &[ColumnarValue]| {
        Ok(ColumnarValue::Array(Arc::new(compute(&ColumnarValue::values_to_arrays(values)?)?)))
    };
    let signatures = signatures.iter().map(|arguments| TypeSignature::Exact(arguments.to_vec())).collect();
    SimpleScalarUDF::new_with_signature(
        name,
        Signature::one_of(signatures, Volatility::Immutable),
        result,
        Arc::new(invoke),
    )
    .into()
}
