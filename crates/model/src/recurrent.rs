//! The recurrent mixer, a gated DeltaNet: from its projections to the input of its output projection, and back.
//!
//! Queries, keys and values go through a short convolution and a SiLU, and queries and keys are normalised. The
//! [delta rule](rollbook_kernels::internal::DeltaRule) then gives an output, which is normalised and gated.

use burn::prelude::*;
use burn::tensor::DType;
use rollbook_kernels::internal::DeltaInputs;

use crate::cache::LayerCache;
use crate::kernels::{Delta, Kernels, Matrix};
use crate::precision::Precision;
use crate::scan::Scan;
use crate::tensors::zeros;
use crate::weights::RecurrentWeights;

/// transformers adds this to the sum of a head's squares, whatever the model's own epsilon is.
const HEAD_EPSILON: f32 = 1e-6;

pub(crate) struct Recurrent<'a, K: Kernels> {
    pub weights: &'a RecurrentWeights<K>,
    pub scan: &'a Scan,
    pub epsilon: f32,
    pub precision: Precision,
}

/// What the backward pass needs.
pub(crate) struct Scanned<K: Kernels> {
    inputs: Convolved<K>,
    /// What the rule gave.
    recalled: Matrix<K>,
    output_gates: Matrix<K>,
}

struct Convolved<K: Kernels> {
    qkv: [Matrix<K>; 3],
    strength_logits: Matrix<K>,
    decay_logits: Matrix<K>,
}

fn silu<K: Kernels>(rows: &Matrix<K>) -> Matrix<K> {
    K::gate(rows, rows)
}

fn silu_backward<K: Kernels>(gradient: &Matrix<K>, rows: &Matrix<K>) -> Matrix<K> {
    let [d_gates, d_values] = K::gate_backward(gradient, rows, rows);
    d_gates + d_values
}

/// A row for each head, which is as wide as `norm`.
fn heads<K: Kernels>(rows: Matrix<K>, norm: &Matrix<K>) -> Matrix<K> {
    rows.reshape([-1, norm.dims()[1] as i64])
}

fn normalise_heads<K: Kernels>(rows: &Matrix<K>, norm: &Matrix<K>, epsilon: f32) -> Matrix<K> {
    K::normalise(&heads::<K>(rows.clone(), norm), norm, epsilon).reshape(rows.dims())
}

fn normalise_heads_backward<K: Kernels>(
    gradient: Matrix<K>,
    rows: &Matrix<K>,
    norm: &Matrix<K>,
    epsilon: f32,
) -> Matrix<K> {
    let input = heads::<K>(rows.clone(), norm);
    K::normalise_backward(heads::<K>(gradient, norm), &input, norm, epsilon, None).reshape(rows.dims())
}

impl<K: Kernels> Recurrent<'_, K> {
    /// In sampling, what earlier nodes left comes from `cache`.
    pub(crate) fn forward(&self, projected: Vec<Matrix<K>>, cache: Option<&mut LayerCache<K>>) -> Scanned<K> {
        let mut fresh = LayerCache::default();
        let cache = cache.unwrap_or(&mut fresh);
        let [queries, keys, values, output_gates, strength_logits, decay_logits] =
            projected.try_into().expect("a recurrent layer has six projections");
        let qkv = [(0, queries), (1, keys), (2, values)]
            .map(|(part, rows)| self.convolve(rows, &self.weights.convolutions[part], &mut cache.tails[part]));
        let inputs = Convolved { qkv, strength_logits, decay_logits };
        let recalled = K::scan(&self.delta(&inputs), &mut cache.states);
        Scanned { inputs, recalled, output_gates }
    }

    fn convolve(&self, rows: Matrix<K>, weights: &[Matrix<K>], tails: &mut Option<Matrix<K>>) -> Matrix<K> {
        let earlier = tails.take().unwrap_or_else(|| zeros([1, rows.dims()[1]], DType::F32, &rows.device()));
        let sources = Tensor::cat(vec![earlier, rows.clone()], 0);
        *tails = Some(K::gather(&sources, &self.scan.tails));
        let terms =
            self.scan.taps.iter().zip(&weights[1..]).map(|(taps, weight)| K::gather(&sources, taps) * weight.clone());
        terms.fold(rows * weights[0].clone(), Tensor::add)
    }

    /// A whole tree has no tails but the row of zeros.
    fn convolve_backward(&self, gradient: Matrix<K>, weights: &[Matrix<K>]) -> Matrix<K> {
        let [rows, width] = gradient.dims();
        let ones = vec![1.0; rows];
        let mut d_sources = zeros([1 + rows, width], DType::F32, &gradient.device());
        for (taps, weight) in self.scan.taps.iter().zip(&weights[1..]) {
            d_sources = K::add_rows(d_sources, taps, gradient.clone() * weight.clone(), &ones);
        }
        gradient * weights[0].clone() + d_sources.narrow(0, 1, rows)
    }

    fn head_epsilon(&self) -> f32 {
        HEAD_EPSILON / self.weights.shape.heads.key_size as f32
    }

    fn delta(&self, Convolved { qkv, strength_logits, decay_logits }: &Convolved<K>) -> Delta<'_, K> {
        let normalised = |part: usize| {
            normalise_heads::<K>(&silu::<K>(&qkv[part]), &self.weights.head_norms[part], self.head_epsilon())
        };
        Delta {
            heads: self.weights.shape.heads,
            rates_and_biases: &self.weights.rates_and_biases,
            stretches: &self.scan.stretches,
            inputs: DeltaInputs {
                queries: normalised(0),
                keys: normalised(1),
                values: silu::<K>(&qkv[2]),
                strength_logits: strength_logits.clone(),
                decay_logits: decay_logits.clone(),
            },
        }
    }

    pub(crate) fn output(&self, Scanned { recalled, output_gates, .. }: &Scanned<K>) -> K::Operand {
        let normed = normalise_heads::<K>(recalled, &self.weights.output_norm, self.epsilon);
        K::operand(&(normed * silu::<K>(output_gates)), self.precision)
    }

    /// The gradients of the projections.
    pub(crate) fn backward(
        &self,
        d_output: Matrix<K>,
        Scanned { inputs, recalled, output_gates }: Scanned<K>,
    ) -> Vec<K::Operand> {
        let RecurrentWeights { output_norm, head_norms, convolutions, .. } = self.weights;
        let normed = normalise_heads::<K>(&recalled, output_norm, self.epsilon);
        let d_output_gates = silu_backward::<K>(&(normed * d_output.clone()), &output_gates);
        let d_normed = d_output * silu::<K>(&output_gates);
        let d_recalled = normalise_heads_backward::<K>(d_normed, &recalled, output_norm, self.epsilon);

        let d_inputs = K::scan_backward(&self.delta(&inputs), &d_recalled);
        let d_qkv = [(0, d_inputs.queries), (1, d_inputs.keys), (2, d_inputs.values)].map(|(part, mut gradient)| {
            let convolved = &inputs.qkv[part];
            if let Some(norm) = head_norms.get(part) {
                gradient = normalise_heads_backward::<K>(gradient, &silu::<K>(convolved), norm, self.head_epsilon());
            }
            self.convolve_backward(silu_backward::<K>(&gradient, convolved), &convolutions[part])
        });
        let d_projected = d_qkv.into_iter().chain([d_output_gates, d_inputs.strength_logits, d_inputs.decay_logits]);
        d_projected.map(|rows| K::operand(&rows, self.precision)).collect()
    }
}
