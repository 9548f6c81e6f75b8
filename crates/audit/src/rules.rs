//! The SQL rules that make findings.

use std::path::Path;

use anyhow::{Context, Result};
use rollbook_core::{BadInput, BlameInput, Record, did_you_mean, refuse};
use rollbook_query::{Rows, Script, ScriptKind, Snapshot};
use rollbook_reward::with_params;
use rollbook_store::Store;
use rollbook_store::rows::Severity;
use serde::Deserialize;
use serde_json::Value;

use crate::finding::{Finding, MAX_EXAMPLES};
use crate::settings::DiagnoseSettings;

/// A rule's row.
#[derive(Deserialize)]
struct Row {
    summary: String,
    step: Option<f64>,
    severity: Option<Severity>,
    advice: Option<String>,
    /// A list, or the JSON of one.
    #[serde(default)]
    examples: Value,
    #[serde(flatten)]
    evidence: Record,
}

/// Reads the shipped rules and the user's, with their parameters.
pub fn rules(settings: &DiagnoseSettings, folder: &Path) -> Result<Vec<Script>> {
    let mut rules: Vec<Script> = Vec::new();
    for choice in Script::built_in(ScriptKind::Diagnostic).into_iter().chain(settings.rules.iter().map(String::as_str))
    {
        let rule = Script::find(ScriptKind::Diagnostic, choice, folder).blame("diagnose.rules")?;
        rules.retain(|other| other.name != rule.name);
        let given = settings.params.get(&rule.name).cloned().unwrap_or_default();
        rules.push(with_params(rule, &given)?);
    }
    let known = |rules: &[Script], name: &String| match rules.iter().any(|rule| rule.name == *name) {
        true => anyhow::Ok(()),
        false => refuse!(
            "[diagnose]: no rule `{name}` runs{}",
            did_you_mean(name, rules.iter().map(|rule| rule.name.as_str()))
        ),
    };
    settings.skip.iter().chain(settings.params.keys()).try_for_each(|name| known(&rules, name))?;
    rules.retain(|rule| !settings.skip.contains(&rule.name));
    settings.gates.iter().try_for_each(|name| known(&rules, name))?;
    Ok(rules)
}

/// Finds the mistakes in a user's rules that show without any rollout.
pub fn check_rules(rules: &[Script], store: &Store) -> Result<()> {
    let mut custom = rules.iter().filter(|rule| !rule.place.starts_with("the built-in"));
    custom.try_for_each(|rule| rows_of(rule, &Snapshot::for_stage(store, Vec::new())).map(drop))
}

/// Runs a rule, which must have the one column that is required.
fn rows_of(rule: &Script, snapshot: &Snapshot) -> Result<Rows> {
    let rows = snapshot.query(rule)?;
    if rows.schema.column_with_name("summary").is_none() {
        refuse!("{}: it must return a column named `summary`", rule.place);
    }
    Ok(rows)
}

/// A rule finds something if it returns a row.
fn apply(rule: &Script, snapshot: &Snapshot) -> Result<Option<Finding>> {
    let Rows { schema, batches } = rows_of(rule, snapshot)?;
    let first = batches.iter().find(|batch| batch.num_rows() > 0).map(|batch| batch.slice(0, 1));
    let first = Rows { schema, batches: Vec::from_iter(first) };
    let Some(record) = first.records()?.pop() else { return Ok(None) };
    if !record["summary"].is_string() {
        refuse!("{}: its `summary` must be text, and is {}", rule.place, record["summary"]);
    }
    let Row { summary, step, severity, advice, examples, evidence } = Row::deserialize(record).blame(&rule.place)?;
    let examples: Option<Vec<String>> = match examples {
        Value::String(json) => serde_json::from_str(&json),
        list => serde_json::from_value(list),
    }
    .blame(format_args!("{}: its `examples`", rule.place))?;
    let severity = severity.unwrap_or(Severity::Warning).clamp(Severity::Note, Severity::Warning);
    Ok(Some(Finding {
        step: step.unwrap_or(0.0) as usize,
        evidence,
        examples: examples.into_iter().flatten().take(MAX_EXAMPLES).collect(),
        ..Finding::new(&rule.name, severity, summary, &advice.unwrap_or_default())
    }))
}

/// Gives the gravest finding first.
pub(crate) fn run_rules(graded: &Snapshot, rules: &[Script], gates: &[String]) -> Result<Vec<Finding>> {
    // A rule that breaks must stop no training, unless training depends on it.
    let found = rules.iter().filter_map(|rule| match apply(rule, graded) {
        Err(error) if error.is::<BadInput>() && !gates.contains(&rule.name) => Some(Ok(Finding::new(
            &rule.name,
            Severity::Warning,
            format!("The rule could not run: {error:#}"),
            "Mend it, or add it to diagnose.skip.",
        ))),
        found => found.context("diagnose").transpose(),
    });
    let mut findings: Vec<_> = found.collect::<Result<_>>()?;
    findings
        .iter_mut()
        .filter(|finding| gates.contains(&finding.rule))
        .for_each(|finding| finding.severity = Severity::Gate);
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    Ok(findings)
}
