//! One transformer layer, forwards and backwards.
//!
//! A name that starts with `d_` is the gradient of the loss with respect to what follows it.

use crate::kernels::{Kernels, Matrix, Shaping};
use crate::projections::Group::{self, Down, GateAndUp, Heads, Output};
use crate::projections::Grouped;
use crate::weights::LayerWeights;

/// The LoRA factors of one product. `b` includes the adapter's scale.
pub(crate) struct Factors<K: Kernels> {
    pub a: K::Frozen,
    pub b: K::Frozen,
}

/// A layer, with all that one pass through it needs.
pub(crate) struct Layer<'a, K: Kernels> {
    pub weights: &'a LayerWeights<K>,
    pub factors: &'a Grouped<Factors<K>>,
    pub shaping: Shaping<'a, K>,
}

/// What the backward pass needs beside the layer's input. It computes again what is cheap.
pub(crate) struct Activations<K: Kernels> {
    /// `x Aᵀ` of each product.
    lows: Grouped<Matrix<K>>,
    before_shaping: Vec<Matrix<K>>,
    qkv: [Matrix<K>; 3],
    attended: [Matrix<K>; 2],
    /// Between attention and the MLP.
    middle: Matrix<K>,
    gate_and_up: Vec<Matrix<K>>,
}

/// The gradients of each product's A, and of its scaled B transposed. Before the first pass there are none.
pub(crate) type FactorGradients<K> = Grouped<[Matrix<K>; 2]>;

impl<K: Kernels> Layer<'_, K> {
    /// The output. `attend` is the only part that differs in sampling, where earlier nodes' keys come from a cache.
    pub(crate) fn forward(
        &self,
        input: &Matrix<K>,
        attend: impl FnOnce(&[Matrix<K>; 3]) -> [Matrix<K>; 2],
    ) -> (Matrix<K>, Activations<K>) {
        let (mut activations, gated) = self.before_down(input, attend);
        let output = self.project(Down, &gated, Some(&activations.middle), &mut activations.lows).remove(0);
        (output, activations)
    }

    /// What [`Self::forward`] gave beside the output, without the product that only the output needs.
    pub(crate) fn recompute(&self, input: &Matrix<K>, plan: &K::Plan) -> Activations<K> {
        let (mut activations, gated) = self.before_down(input, |qkv| K::attend(plan, qkv));
        activations.lows[Down as usize] = vec![K::narrow_product(&gated, &self.factors[Down as usize][0].a)];
        activations
    }

    fn before_down(
        &self,
        input: &Matrix<K>,
        attend: impl FnOnce(&[Matrix<K>; 3]) -> [Matrix<K>; 2],
    ) -> (Activations<K>, K::Operand) {
        let Shaping { epsilon, precision, .. } = self.shaping;
        let mut lows = Grouped::default();
        let normed = K::normalised_operand(input, &self.weights.attention_norm, epsilon, precision);
        let (qkv, before_shaping) = K::shape_heads(self.project(Heads, &normed, None, &mut lows), &self.shaping);
        let attended = attend(&qkv);
        let middle = self.project(Output, &K::operand(&attended[0], precision), Some(input), &mut lows).remove(0);
        let normed = K::normalised_operand(&middle, &self.weights.mlp_norm, epsilon, precision);
        let gate_and_up = self.project(GateAndUp, &normed, None, &mut lows);
        let gated = K::swiglu(&gate_and_up, precision);
        (Activations { lows, before_shaping, qkv, attended, middle, gate_and_up }, gated)
    }

    /// Returns the gradient of the input, and adds those of the factors to `sums`.
    pub(crate) fn backward(
        &self,
        d_output: Matrix<K>,
        input: &Matrix<K>,
        Activations { lows, before_shaping, qkv, attended, middle, gate_and_up }: Activations<K>,
        plan: &K::Plan,
        sums: &mut FactorGradients<K>,
    ) -> Matrix<K> {
        let LayerWeights { attention_norm, mlp_norm, .. } = self.weights;
        let Shaping { epsilon, precision, .. } = self.shaping;
        let operand = |rows: &Matrix<K>| K::operand(rows, precision);
        let mut project_backward = |group: Group, x, d_outputs| {
            self.project_backward(group, x, d_outputs, &lows[group as usize], &mut sums[group as usize])
        };

        let d_gated = project_backward(Down, K::swiglu(&gate_and_up, precision), vec![operand(&d_output)]);
        let d_gate_and_up = K::swiglu_input_gradients(&d_gated, &gate_and_up, precision);
        drop((d_gated, gate_and_up));
        let normed = K::normalised_operand(&middle, mlp_norm, epsilon, precision);
        let d_normed = project_backward(GateAndUp, normed, d_gate_and_up);
        let d_middle = K::normalise_backward(d_normed, &middle, mlp_norm, epsilon, Some(&d_output));

        let d_attended = project_backward(Output, operand(&attended[0]), vec![operand(&d_middle)]);
        let d_qkv = K::attend_backward(plan, &d_attended, &qkv, &attended);
        let d_projected = K::shape_heads_backward(d_qkv, &before_shaping, &self.shaping);
        let normed = K::normalised_operand(input, attention_norm, epsilon, precision);
        let d_normed = project_backward(Heads, normed, d_projected);
        K::normalise_backward(d_normed, input, attention_norm, epsilon, Some(&d_middle))
    }

    /// `onto + x Wᵀ + bias + (x Aᵀ) Bᵀ` for each of the group's products. It puts `x Aᵀ` in `lows`.
    fn project(
        &self,
        group: Group,
        x: &K::Operand,
        onto: Option<&Matrix<K>>,
        lows: &mut Grouped<Matrix<K>>,
    ) -> Vec<Matrix<K>> {
        let products = self.weights.linears[group as usize].iter().zip(&self.factors[group as usize]);
        let results = K::map(products.collect(), |(linear, Factors { a, b })| {
            let low = K::narrow_product(x, a);
            let terms = [(x, &linear.weight), (&K::operand(&low, self.shaping.precision), b)];
            let output = K::product(onto.cloned(), &terms);
            (linear.bias.iter().fold(output, |output, bias| output + bias.clone()), low)
        });
        let outputs;
        (outputs, lows[group as usize]) = results.into_iter().unzip();
        outputs
    }

    /// From the gradients of the outputs of a group's products, that of the input which they share.
    fn project_backward(
        &self,
        group: Group,
        x: K::Operand,
        d_outputs: Vec<K::Operand>,
        lows: &[Matrix<K>],
        sums: &mut Vec<[Matrix<K>; 2]>,
    ) -> Matrix<K> {
        let mut so_far = std::mem::take(sums).into_iter();
        let products =
            (0..d_outputs.len()).map(|index| (index, so_far.next().map_or([None, None], |sums| sums.map(Some))));
        let parts = K::map(products.collect(), |(index, [d_a, d_b])| {
            let Factors { a, b } = &self.factors[group as usize][index];
            let d_low = K::narrow_product(&d_outputs[index], &K::transposed(b));
            let gradients = [K::add_outer(d_a, &d_low, &x), K::add_outer(d_b, &lows[index], &d_outputs[index])];
            let transposed = [&self.weights.linears[group as usize][index].weight, a].map(K::transposed);
            (gradients, K::operand(&d_low, self.shaping.precision), transposed)
        });
        let mut terms = Vec::new();
        for (d_output, (gradients, d_low, [weight, a])) in d_outputs.iter().zip(&parts) {
            sums.push(gradients.clone());
            terms.extend([(d_output, weight), (d_low, a)]);
        }
        K::product(None, &terms)
    }
}
