//! The agent loop: many episodes at once, over any sampler and any environment.
//!
//! Episodes advance together, one turn at a time, so that what the sampler is asked, and with it
//! every sampled token, depends on the seeds alone and never on timing.

mod agent;

use std::time::Duration;

use rollbook_chat::Chat;
use rollbook_core::{Episode, Sampler, Sampling, Task};
use rollbook_env::Environment;

use crate::agent::Agent;

/// The budgets of one episode. Each has its own stop reason.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    /// Model calls.
    pub turns: usize,
    /// Sampled tokens in one turn.
    pub tokens_per_turn: usize,
    /// Tokens in the conversation, with prompts and tool results.
    pub tokens_per_episode: usize,
    /// Calls that are malformed, name no tool or have invalid arguments.
    pub invalid_calls: usize,
    /// Time from the episode's start.
    pub time: Duration,
}

/// All that the episodes of one policy have in common.
pub struct Harness<'a> {
    /// The model's chat format.
    pub chat: &'a Chat,
    /// The tools.
    pub environment: &'a dyn Environment,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// When an episode is cut short.
    pub budgets: Budgets,
}

impl Harness<'_> {
    /// Plays one episode for each task and seed, and returns them in that order. A failure ends only
    /// the episode that it happened in.
    pub fn play(&self, sampler: &mut dyn Sampler, starts: &[(&Task, u64)]) -> Vec<Episode> {
        let mut agents: Vec<Agent<'_>> =
            starts.iter().map(|&(task, seed)| Agent::start(self, task, seed, sampler.context_length())).collect();
        loop {
            let mut waiting: Vec<_> = agents.iter_mut().filter(|agent| agent.is_running()).collect();
            if waiting.is_empty() {
                return agents.into_iter().map(Agent::into_episode).collect();
            }
            let requests: Vec<_> = waiting.iter().map(|agent| agent.request()).collect();
            let mut completions = sampler.sample(&requests).into_iter();
            for agent in &mut waiting {
                agent.take_turn(
                    completions.next().unwrap_or_else(|| Err(anyhow::anyhow!("the sampler gave no answer"))),
                );
            }
        }
    }
}
