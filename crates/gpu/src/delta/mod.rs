//! The gated delta rule over the stretches of a prefix tree, in f32, as `rollbook-kernels` describes it.
//!
//! The columns of a state do not depend on each other. So a warp keeps a few in its registers, with their rows spread
//! over its lanes, and goes through all nodes in order. A block's first coordinate is its run of columns, and its second
//! is its value head. A thread's share of a state is its *cells*, which only that thread ever reads or writes.

mod backward;
mod steps;

use burn::tensor::DType;
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;
use rollbook_kernels::internal::{DeltaInputs, Stretch};
use rollbook_model::internal::Delta;

use self::steps::{COLUMNS, Layout, Rule, RuleLaunch, Step, THREADS, advance, cells, column, load, save, value_place};
use crate::buffer::{Buffer, grid, threads};
use crate::reduce::{Reduction, WARP, across_lanes, lane};
use crate::{Tuned, rows};

pub(crate) use self::backward::backward_bytes;

/// A recurrent layer's states, with a row for each slot.
#[derive(Default)]
pub struct States(Option<Buffer>);

#[cube(launch_unchecked)]
fn delta_forward(rule: &Rule, states: &mut Array<f32>, output: &mut Array<f32>, #[comptime] layout: Layout) {
    let keys = comptime![layout.keys_in_lane()];
    let mut state = cells(layout);
    for stretch in 0..rule.stretch_count {
        load(states, rule.stretches[4 * stretch + 2] as usize, &mut state, layout);
        for row in rule.stretches[4 * stretch] as usize..rule.stretches[4 * stretch + 1] as usize {
            let step = Step::read(rule, row, layout);
            advance(&step, &mut state, layout);
            #[unroll]
            for own in 0..COLUMNS {
                let mut part = 0.0f32;
                #[unroll]
                for at in 0..keys {
                    part += step.query[at] * state[own * keys + at];
                }
                let recalled = across_lanes(part, WARP, Reduction::Sum);
                if lane() == 0 && column(own) < layout.value_size {
                    output[value_place(row, own, layout)] = recalled;
                }
            }
        }
        save(states, rule.stretches[4 * stretch + 3] as usize, &state, layout);
    }
}

/// One layer's rule, with its inputs where the kernels can read them.
pub(crate) struct DeltaKernels<'a> {
    layout: Layout,
    rates_and_biases: Buffer,
    inputs: DeltaInputs<Buffer>,
    stretches: &'a [Stretch],
}

impl<'a> DeltaKernels<'a> {
    pub(crate) fn new(delta: &Delta<'a, Tuned>) -> Self {
        Self {
            layout: Layout::of(delta.heads),
            rates_and_biases: delta.rates_and_biases.into(),
            inputs: delta.inputs.map(Buffer::from),
            stretches: delta.stretches,
        }
    }

    fn blocks(&self) -> CubeCount {
        grid([self.layout.blocks_in_head(), self.layout.value_heads])
    }

    fn rule(&self, stretches: &[Stretch]) -> RuleLaunch<CudaRuntime> {
        let DeltaInputs { queries, keys, values, strength_logits, decay_logits } = self.inputs.map(Buffer::array);
        let number = |slot: Option<usize>| slot.map_or(0, |slot| slot + 1);
        let listed = stretches.iter().flat_map(|own| [own.rows.start, own.rows.end, number(own.from), number(own.to)]);
        let listed = Buffer::table(listed, self.rates_and_biases.device()).array();
        let rates_and_biases = self.rates_and_biases.array();
        RuleLaunch::new(queries, keys, values, strength_logits, decay_logits, rates_and_biases, listed, stretches.len())
    }

    fn slots(&self, count: usize) -> Buffer {
        self.rates_and_biases.blank([count.max(1), self.layout.slot_size()], DType::F32)
    }

    /// The outputs, laid out as the values are.
    pub(crate) fn forward(&self, States(states): &mut States) -> Buffer {
        let needed = self.stretches.iter().filter_map(|stretch| stretch.to).max().map_or(0, |last| last + 1);
        let table = match states.take() {
            None => self.slots(needed),
            Some(table) if needed <= table.rows() => table,
            Some(table) => {
                let larger = self.slots(needed + table.rows() / 2);
                rows::write(&larger, 0, &table);
                larger
            }
        };
        self.run(self.stretches, states.insert(table))
    }

    fn run(&self, stretches: &[Stretch], states: &Buffer) -> Buffer {
        let output = states.blank(self.inputs.values.shape(), DType::F32);
        unsafe {
            delta_forward::launch_unchecked(
                states.client(),
                self.blocks(),
                threads(THREADS),
                self.rule(stretches),
                states.array(),
                output.array(),
                self.layout,
            );
        }
        output
    }
}
