//! Episodes that are played side by side, and that begin and end one by one.

use std::collections::HashMap;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::anyhow;
use rollbook_core::{Episode, RoutedEpisode};

use crate::batcher::{Batcher, Batching};
use crate::recorder::{Recorder, Seat, environment_failed};
use crate::{Harness, Policy, Start, tool_loop};

/// An outside agent may never call again, and an episode may be waiting for another's OpenEnv session. With either, a
/// sampler that goes turn by turn waits only this long for more calls to join a batch.
const LINGER: Duration = Duration::from_millis(150);

/// How episodes are played.
#[derive(Clone, Copy)]
pub struct Manner {
    /// Whether the policy is asked which experts each token went to.
    pub wants_routes: bool,
    /// Whether a request joins the built-in sampler's batch as it comes. If not, all episodes advance a turn at a time.
    pub is_continuous: bool,
}

/// Where episodes are under way.
pub trait Arena {
    /// Begins an episode, and gives its number. They count from 0.
    fn begin(&mut self, start: &Start<'_>) -> usize;

    /// Samples until an episode ends, and gives it with its number. It gives `None` if none is under way.
    fn next_ended(&mut self) -> Option<(usize, RoutedEpisode)>;
}

/// Each episode has a thread, and the sampler works on the caller's.
struct Threads<'scope, 'env, 'policy> {
    harness: &'env Harness<'env>,
    scope: &'scope Scope<'scope, 'env>,
    policy: Policy<'policy>,
    wants_routes: bool,
    batcher: Batcher,
    playing: HashMap<usize, std::io::Result<ScopedJoinHandle<'scope, RoutedEpisode>>>,
}

impl Harness<'_> {
    /// Lets `direct` begin episodes and collect them. If it leaves any under way, the built-in sampler must not be used again.
    #[doc(hidden)]
    pub fn with_arena<T>(&self, policy: Policy<'_>, manner: Manner, direct: impl FnOnce(&mut dyn Arena) -> T) -> T {
        let linger = (self.agent.is_some() || self.environment.gives_rewards()).then_some(LINGER);
        let batching = if manner.is_continuous { Batching::Continuous } else { Batching::TurnByTurn { linger } };
        std::thread::scope(|scope| {
            direct(&mut Threads {
                harness: self,
                scope,
                policy,
                wants_routes: manner.wants_routes,
                batcher: Batcher::new(batching),
                playing: HashMap::new(),
            })
        })
    }
}

impl<'scope, 'env, 'policy: 'scope> Arena for Threads<'scope, 'env, 'policy> {
    fn begin(&mut self, start: &Start<'_>) -> usize {
        let Self { harness, wants_routes, .. } = *self;
        let id = start.id.to_owned();
        let task = start.task.clone();
        let seed = start.seed;
        let (served, context_length) = match &self.policy {
            Policy::Local(sampler) => (None, sampler.context_length()),
            Policy::Served(served) => (Some(*served), served.context_length),
        };
        let place = self.batcher.new_place();
        let number = place.number;
        let thread = std::thread::Builder::new().spawn_scoped(self.scope, move || {
            let seat = served.map_or(Seat::Local { place: &place, context_length }, Seat::Served);
            let mut recorder = Recorder::new(&seat, harness.sampling, harness.budgets, seed);
            recorder.routes = wants_routes.then(Vec::new);
            let stop = match harness.agent {
                Some(agent) => agent.play(harness.chat, &Start { id: &id, task: &task, seed }, &mut recorder),
                None => tool_loop::play(harness.chat, harness.environment, &task, &mut recorder),
            };
            recorder.finish(stop)
        });
        self.playing.insert(number, thread);
        number
    }

    fn next_ended(&mut self) -> Option<(usize, RoutedEpisode)> {
        let sampler = if let Policy::Local(sampler) = &mut self.policy { Some(&mut **sampler) } else { None };
        let number = self.batcher.next_vacated(sampler)?;
        let thread = self.playing.remove(&number)?.map_err(anyhow::Error::from);
        let ended = thread.and_then(|thread| thread.join().map_err(|_| anyhow!("the episode crashed")));
        let failed = |cause| RoutedEpisode {
            episode: environment_failed(cause).end(Episode::new(Vec::new())),
            routes: Vec::new(),
        };
        Some((number, ended.unwrap_or_else(failed)))
    }
}

impl dyn Arena + '_ {
    /// Plays one episode for each start, and returns them in that order. No other may be under way.
    pub fn play_all(&mut self, starts: &[Start<'_>]) -> Vec<RoutedEpisode> {
        starts.iter().for_each(|start| _ = self.begin(start));
        let mut ended = Vec::from_iter(std::iter::from_fn(|| self.next_ended()));
        ended.sort_by_key(|(number, _)| *number);
        ended.into_iter().map(|(_, episode)| episode).collect()
    }
}
