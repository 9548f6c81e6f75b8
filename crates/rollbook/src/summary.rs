//! What `run` ends with, and what `status` prints.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rollbook_pipeline::{Milestone, Status, Success};

use crate::text::{shell_word, sql_literal};

pub(crate) fn finished(status: &Status, store: &Path, out: &mut impl Write) -> Result<()> {
    milestones(&status.milestones, out)?;
    // Under `cargo run`, the program is probably not on the PATH.
    let program = if std::env::var("CARGO_PKG_NAME").as_deref() == Ok("rollbook") {
        "cargo run --release --"
    } else {
        "rollbook"
    };
    writeln!(out, "\nTry a query, such as how the reward moved:\n")?;
    writeln!(out, "  {program} sql --store {} \"", shell_word(&store.to_string_lossy()))?;
    writeln!(out, "    select step, avg(reward) as reward, avg(turn_count) as turns")?;
    writeln!(out, "    from rollouts join current_rewards using (rollout_id)")?;
    writeln!(
        out,
        "    where rollouts.run_id = {} and split = 'train' group by step order by step\"",
        sql_literal(&status.run)
    )?;
    Ok(())
}

pub(crate) fn statuses(statuses: &[Status], out: &mut impl Write) -> Result<()> {
    if statuses.is_empty() {
        writeln!(out, "The store has no runs.")?;
    }
    for (index, status) in statuses.iter().enumerate() {
        let Status { run, steps, skipped_steps, latest_policy, .. } = status;
        write!(out, "{}Run {run}: ", if index == 0 { "" } else { "\n" })?;
        if let Some(count) = status.imported {
            writeln!(out, "{count} imported rollouts")?;
            continue;
        }
        let origin = status.origin.as_ref().map_or(String::new(), |origin| format!(", forked from {origin}"));
        writeln!(out, "{steps} RL steps ({skipped_steps} skipped){origin}; {}", next(status))?;
        writeln!(out, "Latest policy: {latest_policy}")?;
        milestones(&status.milestones, out)?;
    }
    Ok(())
}

pub(crate) fn next(status: &Status) -> String {
    format!("step {} would need `{}` next", status.steps + 1, status.next_stage)
}

fn milestones(milestones: &[Milestone], out: &mut impl Write) -> Result<()> {
    let Some(first) = milestones.first() else { return Ok(()) };
    let width = milestones.iter().map(|milestone| milestone.policy_version.len()).max().unwrap_or(0);
    let heading = |split: &str, success: Option<Success>| {
        success.map_or(split.to_owned(), |success| format!("{split}, {} tasks", success.tasks))
    };
    writeln!(out, "\nHeld-out success, with 95% intervals:\n")?;
    writeln!(
        out,
        "  {:9}  {:width$}  {:22}  {}",
        "",
        "policy",
        heading("val", Some(first.val)),
        heading("test", first.test)
    )?;
    for Milestone { role, policy_version, val, test, .. } in milestones {
        let test = test.map_or("not yet".to_owned(), |test| test.to_string());
        writeln!(out, "  {role:9}  {policy_version:width$}  {:22}  {test}", val.to_string())?;
    }
    if let Some(adapter) = milestones.last().and_then(|best| best.adapter.as_ref()) {
        writeln!(out, "\nThe best policy is chosen on val. Its PEFT adapter is in {adapter}")?;
    }
    Ok(())
}
