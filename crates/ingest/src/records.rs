//! Reads a CSV, JSONL, JSON or Parquet file as records.
//!
//! Polars reads Parquet. JSON is parsed record by record instead, because a data frame
//! gives every row one type: it would add null fields to one task's expected answer for those that
//! another has, and turn a number into text because a later row has text there.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, Record, did_you_mean, read_text, refuse};
use serde_json::Value;

use crate::json::exact;
use crate::{columns, delimited, parquet};

/// These files are held in memory.
pub(crate) const MAX_FILE_BYTES: u64 = 2 << 30;

/// The records of a file, each with its place (such as `tasks.csv, line 7`) for error messages.
///
/// The file must have the `required` columns. They are found in any letter
/// case, and with spaces or hyphens for underscores, and are given under the names asked for.
pub fn read_records(path: &Path, required: &[&str]) -> Result<Vec<(String, Record)>> {
    let name = path.display();
    let (unit, records) = read(path, required).blame(&name)?;
    with_columns(&name.to_string(), unit, records, required)
}

/// As [`read_records`], for records that have been read from `name`, and whose numbers count `unit`s.
pub(crate) fn with_columns(
    name: &str,
    unit: &str,
    mut records: Numbered,
    required: &[&str],
) -> Result<Vec<(String, Record)>> {
    if records.is_empty() {
        refuse!("{name}: it has no rows");
    }
    for (_, record) in &mut records {
        required.iter().for_each(|wanted| rename(record, wanted));
    }
    if let Some(missing) =
        required.iter().find(|&&column| records.iter().all(|(_, record)| columns::get(record, column).is_none()))
    {
        let present = columns::names(&records[0].1);
        let of_verl = present.iter().find(|name| *missing == "expected" && name.ends_with(".ground_truth"));
        let hint =
            of_verl.map(|name| format!("; for a file of verl's, set tasks.expected = \"{name}\"")).unwrap_or_default();
        let cause = no_column(missing, present.iter().map(String::as_str).collect());
        let cause = if hint.is_empty() { &cause } else { cause.split("; did you mean").next().unwrap_or_default() };
        refuse!("{name}: {cause}{hint}");
    }
    Ok(records.into_iter().map(|(number, record)| (format!("{name}, {unit} {number}"), record)).collect())
}

/// Records numbered from 1.
pub(crate) type Numbered = Vec<(usize, Record)>;

pub(crate) fn no_column(missing: &str, present: Vec<&str>) -> String {
    let shown: String = present.join(", ").chars().take(200).collect();
    format!("there is no column `{missing}` among: {shown}{}", did_you_mean(missing, present))
}

pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fn plain(name: &str) -> impl Iterator<Item = char> {
        name.trim().chars().flat_map(char::to_lowercase).map(|c| if matches!(c, ' ' | '-') { '_' } else { c })
    }
    plain(a).eq(plain(b))
}

/// The record's own spelling of the column `name`.
pub(crate) fn spelling<'a>(record: &'a Record, name: &str) -> Option<&'a str> {
    record.keys().find(|key| same_name(key, name)).map(String::as_str)
}

fn rename(record: &mut Record, wanted: &str) {
    if !record.contains_key(wanted) {
        let spelled = spelling(record, wanted).map(str::to_owned);
        if let Some(value) = spelled.and_then(|key| record.shift_remove(&key)) {
            record.insert(wanted.to_owned(), value);
        }
    }
}

/// Also gives what the numbers count.
fn read(path: &Path, required: &[&str]) -> Result<(&'static str, Numbered)> {
    if std::fs::metadata(path)?.len() > MAX_FILE_BYTES {
        refuse!("it is larger than the limit of {} GiB", MAX_FILE_BYTES >> 30);
    }
    let text = || read_text(path);
    match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
        "csv" | "tsv" => Ok(("line", delimited::read(&text()?, required)?)),
        "json" | "jsonl" | "ndjson" => json(&exact(&text()?)),
        "parquet" => Ok(("row", parquet::read(path, required)?.rows)),
        _ => refuse!("its name must end in .csv, .tsv, .jsonl, .json or .parquet"),
    }
}

/// One list of objects, or objects one after another.
fn json(text: &str) -> Result<(&'static str, Numbered)> {
    if text.trim_start().starts_with('[') {
        return Ok(("item", (1..).zip(serde_json::from_str::<Vec<Record>>(text)?).collect()));
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let mut records = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match values.next().transpose().blame(format!("the record on line {line}"))? {
            Some(Value::Object(record)) => records.push((line, record)),
            Some(_) => refuse!("line {line} is not a JSON object"),
            None => return Ok(("line", records)),
        }
    }
}
