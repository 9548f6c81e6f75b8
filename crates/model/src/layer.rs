//! One transformer layer, forwards and backwards.
//!
//! A name that starts with `d_` is the gradient of the loss with respect to what follows it.

use crate::config::Projection::{self, Down, Gate, Key, Output, Query, Up, Value};
use crate::kernels::{Kernels, Matrix, Precision};
use crate::tensors::{contiguous, rounded};
use crate::weights::LayerWeights;

/// The LoRA factors of one linear layer, laid out for products. `b` includes the adapter's scale.
pub(crate) struct Factors<K: Kernels> {
    pub a: K::Frozen,
    pub b: K::Frozen,
}

/// A layer, with all that one pass through it needs.
pub(crate) struct Layer<'a, K: Kernels> {
    pub weights: &'a LayerWeights<K>,
    /// Indexed by `Projection`.
    pub factors: &'a [Factors<K>],
    pub angles: &'a Matrix<K>,
    pub precision: Precision,
    pub epsilon: f32,
}

/// What the backward pass needs beside the layer's input. It computes again what is cheap.
pub(crate) struct Activations<K: Kernels> {
    /// `x Aᵀ` of each linear layer.
    lows: Vec<Matrix<K>>,
    /// Queries and keys before their own norms, where the model has those.
    before_norms: [Option<Matrix<K>>; 2],
    qkv: [Matrix<K>; 3],
    attended: [Matrix<K>; 2],
    /// Between attention and the MLP.
    middle: Matrix<K>,
    gate_and_up: [Matrix<K>; 2],
}

/// The gradients of each linear layer's A and its scaled B, in the order of `Projection`.
pub(crate) type FactorGradients<K> = [Option<[Matrix<K>; 2]>; Projection::COUNT];

