//! Maps the history that an agent sends back onto the tokens that were sampled.
//!
//! A request continues the latest turn whose whole conversation it repeats. Whatever follows is encoded as
//! context, so an edited history starts a branch, and no token is trained under a context that it did not have.

use std::collections::HashSet;
use std::time::SystemTime;

use rollbook_chat::Chat;
use rollbook_core::{BlameInput, CallStatus, Message, Role, StopReason, ToolSpec};
use serde_json::{Value, json};

use super::Refusal;
use crate::openai::{CALL_ID, read_message, read_tools, write_message};
use crate::recorder::{Prompt, Recorder, Stop, Taken};

/// A turn that a later request can continue.
struct Served {
    turn: usize,
    tools: Vec<ToolSpec>,
    /// The turn that it continued, as an index among these.
    parent: Option<usize>,
    /// The messages since that one's, and then its own.
    messages: Vec<Message>,
}

/// The model calls of one episode.
#[derive(Default)]
pub(crate) struct Conversation {
    served: Vec<Served>,
    /// How the latest call ended, if not well.
    pub stop: Option<Stop>,
}

struct Asked {
    messages: Vec<Message>,
    tools: Vec<ToolSpec>,
    max_tokens: Option<usize>,
    stops: Vec<String>,
}

fn read(body: &Value) -> anyhow::Result<Asked> {
    let listed = body["messages"].as_array().filter(|messages| !messages.is_empty());
    let listed = listed.ok_or(anyhow::anyhow!("`messages` must be a list of at least one"))?.iter().enumerate();
    let messages =
        listed.map(|(index, message)| Ok(read_message(message).blame(format!("messages[{index}]"))?.message));
    anyhow::ensure!(body["n"].as_u64().is_none_or(|count| count == 1), "`n` must be 1");
    let stops = body["stop"].as_array().map_or(std::slice::from_ref(&body["stop"]), Vec::as_slice);
    Ok(Asked {
        messages: messages.collect::<anyhow::Result<_>>()?,
        tools: if body["tool_choice"] == "none" { Vec::new() } else { read_tools(&body["tools"])? },
        max_tokens: body["max_completion_tokens"].as_u64().or(body["max_tokens"].as_u64()).map(|most| most as usize),
        stops: stops
            .iter()
            .filter_map(Value::as_str)
            .filter(|stop| !stop.is_empty())
            .take(64)
            .map(str::to_owned)
            .collect(),
    })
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

fn call_id(turn: usize, index: usize) -> String {
    format!("call_{turn}_{index}")
}

impl Conversation {
    /// Of the turns that `asked` repeats, the one that covers the most, with the number of messages that it covers.
    /// Those are replaced by the messages as they were served.
    fn continued(&self, asked: &mut Asked) -> Option<(usize, usize)> {
        let mut covered: Vec<Option<usize>> = Vec::new();
        for served in &self.served {
            let span = served
                .parent
                .map_or(Some(0), |parent| covered[parent])
                .map(|start| start..start + served.messages.len());
            let is_repeated =
                |sent: &[Message]| sent.iter().zip(&served.messages).all(|(sent, kept)| repeats(sent, kept));
            let span = span.filter(|span| {
                served.tools == asked.tools && asked.messages.get(span.clone()).is_some_and(is_repeated)
            });
            covered.push(span.map(|span| span.end));
        }
        let (end, index) = covered.iter().enumerate().filter_map(|(index, end)| Some(((*end)?, index))).max()?;
        let line = std::iter::successors(Some(index), |&index| self.served[index].parent);
        let kept = line.flat_map(|index| self.served[index].messages.iter().rev());
        asked.messages[..end].iter_mut().rev().zip(kept).for_each(|(sent, kept)| sent.clone_from(kept));
        Some((index, end))
    }

    /// Answers one request for a chat completion.
    pub(crate) fn complete(
        &mut self,
        body: &Value,
        chat: &Chat,
        recorder: &mut Recorder<'_>,
    ) -> Result<Value, Refusal> {
        let mut asked = read(body).map_err(Refusal::invalid)?;
        let chat = &chat.with_tools(asked.tools.clone()).map_err(Refusal::invalid)?;
        let turn = recorder.episode.turns.len();
        let (parent, covered) = self.continued(&mut asked).map_or((None, 0), |(index, end)| (Some(index), end));
        // What a template refuses, such as roles out of order, is the request's fault and not the sampler's.
        chat.render(&asked.messages, true).map_err(Refusal::invalid)?;
        let Asked { mut messages, tools, max_tokens, stops } = asked;
        let link = parent.map(|index| [self.served[index].turn, covered - 1]);
        log(recorder, &messages[covered..], link.map(|[parent, _]| parent + 1).unwrap_or(0) == turn);

        let taken = match turn < recorder.budgets.turns {
            true => recorder.take_turn(&Prompt { chat, messages: &messages, parent: link, max_tokens, stops: &stops }),
            false => Err(StopReason::TurnLimit.into()),
        };
        let taken = taken.map_err(|stop| {
            let refusal = match &stop {
                Stop(_, Some(cause)) => Refusal(500, "sampler_error", format!("{cause:#}")),
                Stop(StopReason::TurnLimit, _) => {
                    Refusal(400, "turn_limit", format!("this rollout has had its {turn} turns"))
                }
                Stop(reason, _) => {
                    Refusal(400, "context_length_exceeded", format!("the conversation leaves no room: {reason}"))
                }
            };
            self.stop = Some(stop);
            refusal
        })?;
        // A call that the agent itself kept short has met no budget.
        let is_own_limit = max_tokens.is_some_and(|most| most < recorder.budgets.tokens_per_turn);
        self.stop = taken.cut_by.filter(|&by| !(is_own_limit && by == StopReason::TurnTokenLimit)).map(Stop::from);
        if taken.is_closed {
            messages.push(taken.reply.message.clone());
            self.served.push(Served { turn, tools, parent, messages: messages.split_off(covered) });
        }
        Ok(completion(&taken, turn, &body["model"]))
    }
}

/// Adds what the agent has newly said to the episode's messages, and pairs results with calls. The assistant messages
/// there are those that were sampled; any other is in the tokens alone.
fn log(recorder: &mut Recorder<'_>, sent: &[Message], is_straight_on: bool) {
    let episode = &mut recorder.episode;
    let earlier: HashSet<_> = episode
        .messages
        .iter()
        .filter(|_| !is_straight_on)
        .map(|old| (old.role.to_string(), old.content.clone()))
        .collect();
    for message in sent.iter().filter(|message| message.role != Role::Assistant) {
        if message.role == Role::Tool {
            let id = message.metadata.get(CALL_ID).and_then(Value::as_str);
            let last = episode.turns.len().saturating_sub(1);
            let named = episode.calls.iter().rposition(|call| Some(&*call_id(call.turn, call.call_index)) == id);
            let next = || {
                episode
                    .calls
                    .iter()
                    .position(|call| is_straight_on && call.turn == last && call.status == CallStatus::Unanswered)
            };
            if let Some(call) =
                named.or_else(next).map(|index| &mut episode.calls[index]).filter(|call| call.result.is_none())
            {
                let is_error =
                    serde_json::from_str::<Value>(&message.content).is_ok_and(|result| !result["error"].is_null());
                call.status = if is_error { CallStatus::Error } else { CallStatus::Ok };
                call.result = Some(message.content.clone());
                call.result_index = Some(episode.messages.len());
                episode.messages.push(Message::new(Role::Tool, &message.content));
                continue;
            }
        }
        if !earlier.contains(&(message.role.to_string(), message.content.clone())) {
            episode.messages.push(Message::new(message.role, &message.content));
        }
    }
}

fn completion(Taken { reply, cut_by, tokens: [context, sampled], .. }: &Taken, turn: usize, model: &Value) -> Value {
    let ids = reply.calls.iter().enumerate().filter(|(_, call)| call.is_ok()).map(|(index, _)| call_id(turn, index));
    let mut message = write_message(&reply.message, ids);
    if let Some(reasoning) = &reply.message.reasoning {
        message["reasoning_content"] = reasoning.as_str().into();
    }
    let finish = match cut_by {
        Some(_) => "length",
        None if reply.message.tool_calls.is_empty() => "stop",
        None => "tool_calls",
    };
    json!({
        "id": format!("chatcmpl-{}", uuid::Uuid::new_v4().simple()),
        "object": "chat.completion",
        "created": SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
        "model": model.as_str().unwrap_or("default"),
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": null}],
        "usage": {"prompt_tokens": context, "completion_tokens": sampled, "total_tokens": context + sampled},
    })
}
