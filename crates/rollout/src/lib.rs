//! Plays episodes: with rollbook's own agent loop or an outside agent, on the built-in sampler or a server.
//!
//! Each episode has a thread. On a CPU they join and leave the built-in sampler's batch one by one, which changes no token.
//! On a GPU it would, so there they advance together, a turn at a time, and what is sampled depends on the seeds alone.
//!
//! A [`Harness`] plays one episode for each [`Start`], from a [`Policy`]. It returns no error: a failure ends only its own
//! episode, whose stop reason says so.

mod agent;
mod arena;
mod batcher;
mod gateway;
mod openai;
mod recital;
mod recorder;
mod servers;
mod tool_loop;
mod verifiers;

use std::time::Duration;

use rollbook_chat::Chat;
use rollbook_core::{Episode, Sampler, Sampling, Task};
use rollbook_env::Environment;

pub use agent::{Agent, AgentSettings};
#[doc(hidden)]
pub use arena::{Arena, Manner};
pub use gateway::PolicyServer;
#[doc(hidden)]
pub use recital::Recital;
#[doc(hidden)]
pub use servers::probe::ServerProbe;
pub use servers::{SamplerKind, SamplerSettings, Served, Server};
#[doc(hidden)]
pub use verifiers::{Verifiers, VerifiersSettings};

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

/// Where turns come from.
pub enum Policy<'a> {
    /// A model in this process.
    Local(&'a mut dyn Sampler),
    /// One on a server.
    Served(Served<'a>),
}

/// What makes one episode.
pub struct Start<'a> {
    /// Its rollout's id.
    pub id: &'a str,
    /// What it attempts.
    pub task: &'a Task,
    /// Its turns' random streams derive from this.
    pub seed: u64,
}

/// All that the episodes of one policy have in common.
pub struct Harness<'a> {
    /// The model's chat format.
    pub chat: &'a Chat,
    /// The tools.
    pub environment: &'a Environment,
    /// If set, it plays in place of rollbook's own loop.
    pub agent: Option<&'a Agent>,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// When an episode is cut short.
    pub budgets: Budgets,
}

impl Harness<'_> {
    /// Plays one episode for each start, and returns them in that order. A failure ends only the episode that it happened in.
    pub fn play(&self, policy: Policy<'_>, starts: &[Start<'_>]) -> Vec<Episode> {
        let is_continuous = matches!(&policy, Policy::Local(sampler) if sampler.is_batch_invariant());
        let played =
            self.with_arena(policy, Manner { wants_routes: false, is_continuous }, |arena| arena.play_all(starts));
        played.into_iter().map(|routed| routed.episode).collect()
    }
}