impl<K: Kernels> Layer<'_, K> {
    /// The output. `attend` is the only part that differs in sampling, where earlier nodes' keys come from a cache.
    pub(crate) fn forward(
        &self,
        input: &Matrix<K>,
        attend: impl FnOnce(&[Matrix<K>; 3]) -> [Matrix<K>; 2],
    ) -> (Matrix<K>, Activations<K>) {
        let (mut activations, gated) = self.before_down(input, attend);
        let [output] = self.project(&gated, [Down], Some(&activations.middle), &mut activations.lows);
        (output, activations)
    }

    /// What [`Self::forward`] gave beside the output, without the product that only the output needs.
    pub(crate) fn recompute(&self, input: &Matrix<K>, plan: &K::Plan) -> Activations<K> {
        let (mut activations, gated) = self.before_down(input, |qkv| K::attend(plan, qkv));
        activations.lows.push(K::product(None, &[(&gated, &self.factors[Down as usize].a)]));
        activations
    }

    fn before_down(
        &self,
        input: &Matrix<K>,
        attend: impl FnOnce(&[Matrix<K>; 3]) -> [Matrix<K>; 2],
    ) -> (Activations<K>, K::Operand) {
        let Self { weights, epsilon, precision, .. } = *self;
        let mut lows = Vec::new();
        let normed = K::normalised_operand(input, &weights.attention_norm, epsilon, precision);
        let [q, k, v] = self.project(&normed, [Query, Key, Value], None, &mut lows);
        let [(q, raw_q), (k, raw_k)] = [(q, &weights.head_norms[0]), (k, &weights.head_norms[1])].map(|(raw, norm)| {
            let (heads, raw) = match norm {
                Some(norm) => (K::normalise(&raw, norm, epsilon), Some(raw)),
                None => (raw, None),
            };
            (K::rotate(heads, self.angles, false), raw)
        });
        let [k, v] = [k, v].map(|rows| rounded(rows, K::cache_precision(precision)));
        let qkv = [q, k, v];
        let attended = attend(&qkv);
        let [middle] = self.project(&K::operand(&attended[0], precision), [Output], Some(input), &mut lows);
        let normed = K::normalised_operand(&middle, &weights.mlp_norm, epsilon, precision);
        let gate_and_up = self.project(&normed, [Gate, Up], None, &mut lows);
        let gated = K::swiglu(&gate_and_up, precision);
        (Activations { lows, before_norms: [raw_q, raw_k], qkv, attended, middle, gate_and_up }, gated)
    }

    /// Returns the gradient of the input.
    pub(crate) fn backward(
        &self,
        d_output: Matrix<K>,
        input: &Matrix<K>,
        Activations { lows, before_norms, qkv, attended, middle, gate_and_up }: Activations<K>,
        plan: &K::Plan,
        found: &mut FactorGradients<K>,
    ) -> Matrix<K> {
        let Self { weights, epsilon, precision, .. } = *self;
        let operand = |rows: &Matrix<K>| K::operand(rows, precision);
        let gated = K::swiglu(&gate_and_up, precision);
        let d_gated = self.project_backward(gated, [(Down, operand(&d_output))], &lows, found);
        let [d_gate, d_up] = K::swiglu_backward(&d_gated, gate_and_up, precision);
        drop(d_gated);
        let normed = K::normalised_operand(&middle, &weights.mlp_norm, epsilon, precision);
        let d_normed = self.project_backward(normed, [(Gate, d_gate), (Up, d_up)], &lows, found);
        let d_middle = K::normalise_backward(d_normed, &middle, &weights.mlp_norm, epsilon, Some(&d_output));

        let d_attended = self.project_backward(operand(&attended[0]), [(Output, operand(&d_middle))], &lows, found);
        let [d_q, d_k, d_v] = K::attend_backward(plan, &d_attended, &qkv, &attended);
        let [d_q, d_k] = [(0, d_q), (1, d_k)].map(|(index, d_rotated)| {
            let d_heads = K::rotate(d_rotated, self.angles, true);
            operand(&match before_norms[index].as_ref().zip(weights.head_norms[index].as_ref()) {
                Some((raw, norm)) => K::normalise_backward(d_heads, raw, norm, epsilon, None),
                None => d_heads,
            })
        });
        let normed = K::normalised_operand(input, &weights.attention_norm, epsilon, precision);
        let d_normed = self.project_backward(normed, [(Query, d_q), (Key, d_k), (Value, operand(&d_v))], &lows, found);
        K::normalise_backward(d_normed, input, &weights.attention_norm, epsilon, Some(&d_middle))
    }

    /// `onto + x Wᵀ + bias + (x Aᵀ) Bᵀ` for each of the linear layers that read `x`. It appends `x Aᵀ` to `lows`.
    fn project<const N: usize>(
        &self,
        x: &K::Operand,
        projections: [Projection; N],
        onto: Option<&Matrix<K>>,
        lows: &mut Vec<Matrix<K>>,
    ) -> [Matrix<K>; N] {
        let results = K::map(projections.to_vec(), |projection| {
            let (linear, Factors { a, b }) =
                (&self.weights.linears[projection as usize], &self.factors[projection as usize]);
            let low = K::product(None, &[(x, a)]);
            let output = K::product(onto.cloned(), &[(x, &linear.weight), (&K::operand(&low, self.precision), b)]);
            (linear.bias.iter().fold(output, |output, bias| output + bias.clone()), low)
        });
        lows.extend(results.iter().map(|(_, low)| low.clone()));
        std::array::from_fn(|index| results[index].0.clone())
    }

    /// From the gradients of the outputs of one or more linear layers, that of the input which they share.
    fn project_backward<const N: usize>(
        &self,
        x: K::Operand,
        d_outputs: [(Projection, K::Operand); N],
        lows: &[Matrix<K>],
        found: &mut FactorGradients<K>,
    ) -> Matrix<K> {
        let parts = K::map(d_outputs.iter().collect(), |(projection, d_y)| {
            let (index, Factors { a, b }) = (*projection as usize, &self.factors[*projection as usize]);
            let d_low = K::product(None, &[(d_y, &K::transposed(b))]);
            let d_b = contiguous(K::outer(&lows[index], d_y).transpose());
            let transposed = [&self.weights.linears[index].weight, a].map(K::transposed);
            ([K::outer(&d_low, &x), d_b], K::operand(&d_low, self.precision), transposed)
        });
        let mut terms = Vec::new();
        for ((projection, d_y), (gradients, d_low, [weight, a])) in d_outputs.iter().zip(&parts) {
            found[*projection as usize] = Some(gradients.clone());
            terms.extend([(d_y, weight), (d_low, a)]);
        }
        K::product(None, &terms)
    }
}
