//! Batched sampling over a prefix tree with a KV cache.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use rollbook_core::{Completion, Finish, Request, Rng, Sampler};

use crate::adapter::Adapter;
use crate::attention::Plan;
use crate::backend::Kernels;
use crate::cache::NodeTable;
use crate::draw::Choices;
use crate::tensors::{indices, to_floats};
use crate::transformer::Model;
use crate::tree::PrefixTree;

/// The most new nodes in one forward pass, which bounds the memory that long prompts take.
const MAX_PASS: usize = 1024;

/// Computes each distinct prefix once: across requests, across turns, and for requests that have so
/// far drawn the same tokens. It holds one policy for life, so its cache cannot outlive the weights,
/// and it keeps every node until it is dropped.
pub struct TreeSampler<B: Kernels> {
    model: Model<B>,
    adapter: Option<Adapter<B>>,
    tree: PrefixTree,
    /// The nodes before this one are in the tables.
    computed: usize,
    /// Each layer's keys and values.
    layers: Vec<[NodeTable<B>; 2]>,
    hidden: NodeTable<B>,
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

impl<B: Kernels> TreeSampler<B> {
    /// A sampler for `model` under `adapter`, with an empty cache.
    pub fn new(model: Model<B>, adapter: Option<Adapter<B>>) -> Self {
        let layers = (0..model.config.layers).map(|_| [NodeTable::new(), NodeTable::new()]).collect();
        Self { model, adapter, tree: PrefixTree::default(), computed: 0, layers, hidden: NodeTable::new() }
    }

    /// How many tokens have been through the model.
    pub fn computed_tokens(&self) -> usize {
        self.computed
    }

    fn open<'a>(&mut self, index: usize, request: &'a Request<'a>) -> Result<Stream<'a>> {
        self.model.check(request.context)?;
        let room = self.context_length() - request.context.len();
        ensure!(
            (1..=room).contains(&request.max_tokens),
            "{} tokens were asked for, with room for {room}",
            request.max_tokens
        );
        let node = self.tree.insert(request.context).pop().context("the context is empty")?;
        let kept_ids = (request.sampling.truncates() && request.sampling.temperature > 0.0).then(Vec::new);
        let completion = Completion { ids: Vec::new(), logprobs: Vec::new(), kept_ids, finish: Finish::Deadline };
        Ok(Stream { index, request, node, rng: Rng::new(request.seed, "tokens"), completion })
    }

    /// Runs the next nodes that are not yet in the tables through the model.
    fn compute(&mut self) {
        let nodes = self.computed..self.tree.size().min(self.computed + MAX_PASS);
        self.computed = nodes.end;
        let plan = Plan::new(&self.tree, nodes.clone(), &self.model.config, &self.model.device);
        let hidden = self.model.forward(self.adapter.as_ref(), &self.tree, nodes, |layer, [q, k, v]| {
            let [keys, values] = &mut self.layers[layer];
            plan.forward(&q, &keys.append(k), &values.append(v))
        });
        self.hidden.append(hidden);
    }

    /// The distribution of each stream's next token, as an index into the distinct ones.
    fn choices(&self, streams: &[Stream<'_>]) -> Result<(Vec<usize>, Vec<Result<Choices>>)> {
        let mut distinct = Vec::new();
        let numbers = streams.iter().map(|stream| {
            let key = (stream.node, stream.request.sampling);
            distinct.iter().position(|seen| *seen == key).unwrap_or_else(|| {
                distinct.push(key);
                distinct.len() - 1
            })
        });
        let numbers = numbers.collect();
        let nodes = indices(distinct.iter().map(|(node, _)| *node), &self.model.device);
        let logits = to_floats(self.model.logits(self.hidden.rows().context("nothing is computed")?.select(0, nodes)))?;
        let rows = logits.par_chunks(self.model.config.vocab_size).zip(distinct);
        Ok((numbers, rows.map(|(row, (_, sampling))| Choices::new(row, sampling)).collect()))
    }
}

impl Stream<'_> {
    /// Draws a token, and returns it unless it ends the turn.
    fn draw(&mut self, choices: &Choices) -> Option<u32> {
        let (token, logprob) = choices.pick(self.rng.uniform());
        let completion = &mut self.completion;
        completion.ids.push(token);
        completion.logprobs.push(logprob);
        if let Some(sets) = &mut completion.kept_ids {
            sets.extend(choices.kept_ids.clone());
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

impl<B: Kernels> Sampler for TreeSampler<B> {
    fn context_length(&self) -> usize {
        self.model.config.context_length
    }

    fn sample(&mut self, requests: &[Request<'_>]) -> Vec<Result<Completion>> {
        let (mut streams, mut answers) = (Vec::new(), Vec::new());
        for (index, request) in requests.iter().enumerate() {
            match self.open(index, request) {
                Ok(stream) => streams.push(stream),
                Err(error) => answers.push((index, Err(error))),
            }
        }
        loop {
            let now = Instant::now();
            let late = streams.extract_if(.., |stream| stream.request.deadline <= now);
            answers.extend(late.map(|stream| (stream.index, Ok(stream.completion))));
            if streams.is_empty() {
                break;
            }
            if self.computed < self.tree.size() {
                self.compute();
                continue;
            }
            let (numbers, choices) =
                self.choices(&streams).unwrap_or_else(|error| (vec![0; streams.len()], vec![Err(error)]));
            for (mut stream, number) in std::mem::take(&mut streams).into_iter().zip(numbers) {
                match choices[number].as_ref().map(|choices| stream.draw(choices)) {
                    Ok(Some(token)) => {
                        stream.node = self.tree.child(Some(stream.node), token);
                        streams.push(stream);
                    }
                    Ok(None) => answers.push((stream.index, Ok(stream.completion))),
                    Err(error) => answers.push((stream.index, Err(anyhow!("{error:#}")))),
                }
            }
        }
        answers.sort_by_key(|(index, _)| *index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }
}
