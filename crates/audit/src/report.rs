//! Gathers what the HTML report shows.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::Result;
use rollbook_core::{Episode, Record, refuse};
use rollbook_journal::{Event, FindingSource, Journal, Selection, Status};
use rollbook_query::{Script, Snapshot};
use rollbook_store::{EpisodeRows, Store};
use serde_json::{Value, json};

use crate::diagnosis::Diagnosis;
use crate::finding::Finding;
use crate::graded::graded;
use crate::rules::rules;
use crate::settings::DiagnoseSettings;
use crate::stored::{gate_findings, stored_findings};
use crate::{behaviours, coverage};

/// For the transcripts of all runs together.
const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_MESSAGE_CHARS: usize = 1500;
const MAX_MESSAGES: usize = 60;

/// The report of `runs`, or with none, of all.
pub fn report(store: &Store, runs: Vec<String>) -> Result<String> {
    let mut journals = Selection { runs, ..Selection::default() }.journals(store)?;
    if journals.is_empty() {
        refuse!("the store has no runs");
    }
    let room = MAX_TEXT_BYTES / journals.len();
    let runs = journals.iter_mut().map(|journal| journal.despite_losses(|journal| of_run(journal, room)));
    Ok(rollbook_report::page(&json!({"runs": runs.collect::<Result<Value>>()?})))
}

fn of_run(journal: &Journal, room: usize) -> Result<Value> {
    let graded = graded(journal, |_| true)?.with_grades()?;
    let mut run = behaviours::run_of(&graded)?;
    // An import's stored findings may rest on a judge, and stand until it gains rollouts or scores.
    let is_current = matches!(journal.events().last(), Some(Event::Findings { .. }));
    let diagnosed = journal.diagnosed_step().filter(|_| journal.imported().is_none() || is_current);
    if let Some(step) = diagnosed.filter(|_| journal.imported().is_none()) {
        run.rollouts.retain(|rollout| rollout.step <= step);
    }
    // What has never been diagnosed must not look healthy for that.
    let (found, coverage) = match diagnosed {
        Some(_) => (stored_findings(journal, FindingSource::Diagnose)?, coverage::lines(&graded, &run, &[])?),
        None => {
            let settings = DiagnoseSettings::default();
            let diagnosis = Diagnosis::of(journal, &graded, run, &rules(&settings, Path::new(""))?, &settings)?;
            (diagnosis.findings, diagnosis.coverage)
        }
    };
    let mut findings = gate_findings(journal)?;
    findings.extend(found.into_iter().filter(|finding| !journal.open_gates().contains_key(&*finding.rule)));
    findings.extend(stored_findings(journal, FindingSource::Check)?);
    findings.extend(Finding::of_losses(journal).filter(|lost| findings.iter().all(|known| known.rule != lost.rule)));
    let whole = Snapshot::for_stage(journal.store(), journal.without_lost(journal.files(|_| true)));
    let mut series: BTreeMap<String, Vec<(i64, f64)>> = BTreeMap::new();
    for (snapshot, sql) in [
        (&graded, include_str!("../../../sql/report/series.sql")),
        (&whole, include_str!("../../../sql/report/versions.sql")),
    ] {
        let points: Vec<(String, i64, f64)> = snapshot.query(&Script::new("the report", sql))?.read()?;
        points.into_iter().for_each(|(name, step, value)| series.entry(name).or_default().push((step, value)));
    }
    let status = Status::new(journal, None)?;
    let (groups, group_count) = groups(journal, &graded, &findings, room)?;
    let state = status
        .imported
        .map_or(format!("{} RL steps; {}", status.steps, status.reason), |count| format!("{count} imported rollouts"));
    Ok(
        json!({"name": journal.run(), "state": state, "findings": findings, "coverage": coverage, "series": series, "groups": groups, "group_count": group_count}),
    )
}

/// A sample that fits `room`, and the number of groups that it is drawn from.
fn groups(journal: &Journal, graded: &Snapshot, findings: &[Finding], mut room: usize) -> Result<(Vec<Value>, Value)> {
    let examples = findings.iter().flat_map(|finding| finding.examples.clone()).chain([String::new()]);
    let params = Record::from_iter([("examples".to_owned(), examples.collect())]);
    let mut rows = graded
        .query(&Script { params, ..Script::new("the report", include_str!("../../../sql/report/sample.sql")) })?
        .records()?;
    let mut transcripts: HashMap<_, _> =
        rows.iter().filter_map(|row| Some((row["id"].as_str()?.to_owned(), Value::Null))).collect();
    let wanted = std::collections::HashSet::<_>::from_iter(transcripts.keys().cloned());
    EpisodeRows::visit(
        journal.store(),
        graded.files(),
        |row| wanted.contains(&row.rollout_id),
        |row, episode| {
            transcripts.insert(row.rollout_id, transcript(&episode));
            Ok(())
        },
    )?;
    for row in &mut rows {
        let messages = row["id"].as_str().and_then(|id| transcripts.remove(id));
        row.insert("messages".into(), messages.unwrap_or_default());
    }
    let groups = rows.chunk_by(|a, b| a["group_id"] == b["group_id"]);
    let groups = groups.map(
        |rollouts| json!({"id": rollouts[0]["group_id"], "disagrees": rollouts[0]["disagrees"], "rollouts": rollouts}),
    );
    let fits = |group: &Value| room.checked_sub(group.to_string().len()).map(|left| room = left).is_some();
    Ok((groups.filter(fits).collect(), rows.first().map_or(0.into(), |row| row["group_count"].clone())))
}

fn transcript(episode: &Episode) -> Value {
    // The end is what gets scored, so a long episode loses its middle.
    let is_shown = |index: usize| index < MAX_MESSAGES / 2 || index + MAX_MESSAGES / 2 >= episode.messages.len();
    let messages = episode.messages.iter().enumerate().filter(|(index, _)| is_shown(*index)).map(|(_, message)| {
        let thought = message.reasoning.iter().map(|text| format!("(thinks) {text:.MAX_MESSAGE_CHARS$}"));
        let calls = message.tool_calls.iter().map(|call| format!("{} {}", call.name, json!(call.arguments)));
        let parts = thought.chain([message.content.clone()]).chain(calls).filter(|part| !part.is_empty());
        let cut = |part: String| {
            if part.chars().count() > MAX_MESSAGE_CHARS { format!("{part:.MAX_MESSAGE_CHARS$}…") } else { part }
        };
        json!({"role": message.role, "text": Vec::from_iter(parts.map(cut)).join("\n")})
    });
    messages.collect()
}
