//! Plays episodes: with rollbook's own agent loop or an outside agent, on the built-in sampler or a server.
//!
//! Each episode has a thread. On the built-in sampler they advance together, one turn at a time, so that what
//! the sampler is asked, and with it every sampled token, depends on the seeds alone and never on timing.
//!
//! A [`Harness`] plays one episode for each [`Start`], from a [`Policy`]. It returns no error: a failure ends only its own
//! episode, whose stop reason says so.

mod agent;
mod batcher;
mod gateway;
mod openai;
mod recital;
mod recorder;
mod servers;
mod tool_loop;
mod verifiers;

use std::time::Duration;

use anyhow::anyhow;
use rollbook_chat::Chat;
use rollbook_core::{Episode, RoutedEpisode, Sampler, Sampling, Task};
use rollbook_env::Environment;

pub use agent::{Agent, AgentSettings};
pub use gateway::PolicyServer;
#[doc(hidden)]
pub use recital::Recital;
#[doc(hidden)]
pub use servers::probe::ServerProbe;
pub use servers::{SamplerKind, SamplerSettings, Served, Server};
#[doc(hidden)]
pub use verifiers::{Verifiers, VerifiersSettings};

use crate::recorder::{Recorder, Seat, environment_failed};

/// An outside agent may never call again, and an episode may be waiting for another's OpenEnv session. With either, the
/// sampler waits only this long for more calls to join a batch.
const LINGER: Duration = Duration::from_millis(150);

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
        self.play_routed(policy, starts, false).into_iter().map(|routed| routed.episode).collect()
    }

    /// The same. If it `wants_routes`, the policy is asked which experts each token went to.
    #[doc(hidden)]
    pub fn play_routed(&self, policy: Policy<'_>, starts: &[Start<'_>], wants_routes: bool) -> Vec<RoutedEpisode> {
        let (seats, local): (Vec<_>, _) = match policy {
            Policy::Local(sampler) => {
                let linger = (self.agent.is_some() || self.environment.gives_rewards()).then_some(LINGER);
                let (seats, batcher) = batcher::seats(starts.len(), sampler.context_length(), linger);
                (seats.into_iter().map(Seat::Local).collect(), Some((batcher, sampler)))
            }
            Policy::Served(served) => (starts.iter().map(|_| Seat::Served(served)).collect(), None),
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(starts.iter().zip(seats).map(|(start, seat)| {
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    let mut recorder = Recorder::new(&seat, self.sampling, self.budgets, start.seed);
                    recorder.routes = wants_routes.then(Vec::new);
                    let stop = match self.agent {
                        Some(agent) => agent.play(self.chat, start, &mut recorder),
                        None => tool_loop::play(self.chat, self.environment, start.task, &mut recorder),
                    };
                    recorder.finish(stop)
                })
            }));
            if let Some((batcher, sampler)) = local {
                batcher.drive(sampler);
            }
            let episodes = threads.into_iter().map(|thread| thread?.join().map_err(|_| anyhow!("the episode crashed")));
            let failed = |cause| RoutedEpisode {
                episode: environment_failed(cause).end(Episode::new(Vec::new())),
                routes: Vec::new(),
            };
            episodes.map(|episode| episode.unwrap_or_else(failed)).collect()
        })
    }
}
