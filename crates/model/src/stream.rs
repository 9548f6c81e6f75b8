//! A request that the sampler is answering, token by token.

use rollbook_core::{Completion, Finish, Rng, SeatedRequest};

use crate::draw::{Draw, Drawn};

pub(crate) struct Stream {
    pub request: SeatedRequest,
    /// The node of its latest token.
    pub node: usize,
    pub completion: Completion,
    rng: Rng,
}

impl Stream {
    pub(crate) fn new(request: SeatedRequest, node: usize) -> Self {
        let kept_ids = (request.sampling.truncates() && request.sampling.temperature > 0.0).then(Vec::new);
        let completion = Completion { ids: Vec::new(), logprobs: Vec::new(), kept_ids, finish: Finish::Deadline };
        Self { rng: Rng::new(request.seed, "tokens"), request, node, completion }
    }

    /// How many more tokens it may sample.
    pub(crate) fn room(&self) -> usize {
        self.request.max_tokens - self.completion.ids.len()
    }

    /// Its next draw, from that row of logits.
    pub(crate) fn draw(&mut self, row: usize) -> Draw {
        Draw { row, sampling: self.request.sampling, uniform: self.rng.uniform() }
    }

    /// Returns the token, unless it ends the turn.
    pub(crate) fn take(&mut self, Drawn { token, logprob, kept_ids }: Drawn) -> Option<u32> {
        self.completion.ids.push(token);
        self.completion.logprobs.push(logprob);
        if let Some(sets) = &mut self.completion.kept_ids {
            sets.extend(kept_ids);
        }
        if self.request.stop_ids.contains(&token) {
            self.completion.finish = Finish::Stop;
        } else if self.room() == 0 {
            self.completion.finish = Finish::Length;
        } else {
            return Some(token);
        }
        None
    }
}
