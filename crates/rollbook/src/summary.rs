//! What `run` ends with, and what `status` and `compare` print.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rollbook_pipeline::{Milestone, Paired, StageStatus, Status, Success};

use crate::text::{printable, shell_word, sql_literal};

pub(crate) fn ended(status: &Status, store: &Path, out: &mut impl Write) -> Result<()> {
    writeln!(out, "Run {}: {} RL steps; {}", status.run, status.steps, status.reason)?;
    milestones(&status.milestones, out)?;
    if !status.is_finished {
        return Ok(writeln!(out, "\nRun it again, and it resumes.")?);
    }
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
        "    where rollouts.run_id = {} and split = 'train' and kind = 'training' group by step order by step\"",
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
        writeln!(out, "{steps} RL steps ({skipped_steps} skipped){origin}; {}", status.reason)?;
        writeln!(out, "Latest policy: {latest_policy}")?;
        stages(&status.stages, out)?;
        milestones(&status.milestones, out)?;
    }
    Ok(())
}

fn stages(stages: &[StageStatus], out: &mut impl Write) -> Result<()> {
    writeln!(out, "\n  {:9}  backlog  {:20}  last error", "stage", "last success")?;
    for StageStatus { stage, backlog, last_success, last_error_at, last_error, .. } in stages {
        let error = last_error_at.as_ref().zip(last_error.as_ref()).map(|(at, error)| format!("{at}  {error}"));
        let success = last_success.as_deref().unwrap_or("never");
        let error = error.unwrap_or_default();
        let line =
            format!("  {:9}  {backlog:7}  {success:20}  {}", stage.to_string(), error.lines().next().unwrap_or(""));
        writeln!(out, "{}", printable(line.trim_end()))?;
    }
    Ok(())
}

pub(crate) fn comparisons(rows: &[Paired], out: &mut impl Write) -> Result<()> {
    for (index, row) in rows.iter().enumerate() {
        let Paired { a, b, tasks, a_better, b_better, .. } = row;
        let [success_a, success_b, difference, low, high] =
            [row.success_a, row.success_b, row.difference, row.low, row.high].map(|share| 100.0 * share);
        let verdict = match (low > 0.0, high < 0.0) {
            (true, _) => format!("{b} is better"),
            (_, true) => format!("{a} is better"),
            _ => "these tasks do not tell them apart".to_owned(),
        };
        let gap = if index == 0 { "" } else { "\n" };
        let split = row.split.as_deref().unwrap_or("shared");
        writeln!(out, "{gap}On {tasks} {split} tasks, by {}:", printable(&row.evaluation))?;
        writeln!(out, "  {success_a:5.1}%  {a}, ahead on {a_better}\n  {success_b:5.1}%  {b}, ahead on {b_better}")?;
        writeln!(out, "  {difference:+.1} points (95%: {low:+.1} to {high:+.1}); {verdict}")?;
    }
    Ok(())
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
