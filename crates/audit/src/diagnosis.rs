//! Findings, and the SQL rules that make them.

use std::path::Path;

use anyhow::{Context, Result};
use rollbook_core::{BadInput, BlameInput, Record, did_you_mean, refuse};
use rollbook_journal::{Ledger, Looker};
use rollbook_query::{Rows, Script, ScriptKind, Snapshot};
use rollbook_reward::with_params;
use rollbook_store::Store;
use rollbook_store::rows::{FindingRow, Severity};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::settings::DiagnoseSettings;

#[doc(hidden)]
pub const MAX_EXAMPLES: usize = 3;

/// What one rule or check says.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Its name.
    pub rule: String,
    /// How much it matters.
    pub severity: Severity,
    /// Where the symptom began; 0 before training.
    pub step: usize,
    /// What it found.
    pub summary: String,
    /// What to change.
    pub advice: String,
    /// The numbers behind it.
    pub evidence: Record,
    /// Ids of rollouts that show it.
    pub examples: Vec<String>,
}

/// A rule's row.
#[derive(Deserialize)]
struct Row {
    summary: String,
    step: Option<f64>,
    severity: Option<Severity>,
    advice: Option<String>,
    examples: Option<Vec<String>>,
    #[serde(flatten)]
    evidence: Record,
}

impl Finding {
    /// Diagnoses a run with the shipped rules and `rules`, which are `.sql` files. It needs no pipeline, and so takes imports too.
    pub fn of_run(store: &Store, run: &str, rules: Vec<String>) -> Result<Vec<Self>> {
        let (mut ledger, settings) =
            (Ledger::find(store, run)?, DiagnoseSettings { rules, ..DiagnoseSettings::default() });
        let rules = self::rules(&settings, Path::new(""))?;
        check_rules(&rules, store)?;
        let findings = diagnose(&crate::graded::graded(&ledger, |_| true)?.with_grades()?, &rules, &[])?;
        // A pipeline's run keeps only what its own rules and gates find.
        if ledger.imported().is_some() {
            crate::stored::keep_findings(&mut ledger, Looker::Diagnose, 0, &findings, &[])?;
        }
        Ok(findings)
    }

    #[doc(hidden)]
    pub fn new(rule: &str, severity: Severity, summary: impl Into<String>, advice: &str) -> Self {
        let advice = if severity == Severity::Ok { "" } else { advice }.to_owned();
        Self {
            rule: rule.to_owned(),
            severity,
            step: 0,
            summary: summary.into(),
            advice,
            evidence: Record::new(),
            examples: Vec::new(),
        }
    }

    pub(crate) fn row(&self, run: &str, by: Looker, number: usize, found_at_step: usize) -> FindingRow {
        let Self { rule, severity, step, summary, advice, evidence, examples } = self.clone();
        let [evidence, example_rollouts] = [json!(evidence), json!(examples)].map(|value| value.to_string());
        FindingRow {
            run_id: run.to_owned(),
            stage: by.to_string(),
            number,
            found_at_step,
            rule,
            severity,
            step,
            summary,
            evidence,
            example_rollouts,
            advice,
        }
    }

    pub(crate) fn from_row(row: FindingRow) -> Result<Self> {
        let (evidence, examples) = (serde_json::from_str(&row.evidence)?, serde_json::from_str(&row.example_rollouts)?);
        Ok(Self { step: row.step, evidence, examples, ..Self::new(&row.rule, row.severity, row.summary, &row.advice) })
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let since = if self.step > 0 { format!(", from step {}", self.step) } else { String::new() };
        write!(f, "{:8}{}{since}: {}", format!("{:?}", self.severity).to_lowercase(), self.rule, self.summary)?;
        let examples = Some(&self.examples).filter(|ids| !ids.is_empty()).map(|ids| format!("See {}", ids.join(", ")));
        [self.advice.clone()]
            .into_iter()
            .chain(examples)
            .filter(|line| !line.is_empty())
            .try_for_each(|line| write!(f, "\n        {line}"))
    }
}

/// The shipped rules and the user's, with their parameters.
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
    let mut own = rules.iter().filter(|rule| !rule.place.starts_with("the built-in"));
    own.try_for_each(|rule| rows_of(rule, &Snapshot::for_stage(store, Vec::new())).map(drop))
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
    let severity = severity.unwrap_or(Severity::Warning).clamp(Severity::Note, Severity::Warning);
    Ok(Some(Finding {
        step: step.unwrap_or(0.0) as usize,
        evidence,
        examples: examples.into_iter().flatten().take(MAX_EXAMPLES).collect(),
        ..Finding::new(&rule.name, severity, summary, &advice.unwrap_or_default())
    }))
}

/// The gravest first.
pub fn diagnose(graded: &Snapshot, rules: &[Script], gates: &[String]) -> Result<Vec<Finding>> {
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
    findings.iter_mut().filter(|own| gates.contains(&own.rule)).for_each(|own| own.severity = Severity::Gate);
    findings.sort_by_key(|own| std::cmp::Reverse(own.severity));
    Ok(findings)
}
