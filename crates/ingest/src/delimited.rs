//! CSV as people save it: any common separator, a title above the header, empty rows.
//!
//! Every value stays text, so that `007` is not 7 and no date is guessed at.

use std::io::Cursor;

use anyhow::Result;
use polars::prelude::{CsvReadOptions, SerReader};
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
    let body = text.splitn(line + 2, '\n').nth(line + 1).unwrap_or("");

    // Polars gets one column more than the header has, so that a row with too many values can be named.
    let columns: Vec<_> = (0..=names.len()).map(|index| index.to_string()).collect();
    let frame = CsvReadOptions::default()
        .with_infer_schema_length(Some(0))
        .map_parse_options(|options| options.with_separator(separator as u8).with_truncate_ragged_lines(true))
        .into_reader_with_file_handle(Cursor::new(format!("{}\n{body}", columns.join(&separator.to_string()))))
        .finish();
    let frame = match frame {
        Ok(frame) => frame,
        Err(cause) => refuse!("{}", unbalanced_quote(body, line + 2).unwrap_or_else(|| cause.to_string())),
    };
    let columns = frame.columns().iter().map(|column| column.str()).collect::<Result<Vec<_>, _>>()?;

    let lines: Vec<&str> = text.lines().collect();
    let mut records = Vec::new();
    let mut number = line + 2;
    for row in 0..frame.height() {
        let raw: Vec<&str> = columns.iter().map(|column| column.get(row).unwrap_or("")).collect();
        let cells: Vec<&str> = raw.iter().map(|cell| cell.trim()).collect();
        if !cells[names.len()].is_empty() {
            refuse!(
                "line {number} has more values than the header has columns; put a value that holds `{separator}` in quotes"
            );
        }
        // Rows that are plainly not data would otherwise become a task, or an order.
        if names.len() > 1
            && !cells[0].is_empty()
            && !raw[0].contains('\n')
            && lines.get(number - 1).is_some_and(|line| !line.contains(separator))
        {
            refuse!("line {number} has one value, where the header has {} columns", names.len());
        }
        if TOTALS.iter().any(|word| same_name(cells[0].trim_end_matches(':'), word))
            && cells[..names.len()].contains(&"")
        {
            refuse!("line {number} looks like a row of totals; delete it, or fill in its empty cells");
        }
        // Files that were joined end to end repeat their header.
        if cells.iter().any(|cell| !cell.is_empty()) && cells[..names.len()] != names {
            let fields = names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
            let fields =
                fields.map(|(name, cell)| (name.to_string(), Some(cell).filter(|cell| !cell.is_empty()).into()));
            records.push((number, fields.collect::<Record>()));
        }
        number += 1 + raw.iter().map(|cell| cell.matches('\n').count()).sum::<usize>();
    }
    Ok(records)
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

/// Polars does not say where a quote went wrong.
fn unbalanced_quote(body: &str, first_line: usize) -> Option<String> {
    let (line, _) = (first_line..).zip(body.lines()).filter(|(_, text)| text.matches('"').count() % 2 == 1).last()?;
    Some(format!("a quote is not closed, on or before line {line}; write a quote inside a quoted value twice"))
}
