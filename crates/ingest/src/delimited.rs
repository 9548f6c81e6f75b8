//! CSV as people save it: any common separator, a title above the header, empty rows.
//!
//! Every value stays text, so that `007` is not 7 and no date is guessed at. Libraries mend a stray quote in
//! silence, each in its own way, so rows are split here, where one can be refused with its line.

use std::borrow::Cow;

use anyhow::Result;
use rollbook_core::{Record, refuse};

use crate::records::{Numbered, no_column, same_name};

const SEPARATORS: [char; 4] = ['|', '\t', ';', ','];
const TOTALS: [&str; 4] = ["total", "totals", "subtotal", "grand total"];
const MAX_TITLE_LINES: usize = 20;

struct Header<'a> {
    /// Lines count from 0.
    line: usize,
    separator: char,
    names: Vec<&'a str>,
}

pub(crate) fn read(text: &str, required: &[&str]) -> Result<Numbered> {
    let text = if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") };
    let Header { line, separator, names } = header(&text, required)?;
    let mut rest = text.splitn(line + 2, '\n').nth(line + 1).unwrap_or("");
    let mut records = Vec::new();
    let mut number = line + 2;
    while !rest.is_empty() {
        let row = match next_row(rest, separator) {
            Ok(row) => row,
            Err(Flaw { cause, at }) => refuse!("line {}: {cause}", number + rest[..at].matches('\n').count()),
        };
        let mut cells = Vec::from_iter(row.values.iter().map(|value| value.trim()));
        if cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            refuse!(
                "line {number} has more values than the header has columns; put a value that holds `{separator}` in quotes"
            );
        }
        cells.resize(names.len(), "");
        // Rows that are plainly not data would otherwise become a task, or an order.
        if names.len() > 1 && row.values.len() == 1 && !cells[0].is_empty() {
            refuse!("line {number} has one value, where the header has {} columns", names.len());
        }
        if TOTALS.iter().any(|word| same_name(cells[0].trim_end_matches(':'), word)) && cells.contains(&"") {
            refuse!("line {number} looks like a row of totals; delete it, or fill in its empty cells");
        }
        // Files that were joined end to end repeat their header.
        if cells.iter().any(|cell| !cell.is_empty()) && cells != names {
            let fields = names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
            let fields =
                fields.map(|(name, cell)| (name.to_string(), Some(cell).filter(|cell| !cell.is_empty()).into()));
            records.push((number, fields.collect::<Record>()));
        }
        number += rest[..row.length].matches('\n').count();
        rest = &rest[row.length..];
    }
    Ok(records)
}

struct Row<'a> {
    values: Vec<Cow<'a, str>>,
    /// Its bytes, with the line break that ends it.
    length: usize,
}

struct Flaw {
    cause: &'static str,
    at: usize,
}

/// Splits the row that `text` starts with. A quote means something only at the start of a value.
fn next_row(text: &str, separator: char) -> Result<Row<'_>, Flaw> {
    let mut values = Vec::new();
    let mut at = 0;
    loop {
        let quoted = text[at..].starts_with('"').then(|| quoted_value(text, at)).transpose()?;
        let start = quoted.as_ref().map_or(at, |(_, end)| *end);
        let end = text[start..].find([separator, '\n']).map_or(text.len(), |length| start + length);
        values.push(match quoted {
            None => text[start..end].into(),
            Some((value, _)) if text[start..end].trim().is_empty() => value.into(),
            Some(_) => {
                let cause = "a quoted value goes on after its closing quote; write a quote inside it twice, as \"\", and with no backslash";
                return Err(Flaw { cause, at });
            }
        });
        at = text.len().min(end + 1);
        if !text[end..].starts_with(separator) {
            return Ok(Row { values, length: at });
        }
    }
}

/// Gives the value whose opening quote is at `start`, and the index after its closing one.
fn quoted_value(text: &str, start: usize) -> Result<(String, usize), Flaw> {
    let mut end = start;
    while text[end..].starts_with('"') {
        let cause = "a quote is not closed; write a quote inside a quoted value twice";
        end += 2 + text[end + 1..].find('"').ok_or(Flaw { cause, at: start })?;
    }
    Ok((text[start + 1..end - 1].replace("\"\"", "\""), end))
}

/// The first line that, under some separator, names every required column.
fn header<'a>(text: &'a str, required: &[&str]) -> Result<Header<'a>> {
    let candidates = text.lines().take(MAX_TITLE_LINES + 1).enumerate().flat_map(|(line, text)| {
        SEPARATORS.map(|separator| {
            let mut is_quoted = false;
            let splits = |c: char| {
                is_quoted ^= c == '"';
                c == separator && !is_quoted
            };
            let names = text.split(splits).map(|name| name.trim().trim_matches('"').trim()).collect();
            Header { line, separator, names }
        })
    });
    let count = |header: &Header<'_>, wanted: &str| header.names.iter().filter(|name| same_name(name, wanted)).count();
    let best = candidates.max_by_key(|header| {
        let found = required.iter().filter(|wanted| count(header, wanted) > 0).count();
        (found, std::cmp::Reverse(header.line), header.names.len())
    });
    let Some(header) = best else { refuse!("it is empty") };
    for wanted in required {
        match count(&header, wanted) {
            0 => refuse!("line {}: {}", header.line + 1, no_column(wanted, header.names)),
            1 => {}
            _ => refuse!("line {} names the column `{wanted}` more than once", header.line + 1),
        }
    }
    Ok(header)
}
