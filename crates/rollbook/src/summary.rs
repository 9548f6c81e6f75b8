//! What `run` ends with, and what `status` and `compare` print.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rollbook_core::{one_line, shell_word};
use rollbook_pipeline::{Change, Milestone, Paired, Process, StageStatus, Standing, Status, Success};

use crate::text::sql_literal;

pub(crate) fn ended(standing: &Standing, store: &Path, out: &mut impl Write) -> Result<()> {
    let status = &standing.status;
    writeln!(out, "Run {}: {} RL steps; {}", status.run, status.steps, one_line(&status.reason))?;
    held_out(standing, out)?;
    if !status.is_finished {
        let condition = if standing.pending_evaluations.is_empty() {
            ""
        } else {
            " A pending evaluation needs its cause mended first."
        };
        return Ok(writeln!(out, "\nRun it again, and it resumes.{condition}")?);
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

pub(crate) fn statuses(statuses: &[Standing], out: &mut impl Write) -> Result<()> {
    if statuses.is_empty() {
        writeln!(out, "The store has no runs.")?;
    }
    for (index, standing) in statuses.iter().enumerate() {
        let status = &standing.status;
        let Status { run, steps, skipped_steps, latest_policy, .. } = status;
        write!(out, "{}Run {run}: ", if index == 0 { "" } else { "\n" })?;
        if standing.is_damaged {
            writeln!(out, "cannot be read: {}", one_line(&status.reason))?;
            continue;
        }
        if let Some(count) = status.imported {
            writeln!(out, "{count} imported rollouts")?;
            continue;
        }
        let origin = status.origin.as_ref().map_or(String::new(), |origin| format!(", forked from {origin}"));
        writeln!(out, "{steps} RL steps ({skipped_steps} skipped){origin}; {}", one_line(&status.reason))?;
        writeln!(out, "Latest policy: {latest_policy}")?;
        processes(&standing.processes, out)?;
        stages(&status.stages, out)?;
        held_out(standing, out)?;
    }
    Ok(())
}

/// Adds each run's changes.
pub(crate) fn in_full(runs: &[Standing], out: &mut impl Write) -> Result<()> {
    statuses(runs, out)?;
    for standing in runs.iter().filter(|standing| standing.status.imported.is_none()) {
        writeln!(
            out,
            "\n{}",
            if standing.changes.is_empty() { "Nothing has changed since the run began." } else { "Changes:\n" }
        )?;
        for Change { at, after_step, what, .. } in &standing.changes {
            writeln!(out, "  {at}  after step {after_step}: {}", one_line(what))?;
        }
    }
    Ok(())
}

fn processes(processes: &[Process], out: &mut impl Write) -> Result<()> {
    if processes.is_empty() {
        writeln!(out, "Scheduler: none is running")?;
    }
    for Process { command, pid, last_seen, is_alive, .. } in processes {
        let state = if *is_alive { "is alive" } else { "has died" };
        writeln!(out, "Scheduler: `{}` {state}, as process {pid}, last seen at {last_seen}", one_line(command))?;
    }
    Ok(())
}

fn held_out(standing: &Standing, out: &mut impl Write) -> Result<()> {
    milestones(standing, out)?;
    if !standing.pending_evaluations.is_empty() {
        writeln!(out, "\nThese evaluations could not be scored, and will be tried again:\n")?;
    }
    standing.pending_evaluations.iter().try_for_each(|pending| Ok(writeln!(out, "  {}", one_line(pending))?))
}

fn stages(stages: &[StageStatus], out: &mut impl Write) -> Result<()> {
    writeln!(out, "\n  {:9}  backlog  {:20}  last error", "stage", "last success")?;
    for StageStatus { stage, backlog, last_success, last_error_at, last_error, .. } in stages {
        let error = last_error_at.as_ref().zip(last_error.as_ref()).map(|(at, error)| format!("{at}  {error}"));
        let success = last_success.as_deref().unwrap_or("never");
        let error = error.unwrap_or_default();
        let line =
            format!("  {:9}  {backlog:7}  {success:20}  {}", stage.to_string(), error.lines().next().unwrap_or(""));
        writeln!(out, "{}", one_line(line.trim_end()))?;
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
        writeln!(out, "{gap}On {tasks} {split} tasks, by {}:", one_line(&row.evaluation))?;
        writeln!(out, "  {success_a:5.1}%  {a}, ahead on {a_better}\n  {success_b:5.1}%  {b}, ahead on {b_better}")?;
        writeln!(out, "  {difference:+.1} points (95%: {low:+.1} to {high:+.1}); {verdict}")?;
    }
    Ok(())
}

fn milestones(standing: &Standing, out: &mut impl Write) -> Result<()> {
    let Standing { status: Status { milestones, .. }, val_tasks, test_tasks, .. } = standing;
    if milestones.is_empty() {
        return Ok(());
    }
    let width = milestones.iter().map(|milestone| milestone.policy_version.len()).max().unwrap_or(0);
    let heading = |split: &str, tasks| if tasks == 0 { split.to_owned() } else { format!("{split}, {tasks} tasks") };
    let figure = |success: Success, tasks| format!("{success} on {}/{tasks}", success.tasks);
    writeln!(out, "\nHeld-out success, with 95% intervals and the tasks that were scored:\n")?;
    writeln!(
        out,
        "  {:9}  {:width$}  {:35}  {}",
        "",
        "policy",
        heading("val", *val_tasks),
        heading("test", *test_tasks)
    )?;
    for Milestone { role, policy_version, val, test, .. } in milestones {
        let test = test.map_or("not yet".to_owned(), |test| figure(test, *test_tasks));
        writeln!(out, "  {role:9}  {policy_version:width$}  {:35}  {test}", figure(*val, *val_tasks))?;
    }
    if let Some(adapter) = milestones.last().and_then(|best| best.adapter.as_ref()) {
        writeln!(out, "\nThe best policy is chosen on val. Its PEFT adapter is in {adapter}")?;
    }
    Ok(())
}
