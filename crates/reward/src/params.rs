//! The settings that a query or a program gives itself in its comments, and parameters that override them.

use anyhow::Result;
use rollbook_core::toml_text::{assign, locate};
use rollbook_core::{BadInput, BlameInput, Record, did_you_mean, refuse};
use rollbook_query::Script;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Table;

/// What the `-- rollbook:` lines of a query can set.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SqlSettings {
    pub params: Record,
    pub uses: Vec<String>,
}

impl SqlSettings {
    pub(crate) fn of(script: &Script) -> Result<Self> {
        parse(&settings_lines(&script.text, "-- rollbook:"), &script.place)
    }
}

/// The values that a query gives its own parameters.
pub fn default_params(script: &Script) -> Result<Record> {
    Ok(SqlSettings::of(script)?.params)
}

/// Fails if a query would bring in another reward, which could be a program.
pub fn refuse_uses(script: &Script) -> Result<()> {
    if SqlSettings::of(script)?.uses.iter().any(|choice| crate::reward::is_file(choice)) {
        refuse!("{}: `uses` can name only shipped rewards here, and no file", script.place);
    }
    Ok(())
}

/// `script` with its own parameters, overridden by `given`.
pub fn with_params(mut script: Script, given: &Record) -> Result<Script> {
    script.params = default_params(&script)?;
    override_params(&mut script.params, given.clone(), &script.text, "$").blame(&script.place)?;
    Ok(script)
}

/// The lines that start with `mark`, however its words are spaced, without it, and each on its own line number.
pub(crate) fn settings_lines(text: &str, mark: &str) -> String {
    let settings =
        text.lines().map(|line| mark.split(' ').try_fold(line, |rest, word| rest.trim_start().strip_prefix(word)));
    Vec::from_iter(settings.map(Option::unwrap_or_default)).join("\n")
}

pub(crate) fn parse<T: DeserializeOwned>(text: &str, place: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| BadInput(locate(&error, text, place)).into())
}

/// A misspelt parameter would otherwise leave the default in force. `text` reads each after `mark`.
pub(crate) fn override_params(params: &mut Record, given: Record, text: &str, mark: &str) -> Result<()> {
    let read =
        text.split(mark).skip(1).filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next());
    let known: Vec<String> = params.keys().cloned().chain(read.map(str::to_owned)).collect();
    if let Some(unknown) = given.keys().find(|name| !known.contains(name)) {
        refuse!("it has no parameter `{unknown}`{}", did_you_mean(unknown, known.iter().map(String::as_str)));
    }
    params.extend(given);
    Ok(())
}

/// Each of `assignments` is `name=value`, with the value as TOML or else as text.
pub fn parse_params(assignments: &[String]) -> Result<Record> {
    let mut table = Table::new();
    for assignment in assignments {
        assign(&mut table, assignment).blame(format!("--param {assignment}"))?;
    }
    Ok(table.try_into()?)
}
