//! What a rule or a check has found.

use anyhow::Result;
use rollbook_core::{Record, one_line};
use rollbook_journal::FindingSource;
use rollbook_store::rows::{FindingRow, Severity};
use serde::Serialize;
use serde_json::json;

pub(crate) const MAX_EXAMPLES: usize = 3;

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

impl Finding {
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

    /// Makes a warning of `problem` if there is one, and otherwise says that all is `fine`.
    #[doc(hidden)]
    pub fn of_check(rule: &str, problem: Option<String>, fine: impl Into<String>, advice: &str) -> Self {
        match problem {
            Some(summary) => Self::new(rule, Severity::Warning, summary, advice),
            None => Self::new(rule, Severity::Ok, fine, ""),
        }
    }

    pub(crate) fn row(&self, run: &str, by: FindingSource, number: usize, found_at_step: usize) -> FindingRow {
        let Self { rule, severity, step, summary, advice, evidence, examples } = self.clone();
        let evidence = json!(evidence).to_string();
        let example_rollouts = json!(examples).to_string();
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
        let evidence = serde_json::from_str(&row.evidence)?;
        let examples = serde_json::from_str(&row.example_rollouts)?;
        Ok(Self { step: row.step, evidence, examples, ..Self::new(&row.rule, row.severity, row.summary, &row.advice) })
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let since = if self.step > 0 { format!(", from step {}", self.step) } else { String::new() };
        write!(
            f,
            "{:8}{}{since}: {}",
            format!("{:?}", self.severity).to_lowercase(),
            one_line(&self.rule),
            one_line(&self.summary)
        )?;
        let examples = Some(&self.examples).filter(|ids| !ids.is_empty()).map(|ids| format!("See {}", ids.join(", ")));
        [self.advice.clone()]
            .into_iter()
            .chain(examples)
            .filter(|line| !line.is_empty())
            .try_for_each(|line| write!(f, "\n        {}", one_line(&line)))
    }
}
