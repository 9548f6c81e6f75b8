//! The delta rule's backward pass, over a whole tree. Each piece's states are computed again from the state before it.
//!
//! The gradients of a query, a key, a strength and a decay are sums over columns. Each block writes its *share* of them,
//! in that order, and a second kernel adds the shares up, so that the result is the same every time.

use burn::tensor::DType;
use cubecl::prelude::*;
use rollbook_kernels::internal::{DeltaHeads, DeltaInputs, Stretch};

use super::DeltaKernels;
use super::steps::{
    COLUMNS, Layout, Rule, Step, THREADS, WARPS, advance, cells, column, head, load, own_values, save, under_key,
    value_place,
};
use crate::buffer::{Buffer, grid, threads};
use crate::reduce::{Reduction, WARP, across_lanes, lane, thread, warp};
use crate::rows::row;

/// The states of this many nodes are held at once.
const PIECE: usize = 64;

impl Layout {
    fn share_size(self) -> usize {
        2 * self.key_size + 2
    }
}

/// The size of the buffers that [`DeltaKernels::backward`] works in.
pub(crate) fn backward_bytes(heads: DeltaHeads, rows: usize) -> usize {
    let layout = Layout::of(heads);
    let shares = rows * heads.value_heads * layout.blocks_in_head() * layout.share_size();
    size_of::<f32>() * (shares + layout.slot_size() * (2 * rows.div_ceil(PIECE) + PIECE))
}

/// Turns `d_state` from that of the state after the step into that of the state `before`, and writes the warp's share.
#[cube]
fn step_back(
    step: &Step,
    row: usize,
    before: &Array<f32>,
    d_output: &Array<f32>,
    d_state: &mut Array<f32>,
    d_values: &mut Array<f32>,
    shares_of_warps: &mut SharedMemory<f32>,
    #[comptime] layout: Layout,
) {
    let keys = comptime![layout.keys_in_lane()];
    let mut d_query = Array::<f32>::new(keys);
    let mut d_key = Array::<f32>::new(keys);
    #[unroll]
    for at in 0..keys {
        d_query[at] = 0.0;
        d_key[at] = 0.0;
    }
    let mut d_strength = 0.0f32;
    let mut d_decay = 0.0f32;
    #[unroll]
    for own in 0..COLUMNS {
        let error = step.value[own] - step.decay * under_key(step, before, own, layout);
        #[unroll]
        for at in 0..keys {
            d_state[own * keys + at] += step.query[at] * d_output[own];
        }
        let d_value = step.strength * under_key(step, d_state, own, layout);
        #[unroll]
        for at in 0..keys {
            let cell = own * keys + at;
            let decayed = step.decay * before[cell];
            let d_decayed = d_state[cell] - step.key[at] * d_value;
            d_query[at] += (decayed + step.strength * step.key[at] * error) * d_output[own];
            d_key[at] += step.strength * d_state[cell] * error - decayed * d_value;
            d_decay += d_decayed * before[cell];
            d_state[cell] = d_decayed * step.decay;
        }
        d_strength += d_value * error;
        if lane() == 0 && column(own) < layout.value_size {
            d_values[value_place(row, own, layout)] = d_value;
        }
    }

    let start = warp() * comptime![layout.share_size()];
    #[unroll]
    for at in 0..keys {
        if at * WARP + lane() < layout.key_size {
            shares_of_warps[start + at * WARP + lane()] = d_query[at];
            shares_of_warps[start + layout.key_size + at * WARP + lane()] = d_key[at];
        }
    }
    let d_decay_logit = across_lanes(d_decay, WARP, Reduction::Sum) * step.decay_slope;
    if lane() == 0 {
        shares_of_warps[start + 2 * layout.key_size] = d_strength * (1.0 - step.strength);
        shares_of_warps[start + 2 * layout.key_size + 1] = d_decay_logit;
    }
}

