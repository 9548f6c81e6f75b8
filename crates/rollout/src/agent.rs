//! One episode, as a state that each completion moves on.

use std::time::Instant;

use anyhow::{Error, Result};
use rollbook_chat::Malformed;
use rollbook_core::{
    Call, CallStatus, Completion, Episode, Finish, Message, Request, Rng, Role, StopReason, Task, ToolCall, Turn,
};
use rollbook_env::{Outcome, Session};

use crate::Harness;

pub(crate) struct Agent<'a> {
    harness: &'a Harness<'a>,
    /// `None` once the episode has ended.
    session: Option<Box<dyn Session + 'a>>,
    episode: Episode,
    /// Every token that the next turn is sampled after.
    context: Vec<u32>,
    /// The next turn, without its sampled part.
    next: Turn,
    context_length: usize,
    seed: u64,
    started: Instant,
}

/// Ends an episode.
struct Stop(StopReason, Option<Error>);

impl From<StopReason> for Stop {
    fn from(reason: StopReason) -> Self {
        Self(reason, None)
    }
}

fn sampler_failed(cause: Error) -> Stop {
    Stop(StopReason::SamplerError, Some(cause))
}

fn environment_failed(cause: Error) -> Stop {
    Stop(StopReason::EnvironmentError, Some(cause))
}

impl<'a> Agent<'a> {
    pub(crate) fn start(harness: &'a Harness<'a>, task: &Task, seed: u64, context_length: usize) -> Self {
        let episode = Episode {
            messages: task.opening(),
            calls: Vec::new(),
            turns: Vec::new(),
            stop_reason: StopReason::Completed,
            error: None,
            seconds: None,
        };
        let (context, next, started) = (Vec::new(), Turn::default(), Instant::now());
        let mut agent = Self { harness, session: None, episode, context, next, context_length, seed, started };
        let result = harness.environment.start(task).map_err(environment_failed).and_then(|session| {
            agent.session = Some(session);
            agent.prepare_turn()
        });
        agent.settle(result);
        agent
    }

    pub(crate) fn is_running(&self) -> bool {
        self.session.is_some()
    }

    pub(crate) fn into_episode(self) -> Episode {
        self.episode
    }

    pub(crate) fn request(&self) -> Request<'_> {
        Request {
            context: &self.context,
            max_tokens: self.room().0,
            stop_ids: self.harness.chat.stop_ids(),
            sampling: self.harness.sampling,
            seed: Rng::new(self.seed, self.episode.turns.len()).bits(),
            deadline: self.deadline(),
        }
    }

    pub(crate) fn take_turn(&mut self, completion: Result<Completion>) {
        let result = completion.map_err(sampler_failed).and_then(|completion| self.advance(completion));
        self.settle(result);
    }

    fn settle(&mut self, result: Result<(), Stop>) {
        if let Err(Stop(reason, cause)) = result {
            self.session = None;
            self.episode.stop_reason = reason;
            self.episode.error = cause.map(|cause| format!("{cause:#}"));
            self.episode.seconds = Some(self.started.elapsed().as_secs_f64());
        }
    }

    fn deadline(&self) -> Instant {
        self.started + self.harness.budgets.time
    }

    /// How many tokens the next turn may sample, and the budget that sets that.
    fn room(&self) -> (usize, StopReason) {
        let left = |limit: usize| limit.saturating_sub(self.context.len());
        let context = (left(self.context_length), StopReason::ContextLimit);
        let episode = (left(self.harness.budgets.tokens_per_episode), StopReason::EpisodeTokenLimit);
        let turn = (self.harness.budgets.tokens_per_turn, StopReason::TurnTokenLimit);
        [episode, turn].into_iter().fold(context, |least, next| if next.0 < least.0 { next } else { least })
    }

    fn prepare_turn(&mut self) -> Result<(), Stop> {
        let context = self.harness.chat.context(&self.episode.messages).map_err(sampler_failed)?;
        if !context.continues {
            self.context.clear();
        }
        self.context.extend(&context.ids);
        let parent_turn = self.episode.turns.len().checked_sub(1).filter(|_| context.continues);
        self.next = Turn { parent_turn, context_ids: context.ids, ..Turn::default() };
        match self.room() {
            (0, budget) => Err(budget.into()),
            _ => Ok(()),
        }
    }

    fn advance(&mut self, completion: Completion) -> Result<(), Stop> {
        let Completion { ids, logprobs, kept_ids, finish } = completion;
        let reply = self.harness.chat.reply(&ids).map_err(sampler_failed)?;
        let (turn, (_, tightest_budget)) = (self.episode.turns.len(), self.room());
        self.context.extend(&ids);
        self.episode.turns.push(Turn { sampled_ids: ids, logprobs, kept_ids, ..std::mem::take(&mut self.next) });
        self.episode.messages.push(reply.message);

        // Calls are recorded before any budget is checked. A turn that was cut off is no fault of syntax.
        let attempts: Vec<_> = reply.calls.into_iter().filter(|call| call.is_ok() || finish == Finish::Stop).collect();
        let (first, message) = (self.episode.calls.len(), self.episode.messages.len() - 1);
        self.episode
            .calls
            .extend(attempts.iter().enumerate().map(|(index, attempt)| unanswered([turn, index, message], attempt)));
        match finish {
            Finish::Deadline => return Err(StopReason::TimeLimit.into()),
            Finish::Length => return Err(tightest_budget.into()),
            Finish::Stop if attempts.is_empty() => return Err(StopReason::Completed.into()),
            Finish::Stop if turn + 1 >= self.harness.budgets.turns => return Err(StopReason::TurnLimit.into()),
            Finish::Stop => {}
        }
        for (index, attempt) in attempts.iter().enumerate() {
            self.answer(first + index, attempt)?;
        }
        if self.episode.calls.iter().filter(|call| call.status.is_invalid()).count()
            > self.harness.budgets.invalid_calls
        {
            return Err(StopReason::InvalidCallLimit.into());
        }
        self.prepare_turn()
    }

    fn answer(&mut self, index: usize, attempt: &Result<ToolCall, Malformed>) -> Result<(), Stop> {
        let (started, deadline) = (Instant::now(), self.deadline());
        let Some(session) = self.session.as_mut().filter(|_| started < deadline) else {
            return Err(StopReason::TimeLimit.into());
        };
        let outcome = match attempt {
            Ok(call) => session.call(call, deadline).map_err(environment_failed)?,
            Err(malformed) => Outcome::error(CallStatus::Malformed, format!("malformed call: {}", malformed.cause)),
        };
        self.episode.messages.push(Message::new(Role::Tool, &outcome.text));
        let call = &mut self.episode.calls[index];
        call.result_index = Some(self.episode.messages.len() - 1);
        (call.status, call.result, call.seconds) =
            (outcome.status, Some(outcome.text), Some(started.elapsed().as_secs_f64()));
        if Instant::now() < deadline { Ok(()) } else { Err(StopReason::TimeLimit.into()) }
    }
}

fn unanswered([turn, call_index, message_index]: [usize; 3], attempt: &Result<ToolCall, Malformed>) -> Call {
    let (name, arguments, status) = match attempt {
        Ok(call) => (
            Some(call.name.clone()),
            serde_json::Value::from(call.arguments.clone()).to_string(),
            CallStatus::Unanswered,
        ),
        Err(malformed) => (None, malformed.text.clone(), CallStatus::Malformed),
    };
    Call {
        turn,
        call_index,
        message_index,
        result_index: None,
        call_id: None,
        name,
        arguments,
        result: None,
        status,
        seconds: None,
    }
}
