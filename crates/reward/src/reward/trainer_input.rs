//! A rollout as the reward functions of TRL and verl are shown it: the task's row as its file had it, and the text as sampled.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use rollbook_chat::Vocabulary;
use rollbook_core::{Episode, Record, Role, Split, Turn};
use rollbook_store::rows::{AnswerRow, RolloutRow, TaskRow, from_json_column};
use serde_json::{Value, json};

/// What the rollouts of a run have in common.
pub(super) struct TrainerInputs {
    /// The columns of each task's answer, by its id.
    answers: HashMap<String, String>,
    /// These are the columns that any task has. A task that lacks one is shown `None`.
    columns: BTreeSet<String>,
    vocabulary: Option<Arc<Vocabulary>>,
}

impl TrainerInputs {
    pub(super) fn new(tasks: &[TaskRow], answers: Vec<AnswerRow>, vocabulary: Option<Arc<Vocabulary>>) -> Result<Self> {
        let mut columns = BTreeSet::new();
        for task in tasks {
            columns.extend(from_json_column(Some(&task.input))?.into_iter().map(|(name, _)| name));
        }
        Ok(Self { answers: answers.into_iter().map(|row| (row.task_id, row.columns)).collect(), columns, vocabulary })
    }

    pub(super) fn of(&self, rollout: &RolloutRow, task: Option<&TaskRow>, episode: &Episode) -> Result<Value> {
        let expected = task.and_then(|task| task.expected.as_deref()).map(serde_json::from_str::<Value>).transpose()?;
        let answer_columns = match self.answers.get(&rollout.task_id) {
            Some(columns) => from_json_column(Some(columns))?,
            None => Record::from_iter(expected.clone().map(|expected| ("expected".to_owned(), expected))),
        };
        let answer = if answer_columns.len() == 1 { answer_columns.values().next().cloned() } else { expected };
        let mut row = from_json_column(task.map(|task| task.input.as_str()))?;
        answer_columns.into_iter().for_each(|(name, value)| put_back(&mut row, &name, value));

        let is_sampled = |message: &rollbook_core::Message| message.role == Role::Assistant && !message.is_example();
        let start = episode.messages.iter().position(is_sampled).unwrap_or(episode.messages.len());
        let mut prompt = self.messages(episode)?;
        let completion = prompt.split_off(start);
        let completion_ids = completion_ids(&episode.turns);
        let completion_text = match self.decode(&completion_ids)? {
            Some(text) => text,
            None => Vec::from_iter(completion.iter().map(as_text)).join("\n"),
        };
        // A training rollout is sampled before its step, and a held-out one after.
        let steps_done = rollout.step.unwrap_or(0).saturating_sub(usize::from(rollout.split == Some(Split::Train)));
        Ok(json!({
            "row": row,
            "columns": self.columns,
            "answer": answer,
            "prompt": prompt,
            "completion": completion,
            "completion_text": completion_text,
            "completion_ids": completion_ids,
            "state": from_json_column(episode.final_state.as_deref())?,
            "steps_done": steps_done,
            "turn_count": rollout.turn_count,
        }))
    }

    fn decode(&self, ids: &[u32]) -> Result<Option<String>> {
        self.vocabulary.as_ref().filter(|_| !ids.is_empty()).map(|vocabulary| vocabulary.decode_plain(ids)).transpose()
    }

    /// A reward for a format needs the tags and the spacing that parsing removes, so a reply is given as it was sampled.
    fn messages(&self, episode: &Episode) -> Result<Vec<Value>> {
        let mut turns = episode.turns.iter();
        let mut messages = Vec::new();
        for message in &episode.messages {
            let turn = if message.role == Role::Assistant { turns.next() } else { None };
            let sampled = turn
                .filter(|_| message.tool_calls.is_empty())
                .map_or(Ok(None), |turn| self.decode(&turn.sampled_ids))?;
            let reasoning = message.reasoning.as_ref().map(|text| format!("<think>\n{text}\n</think>\n"));
            let content = sampled.unwrap_or_else(|| reasoning.unwrap_or_default() + &message.content);
            let mut written = json!({"role": message.role, "content": content});
            if !message.tool_calls.is_empty() {
                written["tool_calls"] =
                    message.tool_calls.iter().map(|call| json!({"type": "function", "function": call})).collect();
            }
            messages.push(written);
        }
        for call in &episode.calls {
            if let Some(index) = call.result_index {
                messages[index]["name"] = call.name.clone().into();
            }
        }
        Ok(messages)
    }
}

/// A name with dots goes back into the column that it came out of.
fn put_back(row: &mut Record, name: &str, value: Value) {
    match name.split_once('.').and_then(|(outer, inner)| Some((row.get_mut(outer)?.as_object_mut()?, inner))) {
        Some((column, inner)) => put_back(column, inner, value),
        None => _ = row.insert(name.to_owned(), value),
    }
}

/// All that follows the prompt, tool results too. The context of a new branch only repeats what came before.
fn completion_ids(turns: &[Turn]) -> Vec<u32> {
    let added = turns.iter().flat_map(|turn| {
        let context = if turn.parent_turn.is_some() { &turn.context_ids[..] } else { &[] };
        context.iter().chain(&turn.sampled_ids)
    });
    added.copied().collect()
}

/// Writes out a message of a rollout that has no tokens.
fn as_text(message: &Value) -> String {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let calls = calls.map(|call| format!("<tool_call>{}</tool_call>", call["function"]));
    message["content"].as_str().unwrap_or_default().to_owned() + &String::from_iter(calls)
}
