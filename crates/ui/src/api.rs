//! What the page can ask.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use rollbook_audit::viewer::{Listing, RunView, episodes};
use rollbook_core::{Damaged, refuse};
use rollbook_journal::Journal;
use rollbook_query::Script;
use rollbook_reward::refuse_uses;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::bounded::Bounded;
use crate::runs::Runs;

const MAX_SQL_ROWS: usize = 1000;
const REWARD_FILE: &str = "edited.sql";

#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub(crate) enum Question {
    Version,
    Overview,
    Run { name: String },
    Rollouts { listing: Listing },
    Episode { id: String },
    Mark { id: String, is_right: Option<bool> },
    Sql { text: String },
    Rescore { run: String, text: String, against: Option<String> },
}

pub(crate) struct Api {
    pub runs: Arc<Runs>,
    pub bounded: Bounded,
}

impl Api {
    pub(crate) fn answer(&self, question: Question) -> Result<Value> {
        match question {
            Question::Version => Ok(self.runs.version()),
            Question::Overview => Ok(self.runs.overview()),
            Question::Run { name } => {
                self.runs.view(&name).map(|view| json!({"summary": view.summary, "details": view.details}))
            }
            Question::Rollouts { listing } => self.despite_losses(listing.run.as_deref(), |views| {
                listing.page(&self.runs.store, self.runs.files_of(views)?, views)
            }),
            Question::Episode { id } => self.episode(&id),
            Question::Mark { id, is_right } => {
                self.episode(&id)?;
                Journal::find(&self.runs.store, run_of(&id))?.mark(&id, is_right).map(|()| Value::Null)
            }
            Question::Sql { text } => self.sql(&text),
            Question::Rescore { run, text, against } => self.rescore(&run, &text, against.as_deref()),
        }
    }

    /// Gives `read` the view of `run`, or with none, of every run.
    fn despite_losses<T>(&self, run: Option<&str>, read: impl Fn(&[Arc<RunView>]) -> Result<T>) -> Result<T> {
        let views = || run.map_or_else(|| Ok(self.runs.views()), |name| self.runs.view(name).map(|view| vec![view]));
        match read(&views()?) {
            Err(error) if error.is::<Damaged>() => {
                views()?.iter().try_for_each(|view| self.runs.leave_out_losses(view.name()))?;
                read(&views()?)
            }
            outcome => outcome,
        }
    }

    fn episode(&self, id: &str) -> Result<Value> {
        let ids = BTreeSet::from([id.to_owned()]);
        let read = |views: &[Arc<RunView>]| episodes(self.runs.files_of(views)?, &views[0], &ids, true);
        match self.despite_losses(Some(run_of(id)), read)?.remove(id) {
            Some(episode) => Ok(episode),
            None => refuse!("the store has no rollout `{id}`"),
        }
    }

    /// The rows stay text, since a page's numbers would round a long id.
    fn sql(&self, text: &str) -> Result<Value> {
        let arguments = ["sql".to_owned(), "--format=json".to_owned(), format!("--max-rows={}", MAX_SQL_ROWS + 1)];
        let printed = self.bounded.run(&arguments, text, None)?;
        if printed.output.trim().lines().count() > 1 {
            refuse!("give one query at a time");
        }
        Ok(json!({"json": printed.output, "warnings": printed.warnings, "max_rows": MAX_SQL_ROWS}))
    }

    /// Only SQL and stored rewards are taken, since a file could be a program.
    fn rescore(&self, run: &str, text: &str, against: Option<&str>) -> Result<Value> {
        refuse_uses(&Script::new(REWARD_FILE, text))?;
        let view = self.runs.view(run)?;
        let stored = view.details["rewards"].as_array().into_iter().flatten();
        if against.is_some_and(|against| stored.clone().all(|reward| reward["label"] != against)) {
            refuse!("the run `{run}` has no such reward to compare with");
        }
        let mut arguments =
            ["rescore", "--dry-run", "--format=json", "--reward", REWARD_FILE].map(str::to_owned).to_vec();
        arguments.push(format!("--run={run}"));
        arguments.extend(against.map(|label| format!("--against={label}")));
        let reports: Vec<Value> =
            serde_json::from_str(&self.bounded.run(&arguments, "", Some((REWARD_FILE, text)))?.output)?;
        Ok(reports.into_iter().next().unwrap_or_default())
    }
}

/// A rollout's id begins with its run.
fn run_of(rollout_id: &str) -> &str {
    rollout_id.split('/').next().unwrap_or_default()
}
