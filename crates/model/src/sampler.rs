//! Batched sampling over a prefix tree with a KV cache.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use rollbook_core::{Completion, Finish, Request, Rng, Sampler};

use crate::adapter::Adapter;
use crate::base::Model;
use crate::cache::NodeTable;
use crate::draw::{Draw, Drawn};
use crate::kernels::{Kernels, padded};
use crate::policy::Policy;
use crate::transformer::Pass;
use crate::tree::PrefixTree;

/// Computes each distinct prefix once: across requests, across turns, and for requests that have so
/// far drawn the same tokens. It holds one policy for life, so its cache cannot outlive the weights,
/// and it keeps every node that the model's budget has room for.
pub struct TreeSampler<K: Kernels> {
    policy: Policy<K>,
    cache: Cache<K>,
    computed_tokens: usize,
}

struct Cache<K: Kernels> {
    tree: PrefixTree,
    /// The nodes before this one are in the tables.
    computed: usize,
    /// Each layer's keys and values.
    layers: Vec<[NodeTable<K>; 2]>,
    hidden: NodeTable<K>,
}

/// A request that is being answered.
struct Stream<'a> {
    index: usize,
    request: &'a Request<'a>,
    /// The node of its latest token.
    node: usize,
    rng: Rng,
    completion: Completion,
}

impl<K: Kernels> Cache<K> {
    fn new(layers: usize) -> Self {
        let layers = (0..layers).map(|_| [NodeTable::new(), NodeTable::new()]).collect();
        Self { tree: PrefixTree::default(), computed: 0, layers, hidden: NodeTable::new() }
    }

    /// The most nodes that answering `request` can add.
    fn needed(&self, request: &Request<'_>) -> usize {
        self.tree.missing(request.context).saturating_add(request.max_tokens)
    }
}

impl<K: Kernels> TreeSampler<K> {
    /// A sampler for `model` under `adapter`, with an empty cache.
    pub fn new(model: &Model<K>, adapter: &Adapter<K::Backend>) -> Self {
        Self::of(model.under(adapter))
    }

    #[doc(hidden)]
    pub fn of(policy: Policy<K>) -> Self {
        Self { cache: Cache::new(policy.model.config.layers), policy, computed_tokens: 0 }
    }

    /// The prefixes that it need not compute again.
    #[doc(hidden)]
    pub fn cached(&self) -> &PrefixTree {
        &self.cache.tree
    }

    fn open<'a>(&mut self, index: usize, request: &'a Request<'a>) -> Result<Stream<'a>> {
        self.policy.model.check(request.context)?;
        let room = self.context_length() - request.context.len();
        ensure!(
            (1..=room).contains(&request.max_tokens),
            "{} tokens were asked for, with room for {room}",
            request.max_tokens
        );
        let node = self.cache.tree.insert(request.context).pop().context("the context is empty")?;
        let kept_ids = (request.sampling.truncates() && request.sampling.temperature > 0.0).then(Vec::new);
        let completion = Completion { ids: Vec::new(), logprobs: Vec::new(), kept_ids, finish: Finish::Deadline };
        Ok(Stream { index, request, node, rng: Rng::new(request.seed, "tokens"), completion })
    }

    /// Runs the next nodes that are not yet in the tables through the model.
    fn compute(&mut self) {
        let Cache { tree, computed, layers, hidden } = &mut self.cache;
        let start = *computed;
        let end = tree.size().min(*computed + K::SAMPLER_ROWS);
        let pass = Pass::new(self.policy.clone(), tree, start..end);
        hidden.write(
            start,
            pass.forward(|layer, [k, v]| [layers[layer][0].write(start, k), layers[layer][1].write(start, v)]),
        );
        *computed = end;
        self.computed_tokens += end - start;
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
        match self.cache.hidden.rows() {
            Some(all) => K::draw(model.logits(&K::gather(&all, &padded::<K>(nodes))), &draws),
            None => draws.iter().map(|_| Err(anyhow!("nothing is computed"))).collect(),
        }
    }

    fn finish(&mut self, mut streams: Vec<Stream<'_>>, answers: &mut Vec<(usize, Result<Completion>)>) {
        loop {
            let now = Instant::now();
            let late = streams.extract_if(.., |stream| stream.request.deadline <= now);
            answers.extend(late.map(|stream| (stream.index, Ok(stream.completion))));
            if streams.is_empty() {
                return;
            }
            if self.cache.computed < self.cache.tree.size() {
                self.compute();
                continue;
            }
            let drawn = self.draw(&mut streams);
            for (mut stream, drawn) in std::mem::take(&mut streams).into_iter().zip(drawn) {
                match drawn.map(|drawn| stream.take(drawn)) {
                    Ok(Some(token)) => {
                        stream.node = self.cache.tree.child(Some(stream.node), token);
                        streams.push(stream);
                    }
                    Ok(None) => answers.push((stream.index, Ok(stream.completion))),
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

    /// Requests go in waves that fit the cache, which is emptied when those that are left might not.
    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<Result<Completion>> {
        let capacity = self.policy.model.budget.cached_tokens;
        let mut next = 0;
        let mut answers = Vec::new();
        while next < requests.len() {
            let needed = requests[next..].iter().map(|request| self.cache.needed(request));
            if needed.fold(self.cache.tree.size(), usize::saturating_add) > capacity {
                self.cache = Cache::new(self.cache.layers.len());
            }
            let mut streams = Vec::new();
            let mut reserved = 0;
            while let Some(request) = requests.get(next) {
                if !streams.is_empty()
                    && self.cache.needed(request).saturating_add(self.cache.tree.size() + reserved) > capacity
                {
                    break;
                }
                match self.open(next, request) {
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
