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
    /// `attend` is the only part that differs in sampling, where earlier nodes' keys come from a cache.
    pub(crate) fn activations(
        &self,
        input: &Matrix<K>,
        attend: impl FnOnce(&[Matrix<K>; 3]) -> [Matrix<K>; 2],
    ) -> Activations<K> {
        let Self { weights, epsilon, .. } = *self;
        let normed = K::normalise(input, &weights.attention_norm, epsilon);
        let [q, k, v] = self.project(&normed, [Query, Key, Value], None);
        let [(q, raw_q), (k, raw_k)] = [(q, &weights.head_norms[0]), (k, &weights.head_norms[1])].map(|(raw, norm)| {
            let (heads, raw) = match norm {
                Some(norm) => (K::normalise(&raw, norm, epsilon), Some(raw)),
                None => (raw, None),
            };
            (K::rotate(heads, self.angles, false), raw)
        });
        let [k, v] = [k, v].map(|rows| rounded(rows, K::cache_precision(self.precision)));
        let qkv = [q, k, v];
        let attended = attend(&qkv);
        let [middle] = self.project(&attended[0], [Output], Some(input));
        let gate_and_up = self.project(&K::normalise(&middle, &weights.mlp_norm, epsilon), [Gate, Up], None);
        Activations { before_norms: [raw_q, raw_k], qkv, attended, middle, gate_and_up }
    }

    pub(crate) fn output(&self, Activations { middle, gate_and_up: [gate, up], .. }: &Activations<K>) -> Matrix<K> {
        let [output] = self.project(&K::swiglu(gate, up), [Down], Some(middle));
        output
    }

    /// Returns the gradient of the input.
    pub(crate) fn backward(
        &self,
        d_output: Matrix<K>,
        input: &Matrix<K>,
        Activations { before_norms, qkv, attended, middle, gate_and_up }: Activations<K>,
        plan: &K::Plan,
        found: &mut FactorGradients<K>,
    ) -> Matrix<K> {
        let Self { weights, epsilon, .. } = *self;
        let gated = K::swiglu(&gate_and_up[0], &gate_and_up[1]);
        let d_gated = self.project_backward(gated, [(Down, d_output.clone())], found);
        let [d_gate, d_up] = K::swiglu_backward(&d_gated, gate_and_up);
        drop(d_gated);
        let normed = K::normalise(&middle, &weights.mlp_norm, epsilon);
        let d_normed = self.project_backward(normed, [(Gate, d_gate), (Up, d_up)], found);
        let d_middle = K::normalise_backward(d_normed, &middle, &weights.mlp_norm, epsilon, Some(&d_output));

        let d_attended = self.project_backward(attended[0].clone(), [(Output, d_middle.clone())], found);
        let [d_q, d_k, d_v] = K::attend_backward(plan, &d_attended, &qkv, &attended);
        let [d_q, d_k] = [(0, d_q), (1, d_k)].map(|(index, d_rotated)| {
            let d_heads = K::rotate(d_rotated, self.angles, true);
            match before_norms[index].as_ref().zip(weights.head_norms[index].as_ref()) {
                Some((raw, norm)) => K::normalise_backward(d_heads, raw, norm, epsilon, None),
                None => d_heads,
            }
        });
        let normed = K::normalise(input, &weights.attention_norm, epsilon);
        let d_normed = self.project_backward(normed, [(Query, d_q), (Key, d_k), (Value, d_v)], found);
        K::normalise_backward(d_normed, input, &weights.attention_norm, epsilon, Some(&d_middle))
    }

    /// `onto + x Wᵀ + bias + (x Aᵀ) Bᵀ` for each of the linear layers that read `input`.
    fn project<const N: usize>(
        &self,
        input: &Matrix<K>,
        projections: [Projection; N],
        onto: Option<&Matrix<K>>,
    ) -> [Matrix<K>; N] {
        let x = K::operand(input, self.precision);
        let outputs = K::map(projections.to_vec(), |projection| {
            let (linear, Factors { a, b }) =
                (&self.weights.linears[projection as usize], &self.factors[projection as usize]);
            let low = K::operand(&K::product(None, &[(&x, a)]), self.precision);
            let output = K::product(onto.cloned(), &[(&x, &linear.weight), (&low, b)]);
            linear.bias.iter().fold(output, |output, bias| output + bias.clone())
        });
        std::array::from_fn(|index| outputs[index].clone())
    }

    /// From the gradients of the outputs of one or more linear layers, that of the input which they share.
    fn project_backward<const N: usize>(
        &self,
        input: Matrix<K>,
        d_outputs: [(Projection, Matrix<K>); N],
        found: &mut FactorGradients<K>,
    ) -> Matrix<K> {
        let (x, mut d_input) = (K::operand(&input, self.precision), None);
        for (projection, d_output) in d_outputs {
            let (index, Factors { a, b }) = (projection as usize, &self.factors[projection as usize]);
            let (low, d_y) = (K::product(None, &[(&x, a)]), K::operand(&d_output, self.precision));
            let [weight, a, b] = [&self.weights.linears[index].weight, a, b].map(K::transposed);
            let d_low = K::product(None, &[(&d_y, &b)]);
            d_input = Some(K::product(d_input, &[(&d_y, &weight), (&K::operand(&d_low, self.precision), &a)]));
            found[index] = Some([K::outer(&d_low, &input), contiguous(K::outer(&low, &d_output).transpose())]);
        }
        d_input.unwrap_or_else(|| input.zeros_like())
    }
}
