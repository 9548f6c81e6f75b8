//! The transformer's passes over the nodes of a prefix tree.

use std::ops::Range;

use crate::base::Model;
use crate::kernels::{Kernels, Matrix, Shaping, padded};
use crate::layer::{Activations, Layer};
use crate::policy::{Policy, Sums};
use crate::tensors::matrix;
use crate::tree::PrefixTree;

/// Some nodes on their way through the model, followed by padding.
pub(crate) struct Pass<K: Kernels> {
    policy: Policy<K>,
    tokens: Vec<usize>,
    angles: Matrix<K>,
    plan: K::Plan,
}

/// What a pass left for the way back.
pub(crate) struct Tape<K: Kernels> {
    pass: Pass<K>,
    /// Each layer's input, and its activations if the budget had room for them.
    layers: Vec<(Matrix<K>, Option<Activations<K>>)>,
    last_output: Matrix<K>,
}

impl<K: Kernels> Pass<K> {
    pub(crate) fn new(policy: Policy<K>, tree: &PrefixTree, nodes: Range<usize>) -> Self {
        let Model { config, device, .. } = &policy.model;
        let positions = padded::<K>(tree.positions(nodes.clone()));
        let angles = config.rope.angles(&positions, config.scales.rotation);
        Self {
            tokens: padded::<K>(tree.tokens(nodes.clone())),
            angles: matrix(angles, [positions.len(), config.head_size], device),
            plan: K::plan_attention(tree, nodes, config.attention_heads(), device),
            policy,
        }
    }

    fn layer(&self, index: usize) -> Layer<'_, K> {
        let Policy { model, factors, .. } = &self.policy;
        let weights = &model.weights.layers[index];
        let shaping = Shaping {
            heads: model.config.attention_heads(),
            norms: weights.head_norms.as_ref(),
            angles: &self.angles,
            epsilon: model.config.norm_eps,
            precision: model.precision,
        };
        Layer { weights, factors: &factors[index], shaping }
    }

    /// The final hidden states. `extend` takes a layer's index and the nodes' keys and values, and gives those
    /// of all nodes.
    pub(crate) fn forward(&self, mut extend: impl FnMut(usize, [Matrix<K>; 2]) -> [Matrix<K>; 2]) -> Matrix<K> {
        let Model { config, weights, .. } = &self.policy.model;
        let mut hidden = self.policy.model.embed(&self.tokens);
        for index in 0..config.layers {
            (hidden, _) = self.layer(index).forward(&hidden, |[q, k, v]| {
                let [k, v] = extend(index, [k.clone(), v.clone()]);
                K::attend(&self.plan, &[q.clone(), k, v])
            });
        }
        K::normalise(&hidden, &weights.norm, config.norm_eps)
    }

    /// The final hidden states of a whole tree, and the means to differentiate them.
    pub(crate) fn record(self) -> (Matrix<K>, Tape<K>) {
        let Model { config, weights, budget, .. } = &self.policy.model;
        let kept = budget.activations / (self.tokens.len() * config.activation_bytes(self.policy.lora.rank));
        let mut hidden = self.policy.model.embed(&self.tokens);
        let mut layers = Vec::new();
        for index in 0..config.layers {
            let (output, activations) = self.layer(index).forward(&hidden, |qkv| K::attend(&self.plan, qkv));
            // The last layers are kept, as they are the first to be freed.
            layers
                .push((std::mem::replace(&mut hidden, output), (config.layers - index <= kept).then_some(activations)));
        }
        (K::normalise(&hidden, &weights.norm, config.norm_eps), Tape { pass: self, layers, last_output: hidden })
    }
}

impl<K: Kernels> Tape<K> {
    /// From the gradient of the final hidden states, adds those of the factors to `sums`.
    pub(crate) fn backward(self, d_hidden: Matrix<K>, Sums(sums): &mut Sums<K>) {
        let Self { pass, layers, last_output } = self;
        let Model { config, weights, .. } = &pass.policy.model;
        let mut d_output = K::normalise_backward(d_hidden, &last_output, &weights.norm, config.norm_eps, None);
        for (index, (input, kept)) in layers.into_iter().enumerate().rev() {
            let layer = pass.layer(index);
            let activations = kept.unwrap_or_else(|| layer.recompute(&input, &pass.plan));
            d_output = layer.backward(d_output, &input, activations, &pass.plan, &mut sums[index]);
        }
    }
}
