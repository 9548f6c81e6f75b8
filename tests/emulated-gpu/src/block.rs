//! Runs a launch: its blocks in turn, and within a block each warp up to the next barrier.

use std::ops::Range;

use crate::instruction::{Instruction, Operand, Operation, Shuffle};
use crate::memory::{Access, POISON, Spaces};
use crate::module::{Kernel, Register};
use crate::settings::block_limit;
use crate::{Lanes, Result, WARP, lanes};

pub(crate) struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub grid: [usize; 3],
    pub block: [usize; 3],
    pub shared: usize,
    pub param: Vec<u8>,
}

struct Warp {
    first_thread: usize,
    registers: Vec<Lanes>,
    /// Each lane's next instruction.
    places: [usize; WARP],
    /// The lanes that have not exited.
    live: u32,
}

fn coordinates(index: usize, [x, y, _]: [usize; 3]) -> [usize; 3] {
    [index % x, index / x % y, index / (x * y)]
}

/// Returns the bytes of global memory that were loaded and stored, scaled up if only some blocks ran.
pub(crate) fn run(launch: &Launch<'_>, global: Vec<Range<usize>>) -> Result<[usize; 2]> {
    let Launch { kernel, grid, block, shared, .. } = *launch;
    let [blocks, threads] = [grid, block].map(|sizes| sizes.iter().product::<usize>());
    let sampled = block_limit().map_or(blocks, |most| most.min(blocks));
    if sampled == 0 {
        return Ok([0; 2]);
    }
    let local = vec![vec![POISON; kernel.local_bytes]; threads];
    let mut spaces =
        Spaces { global, shared: vec![0; shared], local, param: launch.param.clone(), loaded: 0, stored: 0 };
    let mut warps = Vec::from_iter((0..threads).step_by(WARP).map(|first| Warp::new(launch, first)));
    let block_axes =
        Vec::from_iter(kernel.registers.iter().enumerate().filter_map(|(number, register)| match register {
            Register::Named(name) => Some((number, "xyz".find(name.strip_prefix("%ctaid.")?)?)),
            Register::Constant(_) => None,
        }));
    for sample in 0..sampled {
        // The offset within each stretch varies, so that the samples do not all fall in one column of the grid.
        let offset = (sample as f64 * 0.618).fract() * (blocks / sampled) as f64;
        let position = coordinates(sample * blocks / sampled + offset as usize, grid);
        spaces.shared.fill(POISON);
        for warp in &mut warps {
            warp.places = [0; WARP];
            warp.live = u32::MAX >> (warp.first_thread + WARP).saturating_sub(threads);
            block_axes.iter().for_each(|&(number, axis)| warp.registers[number] = [position[axis] as u64; WARP]);
        }
        while warps.iter().any(|warp| warp.live != 0) {
            let mut running = warps.iter_mut().filter(|warp| warp.live != 0);
            let outcome = running.try_for_each(|warp| warp.run_to_barrier(&kernel.code, &mut spaces));
            outcome.map_err(|cause| format!("block {position:?}: {cause}"))?;
        }
    }
    Ok([spaces.loaded, spaces.stored].map(|bytes| bytes * blocks / sampled))
}

impl Warp {
    fn new(launch: &Launch<'_>, first_thread: usize) -> Self {
        let registers = launch.kernel.registers.iter().map(|register| match register {
            Register::Constant(value) => [*value; WARP],
            Register::Named(name) => match name.split_once('.').map(|(name, axis)| (name, "xyz".find(axis))) {
                Some(("%tid", Some(axis))) => {
                    std::array::from_fn(|lane| coordinates(first_thread + lane, launch.block)[axis] as u64)
                }
                Some(("%ntid", Some(axis))) => [launch.block[axis] as u64; WARP],
                Some(("%nctaid", Some(axis))) => [launch.grid[axis] as u64; WARP],
                _ if name == "%laneid" => std::array::from_fn(|lane| lane as u64),
                _ if name == "WARP_SZ" => [WARP as u64; WARP],
                _ => [u64::MAX; WARP],
            },
        });
        Self { first_thread, registers: registers.collect(), places: [0; WARP], live: 0 }
    }

    fn lanes_where(&self, among: u32, holds: impl Fn(usize) -> bool) -> u32 {
        (0..WARP).map(|lane| u32::from(holds(lane)) << lane).sum::<u32>() & among
    }

