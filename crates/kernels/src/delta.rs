//! The gated delta rule (Yang et al., 2025) over the stretches of a prefix tree, in f32.
//!
//! Each value head has a state `S` of `[key size, value size]`. A node takes its parent's, and does this:
//!
//! ```text
//! S = decay · S
//! S = S + key ⊗ strength · (value − Sᵀ key)
//! output = Sᵀ query
//! ```
//!
//! Where the tree forks, the state is saved in a slot, and each branch starts from a copy. On the way back, the
//! branches' gradients are added in that slot.

use std::collections::HashMap;
use std::ops::Range;

use rayon::prelude::*;

use crate::exponential::dot;
use crate::rows::{in_parts, sigmoid};
use crate::simd::{scratch, vectorised};

/// The backward pass holds the states of this many nodes at once.
const PIECE: usize = 16;

/// The shape of a recurrent layer. Consecutive value heads share a head of queries and keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaHeads {
    /// Heads of queries, and of keys.
    pub key_heads: usize,
    /// The values in each of those.
    pub key_size: usize,
    /// Heads of values, each of which has a state.
    pub value_heads: usize,
    /// The values in each of those.
    pub value_size: usize,
}

impl DeltaHeads {
    /// The values in one head's state.
    pub fn state_size(self) -> usize {
        self.key_size * self.value_size
    }
}

/// Consecutive rows, each of which is the child of the one before.
#[derive(Clone, Debug, PartialEq)]
pub struct Stretch {
    /// Its rows.
    pub rows: Range<usize>,
    /// The slot with the state of the first one's parent. A root starts from zero.
    pub from: Option<usize>,
    /// The slot that gets the state of the last one.
    pub to: Option<usize>,
}

impl Stretch {
    /// Cuts the stretches of a whole tree into pieces of at most `length` rows. Each ends in the slot of its own index.
    pub fn pieces(stretches: &[Self], length: usize) -> Vec<Self> {
        let mut pieces = Vec::new();
        let mut new_slots = HashMap::new();
        for stretch in stretches {
            let mut from = stretch.from.map(|slot| new_slots[&slot]);
            for start in stretch.rows.clone().step_by(length) {
                let to = Some(pieces.len());
                pieces.push(Self { rows: start..stretch.rows.end.min(start + length), from, to });
                from = to;
            }
            new_slots.extend(stretch.to.zip(from));
        }
        pieces
    }
}

/// What the rule reads, or the gradients of that. Each has a row for each node.
pub struct DeltaInputs<T> {
    /// They are normalised and scaled.
    pub queries: T,
    /// They are normalised.
    pub keys: T,
    /// What is to be remembered under each key.
    pub values: T,
    /// One for each value head: `strength = sigmoid(logit)`.
    pub strength_logits: T,
    /// One for each value head: `decay = exp(−rate · softplus(logit + bias))`.
    pub decay_logits: T,
}

impl<T> DeltaInputs<T> {
    /// Converts each of them.
    pub fn map<'a, U>(&'a self, convert: impl Fn(&'a T) -> U) -> DeltaInputs<U> {
        DeltaInputs {
            queries: convert(&self.queries),
            keys: convert(&self.keys),
            values: convert(&self.values),
            strength_logits: convert(&self.strength_logits),
            decay_logits: convert(&self.decay_logits),
        }
    }
}

/// For each value head, its state in each slot.
#[derive(Default)]
pub struct DeltaStates(Vec<Vec<f32>>);

/// One layer's rule, on some nodes. A row that is in no stretch gets zeros.
pub struct DeltaRule<'a> {
    /// Its shape.
    pub heads: DeltaHeads,
    /// Each value head's rate of decay, and then each one's bias.
    pub rates_and_biases: &'a [f32],
    /// The nodes' projections.
    pub inputs: DeltaInputs<&'a [f32]>,
    /// A stretch comes after the one that it starts from.
    pub stretches: &'a [Stretch],
}

/// One node under one value head.
struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    strength: f32,
    decay: f32,
    /// The slope of the decay by its logit.
    decay_slope: f32,
}

