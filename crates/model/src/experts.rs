//! The feed-forward part that is a mixture of experts, forwards and backwards.
//!
//! Rows are grouped by expert, so the work follows the active parameters. A row's weight multiplies the expert's
//! activations and not its output, so the backward pass needs no output kept. Outputs are added in the order of the
//! experts, so no row's result depends on the rows beside it.

use anyhow::Result;
use burn::tensor::DType;

use crate::architecture::Experts;
use crate::kernels::{Kernels, Matrix, padded};
use crate::projections::Group;
use crate::projector::{FactorGradients, Lows, Projectors};
use crate::routing::{Assignment, Routing};
use crate::tensors::{matrix, zeros};

/// This many experts work side by side. More would only hold more of their outputs and transposes at once.
pub(crate) const EXPERTS_AT_ONCE: usize = 4;

pub(crate) struct Mixture<'a, K: Kernels> {
    pub experts: Experts,
    pub projectors: &'a Projectors<'a, K>,
    pub biases: Option<&'a K::Frozen>,
    /// The rows that are not padding.
    pub rows: usize,
}

/// What the backward pass needs.
pub(crate) struct Mixed<K: Kernels> {
    pub routing: Routing,
    router_lows: Lows<K>,
    /// Those that any row went to, in order.
    experts: Vec<ExpertPass<K>>,
}

struct ExpertPass<K: Kernels> {
    /// `None` is the shared expert.
    number: Option<usize>,
    /// Padding has a weight of 0.
    assignment: Assignment,
    gate_and_up: Matrix<K>,
    input_lows: Lows<K>,
    output_lows: Lows<K>,
}

/// The index of the group of an expert's gate and up. That of its down is the next.
fn first_group(number: Option<usize>) -> usize {
    number.map_or(Group::GateAndUp as usize, |number| Group::FIRST_EXPERT + 2 * number)
}

