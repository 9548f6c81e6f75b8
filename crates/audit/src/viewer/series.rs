//! A run's curves, which for a fork begin with its ancestors'.

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_journal::Journal;
use rollbook_query::Snapshot;
use serde_json::{Value, json};

use super::ask;
use crate::graded::graded_with_pending;

/// Each curve's value at each step, by its name.
pub(super) type Curves = BTreeMap<String, BTreeMap<i64, f64>>;

/// A fork's first step may have no rollouts of its own. These curves then take that step from these metrics.
const FROM_METRICS: [(&str, &str); 4] = [
    ("reward", "rollout/reward/mean"),
    ("success", "rollout/success_rate"),
    ("completed", "rollout/completion_rate"),
    ("truncated", "rollout/truncation_rate"),
];

/// Gives a curve for each version of the training reward, if there are several. It joins the whole run to its rewards, so it is
/// asked apart from the other curves, while no grades take up room.
pub(super) fn of_versions(journal: &Journal) -> Result<Curves> {
    let mut curves = Curves::new();
    if journal.reward_versions()?.len() > 1 {
        let every_version = Snapshot::for_stage(journal.store(), journal.without_lost(journal.files(|_| true)));
        add_points(&mut curves, &every_version, include_str!("../../../../sql/report/versions.sql"))?;
    }
    Ok(curves)
}

/// Writes each curve, and those of `versions`, as a list of steps with their values.
pub(super) fn with_ancestors(journal: &Journal, graded: &Snapshot, versions: Curves) -> Result<Value> {
    let curves = curves(journal, graded, versions)?.into_iter();
    Ok(Value::Object(curves.map(|(name, points)| (name, json!(Vec::from_iter(points)))).collect()))
}

/// Lists the runs whose points a fork's curves begin with, the nearest first. A fork's first step may train on its parent's rollouts.
pub(super) fn ancestors(journal: &Journal) -> Value {
    let origins = journal.lineage().filter_map(Journal::origin);
    origins.map(|origin| json!({"run": origin.run, "step": origin.step, "reused_steps": origin.reused_steps})).collect()
}

fn curves(journal: &Journal, graded: &Snapshot, versions: Curves) -> Result<Curves> {
    let mut curves = own_curves(journal, graded)?;
    curves.extend(versions);
    let Some((parent, origin)) = journal.parent().zip(journal.origin()) else { return Ok(curves) };
    let fork_step = origin.step as i64;
    for (curve, metric) in FROM_METRICS {
        if let Some(&value) = curves.get(metric).and_then(|points| points.get(&(fork_step + 1))) {
            curves.entry(curve.to_owned()).or_default().entry(fork_step + 1).or_insert(value);
        }
    }
    let parent_versions = of_versions(parent)?;
    for (name, points) in self::curves(parent, &graded_with_pending(parent)?.with_grades()?, parent_versions)? {
        for (&step, &value) in points.range(..=fork_step) {
            curves.entry(name.clone()).or_default().entry(step).or_insert(value);
        }
    }
    Ok(curves)
}

fn own_curves(journal: &Journal, graded: &Snapshot) -> Result<Curves> {
    let mut curves = Curves::new();
    add_points(&mut curves, graded, include_str!("../../../../sql/report/series.sql"))?;
    // A pipeline's run has these among its metrics.
    if journal.imported().is_some() {
        add_points(&mut curves, graded, include_str!("../../../../sql/report/components.sql"))?;
    }
    add_zeros(&mut curves);
    Ok(curves)
}

fn add_points(curves: &mut Curves, snapshot: &Snapshot, sql: &str) -> Result<()> {
    for (name, step, value) in ask(snapshot, sql, json!({}))?.read::<(String, i64, f64)>()? {
        curves.entry(name).or_default().insert(step, value);
    }
    Ok(())
}

/// A count of calls has no row in a step with none.
fn add_zeros(curves: &mut Curves) {
    for (prefix, measured) in
        [("rollout/", "rollout/turns/mean"), ("val/", "val/success_rate"), ("test/", "test/success_rate")]
    {
        let steps = Vec::from_iter(curves.get(measured).into_iter().flat_map(|points| points.keys().copied()));
        let counts = format!("{prefix}tool_calls/");
        for (_, points) in curves.iter_mut().filter(|(name, _)| name.starts_with(&counts)) {
            steps.iter().for_each(|&step| _ = points.entry(step).or_insert(0.0));
        }
    }
}
