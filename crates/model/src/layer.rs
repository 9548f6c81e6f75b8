//! One transformer layer, forwards and backwards: a mixer and then a feed-forward part, each behind a norm and added to its input.

use anyhow::Result;

use crate::architecture::{Experts, FeedForward};
use crate::attention::{Attended, Attention};
use crate::cache::LayerCache;
use crate::config::Config;
use crate::experts::{Mixed, Mixture};
use crate::kernels::{Kernels, Matrix, Shaping};
use crate::nodes::Nodes;
use crate::projections::Group::{Down, GateAndUp, MixerInput, MixerOutput};
use crate::projections::Grouped;
use crate::projector::{FactorGradients, Lows, Projectors};
use crate::recurrent::{Recurrent, Scanned};
use crate::routing::Routing;
use crate::weights::{AttentionWeights, LayerWeights, MixerWeights, RecurrentWeights};

/// A layer, with all that one pass through it needs.
pub(crate) struct Layer<'a, K: Kernels> {
    pub config: &'a Config,
    pub index: usize,
    pub weights: &'a LayerWeights<K>,
    pub projectors: Projectors<'a, K>,
    pub nodes: &'a Nodes<K>,
}

/// What the backward pass needs beside the layer's input. It computes again what is cheap.
pub(crate) struct Activations<K: Kernels> {
    input_lows: Lows<K>,
    mixer: MixerActivations<K>,
    output_lows: Lows<K>,
    /// Between the mixer and the feed-forward part.
    middle: Matrix<K>,
    feed_forward: FeedForwardActivations<K>,
}

enum MixerActivations<K: Kernels> {
    Attention(Attended<K>),
    Recurrent(Scanned<K>),
}

enum FeedForwardActivations<K: Kernels> {
    Dense(DenseActivations<K>),
    Experts(Experts, Mixed<K>),
}

struct DenseActivations<K: Kernels> {
    input_lows: Lows<K>,
    gate_and_up: Vec<Matrix<K>>,
    output_lows: Lows<K>,
}

impl<K: Kernels> Activations<K> {
    pub(crate) fn routing(&self) -> Option<&Routing> {
        match &self.feed_forward {
            FeedForwardActivations::Experts(_, mixed) => Some(&mixed.routing),
            FeedForwardActivations::Dense(_) => None,
        }
    }
}

