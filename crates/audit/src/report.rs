//! The report: the viewer in one file, with every run's findings and curves, and as many whole episodes as fit.

use std::collections::BTreeSet;

use anyhow::Result;
use rollbook_core::{Record, refuse};
use rollbook_journal::{Journal, Selection};
use rollbook_query::Snapshot;
use rollbook_store::Store;
use serde_json::{Value, json};

use crate::viewer::{RunView, ask, episodes};

/// For the episodes of all runs together.
const MAX_EPISODE_BYTES: usize = 8 << 20;

/// The report of `runs`, or with none, of all.
pub fn report(store: &Store, runs: Vec<String>) -> Result<String> {
    let mut journals = Selection { runs, ..Selection::default() }.journals(store)?;
    if journals.is_empty() {
        refuse!("the store has no runs");
    }
    let room = MAX_EPISODE_BYTES / journals.len();
    let runs = journals.iter_mut().map(|journal| journal.despite_losses(|journal| of_run(journal, room)));
    Ok(rollbook_report::viewer(&json!({"runs": runs.collect::<Result<Value>>()?})))
}

fn of_run(journal: &Journal, mut room: usize) -> Result<Value> {
    let view = RunView::of(journal, usize::MAX)?;
    let examples = view.findings.iter().flat_map(|finding| finding.examples.clone()).chain([String::new()]);
    let listed = Snapshot::of_files(journal.store(), Vec::new()).with_table("listed", view.listed.clone());
    let params = json!({"examples": Vec::from_iter(examples)});
    let mut rows = ask(&listed, include_str!("../../../sql/report/sample.sql"), params)?.records()?;

    let id_of = |row: &Record| row["rollout_id"].as_str().unwrap_or_default().to_owned();
    let mut sampled = episodes(
        Snapshot::of_files(journal.store(), view.files.clone()),
        &view,
        &BTreeSet::from_iter(rows.iter().map(id_of)),
        false,
    )?;
    let mut kept = Record::new();
    // An episode is whole or absent, since what is cut from it may be what was paid for.
    rows.retain(|row| {
        let id = id_of(row);
        let Some(episode) = sampled.remove(&id) else { return false };
        let Some(left) = room.checked_sub(episode.to_string().len()) else { return false };
        room = left;
        kept.insert(id, episode);
        true
    });
    Ok(json!({"summary": view.summary, "details": view.details, "rollouts": rows, "episodes": kept}))
}
