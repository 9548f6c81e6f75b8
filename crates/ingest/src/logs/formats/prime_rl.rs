//! prime-rl's `rollouts/step_N/`: verifiers' records, as `train_rollouts.jsonl` or as `train/all/traces.jsonl`.

use anyhow::Result;
use rollbook_core::{Record, Split};
use serde_json::Value;

use super::{Source, Stated, text, verifiers, whole_number};
use crate::fields::{first, into_text};
use crate::logs::path_hints::PathHints;

pub(in crate::logs) fn wrote(record: &Value, hints: &PathHints) -> bool {
    verifiers::wrote(record) && (hints.folder_step.is_some() || record["run"]["type"] == "train")
}

pub(super) fn read(fields: &mut Record, source: &Source<'_>) -> Result<Stated> {
    let mut stated = verifiers::read(fields, source)?;
    // Each environment numbers its examples from 0.
    if let Some(environment) = text(fields, &["env_name", "task"]).filter(|_| stated.family.is_none()) {
        stated.task_id = stated.task_id.map(|id| format!("{environment}/{}", into_text(id)).into());
        stated.family = Some(environment);
    }
    // An episode is filed under the step in which it ended, and its group belongs to the step that began it.
    stated.step = first(fields, &["episode.run.work.step"]).and_then(whole_number).or(stated.step);
    let is_held_out = match text(fields, &["episode.run.work.type"]) {
        Some(work) => work == "eval",
        None => source.hints.below_step.iter().any(|name| name.starts_with("eval")),
    };
    stated.split = Some(if is_held_out { Split::Val } else { Split::Train });
    Ok(stated.or_step_in_path(source.hints.folder_step))
}