impl DeltaRule<'_> {
    /// The size of the states that [`Self::backward`] holds, for the heads that are under way at once.
    pub fn backward_bytes(heads: DeltaHeads, rows: usize) -> usize {
        let states = 2 * rows.div_ceil(PIECE) + PIECE;
        size_of::<f32>() * heads.state_size() * states * heads.value_heads.min(rayon::current_num_threads())
    }

    fn rows(&self) -> usize {
        self.inputs.decay_logits.len() / self.heads.value_heads
    }

    fn step(&self, row: usize, head: usize) -> Step<'_> {
        let DeltaHeads { key_heads, key_size, value_heads, value_size } = self.heads;
        let key_start = (row * key_heads + head / (value_heads / key_heads)) * key_size;
        let place = row * value_heads + head;
        let rate = self.rates_and_biases[head];
        let logit = self.inputs.decay_logits[place] + self.rates_and_biases[value_heads + head];
        let decay = (-rate * (logit.max(0.0) + (-logit.abs()).exp().ln_1p())).exp();
        Step {
            query: &self.inputs.queries[key_start..][..key_size],
            key: &self.inputs.keys[key_start..][..key_size],
            value: &self.inputs.values[place * value_size..][..value_size],
            strength: sigmoid(self.inputs.strength_logits[place]),
            decay,
            decay_slope: -rate * sigmoid(logit) * decay,
        }
    }

    /// The outputs, laid out as the values are.
    pub fn forward(&self, DeltaStates(states): &mut DeltaStates) -> Vec<f32> {
        states.resize(self.heads.value_heads, Vec::new());
        let heads = states.par_iter_mut().with_max_len(1).enumerate();
        let outputs: Vec<_> = heads.map(|(head, slots)| self.head_forward(head, self.stretches, slots)).collect();
        self.merge(&outputs, self.heads.value_heads, |output| output)
    }

    fn head_forward(&self, head: usize, stretches: &[Stretch], slots: &mut Vec<f32>) -> Vec<f32> {
        let value_size = self.heads.value_size;
        let size = self.heads.state_size();
        let slot_count = stretches.iter().filter_map(|stretch| stretch.to).max().map_or(0, |last| last + 1);
        slots.resize(slots.len().max(slot_count * size), 0.0);
        let mut outputs = vec![0.0; self.rows() * value_size];
        let mut state = scratch(size);
        let mut error = scratch(value_size);
        for stretch in stretches {
            load(&mut state, slots, stretch.from);
            for row in stretch.rows.clone() {
                self.step(row, head).forward(&mut state, &mut error, &mut outputs[row * value_size..][..value_size]);
            }
            if let Some(slot) = stretch.to {
                slots[slot * size..][..size].copy_from_slice(&state);
            }
        }
        outputs
    }

    /// The gradients of the inputs, if the stretches are a whole tree.
    pub fn backward(&self, d_outputs: &[f32]) -> DeltaInputs<Vec<f32>> {
        let DeltaHeads { key_heads, value_heads, .. } = self.heads;
        let pieces = Stretch::pieces(self.stretches, PIECE);
        let heads = (0..value_heads).into_par_iter().with_max_len(1);
        let parts: Vec<_> = heads.map(|head| self.head_backward(head, &pieces, d_outputs)).collect();
        DeltaInputs {
            queries: self.merge(&parts, key_heads, |part| &part.queries),
            keys: self.merge(&parts, key_heads, |part| &part.keys),
            values: self.merge(&parts, value_heads, |part| &part.values),
            strength_logits: self.merge(&parts, value_heads, |part| &part.strength_logits),
            decay_logits: self.merge(&parts, value_heads, |part| &part.decay_logits),
        }
    }

    /// Undoing a step would divide by its decay, so each piece's states are computed again from the state before it.
    fn head_backward(&self, head: usize, pieces: &[Stretch], d_outputs: &[f32]) -> DeltaInputs<Vec<f32>> {
        let DeltaHeads { key_size, value_heads, value_size, .. } = self.heads;
        let size = self.heads.state_size();
        let mut slots = Vec::new();
        self.head_forward(head, pieces, &mut slots);
        let mut d_slots = vec![0.0; slots.len()];
        let widths =
            DeltaInputs { queries: key_size, keys: key_size, values: value_size, strength_logits: 1, decay_logits: 1 };
        let mut d_inputs = widths.map(|width| vec![0.0; self.rows() * width]);
        let mut states = scratch((PIECE + 1) * size);
        let mut errors = scratch(PIECE * value_size);
        let mut unused = vec![0.0; value_size];
        for (index, piece) in pieces.iter().enumerate().rev() {
            load(&mut states[..size], &slots, piece.from);
            for ((at, row), error) in piece.rows.clone().enumerate().zip(errors.chunks_mut(value_size)) {
                states.copy_within(at * size..(at + 1) * size, (at + 1) * size);
                self.step(row, head).forward(&mut states[(at + 1) * size..][..size], error, &mut unused);
            }
            let (d_earlier, d_state) = d_slots[..(index + 1) * size].split_at_mut(index * size);
            for (at, row) in piece.rows.clone().enumerate().rev() {
                let recomputed = Recomputed {
                    before: &states[at * size..][..size],
                    after: &states[(at + 1) * size..][..size],
                    error: &errors[at * value_size..][..value_size],
                };
                let d_output = &d_outputs[(row * value_heads + head) * value_size..][..value_size];
                self.step(row, head).backward(&recomputed, d_output, d_state, &mut d_inputs, row);
            }
            if let Some(slot) = piece.from {
                d_earlier[slot * size..].iter_mut().zip(&*d_state).for_each(|(sum, part)| *sum += part);
            }
        }
        d_inputs
    }

    /// From a matrix for each value head to rows of `heads` heads. Value heads that share a head are added.
    fn merge<T: Sync>(&self, parts: &[T], heads: usize, matrix: impl Fn(&T) -> &Vec<f32> + Sync) -> Vec<f32> {
        let size = matrix(&parts[0]).len() / self.rows();
        let mut merged = vec![0.0; self.rows() * heads * size];
        in_parts(&mut merged, heads * size, |row, sums| {
            for (sums, group) in sums.chunks_mut(size).zip(parts.chunks(parts.len() / heads)) {
                for part in group {
                    sums.iter_mut().zip(&matrix(part)[row * size..]).for_each(|(sum, value)| *sum += value);
                }
            }
        });
        merged
    }
}

