//! Stored rollouts as OpenAI chat JSONL.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use anyhow::Result;
use rollbook_core::{Episode, Record, refuse};
use rollbook_journal::{IMPORTED, Journal, Selection};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{PolicyRow, RewardKind, RewardRow, RolloutRow, Source, TaskRow, from_json_column};
use rollbook_store::{EpisodeRows, Store};
use serde_json::{Value, json};

/// Writes a line for each selected rollout, and returns how many. With `is_bare`, a line has only
/// `messages` and `tools`, for services that refuse other fields.
pub fn export_rollouts(store: &Store, selection: &Selection, is_bare: bool, out: &mut dyn Write) -> Result<usize> {
    let journals = selection.journals(store)?;
    let filtered = selection.filtered(store, &journals)?;
    let mut count = 0;
    for journal in journals {
        let tasks: Vec<TaskRow> = store.rows(&journal.files(|_| true))?;
        let answers: HashMap<_, _> = tasks.into_iter().map(|task| (task.task_id, task.expected)).collect();
        let tools = tools(&journal)?;
        let own_reward =
            journal.reward_in_force().and_then(|label| label.rsplit_once('@')).map_or(IMPORTED, |(name, _)| name);
        for set in selection.sets(&journal) {
            let files = journal.set_files(set, |_| true);
            let mut rewards = None;
            let is_chosen = |rollout: &RolloutRow| {
                filtered.as_ref().is_none_or(|ids: &BTreeSet<_>| ids.contains(&rollout.rollout_id))
            };
            EpisodeRows::visit(store, &files, is_chosen, |rollout, episode| {
                let mut metadata = from_json_column(rollout.metadata.as_deref())?;
                let tools =
                    if rollout.source == Source::Imported { metadata.shift_remove("tools") } else { tools.clone() };
                let mut line = Record::from_iter([("messages".to_owned(), episode.openai_messages().into())]);
                line.extend(tools.map(|tools| ("tools".to_owned(), tools)));
                if !is_bare {
                    let rewards = match &mut rewards {
                        Some(known) => known,
                        unknown => unknown.insert(current_rewards(&Snapshot::for_stage(store, files.clone()))?),
                    };
                    let expected = answers
                        .get(&rollout.task_id)
                        .and_then(Option::as_deref)
                        .map(serde_json::from_str)
                        .transpose()?;
                    line.extend(further_fields(
                        &rollout,
                        &episode,
                        expected,
                        &rewards.remove(&rollout.rollout_id).unwrap_or_default(),
                        own_reward,
                        metadata,
                    ));
                }
                count += 1;
                Ok(writeln!(out, "{}", Value::from(line))?)
            })?;
        }
    }
    if count == 0 {
        refuse!("the selection holds no rollout");
    }
    Ok(count)
}

fn current_rewards(snapshot: &Snapshot) -> Result<HashMap<String, Vec<RewardRow>>> {
    let mut by_rollout = HashMap::<_, Vec<_>>::new();
    for row in snapshot
        .query(&Script::new("export", "select * from current_rewards order by reward_name"))?
        .read::<RewardRow>()?
    {
        by_rollout.entry(row.rollout_id.clone()).or_default().push(row);
    }
    Ok(by_rollout)
}

/// The tools that a pipeline's run offers, if it has any.
fn tools(journal: &Journal) -> Result<Option<Value>> {
    let files = journal.policy_files(journal.latest_policy());
    let Some(policy) = journal.store().rows::<PolicyRow>(&files)?.pop() else { return Ok(None) };
    let specs = serde_json::from_str::<Value>(&policy.settings)?["tools"].take();
    let tools: Vec<_> =
        specs.as_array().into_iter().flatten().map(|spec| json!({"type": "function", "function": spec})).collect();
    Ok((!tools.is_empty()).then(|| tools.into()))
}

/// Under the names that `import` reads back.
fn further_fields(
    rollout: &RolloutRow,
    episode: &Episode,
    expected: Option<Value>,
    rewards: &[RewardRow],
    own_reward: &str,
    metadata: Record,
) -> Record {
    let training: Vec<_> = rewards.iter().filter(|row| row.kind == RewardKind::Training).collect();
    let own =
        training.iter().find(|row| row.reward_name == own_reward).or(training.first().filter(|_| training.len() == 1));
    let fields = [
        ("rollout_id", json!(rollout.rollout_id)),
        ("task_id", json!(rollout.task_id)),
        ("split", json!(rollout.split)),
        ("step", json!(rollout.step)),
        ("group_id", json!(rollout.step.map(|_| &rollout.group_id))),
        ("expected", json!(expected)),
        ("stop_reason", json!(rollout.stop_reason)),
        ("error", json!(rollout.error)),
        ("call_statuses", episode.calls.iter().map(|call| json!(call.status)).collect()),
        ("reward", json!(own.and_then(|row| row.reward))),
        ("rewards", rewards.iter().map(|row| (row.reward_name.clone(), row.reward)).collect()),
        ("metadata", metadata.into()),
    ];
    let says_something = |(_, value): &(_, Value)| ![json!(null), json!({})].contains(value);
    fields.into_iter().filter(says_something).map(|(name, value)| (name.to_owned(), value)).collect()
}
