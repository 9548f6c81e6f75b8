//! Takes an episode's turns within its budgets, and keeps their exact tokens.

use std::time::Instant;

use anyhow::Error;
use rollbook_chat::{Chat, Malformed, Reply};
use rollbook_core::{
    Call, CallStatus, Completion, Episode, Finish, Message, Request, Rng, Route, RoutedCompletion, RoutedEpisode,
    Sampling, StopReason, ToolCall, Turn,
};

use crate::Budgets;
use crate::batcher::Place;
use crate::servers::Served;

/// One episode's way to the policy.
#[derive(Clone, Copy)]
pub(crate) enum Seat<'a> {
    Local { place: &'a Place, context_length: usize },
    Served(Served<'a>),
}

/// Ends an episode.
pub(crate) struct Stop(pub StopReason, pub Option<Error>);

impl From<StopReason> for Stop {
    fn from(reason: StopReason) -> Self {
        Self(reason, None)
    }
}

impl Stop {
    pub(crate) fn end(self, episode: Episode) -> Episode {
        Episode { stop_reason: self.0, error: self.1.map(|cause| format!("{cause:#}")), ..episode }
    }
}

pub(crate) fn turn_seed(episode_seed: u64, turn: usize) -> u64 {
    Rng::new(episode_seed, turn).bits()
}

fn sampler_failed(cause: Error) -> Stop {
    Stop(StopReason::SamplerError, Some(cause))
}

pub(crate) fn environment_failed(cause: Error) -> Stop {
    Stop(StopReason::EnvironmentError, Some(cause))
}

/// What a turn is asked to follow.
pub(crate) struct Prompt<'a> {
    pub chat: &'a Chat,
    pub messages: &'a [Message],
    /// The latest turn whose tokens stand for one of `messages`, and the index of that.
    pub parent: Option<[usize; 2]>,
    /// A caller's own limit.
    pub max_tokens: Option<usize>,
    /// Texts that end the turn.
    pub stops: &'a [String],
}

/// A turn, which is now the episode's last.
pub(crate) struct Taken {
    pub reply: Reply,
    /// The budget that cut it short.
    pub cut_by: Option<StopReason>,
    /// Whether its tokens close its message, so that a later turn can continue from them.
    pub is_closed: bool,
    /// The text among the prompt's `stops` that ended it.
    pub stop: Option<String>,
    pub context_tokens: usize,
    pub sampled_tokens: usize,
}

/// A sampled turn, as text.
struct Written {
    reply: Reply,
    finish: Finish,
    is_closed: bool,
    stop: Option<String>,
}

pub(crate) struct Recorder<'a> {
    pub episode: Episode,
    pub budgets: Budgets,
    pub sampling: Sampling,
    pub seed: u64,
    /// `None` if they are not asked for.
    pub routes: Option<Vec<(usize, Vec<Route>)>>,
    seat: &'a Seat<'a>,
    started: Instant,
}

impl<'a> Recorder<'a> {
    pub(crate) fn new(seat: &'a Seat<'a>, sampling: Sampling, budgets: Budgets, seed: u64) -> Self {
        Self { episode: Episode::new(Vec::new()), budgets, sampling, seed, routes: None, seat, started: Instant::now() }
    }

    /// Gives one with the same seat, budgets and deadline, and no turn.
    pub(crate) fn blank(&self) -> Self {
        Self { episode: Episode::new(Vec::new()), routes: self.routes.as_ref().map(|_| Vec::new()), ..*self }
    }

    /// Undoes the last [`Self::take_turn`], if nothing has been added to the episode since.
    pub(crate) fn withdraw_turn(&mut self) {
        self.episode.turns.pop();
        self.episode.messages.pop();
        let number = self.episode.turns.len();
        self.episode.calls.retain(|call| call.turn != number);
        if let Some(routes) = &mut self.routes {
            routes.pop_if(|(turn, _)| *turn == number);
        }
    }

    pub(crate) fn finish(self, stop: Stop) -> RoutedEpisode {
        let episode = stop.end(Episode { seconds: Some(self.started.elapsed().as_secs_f64()), ..self.episode });
        RoutedEpisode { episode, routes: self.routes.unwrap_or_default() }
    }

    pub(crate) fn restart_clock(&mut self) {
        self.started = Instant::now();
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.started + self.budgets.time
    }

    /// How many tokens a turn may sample after `used`, and the budget that sets that.
    fn room(&self, used: usize, asked: Option<usize>) -> (usize, StopReason) {
        let context_length = match self.seat {
            Seat::Local { context_length, .. } => *context_length,
            Seat::Served(served) => served.context_length,
        };
        let context = (context_length.saturating_sub(used), StopReason::ContextLimit);
        let episode = (self.budgets.tokens_per_episode.saturating_sub(used), StopReason::EpisodeTokenLimit);
        let turn = (self.budgets.tokens_per_turn.min(asked.unwrap_or(usize::MAX)), StopReason::TurnTokenLimit);
        [episode, turn].into_iter().fold(context, |least, next| if next.0 < least.0 { next } else { least })
    }

    /// Every token that `turn` is sampled after.
    fn context_of(&self, turn: &Turn) -> Vec<u32> {
        let line = Vec::from_iter(std::iter::successors(Some(turn), |turn| self.episode.turns.get(turn.parent_turn?)));
        line.into_iter().rev().flat_map(|turn| turn.context_ids.iter().chain(&turn.sampled_ids)).copied().collect()
    }

