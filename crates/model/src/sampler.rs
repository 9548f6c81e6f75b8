//! Continuous batching over a prefix tree with a KV cache.
//!
//! Each round lets in the requests that the cache has room for, computes the new nodes in one pass, and draws a token for
//! every stream. A stream that ends is answered at once, and the others go on.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use rollbook_core::{Answer, Completion, Finish, News, Request, RoutedCompletion, Sampler, SeatedRequest};

use crate::adapter::Adapter;
use crate::base::Model;
use crate::computed::Computed;
use crate::drafts::Drafts;
use crate::kernels::{Kernels, for_each_request, padded};
use crate::memory::SNAPSHOTS_PER_TURN;
use crate::policy::Policy;
use crate::scan::renumbered;
use crate::stream::Stream;
use crate::tree::PrefixTree;

/// A smaller cache than this keeps the nodes of episodes that have ended, since later ones often begin alike.
const MIN_SWEPT_NODES: usize = 8192;

/// Computes each distinct prefix once: across requests, across turns, and for requests that have so
/// far drawn the same tokens. It holds one policy for life, so its cache cannot outlive the weights,
/// and it keeps every node that the model's budget has room for.
pub struct TreeSampler<K: Kernels> {
    policy: Policy<K>,
    cache: Computed<K>,
    drafts: Drafts,
    /// These wait for room in the cache.
    waiting: VecDeque<SeatedRequest>,
    /// In the order of their seats, so that a group's new nodes are neighbours, and attend together.
    streams: Vec<Stream>,
    /// The last node of each episode that is between turns.
    resting: HashMap<usize, usize>,
    /// The cache's size when it was last swept, and whether an episode has ended since.
    swept_size: usize,
    has_vacancies: bool,
    /// How many cached tokens take the memory of one snapshot of the recurrent layers.
    snapshot_tokens: usize,
    computed_tokens: usize,
}

impl<K: Kernels> TreeSampler<K> {
    /// A sampler for `model` under `adapter`, with an empty cache.
    pub fn new(model: &Model<K>, adapter: &Adapter<K::Backend>) -> Self {
        Self::of(model.under(adapter))
    }

    #[doc(hidden)]
    pub fn of(policy: Policy<K>) -> Self {
        let Model { config, precision, .. } = &policy.model;
        Self {
            cache: Computed::new(config.layers.len()),
            drafts: Drafts::default(),
            waiting: VecDeque::new(),
            streams: Vec::new(),
            resting: HashMap::new(),
            swept_size: 0,
            has_vacancies: false,
            snapshot_tokens: config.snapshot_tokens::<K>(*precision),
            computed_tokens: 0,
            policy,
        }
    }

    /// The prefixes that it need not compute again.
    #[doc(hidden)]
    pub fn cached(&self) -> &PrefixTree {
        &self.cache.tree
    }

    /// Counts the requests that it has not answered.
    fn load(&self) -> usize {
        self.waiting.len() + self.streams.len()
    }

    /// Whether the cache has room for all that the streams may yet sample, for `nodes` more, and for the snapshots of one more turn.
    fn has_room(&self, nodes: usize) -> bool {
        let model = &self.policy.model;
        let nodes = self.streams.iter().map(Stream::room).fold(nodes, usize::saturating_add);
        let nodes = self.cache.tree.size().saturating_add(nodes);
        let snapshots = self.cache.snapshot_count() + SNAPSHOTS_PER_TURN * (self.streams.len() + 1);
        nodes <= model.max_cached_nodes
            && nodes.saturating_add(snapshots * self.snapshot_tokens) <= model.budget.cached_tokens
    }

    fn has_room_for(&self, request: &SeatedRequest) -> bool {
        self.has_room(self.cache.tree.missing(&request.context).saturating_add(request.max_tokens))
    }

