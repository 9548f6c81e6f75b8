//! Checks of an environment that gives its own rewards. It is played whole, with turns that were written beforehand.

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_audit::checks::{LazyPolicy, lazy_finding, lazy_policies};
use rollbook_core::{Episode, Message, Role, StopReason, Task};
use rollbook_journal::Journal;
use rollbook_rollout::{Harness, Policy, Recital, Start};
use rollbook_store::rows::{RolloutRow, Severity, TaskRow};
use serde_json::Value;

use super::reward::grade;
use crate::context::Context;

const REPLAYED_EPISODES: usize = 12;
const LAZY_TASKS_OF_OPENENV: usize = 100;
/// Each of its episodes starts a process.
const LAZY_TASKS_OF_VERIFIERS: usize = 5;

/// An episode, before it is played.
struct Script {
    task: Task,
    /// The tokens of each turn.
    turns: Vec<Vec<u32>>,
}

fn play(context: &Context<'_>, journal: &Journal, scripts: &[Script]) -> Result<Vec<Episode>> {
    let settings = &context.settings().rollout;
    let agent = context.agent()?;
    agent.iter().try_for_each(|agent| agent.wake())?;
    let harness = Harness {
        chat: context.chat(journal)?,
        environment: context.environment(journal)?,
        agent: agent.as_deref(),
        sampling: settings.sampling(),
        budgets: settings.budgets(),
    };
    let mut episodes = Vec::new();
    for some in scripts.chunks(settings.max_concurrency) {
        let mut recital = Recital::default();
        let mut starts = Vec::new();
        for (seed, script) in (0..).zip(some) {
            recital.add(seed, script.turns.iter().cloned());
            starts.push(Start { id: "check", task: &script.task, seed });
        }
        episodes.extend(harness.play(Policy::Local(&mut recital), &starts));
    }
    Ok(episodes)
}

/// Plays some of the baseline again, token for token, to see whether the environment answers and rewards as it did.
pub(super) fn determinism(
    context: &Context<'_>,
    journal: &Journal,
    baseline: &[(RolloutRow, Episode)],
) -> Result<Finding> {
    let tasks = context.tasks(journal)?;
    let mut originals = Vec::new();
    let mut scripts = Vec::new();
    for (rollout, episode) in baseline.iter().filter(|(_, episode)| can_be_recited(episode)).take(REPLAYED_EPISODES) {
        let Some(task) = tasks.iter().find(|task| task.task_id == rollout.task_id) else { continue };
        let turns = episode.turns.iter().map(|turn| turn.sampled_ids.clone()).collect();
        scripts.push(Script { task: task.task(), turns });
        originals.push((&rollout.rollout_id, episode));
    }
    let again = play(context, journal, &scripts)?;
    // The turns of a role that is not trained were not kept, so an episode that needs them fails for want of a sampler.
    let has_other_roles = context.settings().uses_verifiers();
    let pairs = originals.iter().zip(&again);
    let pairs =
        Vec::from_iter(pairs.filter(|(_, again)| !has_other_roles || again.stop_reason != StopReason::SamplerError));
    if pairs.is_empty() {
        return Ok(Finding::new("determinism", Severity::Note, "No episode of the baseline can be played again.", ""));
    }
    let differing = pairs.iter().filter(|((_, first), second)| !are_alike(first, second));
    let examples = Vec::from_iter(differing.map(|((id, _), _)| (*id).clone()));
    let problem = (!examples.is_empty()).then(|| {
        format!("{} of {} episodes were answered or rewarded otherwise when played again.", examples.len(), pairs.len())
    });
    let fine = format!("{} episodes were answered and rewarded the same when played again.", pairs.len());
    let advice =
        "A group's rollouts then differ by luck. Make the environment draw all its chance from its task's seed.";
    Ok(Finding { examples, ..Finding::of_check("determinism", problem, fine, advice) })
}

fn can_be_recited(episode: &Episode) -> bool {
    let is_whole = !episode.stop_reason.is_failure() && episode.stop_reason != StopReason::TimeLimit;
    is_whole && episode.turns.iter().any(|turn| !turn.sampled_ids.is_empty())
}

/// Metrics are left out, since they may be timings.
fn are_alike(first: &Episode, second: &Episode) -> bool {
    let rewards = |episode: &Episode| {
        serde_json::from_str::<Value>(episode.agent_report.as_deref()?).ok().map(|mut report| report["rewards"].take())
    };
    let texts = |episode: &Episode| Vec::from_iter(episode.messages.iter().map(|message| message.content.clone()));
    rewards(first) == rewards(second) && texts(first) == texts(second)
}

/// Plays each lazy policy on some of the tasks. It gives the same reply in every turn.
pub(super) fn lazy(context: &Context<'_>, journal: &Journal) -> Result<Finding> {
    let settings = context.settings();
    let all_tasks = context.tasks(journal)?;
    let policies = lazy_policies(&all_tasks, &[], &context.scripts().evaluation);
    let most = if settings.uses_verifiers() { LAZY_TASKS_OF_VERIFIERS } else { LAZY_TASKS_OF_OPENENV };
    let tasks = Vec::from_iter(all_tasks.iter().step_by(all_tasks.len().div_ceil(most).max(1)));
    let mut passed = Vec::new();
    let mut is_played = vec![false; tasks.len()];
    for (number, policy) in policies.iter().enumerate() {
        context.progress.advance("lazy policies", number as u64, policies.len() as u64);
        let episodes = play(context, journal, &scripts_of(context, journal, policy, &tasks)?)?;
        let grades = grade(context, journal, &Vec::from_iter(tasks.iter().copied().zip(&episodes)), false)?;
        is_played.iter_mut().zip(&grades).for_each(|(is_played, grade)| *is_played |= grade.is_evaluated);
        let successes = tasks.iter().zip(&grades).filter(|(_, grade)| grade.is_success);
        passed.push(successes.map(|(task, _)| task.task_id.clone()).collect());
    }
    context.progress.advance("lazy policies", 1, 1);
    let played = is_played.into_iter().filter(|&is_played| is_played).count();
    Ok(lazy_finding(&policies, &passed, played, all_tasks.len(), settings.check.max_lazy_success))
}

fn scripts_of(
    context: &Context<'_>,
    journal: &Journal,
    policy: &LazyPolicy,
    tasks: &[&TaskRow],
) -> Result<Vec<Script>> {
    let exchange = [Message::new(Role::User, "?"), Message::new(Role::Assistant, &policy.reply)];
    let reply = context.chat(journal)?.demonstrate(&exchange)?.pop().unwrap_or_default().sampled_ids;
    let scripts = tasks.iter().map(|row| {
        let task = row.task();
        let turns = vec![reply.clone(); task.opening().len() + context.settings().rollout.max_turns];
        Script { task, turns }
    });
    Ok(scripts.collect())
}