    /// Samples a turn, and adds its tokens, its message and its calls to the episode.
    pub(crate) fn take_turn(&mut self, prompt: &Prompt<'_>) -> Result<Taken, Stop> {
        let chat = prompt.chat;
        let number = self.episode.turns.len();
        let mut turn = Turn::default();
        let chat_server = if let Seat::Served(served) = self.seat {
            Some(served).filter(|served| served.speaks_text())
        } else {
            None
        };
        if chat_server.is_none() {
            let context =
                chat.context_after(prompt.messages, prompt.parent.map(|[_, index]| index)).map_err(sampler_failed)?;
            turn.parent_turn = prompt.parent.filter(|_| context.continues).map(|[turn, _]| turn);
            turn.context_ids = context.ids;
        }
        let context = self.context_of(&turn);
        let (max_tokens, tightest) = self.room(context.len(), prompt.max_tokens);
        if max_tokens == 0 {
            return Err(tightest.into());
        }
        let seed = turn_seed(self.seed, number);
        let deadline = self.deadline();
        let request = Request {
            context: &context,
            max_tokens,
            stop_ids: chat.stop_ids(),
            sampling: self.sampling,
            seed,
            deadline,
        };
        // The parent has read all of its own tokens but the last.
        let known_routes = self.routes.as_ref().map(|_| (context.len() - turn.context_ids.len()).saturating_sub(1));
        let mut routes = Vec::new();
        let mut take = |answer| read(prompt, answer, &mut turn, &mut routes);
        let answer = match (chat_server, self.seat) {
            (Some(server), _) => {
                let malformed = self.episode.calls.iter().filter(|call| call.status == CallStatus::Malformed);
                let strays = Vec::from_iter(malformed.filter_map(|call| call.result_index));
                let said = server.converse(prompt, &strays, request);
                said.map(|(reply, finish)| Written { reply, finish, is_closed: false, stop: None })
            }
            (_, Seat::Local { place, .. }) => place.sample(request, known_routes).and_then(&mut take),
            (_, Seat::Served(served)) => served.sample(request, known_routes).and_then(&mut take),
        };
        let Written { mut reply, finish, is_closed, stop } = answer.map_err(sampler_failed)?;

        // Calls are recorded before any budget is checked. A turn that was cut off is no fault of syntax.
        reply.calls.retain(|call| call.is_ok() || finish == Finish::Stop);
        let message = self.episode.messages.len();
        let sampled_tokens = turn.sampled_ids.len();
        let calls =
            reply.calls.iter().enumerate().map(|(index, attempt)| unanswered([number, index, message], attempt));
        self.episode.calls.extend(calls);
        self.episode.turns.push(turn);
        if let Some(of_turns) = self.routes.as_mut().filter(|_| !routes.is_empty()) {
            of_turns.push((number, routes));
        }
        self.episode.messages.push(reply.message.clone());
        let cut_by = match finish {
            Finish::Stop => None,
            Finish::Length => Some(tightest),
            Finish::Deadline => Some(StopReason::TimeLimit),
        };
        Ok(Taken { reply, cut_by, is_closed, stop, context_tokens: context.len(), sampled_tokens })
    }
}

/// Moves the sampled tokens into `turn`, and their routes into `routes`. Samplers know no stop texts, so what follows the token that completes one is dropped.
fn read(
    prompt: &Prompt<'_>,
    answer: RoutedCompletion,
    turn: &mut Turn,
    routes: &mut Vec<Route>,
) -> anyhow::Result<Written> {
    let chat = prompt.chat;
    let Completion { mut ids, mut logprobs, mut kept_ids, finish } = answer.completion;
    *routes = answer.routes;
    let stop_in = |ids: &[u32]| {
        let text = chat.decode(ids).ok()?;
        let (at, stop) = prompt.stops.iter().filter_map(|stop| Some((text.find(stop)?, stop))).min()?;
        Some((text[..at].to_owned(), stop))
    };
    let answer = match (!prompt.stops.is_empty()).then(|| stop_in(&ids)).flatten() {
        Some((before, stop)) => {
            let count = 1 + Vec::from_iter(1..=ids.len()).partition_point(|&count| stop_in(&ids[..count]).is_none());
            routes.truncate(routes.len().saturating_sub(ids.len() - count));
            ids.truncate(count);
            logprobs.truncate(count);
            kept_ids.iter_mut().for_each(|sets| sets.truncate(count));
            Written { reply: chat.parse(&before), finish: Finish::Stop, is_closed: false, stop: Some(stop.clone()) }
        }
        None => {
            let is_closed = ids.last().is_some_and(|last| chat.stop_ids().contains(last));
            Written { reply: chat.reply(&ids)?, finish, is_closed, stop: None }
        }
    };
    turn.sampled_ids = ids;
    turn.logprobs = logprobs;
    turn.kept_ids = kept_ids;
    Ok(answer)
}

fn unanswered([turn, call_index, message_index]: [usize; 3], attempt: &Result<ToolCall, Malformed>) -> Call {
    let call = Call { turn, call_index, message_index, ..Call::default() };
    match attempt {
        Ok(ToolCall { name, arguments }) => {
            Call { name: Some(name.clone()), arguments: serde_json::Value::from(arguments.clone()).to_string(), ..call }
        }
        Err(malformed) => Call { arguments: malformed.text.clone(), status: CallStatus::Malformed, ..call },
    }
}
