//! From a pipeline file and the overrides of the command line to settings.

use std::path::Path;

use anyhow::Result;
use rollbook_core::toml_text::{assign, explain, locate};
use rollbook_core::{BadInput, BlameInput, read_text};
use toml::{Table, Value};

use crate::settings::Settings;

/// What becomes of a Windows line ending within a string of several lines.
#[derive(Clone, Copy, PartialEq)]
pub enum LineEnds {
    Plain,
    /// Release d311aea kept it.
    AsSaved,
}

/// Whether the file or an override sets the key at `keys`, if only to its default.
pub fn is_stated(path: &Path, overrides: &[String], keys: &[&str]) -> Result<bool> {
    let mut table: Table = read_text(path)?.parse()?;
    overrides.iter().try_for_each(|assignment| assign(&mut table, assignment))?;
    Ok(keys.iter().try_fold(&Value::Table(table), |value, key| value.get(key)).is_some())
}

/// Each of `overrides` is `key=value`, and means what that line would mean in the file.
pub fn parse(path: &Path, overrides: &[String], line_ends: LineEnds) -> Result<Settings> {
    let saved = read_text(path).blame(path.display())?;
    let text = if line_ends == LineEnds::Plain { saved.replace("\r\n", "\n") } else { saved };
    let in_file: Table = text.parse().blame(path.display())?;
    let mut overrides = overrides.to_vec();
    let mut outcome = with_overrides(&in_file, &overrides)?;
    // A shell removes the quotes from `name="2024"`, so where a key takes only text, a value is text.
    while let Err(error) = &outcome
        && let Some((index, quoted)) = as_text(&overrides, error)
    {
        overrides[index] = quoted;
        outcome = with_overrides(&in_file, &overrides)?;
    }
    outcome.map_err(|error| {
        // Only the file's own text can say on which line a mistake is.
        let in_file = toml::from_str::<Settings>(&text).err().filter(|found| found.message() == error.message());
        let with_set = || format!("{} with --set: {}", path.display(), explain(&error));
        BadInput(in_file.map_or_else(with_set, |found| locate(&found, &text, &path.display().to_string()))).into()
    })
}

fn with_overrides(in_file: &Table, overrides: &[String]) -> Result<Result<Settings, toml::de::Error>> {
    let mut table = in_file.clone();
    for assignment in overrides {
        assign(&mut table, assignment).blame(format!("--set {assignment}"))?;
    }
    Ok(table.try_into())
}

/// Finds the override whose value should have been text, and writes it so.
fn as_text(overrides: &[String], error: &toml::de::Error) -> Option<(usize, String)> {
    let complaint = explain(error);
    overrides.iter().enumerate().rev().find_map(|(index, assignment)| {
        let (key, value) = assignment.split_once('=')?;
        let is_scalar =
            value.trim().parse().is_ok_and(|value: Value| !(value.is_str() || value.is_array() || value.is_table()));
        let wants_text = complaint.ends_with(&format!("string in `{}`", key.trim()));
        (is_scalar && wants_text).then(|| (index, format!("{key}={}", Value::from(value))))
    })
}
