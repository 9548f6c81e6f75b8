//! Checks of the environment.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_core::{Episode, ToolSpec};
use rollbook_env::{Environment, read_specs};
use rollbook_ingest::read_records;
use rollbook_journal::Journal;
use rollbook_store::rows::{RolloutRow, Severity, TaskRow};

use crate::context::Context;
use crate::file::Pipeline;

const REPLAYED_EPISODES: usize = 12;

pub(super) fn simulated(pipeline: &Pipeline) -> Finding {
    let environment = &pipeline.settings.environment;
    let mut live = Vec::from_iter(environment.mcp.keys().map(|name| format!("the MCP server `{name}`")));
    live.extend(environment.tools.values().filter_map(|tool| Some(format!("`{}`", tool.python.as_ref()?))));
    live.extend(environment.openenv.is_set().then(|| "the OpenEnv server".to_owned()));
    if pipeline.settings.uses_verifiers() {
        live.push("the verifiers environment".to_owned());
    } else if pipeline.has_agent() {
        live.push("your agent".to_owned());
    }
    if live.is_empty() {
        return Finding::new("simulated", Severity::Ok, "Every tool is replayed, or runs in isolation.", "");
    }
    let advice = "An exploring agent makes thousands of calls: make sure that none reaches anything real, and pin the tools' versions.";
    Finding::new("simulated", Severity::Note, format!("rollbook cannot see what {} does.", live.join(" and ")), advice)
}

pub(super) fn as_in_production(context: &Context<'_>, journal: &Journal) -> Result<Option<Finding>> {
    let Some(path) = &context.settings().check.production_tools else { return Ok(None) };
    let differences = differences(context.environment(journal)?.tools(), &read_specs(read_records(path, &[])?)?);
    let problem = (!differences.is_empty()).then(|| differences.join("; ") + ".");
    let advice = "Copy the production definitions, or the agent learns the simulator.";
    Ok(Some(Finding::of_check("production_tools", problem, "The tools are defined as in production.", advice)))
}

fn differences(simulated: &[ToolSpec], production: &[ToolSpec]) -> Vec<String> {
    let changed = simulated.iter().filter_map(|tool| match production.iter().find(|real| real.name == tool.name) {
        None => Some(format!("`{}` is not in production", tool.name)),
        Some(real) if real.parameters != tool.parameters => Some(format!("`{}` has other parameters there", tool.name)),
        Some(real) if real.description != tool.description => {
            Some(format!("`{}` has another description there", tool.name))
        }
        Some(_) => None,
    });
    let missing = production.iter().filter(|real| simulated.iter().all(|tool| tool.name != real.name));
    changed.chain(missing.map(|real| format!("`{}` is only in production", real.name))).collect()
}

/// A call of the baseline that was made again.
#[derive(PartialEq)]
struct Replayed {
    rollout_id: String,
    tool: String,
    result: Option<String>,
}

/// Plays the baseline's calls twice in one environment, and once in another. Only state tells the first two apart.
pub(super) fn replay(
    context: &Context<'_>,
    journal: &Journal,
    baseline: &[(RolloutRow, Episode)],
) -> Result<Vec<Finding>> {
    if context.pipeline.has_agent() {
        return Ok(Vec::new());
    }
    let tasks = context.tasks(journal)?;
    let reused = context.new_environment(journal)?;
    let elsewhere = replay_in(&context.new_environment(journal)?, &tasks, baseline)?;
    let first = replay_in(&reused, &tasks, baseline)?;
    let again = replay_in(&reused, &tasks, baseline)?;
    if first.is_empty() {
        let summary = "The baseline called no tool, so none was checked.";
        let unchecked = Finding::new("determinism", Severity::Note, summary, "Warm it up on demonstrations that do.");
        return Ok(Vec::from_iter((!reused.tools().is_empty()).then_some(unchecked)));
    }

    let advice =
        "One episode can get different rewards. Take clocks, chance and shared state out of the tool, or replay it.";
    let determinism = compare("determinism", &first, &elsewhere, "gave another result in a new environment", advice);
    // Chance would fail the next check too.
    if determinism.severity != Severity::Ok {
        return Ok(vec![determinism]);
    }
    let advice =
        "State outlives an episode. Set stateful = true for a server, or keep a Python tool's state in a class.";
    Ok(vec![determinism, compare("isolation", &first, &again, "gave another result after other episodes", advice)])
}

fn replay_in(
    environment: &Environment,
    tasks: &[TaskRow],
    baseline: &[(RolloutRow, Episode)],
) -> Result<Vec<Replayed>> {
    let tasks: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
    let mut replayed = Vec::new();
    for (rollout, episode) in baseline.iter().filter(|(_, episode)| !episode.calls.is_empty()).take(REPLAYED_EPISODES) {
        let task = tasks.get(&rollout.task_id).map(|row| row.task()).unwrap_or_default();
        let mut session = environment.start(&task)?;
        for call in episode.calls.iter().filter_map(|call| call.well_formed()) {
            let outcome = session.call(&call, Instant::now() + Duration::from_secs(3600))?.outcome;
            let result = outcome.map(|outcome| outcome.text);
            replayed.push(Replayed { rollout_id: rollout.rollout_id.clone(), tool: call.name, result });
        }
    }
    Ok(replayed)
}

fn compare(rule: &str, first: &[Replayed], second: &[Replayed], symptom: &str, advice: &str) -> Finding {
    let differing = Vec::from_iter(first.iter().zip(second).filter(|(a, b)| a != b).map(|(call, _)| call));
    let example = differing.first();
    let problem = example
        .map(|call| format!("{} of {} calls, such as of `{}`, {symptom}.", differing.len(), first.len(), call.tool));
    let fine = format!("{} calls gave the same results again.", first.len());
    Finding {
        examples: Vec::from_iter(example.map(|call| call.rollout_id.clone())),
        ..Finding::of_check(rule, problem, fine, advice)
    }
}
