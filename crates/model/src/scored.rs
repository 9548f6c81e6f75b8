//! The log-probabilities of the trained tokens of some sequences, and their gradient.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use rollbook_core::{Route, Sequence};

use crate::adapter::Adapter;
use crate::base::Model;
use crate::config::Config;
use crate::distribution::{Distribution, RequiresGrad};
use crate::head::Head;
use crate::kernels::{Kernels, Matrix};
use crate::nodes::Nodes;
use crate::policy::{Policy, Sums};
use crate::routing::RouteCounts;
use crate::scan::{Scan, Snapshots};
use crate::transformer::{Pass, Tape};
use crate::tree::PrefixTree;

/// A sequence and the temperature that it was sampled at.
pub type Tempered<'a> = (&'a Sequence, f64);

/// One value per target, in the order of the sequences and of their targets.
pub struct Scored<'a, K: Kernels> {
    /// The log-probability of each target under the adapter.
    pub logprobs: Vec<f32>,
    /// The entropy of the distribution that each target was drawn from, in nats.
    pub entropies: Vec<f32>,
    /// The nodes that were computed.
    pub computed_tokens: usize,
    #[doc(hidden)]
    pub route_counts: RouteCounts,
    policy: Policy<K>,
    /// Each target's distribution, and its place among the tokens of that.
    places: Vec<[usize; 2]>,
    head: Head<'a, K>,
    tape: Option<Tape<K>>,
}

impl<K: Kernels> Model<K> {
    /// The log-probability of every target, computing each shared prefix once.
    pub fn logprobs<'a>(
        &'a self,
        adapter: &Adapter<K::Backend>,
        sequences: &[Tempered<'a>],
        requires_grad: RequiresGrad,
    ) -> Result<Scored<'a, K>> {
        self.under(adapter).logprobs(sequences, &[], requires_grad)
    }
}

/// A tree in which sequences share a node only if its token took the same route in each.
#[derive(Default)]
struct RoutedTree<'a> {
    tree: PrefixTree,
    /// A number for each distinct route, from 1.
    variants: HashMap<&'a [u16], u32>,
    /// Each node has one, which is empty if it is not known.
    routes: Vec<Route>,
}

impl<'a> RoutedTree<'a> {
    /// Gives the node of each token.
    fn insert(&mut self, tokens: &[u32], routes: &'a [Route], config: &Config) -> Result<Vec<usize>> {
        let mut nodes = Vec::new();
        for (position, &token) in tokens.iter().enumerate() {
            let route = routes.get(position).map_or(&[][..], Vec::as_slice);
            let unused = self.variants.len() as u32 + 1;
            let variant = if route.is_empty() { 0 } else { *self.variants.entry(route).or_insert(unused) };
            let node = self.tree.variant_of_child(nodes.last().copied(), token, variant);
            if node == self.routes.len() {
                config.check_route(route)?;
                self.routes.push(route.to_vec());
            }
            nodes.push(node);
        }
        Ok(nodes)
    }
}

impl<K: Kernels> Policy<K> {
    /// Does what [`Model::logprobs`] does. `routes` has, for the first sequences, the routes that their first tokens are to take.
    pub fn logprobs<'a>(
        &self,
        sequences: &[Tempered<'a>],
        routes: &[&[Route]],
        requires_grad: RequiresGrad,
    ) -> Result<Scored<'a, K>> {
        let config = &self.model.config;
        let mut routed = RoutedTree::default();
        let mut numbers = HashMap::new();
        let mut distributions = Vec::new();
        let mut places = Vec::new();
        for (index, &(sequence, temperature)) in sequences.iter().enumerate() {
            self.model.check(&sequence.ids)?;
            let nodes = routed.insert(sequence.inputs(), routes.get(index).copied().unwrap_or_default(), config)?;
            for target in &sequence.targets {
                let token = sequence.ids[target.position];
                let kept_ids = target.kept_ids.as_deref();
                let is_possible =
                    |kept: &[u32]| kept.contains(&token) && kept.iter().all(|&id| (id as usize) < config.vocab_size);
                ensure!(kept_ids.is_none_or(is_possible), "token {token} cannot have been drawn from its stored set");
                let node = nodes[target.position - 1];
                let number = *numbers.entry((node, temperature.to_bits(), kept_ids)).or_insert_with(|| {
                    distributions.push(Distribution {
                        node,
                        temperature: temperature as f32,
                        kept_ids,
                        tokens: Vec::new(),
                    });
                    distributions.len() - 1
                });
                let tokens = &mut distributions[number].tokens;
                let place = tokens.iter().position(|&seen| seen == token as usize).unwrap_or(tokens.len());
                tokens.extend((place == tokens.len()).then_some(token as usize));
                places.push([number, place]);
            }
        }
        ensure!(!places.is_empty(), "no token carries loss");

        let RoutedTree { tree, routes, .. } = routed;
        let scan = config.recurrence().map(|recurrence| {
            Scan::new::<K>(&tree, 0..tree.size(), recurrence.lags, &mut Snapshots::default(), &HashSet::new())
        });
        let pass = Pass { policy: self.clone(), nodes: Nodes::new(&self.model, &tree, 0..tree.size(), scan, routes) };
        let (passed, tape) = if requires_grad == RequiresGrad::None {
            (pass.forward(&mut [])?, None)
        } else {
            let (passed, tape) = pass.record()?;
            (passed, Some(tape))
        };
        let head = Head::new(&self.model, passed.hidden, distributions, requires_grad)?;
        Ok(Scored {
            logprobs: places.iter().map(|&[number, place]| head.logprobs[number][place]).collect(),
            entropies: places.iter().map(|&[number, _]| head.entropies[number]).collect(),
            computed_tokens: tree.size(),
            route_counts: passed.route_counts,
            policy: self.clone(),
            places,
            head,
            tape,
        })
    }
}

impl<K: Kernels> Scored<'_, K> {
    /// From the gradient of a loss by [`Self::logprobs`] and by [`Self::entropies`], its gradient by each of the
    /// adapter's parameters. The entropies count only if they were to require a gradient.
    pub fn backward(self, d_logprobs: &[f32], d_entropies: &[f32]) -> Result<Vec<Matrix<K>>> {
        let policy = self.policy.clone();
        let mut sums = policy.sums();
        self.add_gradient(d_logprobs, d_entropies, &mut sums)?;
        let on_host = policy.gradient(sums)?.into_iter();
        Ok(on_host.map(|gradient| Tensor::from_data(gradient.into_data(), &policy.model.device)).collect())
    }

    /// The same, but added to `sums` on the device.
    #[doc(hidden)]
    pub fn add_gradient(self, d_logprobs: &[f32], d_entropies: &[f32], sums: &mut Sums<K>) -> Result<()> {
        let mut of_tokens: Vec<_> = self.head.logprobs.iter().map(|logprobs| vec![0.0; logprobs.len()]).collect();
        self.places.iter().zip(d_logprobs).for_each(|(&[number, place], part)| of_tokens[number][place] += part);
        let mut of_entropies = vec![0.0; of_tokens.len()];
        self.places.iter().zip(d_entropies).for_each(|(&[number, _], part)| of_entropies[number] += part);
        let tape = self.tape.context("nothing was kept for a backward pass")?;
        let d_hidden = self.head.backward(&self.policy.model, &of_tokens, &of_entropies);
        K::hosting(|| tape.backward(d_hidden, sums))
    }
}
