//! Keeps text from users, models and tools from being taken for anything but text.

use rollbook_core::one_line;

/// Spells out the characters that a terminal would obey, except line breaks.
pub(crate) fn printable(text: &str) -> String {
    Vec::from_iter(text.split('\n').map(one_line)).join("\n")
}

/// Indents every line of an error after the first, so that no name in it can begin a line of its own.
pub(crate) fn error_text(error: &anyhow::Error) -> String {
    let text = printable(&format!("{error:#}"));
    let lines = text.split('\n').enumerate();
    let lines = lines
        .map(|(index, line)| if index == 0 || line.starts_with("  ") { line.to_owned() } else { format!("  {line}") });
    format!("error: {}", Vec::from_iter(lines).join("\n"))
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula.
pub(crate) fn spreadsheet_cell(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.to_owned() }
}

pub(crate) fn sql_literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
