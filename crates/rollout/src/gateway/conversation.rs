//! Maps the history that an agent sends back onto the tokens that were sampled.
//!
//! A request continues the latest turn whose whole conversation it repeats. Whatever follows is encoded as
//! context, so an edited history starts a branch, and no token is trained under a context that it did not have.

use std::collections::HashSet;

use rollbook_chat::Chat;
use rollbook_core::{CallStatus, Episode, Message, Role, StopReason, ToolSpec};
use serde_json::Value;

use super::call::{Ending, IS_ERROR, ModelAnswer, ModelCall, Refusal};
use super::contract::Contract;
use crate::openai::CALL_ID;
use crate::recorder::{Prompt, Recorder, Stop};

/// A turn that a later request can continue.
struct Served {
    turn: usize,
    tools: Vec<ToolSpec>,
    /// The turn that it continued, as an index among these.
    parent: Option<usize>,
    /// The messages since that one's, and then its own.
    messages: Vec<Message>,
}

/// The calls that one episode makes to one model.
pub(super) struct Conversation {
    /// It is in the id of each tool call, since agents take equal ids for the same call.
    nonce: String,
    served: Vec<Served>,
    /// Whether the episode's messages end with its last turn.
    ends_on_turn: bool,
    /// It is `None` after a withdrawal, since the agent had outlived the turn before.
    latest: Option<Latest>,
    /// Why it can have no further turn, and what each further call is told.
    spent: Option<(Stop, Refusal)>,
}

struct Latest {
    contract: Contract,
    /// The budget that cut it off.
    cut_by: Option<StopReason>,
}

/// Agents trim what the policy wrote, drop its reasoning and write its arguments anew. None of that is an edit.
fn repeats(sent: &Message, kept: &Message) -> bool {
    let is_same_text = if kept.role == Role::Assistant {
        sent.content.trim() == kept.content.trim()
    } else {
        sent.content == kept.content
    };
    sent.role == kept.role
        && is_same_text
        && sent.tool_calls == kept.tool_calls
        && (sent.reasoning.is_none() || sent.reasoning == kept.reasoning)
}

/// Counts the tokens that `call` would be sampled after, if none were reused.
pub(super) fn count_tokens(call: ModelCall, chat: &Chat) -> Result<usize, Refusal> {
    let context = chat.with_tools(call.tools).and_then(|chat| chat.context_after(&call.messages, None));
    Ok(context.map_err(Refusal::invalid)?.ids.len())
}

impl Conversation {
    pub(super) fn new() -> Self {
        let nonce = format!("{:.12}", uuid::Uuid::new_v4().simple().to_string());
        Self { nonce, served: Vec::new(), ends_on_turn: true, latest: None, spent: None }
    }

    fn call_id(&self, turn: usize, index: usize) -> String {
        format!("call_{}_{turn}_{index}", self.nonce)
    }

    /// Of the turns that `call` repeats, the one that covers the most, with the number of messages that it covers.
    /// Those are replaced by the messages as they were served.
    fn continued(&self, call: &mut ModelCall) -> Option<(usize, usize)> {
        let mut covered: Vec<Option<usize>> = Vec::new();
        for served in &self.served {
            let span = served
                .parent
                .map_or(Some(0), |parent| covered[parent])
                .map(|start| start..start + served.messages.len());
            let is_repeated =
                |sent: &[Message]| sent.iter().zip(&served.messages).all(|(sent, kept)| repeats(sent, kept));
            let span = span
                .filter(|span| served.tools == call.tools && call.messages.get(span.clone()).is_some_and(is_repeated));
            covered.push(span.map(|span| span.end));
        }
        let (end, index) = covered.iter().enumerate().filter_map(|(index, end)| Some(((*end)?, index))).max()?;
        let line = std::iter::successors(Some(index), |&index| self.served[index].parent);
        let kept = line.flat_map(|index| self.served[index].messages.iter().rev());
        call.messages[..end].iter_mut().rev().zip(kept).for_each(|(sent, kept)| sent.clone_from(kept));
        Some((index, end))
    }