    /// Lanes that have diverged run in the order of their places in the code, which brings them together again.
    fn run_to_barrier(&mut self, code: &[Instruction], spaces: &mut Spaces) -> Result<()> {
        let mut waiting = 0;
        while self.live != 0 {
            let earliest = lanes(self.live & !waiting).map(|lane| self.places[lane]).min();
            let mut place = earliest.ok_or("lanes wait for others that never come")?;
            let mut together = self.lanes_where(self.live, |lane| self.places[lane] == place);
            let others = lanes(self.live & !together).map(|lane| self.places[lane]);
            let meeting = others.filter(|&other| other > place).min().unwrap_or(usize::MAX);
            waiting &= !together;
            let mut has_met_barrier = false;
            while place < meeting && !has_met_barrier {
                let Instruction { guard, operation, operands } = &code[place];
                let active = guard.map_or(together, |(predicate, wanted)| {
                    self.lanes_where(together, |lane| (self.registers[predicate][lane] & 1 == 1) == wanted)
                });
                if active != 0 && self.needed(operation, operands, active) & !together != 0 {
                    waiting |= together;
                    break;
                }
                place += 1;
                match operation {
                    _ if active == 0 => {}
                    Operation::Branch => {
                        let target = self.registers[operands[0].registers[0]][0] as usize;
                        lanes(active).for_each(|lane| self.places[lane] = target);
                        together &= !active;
                        break;
                    }
                    Operation::Exit => {
                        self.live &= !active;
                        break;
                    }
                    Operation::Barrier => has_met_barrier = true,
                    _ => self.execute(operation, operands, active, spaces)?,
                }
            }
            lanes(together).for_each(|lane| self.places[lane] = place);
            if has_met_barrier {
                return Ok(());
            }
            // Those who are waited for may have exited.
            if waiting == self.live
                && lanes(waiting).all(|lane| self.places[lane] == self.places[waiting.ilog2() as usize])
            {
                waiting = 0;
            }
        }
        Ok(())
    }

    /// The lanes that must take part in an instruction.
    fn needed(&self, operation: &Operation, operands: &[Operand], active: u32) -> u32 {
        match (operation, operands) {
            (Operation::Barrier | Operation::Matrix(_), _) => self.live,
            (Operation::WarpBarrier | Operation::Shuffle(_) | Operation::Vote(_), [.., members]) => {
                self.live & self.registers[members.registers[0]][active.ilog2() as usize] as u32
            }
            _ => 0,
        }
    }

    fn write(&mut self, register: usize, active: u32, values: Lanes) {
        match active {
            u32::MAX => self.registers[register] = values,
            _ => lanes(active).for_each(|lane| self.registers[register][lane] = values[lane]),
        }
    }

    fn execute(&mut self, operation: &Operation, operands: &[Operand], active: u32, spaces: &mut Spaces) -> Result<()> {
        let first = |operand: usize| operands[operand].registers[0];
        match operation {
            Operation::Compute(function, sources) => {
                self.write(first(0), active, function(sources.map(|source| &self.registers[source])));
            }
            Operation::Unpack(bits) => {
                let whole = self.registers[first(1)];
                let parts = &operands[0].registers;
                for (index, &part) in parts.iter().enumerate() {
                    self.write(part, active, whole.map(|value| value >> (index * bits / parts.len())));
                }
            }
            &Operation::Load(space, kind) | &Operation::Store(space, kind) => {
                let is_store = matches!(operation, Operation::Store(..));
                let pointer = &operands[usize::from(!is_store)];
                let values = &operands[usize::from(is_store)].registers;
                let size = kind.bits() / 8;
                for lane in lanes(active) {
                    let address = self.registers[pointer.registers[0]][lane].wrapping_add(pointer.offset);
                    let bytes = size * values.len();
                    let thread = self.first_thread + lane;
                    let held = spaces.at(Access { space, address, bytes, thread, is_store })?;
                    for (held, &register) in held.chunks_mut(size).zip(values) {
                        let value = &mut self.registers[register][lane];
                        if is_store {
                            held.iter_mut().zip(value.to_le_bytes()).for_each(|(place, byte)| *place = byte);
                        } else {
                            *value = kind.widen(held.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)));
                        }
                    }
                }
            }
            Operation::ActiveMask => self.write(first(0), active, [active.into(); WARP]),
            Operation::Vote(count) => {
                let ayes = self.lanes_where(active, |lane| self.registers[first(1)][lane] & 1 == 1);
                self.write(first(0), active, [count(ayes, active).into(); WARP]);
            }
            Operation::Shuffle(mode) => {
                let [values, distances, limits] = [1, 2, 3].map(|operand| self.registers[first(operand)]);
                let sources: [_; WARP] = std::array::from_fn(|lane| source(*mode, lane, distances[lane], limits[lane]));
                let read = |from: usize| if active >> from & 1 == 1 { values[from] } else { u64::MAX };
                self.write(first(0), active, std::array::from_fn(|lane| read(sources[lane].unwrap_or(lane))));
                if let Some(&is_in_range) = operands[0].registers.get(1) {
                    self.write(is_in_range, active, sources.map(|source| source.is_some().into()));
                }
            }
            Operation::Matrix(_) if active != u32::MAX => {
                return Err("a matrix instruction lacks some lanes".to_owned());
            }
            Operation::Matrix(operation) => operation.execute(operands, &mut self.registers, spaces)?,
            Operation::Trap => return Err("the kernel trapped".to_owned()),
            Operation::WarpBarrier | Operation::Barrier | Operation::Branch | Operation::Exit => {}
        }
        Ok(())
    }
}

/// The lane that a shuffle reads, if it is in range.
fn source(mode: Shuffle, lane: usize, distance: u64, limits: u64) -> Option<usize> {
    let [lane, distance, clamp, segment] = [lane as u64, distance, limits, limits >> 8].map(|bits| (bits & 31) as i32);
    let bound = lane & segment | clamp & !segment;
    let source = match mode {
        Shuffle::Up => return (lane - distance >= bound).then_some((lane - distance) as usize),
        Shuffle::Down => lane + distance,
        Shuffle::Butterfly => lane ^ distance,
        Shuffle::Index => lane & segment | distance & !segment,
    };
    (source <= bound).then_some(source as usize)
}
