//! The mixer that attends: from its projections to the input of its output projection, and back.

use std::ops::Range;

use crate::cache::LayerCache;
use crate::kernels::{Kernels, Matrix, Shaping};
use crate::tensors::widened;

pub(crate) struct Attention<'a, K: Kernels> {
    pub shaping: Shaping<'a, K>,
    pub plan: &'a K::Plan,
    pub nodes: Range<usize>,
    pub sinks: Option<&'a Matrix<K>>,
    pub has_output_gate: bool,
    pub attends_in_bf16: bool,
}

/// What the backward pass needs.
pub(crate) struct Attended<K: Kernels> {
    before_shaping: Vec<Matrix<K>>,
    qkv: [Matrix<K>; 3],
    /// The output, and the log of each head's total.
    results: [Matrix<K>; 2],
    output_gates: Option<Matrix<K>>,
}

impl<K: Kernels> Attention<'_, K> {
    /// In sampling, earlier nodes' keys and values come from `cache`.
    pub(crate) fn forward(&self, mut projected: Vec<Matrix<K>>, cache: Option<&mut LayerCache<K>>) -> Attended<K> {
        let output_gates = projected.pop_if(|_| self.has_output_gate);
        let ([queries, keys, values], before_shaping) = K::shape_heads(projected, &self.shaping);
        let round = |rows| if self.attends_in_bf16 { K::round_heads(rows, self.shaping.heads) } else { rows };
        let qkv = [queries, round(keys), round(values)];
        let mut results = match cache {
            Some(cache) => {
                let [queries, keys, values] = qkv.clone();
                let keys = cache.keys.extend(self.nodes.clone(), keys);
                let values = cache.values.extend(self.nodes.clone(), values);
                K::attend(self.plan, &[queries, keys, values])
            }
            None => K::attend(self.plan, &qkv),
        };
        // The backward pass takes each key's weight from the total, so once that counts the sink, it needs nothing more.
        if let Some(sinks) = self.sinks {
            results = K::add_sinks(results, sinks, self.shaping.heads);
        }
        Attended { before_shaping, qkv, results, output_gates }
    }

    pub(crate) fn output(&self, Attended { results: [output, _], output_gates, .. }: &Attended<K>) -> K::Operand {
        let gated = output_gates.as_ref().map(|gates| K::gate(gates, &widened(output, gates.dims()[1])));
        K::operand(gated.as_ref().unwrap_or(output), self.shaping.precision)
    }

    /// The gradients of the projections.
    pub(crate) fn backward(&self, mut d_output: Matrix<K>, attended: Attended<K>) -> Vec<K::Operand> {
        let Attended { before_shaping, qkv, results, output_gates } = attended;
        let mut d_output_gates = None;
        if let Some(gates) = output_gates {
            let [d_gates, d_ungated] = K::gate_backward(&d_output, &gates, &widened(&results[0], gates.dims()[1]));
            d_output_gates = Some(K::operand(&d_gates, self.shaping.precision));
            d_output = d_ungated;
        }
        let d_qkv = K::attend_backward(self.plan, &d_output, &qkv, &results);
        let mut d_projected = K::shape_heads_backward(d_qkv, &before_shaping, &self.shaping);
        d_projected.extend(d_output_gates);
        d_projected
    }
}
