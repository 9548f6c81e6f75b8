//! `rollbook sql`: queries from an argument, from standard input, or typed into a shell.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, Progress, Record, refuse};
use rollbook_pipeline::default_params;
use rollbook_query::{Script, Snapshot};
use rollbook_store::Store;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::args::Format;
use crate::rows::encode;
use crate::text::error_text;

const HISTORY: &str = ".rollbook_history";

pub(crate) fn run(
    store: &Store,
    query: Option<String>,
    format: Format,
    params: Record,
    max_rows: Option<usize>,
    progress: &dyn Progress,
    out: &mut impl Write,
) -> Result<()> {
    if format == Format::Parquet && io::stdout().is_terminal() {
        refuse!("Parquet is not for a terminal; redirect the output to a file");
    }
    let mut print = |script: Script| {
        let statements = split(&script.text).0;
        let snapshot = Snapshot::of_readable(store, |warning| progress.note(warning))?.limited(max_rows);
        if statements.is_empty() || (statements.len() > 1 && format == Format::Parquet) {
            refuse!("{} has {} queries; give one, as in: rollbook sql describe", script.place, statements.len());
        }
        let params = Record::from_iter(default_params(&script)?.into_iter().chain(params.clone()));
        statements.into_iter().try_for_each(|text| {
            let rows = snapshot.query(&Script { text, params: params.clone(), ..script.clone() })?;
            out.write_all(&encode(rows, format)?)?;
            Ok(out.flush()?)
        })
    };
    match query {
        Some(query) => print(Script::of_query("the query", &query, Path::new(""))?),
        None if io::stdin().is_terminal() => shell(&mut print),
        None => print(Script::new("standard input", &io::read_to_string(io::stdin()).blame("standard input")?)),
    }
}

fn shell(print: &mut dyn FnMut(Script) -> Result<()>) -> Result<()> {
    let mut editor = DefaultEditor::new()?;
    let mut typed = String::new();
    // The shell works without a history, as in a home folder that is read-only.
    let history = std::env::home_dir().unwrap_or_default().join(HISTORY);
    editor.load_history(&history).ok();
    writeln!(
        io::stderr(),
        "End a query with `;`. `describe` lists the tables, and `describe rollouts` one table's columns. Ctrl-D leaves."
    )?;
    loop {
        match editor.readline(if typed.is_empty() { "rollbook> " } else { "       -> " }) {
            Ok(line) => typed = format!("{typed}{line}\n").trim_start().to_owned(),
            Err(ReadlineError::Interrupted) => typed.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        let first = typed.split([' ', ';', '\n']).next().unwrap_or_default().to_lowercase();
        if ["exit", "quit", r"\q", ".quit"].contains(&first.as_str()) {
            return Ok(());
        }
        if split(&typed).1 || first == "describe" {
            let query = std::mem::take(&mut typed);
            editor.add_history_entry(query.trim_end())?;
            editor.append_history(&history).ok();
            if let Err(error) = Script::of_query("the query", query.trim_end().trim_end_matches(';'), Path::new(""))
                .and_then(&mut *print)
            {
                writeln!(io::stderr(), "{}", error_text(&error))?;
            }
        }
    }
}

/// The statements in `text`, and whether the last is closed by `;`. Each keeps its line numbers.
fn split(text: &str) -> (Vec<String>, bool) {
    let mut statements = Vec::new();
    let mut start = 0;
    let mut at = 0;
    let mut has_code = false;
    let statement = |start: usize, end: usize| "\n".repeat(text[..start].matches('\n').count()) + &text[start..end];
    while let Some(next) = text[at..].chars().next() {
        let spans = [("'", "'"), ("\"", "\""), ("--", "\n"), ("/*", "*/")];
        let span = spans.into_iter().find(|(open, _)| text[at..].starts_with(open));
        if next == ';' {
            statements.extend(has_code.then(|| statement(start, at)));
            start = at + 1;
            has_code = false;
        } else if !next.is_whitespace() && span.is_none_or(|(open, _)| open.len() == 1) {
            has_code = true;
        }
        at = match span {
            Some((open, close)) => {
                text[at + open.len()..].find(close).map_or(text.len(), |inside| at + open.len() + inside + close.len())
            }
            None => at + next.len_utf8(),
        };
    }
    let is_closed = !has_code && start > 0;
    statements.extend(has_code.then(|| statement(start, text.len())));
    (statements, is_closed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_semicolon_in_code_ends_a_statement() {
        let (statements, is_closed) = split("select ';''é' -- it's;\n; /* ; */ ;\nselect \"a;\"; -- done");
        assert_eq!(statements, ["select ';''é' -- it's;\n", "\n\nselect \"a;\""]);
        assert!(is_closed && !split("select 1; select ';").1 && !split("-- ;").1);
    }
}
