//! Plays the lazy policies through the environment.

use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_audit::checks::{LazyPolicy, LazyTool, lazy_finding, lazy_policies};
use rollbook_core::{Call, CallStatus, Episode, Message, Role, StopReason, Task, ToolCall};
use rollbook_env::Environment;
use rollbook_journal::Journal;
use rollbook_store::rows::Severity;
use serde_json::json;

use super::reward::grade;
use crate::context::Context;

/// A judge is paid for each policy on each task, so it gets only this many, spread over all.
const JUDGED_TASKS: usize = 20;
const TASKS_AT_ONCE: usize = 1000;

pub(super) fn check(context: &Context<'_>, journal: &Journal) -> Result<Finding> {
    if context.pipeline.has_agent() {
        let summary = "No lazy policy was played, since your agent has its own environment.";
        return Ok(Finding::new("lazy_policies", Severity::Note, summary, ""));
    }
    let settings = context.settings();
    let evaluation = &context.scripts().evaluation;
    let environment = context.environment(journal)?;
    let tools = environment.tools().iter().map(|spec| {
        let declared = settings.environment.tools.get(&spec.name);
        let language = declared.and_then(|tool| json!(tool.run).as_str().map(str::to_owned));
        LazyTool { spec, language, ends_episode: declared.is_some_and(|tool| tool.ends_episode) }
    });
    let all_tasks = context.tasks(journal)?;
    let policies = lazy_policies(&all_tasks, &Vec::from_iter(tools), evaluation);
    let stride = if evaluation.asks_a_model() { all_tasks.len().div_ceil(JUDGED_TASKS).max(1) } else { 1 };
    let tasks = Vec::from_iter(all_tasks.iter().step_by(stride));

    let mut passed = vec![Vec::new(); policies.len()];
    let mut played = 0;
    for (number, some) in tasks.chunks(TASKS_AT_ONCE).enumerate() {
        let mut episodes = Vec::new();
        for (index, &row) in some.iter().enumerate() {
            context.progress.advance(
                "tasks for lazy policies",
                (number * TASKS_AT_ONCE + index) as u64,
                tasks.len() as u64,
            );
            let task = row.task();
            // Without a call, the environment is the same whatever the reply.
            let idle = play(environment, &task, None);
            for LazyPolicy { call, reply, .. } in &policies {
                let mut episode =
                    call.as_ref().map_or_else(|| idle.clone(), |call| play(environment, &task, Some(call)));
                if episode.stop_reason == StopReason::Unknown {
                    episode.messages.push(Message::new(Role::Assistant, reply));
                    episode.stop_reason = StopReason::Completed;
                }
                episodes.push((row, episode));
            }
        }
        let grades =
            grade(context, journal, &Vec::from_iter(episodes.iter().map(|(row, episode)| (*row, episode))), false)?;
        played +=
            grades.chunks(policies.len()).filter(|of_task| of_task.iter().any(|grade| grade.is_evaluated)).count();
        for (index, _) in grades.iter().enumerate().filter(|(_, grade)| grade.is_success) {
            passed[index % policies.len()].push(some[index / policies.len()].task_id.clone());
        }
    }
    context.progress.advance("tasks for lazy policies", 1, 1);
    Ok(lazy_finding(&policies, &passed, played, all_tasks.len(), settings.check.max_lazy_success))
}

/// Plays an episode up to its reply. Its stop reason is `Unknown` if it is still waiting for that.
fn play(environment: &Environment, task: &Task, call: Option<&ToolCall>) -> Episode {
    let mut episode = Episode::new(task.opening());
    let mut act = || {
        let mut session = environment.start(task)?;
        episode.messages = session.opening();
        if let Some(call) = call {
            let Some(outcome) = session.call(call, Instant::now() + Duration::from_secs(3600))?.outcome else {
                episode.stop_reason = StopReason::ReplayMiss;
                return Ok(());
            };
            if outcome.status == CallStatus::Ok && session.is_ended_by(&call.name) {
                episode.stop_reason = StopReason::Completed;
            }
            let message_index = episode.messages.len();
            episode.calls.push(Call {
                turn: episode.messages.iter().filter(|message| message.role == Role::Assistant).count(),
                message_index,
                result_index: Some(message_index + 1),
                name: Some(call.name.clone()),
                arguments: json!(call.arguments).to_string(),
                result: Some(outcome.text.clone()),
                status: outcome.status,
                ..Call::default()
            });
            episode.messages.push(Message { tool_calls: vec![call.clone()], ..Message::new(Role::Assistant, "") });
            episode.messages.push(Message::new(Role::Tool, outcome.text));
        }
        episode.final_state = session.finish()?;
        anyhow::Ok(())
    };
    if let Err(cause) = act() {
        episode.stop_reason = StopReason::EnvironmentError;
        episode.error = Some(format!("{cause:#}"));
    }
    episode
}
