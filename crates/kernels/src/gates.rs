//! The kernels that scale values by a sigmoid: an expert's activation, a plain gate, and attention's sinks.

use crate::exponential::{dot, larger};
use crate::packed::{words_in, write_row};
use crate::rows::{in_parts, rows_of_words, sigmoid};
use crate::simd::{scratch, vectorised};

/// `gate · sigmoid(sharpness · gate) · (up + shift)`, once `gate` is at most `limit`, and `up` is within `±limit`.
#[derive(Clone, Copy, Debug)]
pub struct Activation {
    /// Multiplies the gate inside the sigmoid.
    pub sharpness: f32,
    /// Past this, a value is clamped, and has no gradient.
    pub limit: f32,
    /// Is added to `up`.
    pub shift: f32,
}

impl Activation {
    /// The usual one.
    pub const SWIGLU: Self = Self { sharpness: 1.0, limit: f32::MAX, shift: 0.0 };

    /// A NaN stays one.
    #[inline(always)]
    fn clamp(self, gate: f32, up: f32) -> (f32, f32) {
        let at_most_limit = |value: f32| if value > self.limit { self.limit } else { value };
        (at_most_limit(gate), larger(at_most_limit(up), -self.limit) + self.shift)
    }

    /// Each row has its gates and then its ups, and is multiplied by its weight. It gives rows of words.
    pub fn forward(self, gate_and_up: &[f32], weights: &[f32], is_bf16: bool) -> Vec<f32> {
        let width = gate_and_up.len() / weights.len() / 2;
        let [output] = rows_of_words(
            [weights.len(), width],
            is_bf16,
            #[inline(always)]
            |_, row, output| {
                let (gates, ups) = gate_and_up[2 * row * width..].split_at(width);
                let weight = weights[row];
                for (output, (&gate, &up)) in output.iter_mut().zip(gates.iter().zip(ups)) {
                    let (gate, up) = self.clamp(gate, up);
                    *output = gate * sigmoid(self.sharpness * gate) * up * weight;
                }
            },
        );
        output
    }

    /// The gradient of `gate_and_up` as rows of words, and that of the weights.
    pub fn backward(self, gradient: &[f32], gate_and_up: &[f32], weights: &[f32], is_bf16: bool) -> [Vec<f32>; 2] {
        let width = gradient.len() / weights.len();
        let words = words_in(2 * width, is_bf16);
        let mut d_gate_and_up = scratch(weights.len() * words);
        let mut d_weights = scratch(weights.len());
        let mut buffer = scratch(2 * width);
        let mut activated = scratch(width);
        vectorised(
            #[inline(always)]
            || {
                for (row, words) in d_gate_and_up.chunks_mut(words).enumerate() {
                    let inputs = &gate_and_up[2 * row * width..][..2 * width];
                    let gradient = &gradient[row * width..][..width];
                    write_row(
                        words,
                        &mut buffer,
                        is_bf16,
                        #[inline(always)]
                        |d_inputs| self.row_backward(gradient, weights[row], inputs, d_inputs, &mut activated),
                    );
                    d_weights[row] = dot(gradient, &activated);
                }
            },
        );
        [d_gate_and_up, d_weights]
    }

    #[inline(always)]
    fn row_backward(self, gradient: &[f32], weight: f32, inputs: &[f32], d_inputs: &mut [f32], activated: &mut [f32]) {
        let (gates, ups) = inputs.split_at(gradient.len());
        let (d_gates, d_ups) = d_inputs.split_at_mut(gradient.len());
        let inputs = gates.iter().zip(ups).zip(gradient);
        let outputs = d_gates.iter_mut().zip(d_ups).zip(activated);
        for (((&raw_gate, &raw_up), gradient), ((d_gate, d_up), activated)) in inputs.zip(outputs) {
            let (gate, up) = self.clamp(raw_gate, raw_up);
            let open = sigmoid(self.sharpness * gate);
            let passed = gradient * weight * open;
            *activated = gate * open * up;
            *d_gate =
                if raw_gate > self.limit { 0.0 } else { passed * up * (1.0 + self.sharpness * gate * (1.0 - open)) };
            *d_up = if raw_up.abs() > self.limit { 0.0 } else { passed * gate };
        }
    }
}

/// `values · sigmoid(gates)`.
pub fn gate(gates: &[f32], values: &[f32], width: usize) -> Vec<f32> {
    let [output] = rows_of_words(
        [gates.len() / width, width],
        false,
        #[inline(always)]
        |_, row, output| {
            for (output, (&gate, value)) in
                output.iter_mut().zip(gates[row * width..].iter().zip(&values[row * width..]))
            {
                *output = value * sigmoid(gate);
            }
        },
    );
    output
}

/// The gradients of `gates` and of `values`.
pub fn gate_backward(gradient: &[f32], gates: &[f32], values: &[f32], width: usize) -> [Vec<f32>; 2] {
    rows_of_words(
        [gates.len() / width, width],
        false,
        #[inline(always)]
        |matrix, row, output| {
            let inputs = gates[row * width..].iter().zip(&values[row * width..]).zip(&gradient[row * width..]);
            for (output, ((&gate, value), gradient)) in output.iter_mut().zip(inputs) {
                let open = sigmoid(gate);
                *output = gradient * open * if matrix == 0 { value * (1.0 - open) } else { 1.0 };
            }
        },
    )
}

/// Changes attention's results to those with one more score for each head, whose value is 0.
pub fn add_sinks(output: &mut [f32], log_totals: &mut [f32], sinks: &[f32]) {
    in_parts(
        output,
        output.len() / log_totals.len(),
        #[inline(always)]
        |head, values| {
            let share = sigmoid(log_totals[head] - sinks[head % sinks.len()]);
            values.iter_mut().for_each(|value| *value *= share);
        },
    );
    for (log_total, &sink) in log_totals.iter_mut().zip(sinks.iter().cycle()) {
        *log_total = log_total.max(sink) + (-(*log_total - sink).abs()).exp().ln_1p();
    }
}
