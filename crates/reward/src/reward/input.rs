//! A rollout as a program or a judge's prompt gets it. `docs/rewards.md` lists the fields.

use anyhow::Result;
use rollbook_core::Episode;
use rollbook_store::rows::{RolloutRow, Source, TaskRow, from_json_column};
use serde_json::{Value, json};

/// It holds no rollout id, so that equal episodes share one verdict.
pub(super) fn of(rollout: &RolloutRow, task: Option<&TaskRow>, episode: &Episode) -> Result<Value> {
    let calls = episode.calls.iter().map(|call| {
        let arguments = call.well_formed().map_or(call.arguments.as_str().into(), |call| Value::from(call.arguments));
        let caller = episode.messages[call.message_index].role;
        json!({"turn": call.turn, "caller": caller, "name": call.name, "arguments": arguments, "result": call.result, "status": call.status})
    });
    let messages = episode.openai_messages();
    Ok(json!({
        "task_id": rollout.task_id,
        "prompt": episode.prompt(),
        "input": from_json_column(task.map(|task| task.input.as_str()))?,
        "expected": task.and_then(|task| task.expected.as_deref()).map(serde_json::from_str::<Value>).transpose()?,
        "turn_count": messages.iter().filter(|message| message["role"] == "assistant").count(),
        "messages": messages,
        "tool_calls": calls.collect::<Value>(),
        "final_text": episode.final_text(),
        "stop_reason": episode.stop_reason,
        "final_state": from_json_column(episode.final_state.as_deref())?,
        "agent_report": from_json_column(episode.agent_report.as_deref())?,
        "metadata": from_json_column(rollout.metadata.as_deref())?,
        "step": rollout.step,
        "sampled_tokens": rollout.sampled_tokens,
        "context_tokens": rollout.context_tokens,
    }))
}

pub(super) fn example() -> Value {
    let episode = Episode::new(Vec::new());
    of(&RolloutRow::new("", Default::default(), Source::Sampled, &episode), None, &episode).unwrap_or_default()
}
