//! The interface between the agent loop and whatever draws tokens.

use std::time::Instant;

use crate::RoutedCompletion;

/// How a token is drawn from the model's logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: f64,
    /// Keeps the fewest likeliest tokens that hold this much probability.
    pub top_p: f64,
    /// Keeps this many likeliest tokens, before `top_p`. 0 keeps all.
    pub top_k: usize,
}

impl Sampling {
    /// Whether tokens are drawn from less than the whole vocabulary.
    pub fn truncates(&self) -> bool {
        self.top_p < 1.0 || self.top_k > 0
    }
}

/// A request for one turn.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Every token that precedes the turn.
    pub context: &'a [u32],
    /// The most tokens to sample.
    pub max_tokens: usize,
    /// The tokens that end a turn.
    pub stop_ids: &'a [u32],
    /// How to draw.
    pub sampling: Sampling,
    /// Seeds this turn's own random stream.
    pub seed: u64,
    /// When to give up.
    pub deadline: Instant,
}

/// A [`Request`] that owns its tokens, from one of the episodes that share a sampler.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct SeatedRequest {
    /// Numbers the episode, which has one request at a time.
    pub seat: usize,
    pub context: Vec<u32>,
    pub max_tokens: usize,
    pub stop_ids: Vec<u32>,
    pub sampling: Sampling,
    pub seed: u64,
    pub deadline: Instant,
    /// The tokens at the start of its context whose routes are not asked for.
    pub known_routes: usize,
}

impl SeatedRequest {
    /// Copies `request`.
    pub fn new(seat: usize, request: &Request<'_>, known_routes: usize) -> Self {
        let Request { context, max_tokens, stop_ids, sampling, seed, deadline } = *request;
        let context = context.to_vec();
        Self { seat, context, max_tokens, stop_ids: stop_ids.to_vec(), sampling, seed, deadline, known_routes }
    }

    /// Lends it out.
    pub fn request(&self) -> Request<'_> {
        let Self { max_tokens, sampling, seed, deadline, .. } = *self;
        Request { context: &self.context, max_tokens, stop_ids: &self.stop_ids, sampling, seed, deadline }
    }
}

/// What has happened at the seats since a sampler was last told.
#[derive(Default)]
pub struct News {
    /// These have come.
    pub requests: Vec<SeatedRequest>,
    /// The episodes at these seats have ended.
    pub vacated: Vec<usize>,
}

/// A seat, and the answer to its request.
pub type Answer = (usize, anyhow::Result<RoutedCompletion>);

/// Why a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// A stop token was sampled.
    Stop,
    /// `max_tokens` ran out.
    Length,
    /// The deadline passed.
    Deadline,
}

/// The answer to a [`Request`]. The fields mean what those of [`crate::Turn`] mean.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    /// The sampled tokens.
    pub ids: Vec<u32>,
    /// Their log-probabilities.
    pub logprobs: Vec<f32>,
    /// The sets that they were drawn from, if those were truncated.
    pub kept_ids: Option<Vec<Vec<u32>>>,
    /// Why sampling ended.
    pub finish: Finish,
}

/// Draws turns from one fixed policy.
pub trait Sampler {
    /// The most tokens that a context and its completion may hold together.
    fn context_length(&self) -> usize;

    /// How many tokens have been through the model.
    fn computed_tokens(&self) -> usize;

    /// Answers every request, in order. One request's failure leaves the others alone.
    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<anyhow::Result<Completion>>;

    /// The same, with the experts that each token went to, past the first `known` tokens of each context.
    #[doc(hidden)]
    fn sample_routed(&mut self, requests: &[Request<'_>], _known: &[usize]) -> Vec<anyhow::Result<RoutedCompletion>> {
        self.sample(requests).into_iter().map(|answer| Ok(answer?.into())).collect()
    }

    /// Whether an answer is the same to the last bit, whatever is sampled beside it.
    #[doc(hidden)]
    fn is_batch_invariant(&self) -> bool {
        false
    }

    /// Adds requests to those that it is at, and works until it has some answer, or until it `is_wanted` for further news.
    #[doc(hidden)]
    fn work(&mut self, news: News, _is_wanted: &(dyn Fn() -> bool + Sync)) -> Vec<Answer> {
        self.answer_all(&news.requests)
    }

    /// Answers the requests as one batch.
    #[doc(hidden)]
    fn answer_all(&mut self, seated: &[SeatedRequest]) -> Vec<Answer> {
        let requests = Vec::from_iter(seated.iter().map(SeatedRequest::request));
        let known = Vec::from_iter(seated.iter().map(|request| request.known_routes));
        seated.iter().map(|request| request.seat).zip(self.sample_routed(&requests, &known)).collect()
    }
}
