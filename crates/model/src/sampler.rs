//! Batched sampling over a prefix tree with a KV cache.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use rollbook_core::{Completion, Finish, Request, Rng, RoutedCompletion, Sampler};

use crate::adapter::Adapter;
use crate::base::Model;
use crate::computed::Computed;
use crate::draw::{Draw, Drawn};
use crate::kernels::{Kernels, for_each_request, padded};
use crate::memory::SNAPSHOTS_PER_TURN;
use crate::policy::Policy;
use crate::tree::PrefixTree;

/// Computes each distinct prefix once: across requests, across turns, and for requests that have so
/// far drawn the same tokens. It holds one policy for life, so its cache cannot outlive the weights,
/// and it keeps every node that the model's budget has room for.
pub struct TreeSampler<K: Kernels> {
    policy: Policy<K>,
    cache: Computed<K>,
    /// How many cached tokens take the memory of one snapshot of the recurrent layers.
    snapshot_tokens: usize,
    computed_tokens: usize,
}

/// A request that is being answered.
struct Stream<'a> {
    index: usize,
    request: &'a Request<'a>,
    /// The tokens at the start of its context whose routes are not asked for.
    known_routes: usize,
    /// The node of its latest token.
    node: usize,
    rng: Rng,
    completion: Completion,
}

/// Each comes with the index of its request.
type Answers = Vec<(usize, Result<RoutedCompletion>)>;

impl<K: Kernels> TreeSampler<K> {
    /// A sampler for `model` under `adapter`, with an empty cache.
    pub fn new(model: &Model<K>, adapter: &Adapter<K::Backend>) -> Self {
        Self::of(model.under(adapter))
    }

    #[doc(hidden)]
    pub fn of(policy: Policy<K>) -> Self {
        let Model { config, precision, .. } = &policy.model;
        let snapshot_tokens = config.snapshot_tokens::<K>(*precision);
        Self { cache: Computed::new(config.layers.len()), policy, snapshot_tokens, computed_tokens: 0 }
    }

    /// The prefixes that it need not compute again.
    #[doc(hidden)]
    pub fn cached(&self) -> &PrefixTree {
        &self.cache.tree
    }

    /// Whether the cache has room for `nodes` more, and for the snapshots of `turns`.
    fn has_room(&self, nodes: usize, turns: usize) -> bool {
        let model = &self.policy.model;
        let nodes = self.cache.tree.size().saturating_add(nodes);
        let snapshots = self.cache.snapshot_count() + SNAPSHOTS_PER_TURN * turns;
        nodes <= model.max_cached_nodes
            && nodes.saturating_add(snapshots * self.snapshot_tokens) <= model.budget.cached_tokens
    }

    /// The most nodes that answering `request` can add.
    fn needed(&self, request: &Request<'_>) -> usize {
        self.cache.tree.missing(request.context).saturating_add(request.max_tokens)
    }

    fn empty_cache(&mut self) {
        self.cache = Computed::new(self.policy.model.config.layers.len());
    }

    fn open<'a>(&mut self, index: usize, request: &'a Request<'a>, known_routes: usize) -> Result<Stream<'a>> {
        self.policy.model.check(request.context)?;
        let room = self.context_length() - request.context.len();
        ensure!(
            (1..=room).contains(&request.max_tokens),
            "{} tokens were asked for, with room for {room}",
            request.max_tokens
        );
        let node = self.cache.begin_turn(request.context).context("the context is empty")?;
        let kept_ids = (request.sampling.truncates() && request.sampling.temperature > 0.0).then(Vec::new);
        let completion = Completion { ids: Vec::new(), logprobs: Vec::new(), kept_ids, finish: Finish::Deadline };
        Ok(Stream { index, request, known_routes, node, rng: Rng::new(request.seed, "tokens"), completion })
    }

    fn close(&mut self, stream: Stream<'_>) -> (usize, Result<RoutedCompletion>) {
        let Stream { index, request, known_routes, node, completion, .. } = stream;
        // A turn that ran out of time may stand at a node that is not computed.
        let is_whole = completion.finish != Finish::Deadline;
        let read = request.context.len() + completion.ids.len() - 1;
        let routes = self.cache.end_turn(node, if is_whole { read.saturating_sub(known_routes) } else { 0 });
        (index, Ok(RoutedCompletion { completion, routes }))
    }

