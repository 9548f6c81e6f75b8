//! The transformer's passes over the nodes of a prefix tree.

use anyhow::Result;
use rollbook_core::Route;

use crate::base::Model;
use crate::cache::LayerCache;
use crate::kernels::{Kernels, Matrix};
use crate::layer::{Activations, Layer};
use crate::nodes::Nodes;
use crate::policy::{Policy, Sums};
use crate::projector::Projectors;
use crate::routing::RouteCounts;

/// Some nodes on their way through the model.
pub(crate) struct Pass<K: Kernels> {
    pub policy: Policy<K>,
    pub nodes: Nodes<K>,
}

/// What came out of a pass.
pub(crate) struct Passed<K: Kernels> {
    /// The final hidden states.
    pub hidden: Matrix<K>,
    /// The route that each node took. They are empty if the model has no experts.
    pub routes: Vec<Route>,
    pub route_counts: RouteCounts,
}

/// What a pass left for the way back.
pub(crate) struct Tape<K: Kernels> {
    pass: Pass<K>,
    /// Each layer's input, and its activations if the budget had room for them.
    layers: Vec<(Matrix<K>, Option<Activations<K>>)>,
    last_output: Matrix<K>,
}

impl<K: Kernels> Pass<K> {
    fn layer(&self, index: usize) -> Layer<'_, K> {
        let Policy { model, factors, .. } = &self.policy;
        let weights = &model.weights.layers[index];
        let projectors = Projectors { linears: &weights.linears, factors: &factors[index], precision: model.precision };
        Layer { config: &model.config, index, weights, projectors, nodes: &self.nodes }
    }

    /// Gives the last layer's output too. `keep` is given each layer's index, input and activations.
    fn run(
        &self,
        caches: &mut [LayerCache<K>],
        mut keep: impl FnMut(usize, Matrix<K>, Activations<K>),
    ) -> Result<(Passed<K>, Matrix<K>)> {
        let Model { config, weights, .. } = &self.policy.model;
        let mut hidden = self.policy.model.embed(&self.nodes.tokens);
        let active = config.experts().map_or(0, |experts| experts.active);
        let mut routes = vec![vec![0; config.layers.len() * active]; self.nodes.range.len()];
        let mut route_counts = RouteCounts::default();
        for index in 0..config.layers.len() {
            let (output, activations) = self.layer(index).forward(&hidden, caches.get_mut(index))?;
            if let Some(routing) = activations.routing() {
                for (route, chosen) in routes.iter_mut().zip(routing.chosen.chunks(active)) {
                    route[index * active..][..active].copy_from_slice(chosen);
                }
                route_counts += routing.counts;
            }
            keep(index, std::mem::replace(&mut hidden, output), activations);
        }
        Ok((Passed { hidden: K::normalise(&hidden, &weights.norm, config.norm_eps), routes, route_counts }, hidden))
    }

    /// In sampling, each layer has one of `caches`. A whole tree needs none.
    pub(crate) fn forward(&self, caches: &mut [LayerCache<K>]) -> Result<Passed<K>> {
        K::hosting(|| Ok(self.run(caches, |_, _, _| {})?.0))
    }

    /// Goes through a whole tree, and gives the means to differentiate that.
    pub(crate) fn record(self) -> Result<(Passed<K>, Tape<K>)> {
        let Model { config, budget, .. } = &self.policy.model;
        let bytes = |&layer| self.nodes.tokens.len() * config.activation_bytes(layer, self.policy.lora.rank);
        let sizes = Vec::from_iter(config.layers.iter().map(bytes));
        let mut layers = Vec::new();
        let (passed, last_output) = K::hosting(|| {
            self.run(&mut [], |index, input, activations| {
                // The last layers are kept, as they are the first to be freed.
                let has_room = sizes[index..].iter().sum::<usize>() <= budget.activations;
                layers.push((input, has_room.then_some(activations)));
            })
        })?;
        Ok((passed, Tape { pass: self, layers, last_output }))
    }
}

impl<K: Kernels> Tape<K> {
    /// From the gradient of the final hidden states, adds those of the factors to `sums`.
    pub(crate) fn backward(self, d_hidden: Matrix<K>, Sums(sums): &mut Sums<K>) -> Result<()> {
        let Self { pass, layers, last_output } = self;
        let Model { config, weights, .. } = &pass.policy.model;
        let mut d_output = K::normalise_backward(d_hidden, &last_output, &weights.norm, config.norm_eps, None);
        for (index, (input, kept)) in layers.into_iter().enumerate().rev() {
            let layer = pass.layer(index);
            let activations = kept.map_or_else(|| layer.recompute(&input), Ok)?;
            d_output = layer.backward(d_output, &input, activations, &mut sums[index])?;
        }
        Ok(())
    }
}
