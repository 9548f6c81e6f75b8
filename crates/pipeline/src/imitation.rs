//! What a warm-up may imitate, and as which tokens.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{Episode, Sequence, content_hash};
use rollbook_journal::Journal;
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{SplitRow, TaskRow, from_json_column};

use crate::context::Context;

/// Gives the tokens of an episode as this model would have sampled them.
pub(crate) fn sequences(context: &Context<'_>, journal: &Journal, episode: &Episode) -> Result<Vec<Sequence>> {
    let messages = episode.to_imitate(context.settings().tasks.system.as_deref());
    Sequence::from_turns(&context.chat(journal)?.demonstrate(&messages)?)
}

/// Gives each stored rollout that fits `condition` the split of the task that it attempts, so that none of a held-out task is imitated.
///
/// A task claims a rollout by its id, by its prompt, or by the `task_id`, `rollout_id` or `prompt` among
/// its columns. The claim extends to all rollouts of the same task in that run, and a held-out claim wins.
pub(crate) fn inherited_splits(stored: &Snapshot, tasks: &[TaskRow], condition: &str) -> Result<Vec<SplitRow>> {
    let mut claims: HashMap<String, &TaskRow> = HashMap::new();
    for task in tasks {
        let input = from_json_column(Some(&task.input))?;
        let column = |name| input.get(name).and_then(|value| value.as_str());
        let ids = [Some(task.task_id.as_str()), Some(&task.content_hash), column("task_id"), column("rollout_id")];
        for key in ids.into_iter().flatten().map(str::to_owned).chain(column("prompt").map(content_hash)) {
            claim(claims.entry(key).or_insert(task), task);
        }
    }
    let sql = format!(
        "select run_id, task_id, rollouts.rollout_id, prompt from rollouts left join (
            select rollout_id, first_value(content order by message_index) as prompt from messages
            where role = 'user' and rollout_id in (select rollout_id from rollouts where {condition}) group by rollout_id
        ) as openings on openings.rollout_id = rollouts.rollout_id where {condition} order by 3"
    );
    let rollouts: Vec<(String, String, String, Option<String>)> =
        stored.query(&Script::new("inheriting splits", &sql))?.read()?;
    let mut by_source = HashMap::new();
    for (run, task_id, rollout_id, prompt) in &rollouts {
        let hash = prompt.as_deref().map(content_hash);
        for &task in [task_id, rollout_id].into_iter().chain(&hash).filter_map(|key| claims.get(key)) {
            claim(by_source.entry((run, task_id)).or_insert(task), task);
        }
    }
    let rows = rollouts.iter().filter_map(|(run, task_id, rollout_id, _)| {
        let task = by_source.get(&(run, task_id))?;
        Some(SplitRow {
            run_id: task.run_id.clone(),
            rollout_id: rollout_id.clone(),
            task_id: task.task_id.clone(),
            split: task.split?,
        })
    });
    Ok(rows.collect())
}

fn claim<'a>(holder: &mut &'a TaskRow, task: &'a TaskRow) {
    if task.split > holder.split {
        *holder = task;
    }
}