    /// Samples one turn. Once a budget has refused a call, it refuses all, or a shorter retry would erase that.
    pub(super) fn answer(
        &mut self,
        mut call: ModelCall,
        chat: &Chat,
        recorder: &mut Recorder<'_>,
    ) -> Result<ModelAnswer, Refusal> {
        if let Some((_, refusal)) = &self.spent {
            return Err(refusal.clone());
        }
        let chat = &chat.with_tools(call.tools.clone()).map_err(Refusal::invalid)?;
        let turn = recorder.episode.turns.len();
        let (parent, covered) = self.continued(&mut call).map_or((None, 0), |(index, end)| (Some(index), end));
        // What a template refuses, such as roles out of order, is the request's fault and not the sampler's.
        chat.render(&call.messages, true).map_err(Refusal::invalid)?;
        let ModelCall { mut messages, tools, tool_choice, schema, max_tokens, stops, .. } = call;
        let link = parent.map(|index| [self.served[index].turn, covered - 1]);
        let is_straight_on = self.ends_on_turn && link.map_or(0, |[parent, _]| parent + 1) == turn;
        self.log(&mut recorder.episode, &messages[covered..], is_straight_on);

        let taken = if turn < recorder.budgets.turns {
            recorder.take_turn(&Prompt { chat, messages: &messages, parent: link, max_tokens, stops: &stops })
        } else {
            Err(StopReason::TurnLimit.into())
        };
        let taken = taken.map_err(|stop| self.spend(stop, turn))?;
        self.ends_on_turn = true;
        let well_formed = taken.reply.calls.iter().enumerate().filter(|(_, call)| call.is_ok());
        let answer = ModelAnswer {
            message: taken.reply.message.clone(),
            call_ids: well_formed.map(|(index, _)| self.call_id(turn, index)).collect(),
            ending: if taken.cut_by.is_some() { Ending::CutOff } else { taken.stop.map_or(Ending::Whole, Ending::At) },
            input_tokens: taken.context_tokens,
            output_tokens: taken.sampled_tokens,
        };
        if taken.is_closed {
            messages.push(taken.reply.message.clone());
            self.served.push(Served { turn, tools: tools.clone(), parent, messages: messages.split_off(covered) });
        }
        // A call that the agent itself kept short has met no budget.
        let is_own_limit = max_tokens.is_some_and(|most| most < recorder.budgets.tokens_per_turn);
        let cut_by = taken.cut_by.filter(|&by| !(is_own_limit && by == StopReason::TurnTokenLimit));
        self.latest = Some(Latest { contract: Contract { tools, tool_choice, schema, reply: taken.reply }, cut_by });
        Ok(answer)
    }

    fn spend(&mut self, stop: Stop, turns: usize) -> Refusal {
        let refusal = match &stop {
            Stop(_, Some(cause)) => Refusal::new(500, "sampler_error", cause),
            Stop(StopReason::TurnLimit, _) => {
                Refusal::new(400, "turn_limit", format_args!("this rollout has had its {turns} turns"))
            }
            Stop(reason, _) => {
                Refusal::new(400, "context_length_exceeded", format_args!("the conversation leaves no room: {reason}"))
            }
        };
        let later = if stop.0.is_failure() { Refusal::ended() } else { refusal.clone() };
        self.spent = Some((stop, later));
        refusal
    }

    /// Forgets the last turn, which its client never received.
    pub(super) fn withdraw(&mut self, recorder: &mut Recorder<'_>) {
        recorder.withdraw_turn();
        self.served.pop_if(|served| served.turn == recorder.episode.turns.len());
        self.latest = None;
        self.ends_on_turn = false;
    }

    /// Gives the budget or the failure that ended it, if one did.
    pub(super) fn take_stop(&mut self) -> Option<Stop> {
        self.spent.take().map(|(stop, _)| stop).or_else(|| Some(self.latest.as_ref()?.cut_by?.into()))
    }

    /// Says how the last turn is not what its call asked for, if it is not.
    pub(super) fn breach(&self) -> Option<String> {
        self.latest.as_ref()?.contract.breach()
    }

    /// Adds what the agent has newly said to the episode's messages, and pairs results with calls. The assistant messages
    /// there are those that were sampled; any other is in the tokens alone.
    fn log(&mut self, episode: &mut Episode, sent: &[Message], is_straight_on: bool) {
        self.ends_on_turn = false;
        let earlier = episode.messages.iter().filter(|_| !is_straight_on);
        let earlier = HashSet::<_>::from_iter(earlier.map(|old| (old.role.to_string(), old.content.clone())));
        for message in sent.iter().filter(|message| message.role != Role::Assistant) {
            let answered = self.call_answered_by(episode, message, is_straight_on);
            if let Some(call) = answered.map(|index| &mut episode.calls[index]) {
                let is_error = message.metadata.contains_key(IS_ERROR)
                    || serde_json::from_str::<Value>(&message.content).is_ok_and(|result| !result["error"].is_null());
                call.status = if is_error { CallStatus::Error } else { CallStatus::Ok };
                call.result = Some(message.content.clone());
                call.result_index = Some(episode.messages.len());
            } else if earlier.contains(&(message.role.to_string(), message.content.clone())) {
                continue;
            }
            episode.messages.push(Message::new(message.role, &message.content));
        }
    }

    /// Finds the open call that `message` is the result of: by its id, or else as the next of the last turn.
    fn call_answered_by(&self, episode: &Episode, message: &Message, is_straight_on: bool) -> Option<usize> {
        if message.role != Role::Tool {
            return None;
        }
        let id = message.metadata.get(CALL_ID).and_then(Value::as_str);
        let named = episode.calls.iter().rposition(|call| Some(&*self.call_id(call.turn, call.call_index)) == id);
        let next = || {
            let mut calls = episode.calls.iter();
            calls.position(|call| call.turn + 1 == episode.turns.len() && call.status == CallStatus::Unanswered)
        };
        named.or_else(|| next().filter(|_| is_straight_on)).filter(|&index| episode.calls[index].result.is_none())
    }
}