    /// Lists the nodes that the streams need, with those that `requests` can use and the lineages of `tips`.
    fn nodes_for<'r>(
        &self,
        requests: impl IntoIterator<Item = &'r SeatedRequest>,
        tips: impl IntoIterator<Item = usize>,
    ) -> Vec<usize> {
        let tree = &self.cache.tree;
        let cached = requests.into_iter().filter_map(|request| tree.matching(&request.context).last());
        tree.lineages(self.streams.iter().map(|stream| stream.node).chain(cached).chain(tips))
    }

    fn keep(&mut self, kept: &[usize]) {
        self.cache.keep(kept);
        self.drafts.unconfirmed = renumbered(&self.drafts.unconfirmed, kept);
        self.resting.retain(|_, node| kept.binary_search(node).map(|place| *node = place).is_ok());
        self.streams.iter_mut().for_each(|stream| stream.node = kept.partition_point(|&node| node < stream.node));
        self.swept_size = kept.len();
        self.has_vacancies = false;
    }

    /// Forgets what no episode will need again, or else what is not needed just now. It copies the cache, and so must free a fair share.
    fn make_room(&mut self, next: &SeatedRequest) {
        let size = self.cache.tree.size();
        let live = self.nodes_for(self.waiting.iter().chain([next]), self.resting.values().copied());
        if live.len() < size - size / 8 {
            self.keep(&live);
        }
        if !self.has_room_for(next) {
            let running = self.nodes_for([next], []);
            if self.streams.is_empty() || running.len() < self.cache.tree.size() / 2 {
                self.keep(&running);
            }
        }
        // One request always fits an empty cache, which also has no snapshots.
        if self.streams.is_empty() && self.snapshot_tokens > 0 && !self.has_room_for(next) {
            self.keep(&[]);
        }
    }

    /// Starts waiting requests in turn, as far as there is room.
    fn admit(&mut self, answers: &mut Vec<Answer>) {
        if self.has_vacancies && self.cache.tree.size() > MIN_SWEPT_NODES.max(self.swept_size * 3 / 2) {
            self.keep(&self.nodes_for(&self.waiting, self.resting.values().copied()));
        }
        while let Some(request) = self.waiting.pop_front() {
            if !self.has_room_for(&request) {
                self.make_room(&request);
            }
            if !self.streams.is_empty() && !self.has_room_for(&request) {
                self.waiting.push_front(request);
                break;
            }
            self.resting.remove(&request.seat);
            match self.begin_turn(&request) {
                Ok(node) => self.streams.push(Stream::new(request, node)),
                Err(error) => answers.push((request.seat, Err(error))),
            }
        }
        self.streams.sort_by_key(|stream| stream.request.seat);
    }

    fn begin_turn(&mut self, request: &SeatedRequest) -> Result<usize> {
        self.policy.model.check(&request.context)?;
        let room = self.context_length() - request.context.len();
        ensure!(
            (1..=room).contains(&request.max_tokens),
            "{} tokens were asked for, with room for {room}",
            request.max_tokens
        );
        self.cache.begin_turn(&request.context).context("the context is empty")
    }

    fn close(&mut self, Stream { request, node, completion, .. }: Stream) -> Answer {
        // A turn that ran out of time may stand at a node that is not computed.
        let is_whole = completion.finish != Finish::Deadline;
        let read = request.context.len() + completion.ids.len() - 1;
        let routes = self.cache.end_turn(node, if is_whole { read.saturating_sub(request.known_routes) } else { 0 });
        self.resting.insert(request.seat, node);
        (request.seat, Ok(RoutedCompletion { completion, routes }))
    }

    /// Lists the nodes to draw at next, in rising order: those of the streams, and drafts where the pass has rows to spare.
    fn nodes_to_draw_at(&mut self) -> Vec<usize> {
        let mut nodes = Vec::from_iter(self.streams.iter().map(|stream| stream.node));
        nodes.sort_unstable();
        nodes.dedup();
        let spare = K::rows_with_drafts().saturating_sub(nodes.len().max(self.cache.pending()));
        // A wrong draft would cost a recurrent layer its state, and a mixture the reading of further experts.
        let config = &self.policy.model.config;
        if spare > 0 && config.recurrence().is_none() && !config.has_experts() && self.has_room(spare) {
            nodes.extend(self.drafts.add(&mut self.cache.tree, &nodes, spare, config.context_length - 1));
            nodes.sort_unstable();
            nodes.dedup();
        }
        nodes
    }

    /// Computes the logits at `nodes`, and has each stream draw for as long as it stands at one of those.
    fn draw(&mut self, nodes: &[usize], answers: &mut Vec<Answer>) {
        let rows = padded::<K>(nodes.iter().copied());
        let mut logits = self.cache.hidden().map(|all| self.policy.model.logits(&K::gather(&all, &rows)));
        let has_logits = |node: usize| nodes.binary_search(&node).is_ok();
        let mut drawing = std::mem::take(&mut self.streams);
        while !drawing.is_empty() {
            let draws = drawing.iter_mut().map(|stream| stream.draw(nodes.partition_point(|&node| node < stream.node)));
            let draws = Vec::from_iter(draws);
            // Only where the batch changes no result may a stream run ahead of the others.
            let drawn = match if K::IS_BATCH_INVARIANT { logits.clone() } else { logits.take() } {
                Some(logits) => K::draw(logits, &draws),
                None => draws.iter().map(|_| Err(anyhow!("nothing is computed"))).collect(),
            };
            for (mut stream, drawn) in std::mem::take(&mut drawing).into_iter().zip(drawn) {
                match drawn.map(|drawn| stream.take(drawn)) {
                    Ok(Some(token)) => {
                        stream.node = self.cache.step(stream.node, token, has_logits);
                        self.drafts.unconfirmed.remove(&stream.node);
                        match logits.is_some() && has_logits(stream.node) {
                            true => drawing.push(stream),
                            false => self.streams.push(stream),
                        }
                    }
                    Ok(None) => answers.push(self.close(stream)),
                    Err(error) => answers.push((stream.request.seat, Err(error))),
                }
            }
        }
    }

    fn round(&mut self, answers: &mut Vec<Answer>) {
        self.admit(answers);
        let now = Instant::now();
        for late in Vec::from_iter(self.streams.extract_if(.., |stream| stream.request.deadline <= now)) {
            answers.push(self.close(late));
        }
        if self.streams.is_empty() {
            return;
        }
        let nodes = self.nodes_to_draw_at();
        if self.cache.pending() > 0 {
            match self.cache.advance(&self.policy) {
                Ok(tokens) => self.computed_tokens += tokens,
                Err(error) => {
                    let failed = self.streams.drain(..);
                    answers.extend(failed.map(|stream| (stream.request.seat, Err(for_each_request(&error)))));
                    self.cache = Computed::new(self.policy.model.config.layers.len());
                    return self.keep(&[]);
                }
            }
        }
        if self.cache.pending() == 0 {
            self.draw(&nodes, answers);
        }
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

    fn sample_routed(&mut self, requests: &[Request<'_>], known: &[usize]) -> Vec<Result<RoutedCompletion>> {
        let seated = requests.iter().zip(known).enumerate();
        self.waiting.extend(seated.map(|(seat, (request, &known))| SeatedRequest::new(seat, request, known)));
        let mut answers = Vec::new();
        while self.load() > 0 {
            answers.extend(self.work(News::default(), &|| false));
        }
        answers.sort_by_key(|(seat, _)| *seat);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    fn is_batch_invariant(&self) -> bool {
        K::IS_BATCH_INVARIANT
    }

    fn work(&mut self, News { requests, vacated }: News, is_wanted: &(dyn Fn() -> bool + Sync)) -> Vec<Answer> {
        self.waiting.extend(requests);
        for seat in vacated {
            self.resting.remove(&seat);
            self.has_vacancies = true;
        }
        let mut answers = Vec::new();
        K::hosting(|| {
            while self.load() > 0 {
                self.round(&mut answers);
                if !answers.is_empty() || is_wanted() {
                    break;
                }
            }
        });
        answers
    }
}
