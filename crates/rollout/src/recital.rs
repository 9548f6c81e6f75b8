//! A sampler that says turns which were written beforehand, so that an environment can be tried without a model.

use std::collections::HashMap;

use anyhow::{Context, Result};
use rollbook_core::{Completion, Finish, Request, Sampler};

use crate::recorder::turn_seed;

/// The turns of some episodes. Asking for any other fails its episode.
#[derive(Default)]
pub struct Recital {
    by_seed: HashMap<u64, Vec<u32>>,
}

impl Recital {
    /// Gives the tokens of each turn to the episode that starts with `seed`.
    pub fn add(&mut self, seed: u64, turns: impl IntoIterator<Item = Vec<u32>>) {
        self.by_seed.extend(turns.into_iter().enumerate().map(|(number, ids)| (turn_seed(seed, number), ids)));
    }

    fn say(&self, request: &Request<'_>) -> Result<Completion> {
        let written = self.by_seed.get(&request.seed).context("no such turn was written")?;
        let ids = written[..written.len().min(request.max_tokens)].to_vec();
        let is_closed = ids.last().is_some_and(|last| request.stop_ids.contains(last));
        let finish = if is_closed { Finish::Stop } else { Finish::Length };
        Ok(Completion { logprobs: vec![0.0; ids.len()], ids, kept_ids: None, finish })
    }
}

impl Sampler for Recital {
    fn context_length(&self) -> usize {
        usize::MAX
    }

    fn computed_tokens(&self) -> usize {
        0
    }

    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<Result<Completion>> {
        requests.iter().map(|request| self.say(request)).collect()
    }
}
