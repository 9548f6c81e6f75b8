//! The steps that the delta rule's kernels are made of. They count slots from 1, and 0 stands for none.

use cubecl::prelude::*;
use rollbook_kernels::internal::DeltaHeads;

use crate::reduce::{Reduction, WARP, across_lanes, lane, thread, warp};
use crate::rows::sigmoid;

pub(super) const WARPS: usize = 8;
pub(super) const THREADS: usize = WARPS * WARP;
/// The columns of a state that one warp keeps.
pub(super) const COLUMNS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
}

impl Layout {
    pub(super) fn of(DeltaHeads { key_heads, key_size, value_heads, value_size }: DeltaHeads) -> Self {
        Self { key_heads, key_size, value_heads, value_size }
    }

    pub(super) fn keys_in_lane(self) -> usize {
        self.key_size.div_ceil(WARP)
    }

    pub(super) fn cells(self) -> usize {
        COLUMNS * self.keys_in_lane()
    }

    pub(super) fn blocks_in_head(self) -> usize {
        self.value_size.div_ceil(WARPS * COLUMNS)
    }

    /// The cells of all threads.
    pub(super) fn slot_size(self) -> usize {
        self.value_heads * self.blocks_in_head() * THREADS * self.cells()
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Rule {
    pub queries: Array<f32>,
    pub keys: Array<f32>,
    pub values: Array<f32>,
    pub strength_logits: Array<f32>,
    pub decay_logits: Array<f32>,
    pub rates_and_biases: Array<f32>,
    /// For each: its first row, the row after its last, the slot that it starts from, and the one that it ends in.
    pub stretches: Array<u32>,
    pub stretch_count: usize,
}

#[cube]
pub fn head() -> usize {
    CUBE_POS_Y as usize
}

/// The column of the state that is the warp's `own`th. It may be past the last.
#[cube]
pub fn column(own: usize) -> usize {
    (CUBE_POS_X as usize * WARPS + warp()) * COLUMNS + own
}

#[cube]
pub fn value_place(row: usize, own: usize, #[comptime] layout: Layout) -> usize {
    (row * layout.value_heads + head()) * layout.value_size + column(own)
}

/// The warp's columns of a matrix that is laid out as the values are, with 0 past the last.
#[cube]
pub fn own_values(matrix: &Array<f32>, row: usize, #[comptime] layout: Layout) -> Array<f32> {
    let mut values = Array::<f32>::new(COLUMNS);
    #[unroll]
    for own in 0..COLUMNS {
        values[own] = 0.0;
        if column(own) < layout.value_size {
            values[own] = matrix[value_place(row, own, layout)];
        }
    }
    values
}

/// The lane's part of a query or a key, with 0 past its end.
#[cube]
fn own_keys(matrix: &Array<f32>, row: usize, #[comptime] layout: Layout) -> Array<f32> {
    let start = (row * layout.key_heads + head() / comptime![layout.value_heads / layout.key_heads]) * layout.key_size;
    let mut keys = Array::<f32>::new(comptime![layout.keys_in_lane()]);
    #[unroll]
    for at in 0..comptime![layout.keys_in_lane()] {
        keys[at] = 0.0;
        if at * WARP + lane() < layout.key_size {
            keys[at] = matrix[start + at * WARP + lane()];
        }
    }
    keys
}

/// What a thread needs of one node.
#[derive(CubeType)]
pub struct Step {
    pub query: Array<f32>,
    pub key: Array<f32>,
    pub value: Array<f32>,
    pub strength: f32,
    pub decay: f32,
    /// The slope of the decay by its logit.
    pub decay_slope: f32,
}

#[cube]
impl Step {
    pub fn read(rule: &Rule, row: usize, #[comptime] layout: Layout) -> Step {
        let place = row * layout.value_heads + head();
        let rate = rule.rates_and_biases[head()];
        let logit = rule.decay_logits[place] + rule.rates_and_biases[layout.value_heads + head()];
        let decay = f32::exp(-rate * (max(logit, 0.0) + f32::ln(1.0 + f32::exp(-f32::abs(logit)))));
        Step {
            query: own_keys(&rule.queries, row, layout),
            key: own_keys(&rule.keys, row, layout),
            value: own_values(&rule.values, row, layout),
            strength: sigmoid(rule.strength_logits[place]),
            decay,
            decay_slope: -rate * sigmoid(logit) * decay,
        }
    }
}

/// They start at zero.
#[cube]
pub fn cells(#[comptime] layout: Layout) -> Array<f32> {
    let mut cells = Array::<f32>::new(comptime![layout.cells()]);
    #[unroll]
    for cell in 0..comptime![layout.cells()] {
        cells[cell] = 0.0;
    }
    cells
}

#[cube]
fn first_cell(slot: usize, #[comptime] layout: Layout) -> usize {
    let block = head() * comptime![layout.blocks_in_head()] + CUBE_POS_X as usize;
    (slot - 1) * comptime![layout.slot_size()] + block * comptime![THREADS * layout.cells()] + thread()
}

/// With no slot, the state is zero.
#[cube]
pub fn load(states: &Array<f32>, slot: usize, state: &mut Array<f32>, #[comptime] layout: Layout) {
    #[unroll]
    for cell in 0..comptime![layout.cells()] {
        state[cell] = 0.0;
        if slot > 0 {
            state[cell] = states[first_cell(slot, layout) + cell * THREADS];
        }
    }
}

#[cube]
pub fn save(states: &mut Array<f32>, slot: usize, state: &Array<f32>, #[comptime] layout: Layout) {
    if slot > 0 {
        #[unroll]
        for cell in 0..comptime![layout.cells()] {
            states[first_cell(slot, layout) + cell * THREADS] = state[cell];
        }
    }
}

/// The product of the step's key with the warp's `own`th column of `matrix`.
#[cube]
pub fn under_key(step: &Step, matrix: &Array<f32>, #[comptime] own: usize, #[comptime] layout: Layout) -> f32 {
    let keys = comptime![layout.keys_in_lane()];
    let mut part = 0.0f32;
    #[unroll]
    for at in 0..keys {
        part += step.key[at] * matrix[own * keys + at];
    }
    across_lanes(part, WARP, Reduction::Sum)
}

#[cube]
pub fn advance(step: &Step, state: &mut Array<f32>, #[comptime] layout: Layout) {
    let keys = comptime![layout.keys_in_lane()];
    #[unroll]
    for own in 0..COLUMNS {
        let written = step.strength * (step.value[own] - step.decay * under_key(step, state, own, layout));
        #[unroll]
        for at in 0..keys {
            state[own * keys + at] = step.decay * state[own * keys + at] + step.key[at] * written;
        }
    }
}
