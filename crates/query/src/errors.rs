//! Turns the engine's errors into ones that point at the line, and say what was meant.

use std::fmt;

use datafusion::common::SchemaError;
use datafusion::error::DataFusionError;
use rollbook_core::{BadInput, Damaged, did_you_mean};
use rollbook_store::Table;

use crate::script::Script;
use crate::views::VIEWS;

const MAX_QUOTED_LINE: usize = 160;

/// A mistake in a query.
#[derive(Debug)]
pub(crate) struct Mistake {
    pub cause: String,
    /// Its line and column, from 1.
    pub at: Option<[u64; 2]>,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Mistake {}

/// Lets an error pass through the engine, in such a way that damage can still be told from an outage.
pub(crate) fn boxed(error: anyhow::Error) -> Box<dyn std::error::Error + Send + Sync> {
    error.downcast::<Damaged>().map_or_else(Into::into, Into::into)
}

/// Tells a mistake in `script` from a failure of the store or the machine.
pub(crate) fn explain(error: anyhow::Error, script: &Script) -> anyhow::Error {
    if let Some(damage) = error.chain().find_map(|cause| cause.downcast_ref::<Damaged>()) {
        return anyhow::Error::from(damage.clone()).context(script.place.clone());
    }
    let of_engine = error.downcast_ref().and_then(|error| mistake(error, &script.text));
    let Some(Mistake { cause, at }) = of_engine.as_ref().or(error.downcast_ref()) else {
        return error.context(script.place.clone());
    };
    let cause = format!("{cause}{}", parameter_hint(cause, script));
    let Some([line, column]) = at.map(|at| at.map(|number| number.max(1) as usize)) else {
        return BadInput(format!("{}: {cause}", script.place)).into();
    };
    let text = script.text.lines().nth(line - 1).filter(|text| text.len() <= MAX_QUOTED_LINE);
    let quote = text.map(|text| format!("\n  {}\n  {:>column$}", text.replace('\t', " "), "^")).unwrap_or_default();
    BadInput(format!("{}, line {line}, column {column}: {cause}{quote}", script.place)).into()
}

fn mistake(error: &DataFusionError, sql: &str) -> Option<Mistake> {
    use DataFusionError::{External, IoError, ObjectStore, ParquetError, ResourcesExhausted};
    let span = error.diagnostic().and_then(|diagnostic| diagnostic.span);
    let root = error.find_root();
    let mut at = span.map(|span| [span.start.line, span.start.column]);
    let mut cause = root.to_string();
    if let External(_) | IoError(_) | ObjectStore(_) | ParquetError(_) | ResourcesExhausted(_) = root {
        return None;
    } else if let DataFusionError::SchemaError(error, _) = root
        && let SchemaError::FieldNotFound { field, valid_fields } = error.as_ref()
    {
        at = at.or_else(|| find_word(sql, &field.name));
        cause = format!("there is no column `{}`{}", field.flat_name(), column_hint(&field.name, valid_fields));
    } else if let Some(name) =
        cause.split_once("table 'datafusion.public.").and_then(|(_, rest)| rest.split('\'').next())
    {
        let tables = Table::all().ok()?;
        let hint = did_you_mean(name, tables.iter().map(|table| table.name).chain(VIEWS.map(|view| view.name)));
        cause = format!("there is no table `{name}`{hint}");
    } else if let DataFusionError::SQL(error, _) = root {
        let text = error.to_string().replace("sql parser error: ", "");
        let (words, place) = text.rsplit_once(" at Line: ").unwrap_or((&text, ""));
        let stated =
            place.split_once(", Column: ").and_then(|(line, column)| Some([line.parse().ok()?, column.parse().ok()?]));
        let last = sql.trim_end().lines().enumerate().last();
        let end = last
            .filter(|_| words.ends_with("EOF"))
            .map(|(line, text)| [line as u64 + 1, text.chars().count() as u64 + 1]);
        at = stated.or(end).or(at);
        cause = words.to_owned();
    } else if let DataFusionError::Execution(message) = root {
        cause.clone_from(message);
    } else if cause.contains("DDL not supported")
        || cause.contains("DML not supported")
        || cause.contains("Statement not supported")
    {
        cause = "a query can only read the store".to_owned();
    }
    Some(Mistake { cause, at })
}

/// A parameter of the wrong type shows only as a failed cast.
fn parameter_hint(cause: &str, script: &Script) -> String {
    if script.params.is_empty() || !["Cast error", "coerce"].iter().any(|word| cause.contains(word)) {
        return String::new();
    }
    let values = Vec::from_iter(script.params.iter().map(|(name, value)| format!("{name} = {value}"))).join(", ");
    format!(
        "\nThe parameters are {values}. Write digits as text with --param 'id=\"7\"', and a list with --param 'tools=[\"a\"]'."
    )
}

fn column_hint(name: &str, in_scope: &[datafusion::common::Column]) -> String {
    if let Some(elsewhere) = in_scope.iter().find(|column| column.name == name) {
        return format!("; did you mean `{}`?", elsewhere.flat_name());
    }
    let owners = Table::all().unwrap_or_default().iter().filter(|table| table.columns.contains_key(name));
    let owners: Vec<_> = owners.map(|table| format!("`{}`", table.name)).collect();
    match did_you_mean(name, in_scope.iter().map(|column| column.name.as_str())) {
        _ if !owners.is_empty() => format!(" here; it is in {}", owners.join(", ")),
        none if none.is_empty() => "; `describe TABLE` lists a table's columns".to_owned(),
        nearest => nearest,
    }
}

/// Where `word` first stands outside a comment.
fn find_word(sql: &str, word: &str) -> Option<[u64; 2]> {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    (1..).zip(sql.to_lowercase().lines()).find_map(|(line, text)| {
        let mut places = text.split("--").next()?.match_indices(word).map(|(start, _)| start);
        let start = places.find(|&start| {
            !text[..start].ends_with(is_in_word) && !text[start + word.len()..].starts_with(is_in_word)
        })?;
        Some([line, text[..start].chars().count() as u64 + 1])
    })
}
