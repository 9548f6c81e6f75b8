//! TOML as users write it: mistakes with their place, and `key=value` from the command line.

use anyhow::Result;
use toml::{Table, Value};

use crate::{did_you_mean, refuse};

/// A mistake in `text`, which is the TOML at `place`, with its line.
pub fn locate(error: &toml::de::Error, text: &str, place: &str) -> String {
    let line = error.span().map(|span| format!(", line {}", 1 + text[..span.start].matches('\n').count()));
    // The line itself is not quoted, since it may hold a key that should not be there.
    let mut error = error.clone();
    error.set_input(None);
    format!("{place}{}: {}", line.unwrap_or_default(), explain(&error))
}

/// serde quotes an unknown key or value, and then the known ones.
pub fn explain(error: &toml::de::Error) -> String {
    let mut quoted = error.message().split('`').skip(1).step_by(2);
    let unknown = quoted.next().filter(|_| error.message().starts_with("unknown"));
    let hint = unknown.map(|word| did_you_mean(word, quoted)).unwrap_or_default();
    error.to_string().trim().replace('\n', " ").replace("unknown field", "unknown key") + &hint
}

/// Sets the key of `table` that `assignment` names.
pub fn assign(table: &mut Table, assignment: &str) -> Result<()> {
    let Some((key, value)) = assignment.split_once('=') else { refuse!("write it as key=value") };
    // A shell removes the quotes from `name="x"`, so what is not a TOML value is text.
    let value = value.trim().parse().unwrap_or_else(|_| Value::from(value));
    let mut parts: Vec<&str> = key.trim().split('.').collect();
    let last = parts.pop().unwrap_or_default();
    let mut section = table;
    for part in parts {
        match section.entry(part).or_insert_with(|| Table::new().into()) {
            Value::Table(inner) => section = inner,
            _ => refuse!("`{part}` is a value, and has no keys"),
        }
    }
    section.insert(last.to_owned(), value);
    Ok(())
}