impl<K: Kernels> Mixture<'_, K> {
    /// Gives what the experts add to the residual stream, if that `is_wanted`. `replayed` is as for [`Routing::new`].
    pub(crate) fn forward<'r>(
        &self,
        normed: &Matrix<K>,
        replayed: impl Fn(usize) -> &'r [u16],
        is_wanted: bool,
    ) -> Result<(Option<Matrix<K>>, Mixed<K>)> {
        let precision = self.projectors.precision;
        let (logits, router_lows) = self.projectors.of(Group::Router).forward(&K::operand(normed, precision), None);
        let logits = K::read(logits)?;
        let routing = Routing::new(self.experts, &logits[0][..self.rows * self.experts.count], replayed);
        let shared = logits.get(1).map(|logits| Assignment {
            rows: (0..self.rows).collect(),
            weights: logits[..self.rows].iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect(),
        });
        let routed =
            routing.assignments().into_iter().enumerate().filter(|(_, assignment)| !assignment.rows.is_empty());
        let mut waiting = shared
            .map(|shared| (None, shared))
            .into_iter()
            .chain(routed.map(|(number, own)| (Some(number), own)))
            .peekable();

        let mut sum = is_wanted.then(|| match self.biases {
            Some(biases) => K::product(None, &[(&self.upload(routing.weights(), normed), biases)]),
            None => zeros(normed.dims(), DType::F32, &normed.device()),
        });
        let mut experts = Vec::new();
        while waiting.peek().is_some() {
            let together = waiting.by_ref().take(EXPERTS_AT_ONCE).collect();
            for (output, pass) in K::map(together, |(number, own)| self.expert_forward(number, own, normed, is_wanted))
            {
                sum = sum.zip(output).map(|(sum, output)| add_to_rows::<K>(sum, &pass.assignment.rows, output));
                experts.push(pass);
            }
        }
        Ok((sum, Mixed { routing, router_lows, experts }))
    }

    /// From values for the real rows to an operand with as many rows as `like`.
    fn upload(&self, mut values: Vec<f32>, like: &Matrix<K>) -> K::Operand {
        let shape = [like.dims()[0], values.len() / self.rows];
        values.resize(shape[0] * shape[1], 0.0);
        K::operand(&matrix(values, shape, &like.device()), self.projectors.precision)
    }

    fn operand_of(&self, all: &Matrix<K>, assignment: &Assignment) -> K::Operand {
        K::operand(&K::gather(all, &assignment.rows), self.projectors.precision)
    }

    fn activate(&self, gate_and_up: &Matrix<K>, assignment: &Assignment) -> K::Operand {
        K::activate(gate_and_up, &assignment.weights, self.experts.activation, self.projectors.precision)
    }

    fn expert_forward(
        &self,
        number: Option<usize>,
        Assignment { rows, mut weights }: Assignment,
        normed: &Matrix<K>,
        is_wanted: bool,
    ) -> (Option<Matrix<K>>, ExpertPass<K>) {
        let rows = padded::<K>(rows);
        weights.resize(rows.len(), 0.0);
        let assignment = Assignment { rows, weights };
        let group = first_group(number);
        let (mut projected, input_lows) =
            self.projectors.at(group).forward(&self.operand_of(normed, &assignment), None);
        let gate_and_up = projected.remove(0);
        let activated = self.activate(&gate_and_up, &assignment);
        let down = self.projectors.at(group + 1);
        let (mut outputs, output_lows) =
            if is_wanted { down.forward(&activated, None) } else { (Vec::new(), down.lows(&activated)) };
        (outputs.pop(), ExpertPass { number, assignment, gate_and_up, input_lows, output_lows })
    }

    /// Gives the gradient of `normed`, and adds those of the factors to `sums`, which has all of the layer's groups.
    pub(crate) fn backward(
        &self,
        d_output: &Matrix<K>,
        normed: &Matrix<K>,
        Mixed { routing, router_lows, experts }: Mixed<K>,
        sums: &mut [Vec<FactorGradients<K>>],
    ) -> Result<Matrix<K>> {
        let precision = self.projectors.precision;
        let mut d_normed = zeros(normed.dims(), DType::F32, &normed.device());
        let mut d_weights = Vec::new();
        for together in experts.chunks(EXPERTS_AT_ONCE) {
            let with_sums = together
                .iter()
                .map(|pass| (pass, [0, 1].map(|next| std::mem::take(&mut sums[first_group(pass.number) + next]))));
            let results = K::map(with_sums.collect(), |(pass, mut own_sums)| {
                (self.expert_backward(pass, d_output, normed, &mut own_sums), own_sums)
            });
            for (pass, ([d_input, d_own_weights], mut own_sums)) in together.iter().zip(results) {
                sums[first_group(pass.number)..][..2].swap_with_slice(&mut own_sums);
                d_normed = add_to_rows::<K>(d_normed, &pass.assignment.rows, d_input);
                d_weights.push(d_own_weights);
            }
        }
        let through_biases = |biases| K::product(None, &[(&K::operand(d_output, precision), &K::transposed(biases))]);
        let d_routed = K::read(Vec::from_iter(self.biases.map(through_biases)))?.pop();
        let d_routed = d_routed.unwrap_or_else(|| vec![0.0; self.rows * self.experts.count]);

        let d_logits = self.router_gradients(&routing, &experts, K::read(d_weights)?, d_routed);
        let d_logits = Vec::from_iter(d_logits.into_iter().map(|values| self.upload(values, normed)));
        let router = self.projectors.of(Group::Router);
        Ok(d_normed
            + router.backward(
                || K::operand(normed, precision),
                &d_logits,
                &router_lows,
                &mut sums[Group::Router as usize],
            ))
    }

    /// The gradients of the expert's rows of the input, and of their weights.
    fn expert_backward(
        &self,
        ExpertPass { number, assignment, gate_and_up, input_lows, output_lows }: &ExpertPass<K>,
        d_output: &Matrix<K>,
        normed: &Matrix<K>,
        [input_sums, output_sums]: &mut [Vec<FactorGradients<K>>; 2],
    ) -> [Matrix<K>; 2] {
        let group = first_group(*number);
        let activated = || self.activate(gate_and_up, assignment);
        let d_outputs = [self.operand_of(d_output, assignment)];
        let d_activated = self.projectors.at(group + 1).backward(activated, &d_outputs, output_lows, output_sums);
        let (d_gate_and_up, d_weights) = K::activate_backward(
            &d_activated,
            gate_and_up,
            &assignment.weights,
            self.experts.activation,
            self.projectors.precision,
        );
        let input = || self.operand_of(normed, assignment);
        [self.projectors.at(group).backward(input, &[d_gate_and_up], input_lows, input_sums), d_weights]
    }

    /// The gradients of the router's logits, and then of the shared expert's. `d_weights` has a column for each of
    /// `experts`, which is added to `d_routed`, the gradient of [`Routing::weights`].
    fn router_gradients(
        &self,
        routing: &Routing,
        experts: &[ExpertPass<K>],
        d_weights: Vec<Vec<f32>>,
        mut d_routed: Vec<f32>,
    ) -> Vec<Vec<f32>> {
        let count = self.experts.count;
        let mut d_shared = None;
        for (ExpertPass { number, assignment, .. }, d_own) in experts.iter().zip(d_weights) {
            // Padding repeats the last row.
            let real = assignment.rows.partition_point(|row| Some(row) < assignment.rows.last()) + 1;
            match number {
                Some(number) => assignment.rows[..real]
                    .iter()
                    .zip(d_own)
                    .for_each(|(row, slope)| d_routed[row * count + number] += slope),
                None => {
                    let weights = assignment.weights[..real].iter();
                    d_shared =
                        Some(weights.zip(d_own).map(|(weight, slope)| slope * weight * (1.0 - weight)).collect());
                }
            }
        }
        std::iter::once(routing.backward(&d_routed)).chain(d_shared).collect()
    }
}

fn add_to_rows<K: Kernels>(table: Matrix<K>, places: &[usize], rows: Matrix<K>) -> Matrix<K> {
    K::add_rows(table, places, rows, &vec![1.0; places.len()])
}