impl<K: Kernels> Layer<'_, K> {
    /// Gives the output. Only sampling has a `cache`.
    pub(crate) fn forward(
        &self,
        input: &Matrix<K>,
        cache: Option<&mut LayerCache<K>>,
    ) -> Result<(Matrix<K>, Activations<K>)> {
        let (output, activations) = self.compute(input, cache, true)?;
        Ok((output.expect("it was wanted"), activations))
    }

    /// What [`Self::forward`] gave beside the output, without the products that only the output needs.
    pub(crate) fn recompute(&self, input: &Matrix<K>) -> Result<Activations<K>> {
        Ok(self.compute(input, None, false)?.1)
    }

    fn compute(
        &self,
        input: &Matrix<K>,
        cache: Option<&mut LayerCache<K>>,
        is_output_wanted: bool,
    ) -> Result<(Option<Matrix<K>>, Activations<K>)> {
        let (projected, input_lows) =
            self.projectors.of(MixerInput).forward(&self.normed(input, &self.weights.mixer_norm), None);
        let mixer = match &self.weights.mixer {
            MixerWeights::Attention(weights) => {
                MixerActivations::Attention(self.attention(weights).forward(projected, cache))
            }
            MixerWeights::Recurrent(weights) => {
                MixerActivations::Recurrent(self.recurrent(weights).forward(projected, cache))
            }
        };
        let (mut outputs, output_lows) =
            self.projectors.of(MixerOutput).forward(&self.mixer_output(&mixer), Some(input));
        let middle = outputs.remove(0);
        let (output, feed_forward) = match self.config.layers[self.index].feed_forward {
            FeedForward::Dense { .. } => {
                let (output, dense) = self.dense(&middle, is_output_wanted);
                (output, FeedForwardActivations::Dense(dense))
            }
            FeedForward::Experts(experts) => {
                let own = self.index * experts.active..(self.index + 1) * experts.active;
                let replayed = |row: usize| {
                    self.nodes.routes.get(row).and_then(|route| route.get(own.clone())).unwrap_or_default()
                };
                let normed = K::normalise(&middle, &self.weights.mlp_norm, self.config.norm_eps);
                let (added, mixed) = self.mixture(experts).forward(&normed, replayed, is_output_wanted)?;
                (added.map(|added| added + middle.clone()), FeedForwardActivations::Experts(experts, mixed))
            }
        };
        Ok((output, Activations { input_lows, mixer, output_lows, middle, feed_forward }))
    }

    /// Returns the gradient of the input, and adds those of the factors to `sums`.
    pub(crate) fn backward(
        &self,
        d_output: Matrix<K>,
        input: &Matrix<K>,
        Activations { input_lows, mixer, output_lows, middle, feed_forward }: Activations<K>,
        sums: &mut Grouped<FactorGradients<K>>,
    ) -> Result<Matrix<K>> {
        let LayerWeights { mixer_norm, mlp_norm, .. } = self.weights;
        let epsilon = self.config.norm_eps;
        let d_normed = match feed_forward {
            FeedForwardActivations::Dense(dense) => self.dense_backward(&d_output, &middle, dense, sums),
            FeedForwardActivations::Experts(experts, mixed) => {
                self.mixture(experts).backward(&d_output, &K::normalise(&middle, mlp_norm, epsilon), mixed, sums)?
            }
        };
        let d_middle = K::normalise_backward(d_normed, &middle, mlp_norm, epsilon, Some(&d_output));

        let d_mixed = self.projectors.of(MixerOutput).backward(
            || self.mixer_output(&mixer),
            &[K::operand(&d_middle, self.projectors.precision)],
            &output_lows,
            &mut sums[MixerOutput as usize],
        );
        let d_projected = match (&self.weights.mixer, mixer) {
            (MixerWeights::Attention(weights), MixerActivations::Attention(own)) => {
                self.attention(weights).backward(d_mixed, own)
            }
            (MixerWeights::Recurrent(weights), MixerActivations::Recurrent(own)) => {
                self.recurrent(weights).backward(d_mixed, own)
            }
            _ => unreachable!("the activations are this layer's"),
        };
        let normed = || self.normed(input, mixer_norm);
        let d_normed =
            self.projectors.of(MixerInput).backward(normed, &d_projected, &input_lows, &mut sums[MixerInput as usize]);
        Ok(K::normalise_backward(d_normed, input, mixer_norm, epsilon, Some(&d_middle)))
    }

    fn normed(&self, rows: &Matrix<K>, norm: &Matrix<K>) -> K::Operand {
        K::normalised_operand(rows, norm, self.config.norm_eps, self.projectors.precision)
    }

    fn attention<'a>(&'a self, weights: &'a AttentionWeights<K>) -> Attention<'a, K> {
        Attention {
            shaping: Shaping {
                heads: self.config.attention_heads(),
                norms: weights.head_norms.as_ref(),
                angles: &self.nodes.angles,
                epsilon: self.config.norm_eps,
                precision: self.projectors.precision,
            },
            plan: self.nodes.plan(weights.window),
            nodes: self.nodes.range.clone(),
            sinks: weights.sinks.as_ref(),
            has_output_gate: self.config.attention.output_gate,
            attends_in_bf16: self.config.attends_in_bf16::<K>(self.projectors.precision),
        }
    }

    fn recurrent<'a>(&'a self, weights: &'a RecurrentWeights<K>) -> Recurrent<'a, K> {
        let scan = self.nodes.scan.as_ref().expect("a model with recurrent layers is given a scan");
        Recurrent { weights, scan, epsilon: self.config.norm_eps, precision: self.projectors.precision }
    }

    fn mixer_output(&self, activations: &MixerActivations<K>) -> K::Operand {
        match (&self.weights.mixer, activations) {
            (MixerWeights::Attention(weights), MixerActivations::Attention(own)) => self.attention(weights).output(own),
            (MixerWeights::Recurrent(weights), MixerActivations::Recurrent(own)) => self.recurrent(weights).output(own),
            _ => unreachable!("the activations are this layer's"),
        }
    }

    fn mixture(&self, experts: Experts) -> Mixture<'_, K> {
        let biases = self.weights.expert_biases.as_ref();
        Mixture { experts, projectors: &self.projectors, biases, rows: self.nodes.range.len() }
    }

    fn dense(&self, middle: &Matrix<K>, is_output_wanted: bool) -> (Option<Matrix<K>>, DenseActivations<K>) {
        let (gate_and_up, input_lows) =
            self.projectors.of(GateAndUp).forward(&self.normed(middle, &self.weights.mlp_norm), None);
        let gated = K::swiglu(&gate_and_up, self.projectors.precision);
        let down = self.projectors.of(Down);
        let (mut outputs, output_lows) =
            if is_output_wanted { down.forward(&gated, Some(middle)) } else { (Vec::new(), down.lows(&gated)) };
        (outputs.pop(), DenseActivations { input_lows, gate_and_up, output_lows })
    }

    /// The gradient of the normalised `middle`.
    fn dense_backward(
        &self,
        d_output: &Matrix<K>,
        middle: &Matrix<K>,
        DenseActivations { input_lows, gate_and_up, output_lows }: DenseActivations<K>,
        sums: &mut Grouped<FactorGradients<K>>,
    ) -> Matrix<K> {
        let precision = self.projectors.precision;
        let gated = || K::swiglu(&gate_and_up, precision);
        let d_gated = self.projectors.of(Down).backward(
            gated,
            &[K::operand(d_output, precision)],
            &output_lows,
            &mut sums[Down as usize],
        );
        let d_gate_and_up = K::swiglu_input_gradients(&d_gated, &gate_and_up, precision);
        drop((d_gated, gate_and_up));
        let normed = || self.normed(middle, &self.weights.mlp_norm);
        self.projectors.of(GateAndUp).backward(normed, &d_gate_and_up, &input_lows, &mut sums[GateAndUp as usize])
    }
}