fn load(state: &mut [f32], slots: &[f32], slot: Option<usize>) {
    match slot {
        Some(slot) => state.copy_from_slice(&slots[slot * state.len()..][..state.len()]),
        None => state.fill(0.0),
    }
}

/// The states on either side of a step, and how far the value was from what the state recalled.
struct Recomputed<'a> {
    before: &'a [f32],
    after: &'a [f32],
    error: &'a [f32],
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
    }
}

impl Step<'_> {
    /// It changes `state`, writes `error`, and adds to `output`.
    fn forward(&self, state: &mut [f32], error: &mut [f32], output: &mut [f32]) {
        vectorised(
            #[inline(always)]
            || {
                error.copy_from_slice(self.value);
                for (row, key) in state.chunks_exact(error.len()).zip(self.key) {
                    add_scaled(error, -self.decay * key, row);
                }
                for (row, (key, query)) in state.chunks_exact_mut(error.len()).zip(self.key.iter().zip(self.query)) {
                    let written = self.strength * key;
                    for ((cell, error), output) in row.iter_mut().zip(&*error).zip(&mut *output) {
                        *cell = self.decay * *cell + written * error;
                        *output += query * *cell;
                    }
                }
            },
        );
    }

    /// Turns `d_state` from that of the state after into that of the state before, and fills a row of `d_inputs`.
    fn backward(
        &self,
        &Recomputed { before, after, error }: &Recomputed<'_>,
        d_output: &[f32],
        d_state: &mut [f32],
        d_inputs: &mut DeltaInputs<Vec<f32>>,
        row: usize,
    ) {
        let width = error.len();
        let d_query = &mut d_inputs.queries[row * self.key.len()..];
        let d_key = &mut d_inputs.keys[row * self.key.len()..];
        let d_value = &mut d_inputs.values[row * width..][..width];
        vectorised(
            #[inline(always)]
            || {
                for (at, d_row) in d_state.chunks_exact_mut(width).enumerate() {
                    add_scaled(d_row, self.query[at], d_output);
                    add_scaled(d_value, self.strength * self.key[at], d_row);
                    d_query[at] = dot(&after[at * width..][..width], d_output);
                }
                let mut d_decay = 0.0;
                for (at, (d_row, before)) in d_state.chunks_exact_mut(width).zip(before.chunks_exact(width)).enumerate()
                {
                    d_key[at] = self.strength * dot(d_row, error) - self.decay * dot(before, d_value);
                    add_scaled(d_row, -self.key[at], d_value);
                    d_decay += dot(d_row, before);
                    d_row.iter_mut().for_each(|cell| *cell *= self.decay);
                }
                d_inputs.strength_logits[row] = dot(d_value, error) * (1.0 - self.strength);
                d_inputs.decay_logits[row] = d_decay * self.decay_slope;
            },
        );
    }
}
