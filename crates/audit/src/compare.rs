//! `compare`: two policies on the same held-out tasks.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{Record, refuse};
use rollbook_journal::{Journal, PolicyChoice};
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::Store;
use serde::{Deserialize, Serialize};

/// How `b` differs from `a` on the tasks of one split that both attempted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Paired {
    /// A policy's version, or an imported run.
    pub a: String,
    /// The other policy's version, or imported run.
    pub b: String,
    /// `None` if both are imported.
    pub split: Option<String>,
    /// The name and version of what scored both.
    pub evaluation: String,
    /// How many tasks they have in common.
    pub tasks: usize,
    /// The mean success of `a` over those tasks.
    pub success_a: f64,
    /// The mean success of `b` over those tasks.
    pub success_b: f64,
    /// `success_b - success_a`.
    pub difference: f64,
    /// The lower end of its 95% interval.
    pub low: f64,
    /// The upper end.
    pub high: f64,
    /// The tasks on which `a` did better.
    pub a_better: usize,
    /// The tasks on which `b` did better.
    pub b_better: usize,
}

impl Paired {
    /// Each side is `RUN@STEP`, or a run: its best policy, or its imported rollouts.
    pub fn of(store: &Store, sides: [&str; 2]) -> Result<Vec<Self>> {
        let a = side(store, sides[0])?;
        let b = side(store, sides[1])?;
        if a == b {
            refuse!("both sides are {a}");
        }
        let params = Record::from_iter([("a".to_owned(), a.as_str().into()), ("b".to_owned(), b.as_str().into())]);
        let script = Script { params, ..Script::find(ScriptKind::Query, "paired", Path::new(""))? };
        let rows: Vec<Self> = Snapshot::of_readable(store, |_| {})?.query(&script)?.read()?;
        if rows.is_empty() {
            refuse!(
                "no held-out task has been scored for both {a} and {b} by one version of an evaluation. Evaluate a policy with \
                 `rollbook eval PIPELINE --policy STEP`, and score stored rollouts with `rollbook rescore --evaluation NAME`"
            );
        }
        Ok(rows)
    }
}

fn side(store: &Store, text: &str) -> Result<String> {
    let choice = PolicyChoice::parse(text);
    if choice.place.is_empty() && Journal::find(store, text)?.imported().is_some() {
        return Ok(text.to_owned());
    }
    let found = choice.or_best().find(store)?;
    Ok(found.journal.version(found.policy))
}