    /// The next token of each stream. Those at one node share their logits.
    fn draw(&self, streams: &mut [Stream<'_>]) -> Vec<Result<Drawn>> {
        let model = &self.policy.model;
        let mut nodes = Vec::from_iter(streams.iter().map(|stream| stream.node));
        nodes.sort_unstable();
        nodes.dedup();
        let draws = streams.iter_mut().map(|stream| Draw {
            row: nodes.partition_point(|&node| node < stream.node),
            sampling: stream.request.sampling,
            uniform: stream.rng.uniform(),
        });
        let draws: Vec<_> = draws.collect();
        match self.cache.hidden() {
            Some(all) => K::draw(model.logits(&K::gather(&all, &padded::<K>(nodes))), &draws),
            None => draws.iter().map(|_| Err(anyhow!("nothing is computed"))).collect(),
        }
    }

    fn finish(&mut self, mut streams: Vec<Stream<'_>>, answers: &mut Answers) {
        loop {
            let now = Instant::now();
            let late = streams.extract_if(.., |stream| stream.request.deadline <= now);
            answers.extend(late.map(|stream| self.close(stream)));
            if streams.is_empty() {
                return;
            }
            if !self.cache.is_whole() {
                match self.cache.advance(&self.policy) {
                    Ok(tokens) => self.computed_tokens += tokens,
                    Err(error) => {
                        answers.extend(streams.drain(..).map(|stream| (stream.index, Err(for_each_request(&error)))));
                        self.empty_cache();
                    }
                }
                continue;
            }
            let drawn = self.draw(&mut streams);
            for (mut stream, drawn) in std::mem::take(&mut streams).into_iter().zip(drawn) {
                match drawn.map(|drawn| stream.take(drawn)) {
                    Ok(Some(token)) => {
                        stream.node = self.cache.tree.child(Some(stream.node), token);
                        streams.push(stream);
                    }
                    Ok(None) => answers.push(self.close(stream)),
                    Err(error) => answers.push((stream.index, Err(error))),
                }
            }
        }
    }
}

impl Stream<'_> {
    /// Returns the token, unless it ends the turn.
    fn take(&mut self, Drawn { token, logprob, kept_ids }: Drawn) -> Option<u32> {
        let completion = &mut self.completion;
        completion.ids.push(token);
        completion.logprobs.push(logprob);
        if let Some(sets) = &mut completion.kept_ids {
            sets.extend(kept_ids);
        }
        if self.request.stop_ids.contains(&token) {
            completion.finish = Finish::Stop;
        } else if completion.ids.len() == self.request.max_tokens {
            completion.finish = Finish::Length;
        } else {
            return Some(token);
        }
        None
    }
}

impl<K: Kernels> Sampler for TreeSampler<K> {
    fn context_length(&self) -> usize {
        self.policy.model.config.context_length
    }

    fn computed_tokens(&self) -> usize {
        self.computed_tokens
    }

    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<Result<Completion>> {
        let answers = self.sample_routed(requests, &vec![usize::MAX; requests.len()]);
        answers.into_iter().map(|answer| Ok(answer?.completion)).collect()
    }

    /// Requests go in waves that fit the cache, which is emptied when those that are left might not.
    fn sample_routed(&mut self, requests: &[Request<'_>], known: &[usize]) -> Vec<Result<RoutedCompletion>> {
        let mut next = 0;
        let mut answers = Vec::new();
        while next < requests.len() {
            let needed = requests[next..].iter().map(|request| self.needed(request));
            if !self.has_room(needed.fold(0, usize::saturating_add), requests.len() - next) {
                self.empty_cache();
            }
            let mut streams = Vec::new();
            let mut reserved = 0;
            while let Some(request) = requests.get(next) {
                if !streams.is_empty()
                    && !self.has_room(self.needed(request).saturating_add(reserved), streams.len() + 1)
                {
                    break;
                }
                match self.open(next, request, known[next]) {
                    Ok(stream) => {
                        reserved += request.max_tokens;
                        streams.push(stream);
                    }
                    Err(error) => answers.push((next, Err(error))),
                }
                next += 1;
            }
            self.finish(streams, &mut answers);
        }
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }
}
