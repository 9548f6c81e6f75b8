//! Rollouts in full, each with all that the store says of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use rollbook_core::Record;
use rollbook_query::Snapshot;
use serde_json::{Value, json};

use super::{RunView, ask};

/// Each is a field of an episode, the table that fills it, that table's columns and their order.
const PARTS: [[&str; 4]; 7] = [
    ["messages", "messages", "message_index, turn, role, content, reasoning", "message_index"],
    ["calls", "tool_calls", "message_index, name, arguments, status", "turn, call_index"],
    [
        "rewards",
        "rewards",
        "reward_name, reward_version, kind, reward, missing_reason, turn_rewards, components",
        "kind desc, reward_name, reward_version",
    ],
    ["reasons", "verdicts", "reward_name, scorer_version, reason", "reward_name, scorer_version"],
    [
        "advantages",
        "advantages",
        "reward_name, reward_version, method, turn, advantage",
        "reward_name, reward_version, method, turn",
    ],
    ["batches", "batches", "step, excluded_reason", "step"],
    ["marks", "marks", "is_right", "number"],
];
/// The bounds let a query pass over other files.
const IS_CHOSEN: &str = "rollout_id between $first and $last and array_has($ids, rollout_id)";

/// Reads those of `ids` that the run has, by id. With `has_tokens`, each also has its sampled tokens and their log-probabilities.
pub fn episodes(
    files: Snapshot,
    run: &RunView,
    ids: &BTreeSet<String>,
    has_tokens: bool,
) -> Result<BTreeMap<String, Value>> {
    if ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let snapshot = files.with_table("listed", run.listed.clone());
    let chosen = json!({"ids": ids, "first": ids.first(), "last": ids.last()});
    let select = |table: &str, columns: &str, order: &str| {
        let sql = format!("select rollout_id, {columns} from {table} where {IS_CHOSEN} order by {order}");
        by_rollout(ask(&snapshot, &sql, chosen.clone())?.records()?)
    };
    let facts = "run_id, group_id, task_id, source, split, step, policy_version, stop_reason, error, file, line, final_state, metadata";
    let mut episodes = BTreeMap::new();
    for (id, mut rows) in select("rollouts", facts, "rollout_id")? {
        episodes.insert(id.clone(), json!({"rollout_id": id, "facts": rows.pop()}));
    }
    let mut parts = vec![("grades", select("listed", "reward, success, is_overpaid", "rollout_id")?)];
    for [field, table, columns, order] in PARTS {
        parts.push((field, select(table, columns, order)?));
    }
    if has_tokens {
        let mut turns = select("turns", "turn, sampled_ids, logprobs", "turn")?;
        add_texts(&snapshot, run.name(), &mut turns)?;
        parts.push(("turns", turns));
    }
    let task_ids =
        Vec::from_iter(episodes.values().map(|episode| &episode["facts"]["task_id"]).chain([&json!("")]).cloned());
    let sql = "select task_id, prompt, expected, family, input from tasks where array_has($ids, task_id)";
    let tasks = ask(&snapshot, sql, json!({"ids": task_ids}))?.records()?;
    let tasks = HashMap::<_, _>::from_iter(tasks.iter().map(|task| (&task["task_id"], task)));
    for (id, episode) in &mut episodes {
        episode["task"] = json!(tasks.get(&episode["facts"]["task_id"]));
        for (field, rows) in &mut parts {
            episode[*field] = rows.remove(id).unwrap_or_default().into();
        }
    }
    Ok(episodes)
}

fn by_rollout(rows: Vec<Record>) -> Result<HashMap<String, Vec<Record>>> {
    let mut grouped = HashMap::<_, Vec<_>>::new();
    for mut row in rows {
        let id = serde_json::from_value(row.shift_remove("rollout_id").unwrap_or_default())?;
        grouped.entry(id).or_default().push(row);
    }
    Ok(grouped)
}

/// Gives each turn the `tokens` that its ids stand for, if the run has a tokenizer.
fn add_texts(snapshot: &Snapshot, run: &str, turns: &mut HashMap<String, Vec<Record>>) -> Result<()> {
    let ids_of =
        |turn: &Record| Vec::from_iter(turn["sampled_ids"].as_array().into_iter().flatten().filter_map(Value::as_i64));
    let ids = BTreeSet::from_iter(turns.values().flatten().flat_map(ids_of));
    if ids.is_empty() || snapshot.files().iter().all(|file| file.tokenizer_of().is_none()) {
        return Ok(());
    }
    let sql = "select id, decode_tokens([id], $run) from (select unnest($ids) as id)";
    let texts = ask(snapshot, sql, json!({"ids": ids, "run": run}))?.read::<(i64, Option<String>)>()?;
    let texts = HashMap::<_, _>::from_iter(texts);
    for turn in turns.values_mut().flatten() {
        let tokens = ids_of(turn).iter().map(|id| json!(texts.get(id))).collect();
        turn.insert("tokens".to_owned(), tokens);
    }
    Ok(())
}
