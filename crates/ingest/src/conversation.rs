//! From saved messages to an episode: each result is paired with its call.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::Result;
use rollbook_core::{BlameInput, Call, CallStatus, Episode, Message, Role, StopReason, Turn};
use serde_json::Value;

use crate::items;
use crate::json::unpack_lists;
use crate::message::{Saved, SavedCall, SavedResult, Tokens};

struct Conversation {
    episode: Episode,
    /// Assistant messages so far.
    turn_count: usize,
    /// The calls of the latest message that made any, as far as they have no result.
    open: VecDeque<usize>,
    /// Unanswered calls of earlier messages. Files reuse ids, so each id has only its latest call.
    late: HashMap<String, usize>,
    /// The tools that have been called.
    tools: HashSet<String>,
    /// The latest turn that has token ids, and all of its tokens.
    latest_tokens: Option<(usize, Vec<u32>)>,
}

/// The episode is `completed` if it ends on a reply, and otherwise `unknown`.
pub(crate) fn episode(messages: Vec<Value>) -> Result<Episode> {
    let mut conversation = Conversation {
        episode: Episode::new(Vec::new()),
        turn_count: 0,
        open: VecDeque::new(),
        late: HashMap::new(),
        tools: HashSet::new(),
        latest_tokens: None,
    };
    for (number, mut message) in (1..).zip(items::into_messages(messages)) {
        unpack_lists(&mut message).blame(format_args!("message {number}"))?;
        let (role, saved) = Saved::read(message).blame(format_args!("message {number}"))?;
        conversation.add(role, saved);
    }
    let mut episode = conversation.episode;
    if episode.final_text().is_some() && episode.messages.last().is_some_and(|last| last.role == Role::Assistant) {
        episode.stop_reason = StopReason::Completed;
    }
    Ok(episode)
}

impl Conversation {
    fn add(&mut self, role: Role, saved: Saved) {
        let Saved { texts, reasoning, calls, mut results, observations, tokens, mut metadata } = saved;
        let is_only_results = role != Role::Assistant && !results.is_empty() && texts.is_empty() && calls.is_empty();
        // The results in an assistant's message are those of its own calls, which its provider ran.
        let own_results = if role == Role::Assistant { std::mem::take(&mut results) } else { Vec::new() };
        if is_only_results {
            results[0].metadata.append(&mut metadata);
        }
        results.into_iter().for_each(|result| self.answer(result));
        if is_only_results {
            return;
        }
        if role == Role::Assistant {
            self.add_tokens(tokens);
            self.turn_count += 1;
        }
        if role == Role::Assistant || !calls.is_empty() {
            let unanswered = self.open.drain(..);
            self.late.extend(unanswered.filter_map(|index| Some((self.episode.calls[index].call_id.clone()?, index))));
        }
        let reasoning = Some(reasoning.join("\n")).filter(|text| !text.is_empty());
        let mut message = Message { reasoning, metadata, ..Message::new(role, texts.join("\n")) };
        for call in calls {
            let call = self.new_call(call);
            message.tool_calls.extend(call.well_formed());
            self.tools.extend(call.name.clone());
            self.open.push_back(self.episode.calls.len());
            self.episode.calls.push(call);
        }
        self.episode.messages.push(message);
        own_results.into_iter().chain(observations).for_each(|result| self.answer(result));
    }

    fn new_call(&self, SavedCall { id, name, arguments }: SavedCall) -> Call {
        let turn = self.turn_count.saturating_sub(1);
        let mut call = Call {
            turn,
            call_index: self
                .episode
                .calls
                .last()
                .filter(|last| last.turn == turn)
                .map_or(0, |last| last.call_index + 1),
            message_index: self.episode.messages.len(),
            call_id: id,
            name,
            arguments,
            ..Call::default()
        };
        if call.well_formed().is_none() {
            call.status = CallStatus::Malformed;
        }
        call
    }

    /// By id where both sides have one, then by the tool's name, and otherwise by position. A result that answers
    /// nothing is still a message.
    fn answer(&mut self, SavedResult { call_id, name, text, is_error, metadata }: SavedResult) {
        let calls = &mut self.episode.calls;
        let name = name.filter(|name| self.tools.contains(name));
        let find = |fits: &dyn Fn(&Call) -> bool| self.open.iter().position(|&index| fits(&calls[index]));
        let has_id = |call: &Call| call.call_id == call_id;
        let has_name = |call: &Call| name.is_none() || call.name == name;
        let position = match &call_id {
            None => find(&has_name),
            Some(id) => find(&|call| has_id(call) && has_name(call)).or_else(|| find(&has_id)).or_else(|| {
                find(&|call| call.call_id.is_none() && has_name(call)).filter(|_| !self.late.contains_key(id))
            }),
        };
        if let Some(index) =
            position.and_then(|position| self.open.remove(position)).or_else(|| self.late.remove(&call_id?))
        {
            let call = &mut calls[index];
            call.result = Some(text.clone());
            call.result_index = Some(self.episode.messages.len());
            if call.status == CallStatus::Unanswered {
                call.status = if is_error { CallStatus::Error } else { CallStatus::Ok };
            }
        }
        self.episode.messages.push(Message { metadata, ..Message::new(Role::Tool, text) });
    }

    /// Files give each turn its whole context. Only what it adds to the turn before is kept.
    fn add_tokens(&mut self, Tokens { prompt_ids, added_ids, sampled_ids, logprobs }: Tokens) {
        if let Some(context_ids) = added_ids {
            let parent_turn = self.episode.turns.len().checked_sub(1);
            self.episode.turns.resize(self.turn_count, Turn::default());
            return self.episode.turns.push(Turn { parent_turn, context_ids, sampled_ids, logprobs, kept_ids: None });
        }
        if prompt_ids.is_empty() && sampled_ids.is_empty() && logprobs.is_empty() {
            return;
        }
        let parent = self.latest_tokens.take().filter(|(_, ids)| prompt_ids.starts_with(ids));
        let (parent_turn, known) = parent.map_or((None, 0), |(turn, ids)| (Some(turn), ids.len()));
        self.latest_tokens =
            (!prompt_ids.is_empty()).then(|| (self.turn_count, [&prompt_ids[..], &sampled_ids].concat()));
        self.episode.turns.resize(self.turn_count, Turn::default());
        let context_ids = prompt_ids[known..].to_vec();
        self.episode.turns.push(Turn { parent_turn, context_ids, sampled_ids, logprobs, kept_ids: None });
    }
}
