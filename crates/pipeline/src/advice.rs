//! The exact command that takes a user on, when a run cannot go on as it is.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BadInput, Damaged, Phase, shell_word};
use rollbook_journal::{Journal, NeedsFork, PolicyId};

use crate::file::{DEFAULT_STORE, Pipeline};
use crate::stages::train::Mismatch;

/// Adds the way forward to an error that needs a fork or a new run.
pub(crate) fn added_to(error: anyhow::Error, pipeline: &Pipeline, journal: &Journal) -> anyhow::Error {
    let advised = if let Some(change) = error.downcast_ref::<NeedsFork>() {
        after_change(change, pipeline, journal).map(|advice| BadInput(format!("{error:#}. {advice}")).into())
    } else if error.is::<Damaged>() && journal.is_prepared() {
        let advice = fork_without_rollouts(pipeline, journal)
            .map(|fork| format!("Restore it from a backup, or go on in a fork:\n  {fork}"));
        advice.map(|advice| Damaged(format!("{error:#}. {advice}")).into())
    } else if let Some(mismatch) = error.downcast_ref::<Mismatch>() {
        fork_without_rollouts(pipeline, journal).map(|fork| Mismatch { fork, ..mismatch.clone() }.into())
    } else {
        return error;
    };
    advised.unwrap_or(error)
}

fn after_change(change: &NeedsFork, pipeline: &Pipeline, journal: &Journal) -> Result<String> {
    if change.voids_policies || journal.latest_policy() == PolicyId::BASE {
        let name = unused_name(journal, journal.run())?;
        return Ok(format!(
            "Change it back, or start a new run:\n  {} --set name={name}",
            command(pipeline, journal, |_| true)
        ));
    }
    Ok(format!("Change it back, or keep what the run has learned in a fork:\n  {}", fork(pipeline, journal)?))
}

fn fork_without_rollouts(pipeline: &Pipeline, journal: &Journal) -> Result<String> {
    Ok(fork(pipeline, journal)? + " --set from.rollouts=false")
}

/// Forks from the latest policy that can still be read.
fn fork(pipeline: &Pipeline, journal: &Journal) -> Result<String> {
    let mut policies = journal.policies().into_iter().rev();
    let policy = policies.find(|&policy| journal.adapter(policy).is_ok()).unwrap_or(PolicyId::BASE);
    let step = if policy == journal.latest_policy() {
        journal.trained_steps()
    } else {
        policy.step.max(journal.inherited_steps())
    };
    let place = if step == 0 { policy.to_string() } else { step.to_string() };
    let run = journal.run();
    let name = unused_name(journal, &format!("{run}-from-{place}"))?;
    let has_steps_left = pipeline.settings.train.steps > step;
    let is_kept = |key: &str| !key.starts_with("from.") && (has_steps_left || key != "train.steps");
    let mut fork = format!("{} --from {run}@{place} --set name={name}", command(pipeline, journal, is_kept));
    if policy.phase == Phase::Rl && !journal.optimizer(policy).is_ok_and(|state| state.is_some()) {
        fork += " --fresh-optimizer";
    }
    if !has_steps_left {
        fork += &format!(" --steps {}", step + 1);
    }
    Ok(fork)
}

/// Writes `run` on the same file and store, with the overrides whose keys `is_kept` picks, and with no name.
fn command(pipeline: &Pipeline, journal: &Journal, is_kept: impl Fn(&str) -> bool) -> String {
    let mut command = format!("rollbook run {}", shell_word(&pipeline.path.to_string_lossy()));
    let store = journal.store().describe("");
    if Path::new(&store) != pipeline.store().unwrap_or(Path::new(DEFAULT_STORE)) {
        command += &format!(" --store {}", shell_word(store.trim_end_matches('/')));
    }
    for assignment in &pipeline.overrides {
        let key = assignment.split('=').next().unwrap_or_default().trim();
        if key != "name" && is_kept(key) {
            command += &format!(" --set {}", shell_word(assignment));
        }
    }
    command
}

fn unused_name(journal: &Journal, wanted: &str) -> Result<String> {
    let runs = journal.store().runs()?;
    let wanted = format!("{wanted:.90}");
    let mut names = std::iter::once(wanted.clone()).chain((2..).map(|number| format!("{wanted}-{number}")));
    Ok(names.find(|name| !runs.contains(name)).unwrap_or_default())
}
