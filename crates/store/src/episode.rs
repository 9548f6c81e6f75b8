//! Episodes as rows of the four tables that hold them, and back.

use std::collections::HashMap;

use anyhow::{Context, Result};
use rollbook_core::{Call, Episode, Message, Role, ToolCall, Turn};

use crate::rows::{MessageRow, RolloutRow, Source, ToolCallRow, TurnRow};
use crate::{Draft, File, Store};

/// The rows of some rollouts. Each rollout's messages, calls and turns are in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EpisodeRows {
    /// Rows of `rollouts`.
    pub rollouts: Vec<RolloutRow>,
    /// Rows of `messages`.
    pub messages: Vec<MessageRow>,
    /// Rows of `tool_calls`.
    pub tool_calls: Vec<ToolCallRow>,
    /// Rows of `turns`.
    pub turns: Vec<TurnRow>,
}

impl RolloutRow {
    /// The row of `episode`, with null in every column that says how it was sampled.
    pub fn new(run: &str, [task_id, group_id, rollout_id]: [String; 3], source: Source, episode: &Episode) -> Self {
        let tokens =
            |count: fn(&Turn) -> usize| (source == Source::Sampled).then(|| episode.turns.iter().map(count).sum());
        Self {
            run_id: run.to_owned(),
            rollout_id,
            task_id,
            group_id,
            source,
            split: None,
            phase: None,
            step: None,
            policy_version: None,
            stop_reason: episode.stop_reason,
            error: episode.error.clone(),
            final_text: episode.final_text().map(str::to_owned),
            turn_count: episode.messages.iter().filter(|message| message.role == Role::Assistant).count(),
            call_count: episode.calls.len(),
            sampled_tokens: tokens(|turn| turn.sampled_ids.len()),
            context_tokens: tokens(|turn| turn.context_ids.len()),
            temperature: None,
            top_p: None,
            top_k: None,
            seed: None,
            environment_fingerprint: None,
            seconds: episode.seconds,
            metadata: None,
        }
    }
}

impl EpisodeRows {
    /// Adds `episode` as the rollout that `rollout` describes.
    pub fn push(&mut self, rollout: RolloutRow, episode: Episode) {
        let ids = || (rollout.run_id.clone(), rollout.rollout_id.clone());
        let mut turn = None;
        for (message_index, Message { role, content, reasoning, .. }) in episode.messages.into_iter().enumerate() {
            if role == Role::Assistant {
                turn = Some(turn.map_or(0, |previous| previous + 1));
            }
            let (run_id, rollout_id) = ids();
            self.messages.push(MessageRow { run_id, rollout_id, message_index, turn, role, content, reasoning });
        }
        for Call { turn, call_index, name, arguments, result, status, seconds } in episode.calls {
            let (run_id, rollout_id) = ids();
            self.tool_calls.push(ToolCallRow {
                run_id,
                rollout_id,
                turn,
                call_index,
                name,
                arguments,
                result,
                status,
                seconds,
            });
        }
        for (turn, Turn { parent_turn, context_ids, sampled_ids, logprobs, kept_ids }) in
            episode.turns.into_iter().enumerate()
        {
            let ((run_id, rollout_id), policy_version) = (ids(), rollout.policy_version.clone());
            self.turns.push(TurnRow {
                run_id,
                rollout_id,
                turn,
                parent_turn,
                policy_version,
                context_ids,
                sampled_ids,
                logprobs,
                kept_ids,
            });
        }
        self.rollouts.push(rollout);
    }

    /// Adds all four tables to a draft.
    pub fn write(&self, draft: &mut Draft) -> Result<()> {
        draft.add_rows(&self.rollouts)?;
        draft.add_rows(&self.messages)?;
        draft.add_rows(&self.tool_calls)?;
        draft.add_rows(&self.turns)
    }

    /// Reads all four tables from those among `files` that belong to them.
    pub fn read(store: &Store, files: &[File]) -> Result<Self> {
        Ok(Self {
            rollouts: store.rows(files)?,
            messages: store.rows(files)?,
            tool_calls: store.rows(files)?,
            turns: store.rows(files)?,
        })
    }

    /// Each rollout with its episode, in the order of `rollouts`.
    pub fn into_episodes(self) -> Result<Vec<(RolloutRow, Episode)>> {
        let (mut messages, mut calls, mut turns) = (ByRollout::new(), ByRollout::new(), ByRollout::new());
        for MessageRow { rollout_id, role, content, reasoning, .. } in self.messages {
            messages.entry(rollout_id).or_default().push(Message { role, content, reasoning, tool_calls: Vec::new() });
        }
        for ToolCallRow { rollout_id, turn, call_index, name, arguments, result, status, seconds, .. } in
            self.tool_calls
        {
            calls.entry(rollout_id).or_default().push(Call {
                turn,
                call_index,
                name,
                arguments,
                result,
                status,
                seconds,
            });
        }
        for TurnRow { rollout_id, parent_turn, context_ids, sampled_ids, logprobs, kept_ids, .. } in self.turns {
            turns.entry(rollout_id).or_default().push(Turn {
                parent_turn,
                context_ids,
                sampled_ids,
                logprobs,
                kept_ids,
            });
        }
        let episodes = self.rollouts.into_iter().map(|rollout| {
            let id = &rollout.rollout_id;
            let mut episode = Episode {
                messages: messages.remove(id).unwrap_or_default(),
                calls: calls.remove(id).unwrap_or_default(),
                turns: turns.remove(id).unwrap_or_default(),
                stop_reason: rollout.stop_reason,
                error: rollout.error.clone(),
                seconds: rollout.seconds,
            };
            attach_calls(&mut episode).with_context(|| format!("the rollout {id} is damaged"))?;
            Ok((rollout, episode))
        });
        episodes.collect()
    }
}

type ByRollout<T> = HashMap<String, Vec<T>>;

/// Gives each assistant message its well-formed calls, which are stored only in `tool_calls`.
fn attach_calls(episode: &mut Episode) -> Result<()> {
    let mut replies: Vec<_> = episode.messages.iter_mut().filter(|message| message.role == Role::Assistant).collect();
    for call in &episode.calls {
        if let Some(name) = call.name.clone() {
            let reply = replies.get_mut(call.turn).context("a call has no message")?;
            reply.tool_calls.push(ToolCall { name, arguments: serde_json::from_str(&call.arguments)? });
        }
    }
    Ok(())
}