/// The rule's stretches are pieces, and `states` has the state after each. `history` has a slot for each node of one.
#[cube(launch_unchecked)]
fn delta_gradient(
    rule: &Rule,
    states: &Array<f32>,
    d_outputs: &Array<f32>,
    history: &mut Array<f32>,
    d_states: &mut Array<f32>,
    d_values: &mut Array<f32>,
    shares: &mut Array<f32>,
    #[comptime] layout: Layout,
) {
    let share_size = comptime![layout.share_size()];
    let mut shares_of_warps = SharedMemory::<f32>::new(comptime![WARPS * share_size]);
    let mut state = cells(layout);
    let mut d_state = cells(layout);
    for piece in 0..rule.stretch_count {
        save(d_states, piece + 1, &d_state, layout);
    }
    for later in 0..rule.stretch_count {
        let piece = rule.stretch_count - 1 - later;
        let first = rule.stretches[4 * piece] as usize;
        let length = rule.stretches[4 * piece + 1] as usize - first;
        let from = rule.stretches[4 * piece + 2] as usize;
        load(states, from, &mut state, layout);
        for at in 0..length {
            save(history, at + 1, &state, layout);
            advance(&Step::read(rule, first + at, layout), &mut state, layout);
        }
        load(d_states, piece + 1, &mut d_state, layout);
        for done in 0..length {
            let row = first + length - 1 - done;
            let step = Step::read(rule, row, layout);
            let d_output = own_values(d_outputs, row, layout);
            load(history, length - done, &mut state, layout);
            step_back(&step, row, &state, &d_output, &mut d_state, d_values, &mut shares_of_warps, layout);
            sync_cube();
            let block = (row * layout.value_heads + head()) * CUBE_COUNT_X as usize + CUBE_POS_X as usize;
            for place in range_stepped(thread(), share_size, THREADS) {
                let mut sum = 0.0f32;
                #[unroll]
                for each in 0..WARPS {
                    sum += shares_of_warps[each * share_size + place];
                }
                shares[block * share_size + place] = sum;
            }
            sync_cube();
        }
        // The parent's slot holds what its other branches have given.
        load(d_states, from, &mut state, layout);
        #[unroll]
        for cell in 0..comptime![layout.cells()] {
            state[cell] += d_state[cell];
        }
        save(d_states, from, &state, layout);
    }
}

/// A block takes a row of `output`, each of whose heads is the sum of `size` values from `offset` on in `parts` shares.
#[cube(launch_unchecked)]
fn delta_add_shares(
    shares: &Array<f32>,
    output: &mut Array<f32>,
    heads: usize,
    size: usize,
    offset: usize,
    parts: usize,
    share_size: usize,
) {
    for place in range_stepped(thread(), heads * size, THREADS) {
        let first = (row() * heads + place / size) * parts;
        let mut sum = 0.0f32;
        for part in 0..parts {
            sum += shares[(first + part) * share_size + offset + place % size];
        }
        output[row() * heads * size + place] = sum;
    }
}

impl DeltaKernels<'_> {
    /// The gradients of the inputs.
    pub(crate) fn backward(&self, d_outputs: &Buffer) -> DeltaInputs<Buffer> {
        let Layout { key_heads, key_size, value_heads, .. } = self.layout;
        let rows = d_outputs.rows();
        let pieces = Stretch::pieces(self.stretches, PIECE);
        let states = self.slots(pieces.len());
        self.run(&pieces, &states);

        let shares_in_row = value_heads * self.layout.blocks_in_head();
        let shares = states.blank([rows, shares_in_row * self.layout.share_size()], DType::F32);
        let d_values = states.blank(d_outputs.shape(), DType::F32);
        unsafe {
            delta_gradient::launch_unchecked(
                states.client(),
                self.blocks(),
                threads(THREADS),
                self.rule(&pieces),
                states.array(),
                d_outputs.array(),
                self.slots(PIECE).array(),
                self.slots(pieces.len()).array(),
                d_values.array(),
                shares.array(),
                self.layout,
            );
        }
        let added = |heads: usize, size: usize, offset: usize| {
            let output = shares.blank([rows, heads * size], DType::F32);
            unsafe {
                delta_add_shares::launch_unchecked(
                    shares.client(),
                    grid([rows]),
                    threads(THREADS),
                    shares.array(),
                    output.array(),
                    heads,
                    size,
                    offset,
                    shares_in_row / heads,
                    self.layout.share_size(),
                );
            }
            output
        };
        DeltaInputs {
            queries: added(key_heads, key_size, 0),
            keys: added(key_heads, key_size, key_size),
            values: d_values,
            strength_logits: added(value_heads, 1, 2 * key_size),
            decay_logits: added(value_heads, 1, 2 * key_size + 1),
        }
    }
}
