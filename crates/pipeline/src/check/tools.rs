//! Checks of the environment.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_core::ToolSpec;
use rollbook_env::{Environment, read_specs};
use rollbook_ingest::read_records;
use rollbook_store::rows::Severity;

use super::{Rollouts, verdict};
use crate::run::Run;

const EPISODES: usize = 12;

/// For each call: its rollout, its tool, and what it was told.
type Told = Vec<(String, String, Option<String>)>;

fn difference(ours: &[ToolSpec], theirs: &[ToolSpec]) -> Vec<String> {
    let changed = ours.iter().filter_map(|own| match theirs.iter().find(|other| other.name == own.name) {
        None => Some(format!("`{}` is not in production", own.name)),
        Some(other) if other.parameters != own.parameters => Some(format!("`{}` has other parameters there", own.name)),
        Some(other) => {
            (other.description != own.description).then(|| format!("`{}` has another description there", own.name))
        }
    });
    let missing = theirs.iter().filter(|other| ours.iter().all(|own| own.name != other.name));
    changed.chain(missing.map(|other| format!("`{}` is only in production", other.name))).collect()
}

impl Run<'_> {
    pub(super) fn simulated(&self) -> Finding {
        let servers =
            Vec::from_iter(self.settings().environment.mcp.keys().map(|name| format!("the MCP server `{name}`")));
        let python =
            self.settings().environment.tools.values().filter_map(|tool| Some(format!("`{}`", tool.python.as_ref()?)));
        match Vec::from_iter(
            servers.into_iter().chain(python).chain(self.pipeline.has_agent().then(|| "your agent".to_owned())),
        )
        .join(" and ")
        {
            live if live.is_empty() => {
                Finding::new("simulated", Severity::Ok, "Every tool is replayed, or runs in isolation.", "")
            }
            live => {
                let advice = "An exploring agent makes thousands of calls: make sure that none reaches anything real, and pin the tools' versions.";
                Finding::new("simulated", Severity::Note, format!("rollbook cannot see what {live} does."), advice)
            }
        }
    }

    pub(super) fn production_tools(&self) -> Result<Option<Finding>> {
        let Some(path) = &self.settings().check.production_tools else { return Ok(None) };
        let differences = difference(self.environment()?.tools(), &read_specs(read_records(path, &[])?)?);
        let (summary, advice) = (
            (!differences.is_empty()).then(|| differences.join("; ") + "."),
            "Copy the production definitions, or the agent learns the simulator.",
        );
        Ok(Some(verdict("production_tools", summary, "The tools are defined as in production.", advice)))
    }

    /// Plays the baseline's calls twice in one environment, and once in another. Only state tells the first two apart.
    pub(super) fn replay_checks(&self, baseline: &Rollouts) -> Result<Vec<Finding>> {
        if self.pipeline.has_agent() {
            return Ok(Vec::new());
        }
        let tasks = self.tasks()?;
        let tasks: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
        let play = |environment: &Environment| {
            let mut told = Told::new();
            for (row, episode) in baseline.iter().filter(|(_, episode)| !episode.calls.is_empty()).take(EPISODES) {
                let task = tasks.get(&row.task_id).map(|row| row.task()).unwrap_or_default();
                let mut session = environment.start(&task)?;
                for call in episode.calls.iter().filter_map(|call| call.well_formed()) {
                    let outcome = session.call(&call, Instant::now() + Duration::from_secs(3600))?.outcome;
                    told.push((row.rollout_id.clone(), call.name, outcome.map(|outcome| outcome.text)));
                }
            }
            anyhow::Ok(told)
        };
        let (used, fresh) = (self.new_environment()?, play(&self.new_environment()?)?);
        let (first, again) = (play(&used)?, play(&used)?);
        if first.is_empty() {
            let unchecked = Finding::new(
                "determinism",
                Severity::Note,
                "The baseline called no tool, so none was checked.",
                "Warm it up on demonstrations that do.",
            );
            return Ok(Vec::from_iter((!used.tools().is_empty()).then_some(unchecked)));
        }
        let compare = |rule, other: &Told, cause: &str, advice| {
            let differing = Vec::from_iter(first.iter().zip(other).filter(|(a, b)| a != b).map(|(call, _)| call));
            let summary = differing.first().map(|(_, tool, _)| {
                format!("{} of {} calls, such as of `{tool}`, {cause}.", differing.len(), first.len())
            });
            let examples = differing.first().map(|(id, ..)| id.clone()).into_iter().collect();
            Finding {
                examples,
                ..verdict(rule, summary, format!("{} calls gave the same results again.", first.len()), advice)
            }
        };
        let determinism = compare(
            "determinism",
            &fresh,
            "gave another result in a new environment",
            "One episode can get different rewards. Take clocks, chance and shared state out of the tool, or replay it.",
        );
        let isolation = compare(
            "isolation",
            &again,
            "gave another result after other episodes",
            "State outlives an episode. Set stateful = true for a server, or keep a Python tool's state in a class.",
        );
        // Chance would fail both.
        Ok([(determinism.severity == Severity::Ok).then_some(isolation), Some(determinism)]
            .into_iter()
            .rev()
            .flatten()
            .collect())
    }
}
