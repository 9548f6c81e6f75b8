//! `rollbook show`: one episode, turn by turn, with its rewards.

use std::fmt::Write as _;
use std::io::Write;

use anyhow::Result;
use rollbook_core::{CallStatus, Missing, Progress, Role, one_line, refuse};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{
    AdvantageRow, BatchRow, MessageRow, RewardKind, RewardRow, RolloutRow, TaskRow, ToolCallRow,
};
use rollbook_store::{Row, Store};

use crate::text::{printable, sql_literal};

pub(crate) fn print(
    store: &Store,
    rollout_id: Option<&str>,
    progress: &dyn Progress,
    out: &mut impl Write,
) -> Result<()> {
    let snapshot = Snapshot::of_readable(store, |warning| progress.note(warning))?;
    let choice = rollout_id.map_or("order by step desc nulls last, rollout_id limit 1".to_owned(), |id| {
        format!("where rollout_id = {}", sql_literal(id))
    });
    let Some(rollout) = select::<RolloutRow>(&snapshot, &choice)?.pop() else {
        let wanted = rollout_id.map_or(String::new(), |id| format!(" `{id}`"));
        refuse!("the store has no rollout{wanted}; list them with: rollbook sql \"select rollout_id from rollouts\"");
    };
    let own = |order: &str| format!("where rollout_id = {} order by {order}", sql_literal(&rollout.rollout_id));
    let task =
        format!("where run_id = {} and task_id = {}", sql_literal(&rollout.run_id), sql_literal(&rollout.task_id));

    let mut text = String::new();
    heading(&mut text, &rollout, select(&snapshot, &task)?.pop())?;
    conversation(&mut text, select(&snapshot, &own("message_index"))?, &select(&snapshot, &own("turn, call_index"))?)?;
    let by_reward = own("reward_name, reward_version");
    scores(
        &mut text,
        select(&snapshot, &by_reward)?,
        select(&snapshot, &by_reward)?,
        select(&snapshot, &own("step"))?,
    )?;
    Ok(out.write_all(printable(&text).as_bytes())?)
}

fn select<R: Row>(snapshot: &Snapshot, clauses: &str) -> Result<Vec<R>> {
    snapshot.query(&Script::new("show", &format!("select * from {} {clauses}", R::TABLE)))?.read()
}

fn heading(text: &mut String, rollout: &RolloutRow, task: Option<TaskRow>) -> std::fmt::Result {
    field(text, "rollout", &rollout.rollout_id)?;
    let split = rollout.split.map_or(String::new(), |split| format!(" ({split})"));
    field(text, "task", &format!("{}{split}", rollout.task_id))?;
    if let Some(expected) = task.and_then(|task| task.expected) {
        field(text, "expected", &expected)?;
    }
    match rollout.file.as_ref().zip(rollout.line) {
        Some((file, line)) => field(text, "from", &format!("{file}, line {line}"))?,
        None => field(text, "policy", rollout.policy_version.as_deref().unwrap_or("none: a demonstration"))?,
    }
    let error = rollout.error.as_ref().map_or(String::new(), |error| format!(": {error}"));
    field(text, "stopped", &format!("{}{error}", rollout.stop_reason))
}

/// A value stays on its line, so that none can pass for another field.
fn field(text: &mut String, label: &str, value: &str) -> std::fmt::Result {
    writeln!(text, "{label:9} {}", one_line(value.trim_end()))
}

/// Every line of content is indented, so that none can pass for a heading.
fn conversation(text: &mut String, messages: Vec<MessageRow>, calls: &[ToolCallRow]) -> std::fmt::Result {
    for MessageRow { message_index, turn, role, content, reasoning, .. } in messages {
        let mut lines = Vec::from_iter(reasoning.map(|reasoning| format!("(reasoning) {reasoning}")));
        lines.push(content);
        lines.extend(calls.iter().filter(|call| call.message_index == message_index).map(|call| {
            let status = if call.status == CallStatus::Ok { String::new() } else { format!(" ({})", call.status) };
            call.name
                .as_ref()
                .map_or(format!("call{status}"), |name| one_line(&format!("call {name} {}{status}", call.arguments)))
        }));
        match turn.filter(|_| role == Role::Assistant) {
            Some(turn) => writeln!(text, "\n[{role}, turn {turn}]")?,
            None => writeln!(text, "\n[{role}]")?,
        }
        lines.iter().flat_map(|line| line.lines()).try_for_each(|line| writeln!(text, "  {line}"))?;
    }
    writeln!(text)
}

fn scores(
    text: &mut String,
    rewards: Vec<RewardRow>,
    advantages: Vec<AdvantageRow>,
    batches: Vec<BatchRow>,
) -> std::fmt::Result {
    for RewardRow { reward_name, reward_version, kind, reward, missing_reason, components, .. } in rewards {
        let label = if kind == RewardKind::Training { "reward" } else { "eval" };
        let value = reward
            .map_or_else(|| format!("none ({})", missing_reason.unwrap_or(Missing::Null)), |reward| reward.to_string());
        field(text, label, &format!("{reward_name}@{reward_version} = {value} {}", components.unwrap_or_default()))?;
    }
    for AdvantageRow { reward_name, reward_version, method, turn, advantage, .. } in advantages {
        let turn = turn.map_or(String::new(), |turn| format!(" in turn {turn}"));
        let value = advantage.map_or("none".to_owned(), |advantage| format!("{advantage:.4}"));
        field(text, "advantage", &format!("{method} of {reward_name}@{reward_version}{turn} = {value}"))?;
    }
    for BatchRow { run_id, step, excluded_reason, .. } in batches {
        let fate = excluded_reason.map_or("trained on".to_owned(), |reason| format!("left out: {reason}"));
        field(text, "step", &format!("{run_id}@{step}, {fate}"))?;
    }
    Ok(())
}
