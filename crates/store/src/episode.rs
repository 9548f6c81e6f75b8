//! Episodes as rows of the four tables that hold them, and back.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use rollbook_core::{Call, Episode, Message, Role, Turn};

use crate::rows::{MessageRow, RolloutRow, Source, ToolCallRow, TurnRow, from_json_column, to_json_column};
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
        let has_tokens = source == Source::Sampled || episode.turns.iter().any(|turn| !turn.sampled_ids.is_empty());
        let tokens = |count: fn(&Turn) -> usize| has_tokens.then(|| episode.turns.iter().map(count).sum());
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
            call_count: episode.policy_calls().count(),
            sampled_tokens: tokens(|turn| turn.sampled_ids.len()),
            context_tokens: tokens(|turn| turn.context_ids.len()),
            temperature: None,
            top_p: None,
            top_k: None,
            seed: None,
            environment_fingerprint: None,
            seconds: episode.seconds,
            file: None,
            line: None,
            metadata: None,
            final_state: episode.final_state.clone(),
            agent_report: episode.agent_report.clone(),
        }
    }
}

impl EpisodeRows {
    /// Adds `episode` as the rollout that `rollout` describes.
    pub fn push(&mut self, rollout: RolloutRow, episode: Episode) {
        let ids = || (rollout.run_id.clone(), rollout.rollout_id.clone());
        for Call {
            turn,
            call_index,
            message_index,
            result_index,
            call_id,
            name,
            arguments,
            result,
            status,
            seconds,
            replay,
        } in episode.calls
        {
            let (run_id, rollout_id) = ids();
            let caller = episode.messages[message_index].role;
            self.tool_calls.push(ToolCallRow {
                run_id,
                rollout_id,
                turn,
                call_index,
                caller,
                name,
                arguments,
                result,
                status,
                seconds,
                message_index,
                result_index,
                call_id,
                replay,
            });
        }
        let mut turn = None;
        for (message_index, Message { role, content, reasoning, metadata, .. }) in
            episode.messages.into_iter().enumerate()
        {
            if role == Role::Assistant {
                turn = Some(turn.map_or(0, |previous| previous + 1));
            }
            let (run_id, rollout_id) = ids();
            let metadata = to_json_column(metadata);
            self.messages.push(MessageRow {
                run_id,
                rollout_id,
                message_index,
                turn,
                role,
                content,
                reasoning,
                metadata,
            });
        }
        for (turn, Turn { parent_turn, context_ids, sampled_ids, logprobs, kept_ids }) in
            episode.turns.into_iter().enumerate().filter(|(_, turn)| *turn != Turn::default())
        {
            let (run_id, rollout_id) = ids();
            let policy_version = rollout.policy_version.clone();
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

    /// Reads every rollout among `files` into memory.
    #[doc(hidden)]
    pub fn read_all(store: &Store, files: &[File]) -> Result<Vec<(RolloutRow, Episode)>> {
        let mut all = Vec::new();
        let keep = |rollout, episode| {
            all.push((rollout, episode));
            Ok(())
        };
        Self::visit(store, files, |_| true, keep)?;
        Ok(all)
    }

    /// Sorts files into those that belong together. The rows of one rollout are in files of one name, in the folders of their tables.
    #[doc(hidden)]
    pub fn sets(files: &[File]) -> Vec<Vec<File>> {
        let mut sets: BTreeMap<_, Vec<File>> = BTreeMap::new();
        files.iter().for_each(|file| sets.entry(file.path.splitn(3, '/').last()).or_default().push(file.clone()));
        sets.into_values().collect()
    }

    /// Calls `visit` with each rollout among `files` that `select` picks. Only one set of files is held at a time.
    pub fn visit(
        store: &Store,
        files: &[File],
        mut select: impl FnMut(&RolloutRow) -> bool,
        mut visit: impl FnMut(RolloutRow, Episode) -> Result<()>,
    ) -> Result<()> {
        for set in Self::sets(files) {
            let mut rollouts: Vec<RolloutRow> = store.rows(&set)?;
            rollouts.retain(&mut select);
            if !rollouts.is_empty() {
                let messages = store.rows(&set)?;
                let tool_calls = store.rows(&set)?;
                let turns = store.rows(&set)?;
                let episodes = Self { rollouts, messages, tool_calls, turns }.into_episodes()?;
                episodes.into_iter().try_for_each(|(rollout, episode)| visit(rollout, episode))?;
            }
        }
        Ok(())
    }

    fn into_episodes(self) -> Result<Vec<(RolloutRow, Episode)>> {
        let mut messages = ByRollout::new();
        let mut calls = ByRollout::new();
        let mut turns = ByRollout::new();
        for MessageRow { rollout_id, role, content, reasoning, metadata, .. } in self.messages {
            let metadata = from_json_column(metadata.as_deref())?;
            messages.entry(rollout_id).or_default().push(Message {
                reasoning,
                metadata,
                ..Message::new(role, content)
            });
        }
        for ToolCallRow {
            rollout_id,
            turn,
            call_index,
            name,
            arguments,
            result,
            status,
            seconds,
            message_index,
            result_index,
            call_id,
            replay,
            ..
        } in self.tool_calls
        {
            calls.entry(rollout_id).or_default().push(Call {
                turn,
                call_index,
                message_index,
                result_index,
                call_id,
                name,
                arguments,
                result,
                status,
                seconds,
                replay,
            });
        }
        for TurnRow { rollout_id, turn, parent_turn, context_ids, sampled_ids, logprobs, kept_ids, .. } in self.turns {
            let earlier = turns.entry(rollout_id).or_default();
            earlier.resize(turn, Turn::default());
            earlier.push(Turn { parent_turn, context_ids, sampled_ids, logprobs, kept_ids });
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
                final_state: rollout.final_state.clone(),
                agent_report: rollout.agent_report.clone(),
            };
            for call in &episode.calls {
                let last = call.message_index.max(call.result_index.unwrap_or(0));
                ensure!(last < episode.messages.len(), "the rollout {id} is damaged: a call has no message");
                episode.messages[call.message_index].tool_calls.extend(call.well_formed());
            }
            Ok((rollout, episode))
        });
        episodes.collect()
    }
}

type ByRollout<T> = HashMap<String, Vec<T>>;
