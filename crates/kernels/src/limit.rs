//! The most arithmetic that this CPU can do, to compare the kernels with.

use std::hint::black_box;
use std::time::Instant;

use crate::simd::{Isa, Job, LANES, Simd};

const ROUNDS: usize = 1 << 22;
const TRIES: usize = 9;

/// Multiplies and adds in registers alone, and gives the number of operations.
struct Spin {
    is_bf16: bool,
}

impl Job for Spin {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> usize {
        if S::HAS_32_REGISTERS { self.spin::<S, 24>(simd) } else { self.spin::<S, 12>(simd) }
    }
}

impl Spin {
    /// It keeps as many independent sums as a tile does, to hide the latency of an instruction.
    #[inline(always)]
    fn spin<S: Simd, const SUMS: usize>(self, simd: S) -> usize {
        let factor = simd.splat(black_box(0.0));
        let mut sums = black_box([factor; SUMS]);
        let in_pairs = self.is_bf16 && S::HAS_BF16;
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = match in_pairs {
                    true => simd.multiply_add_pairs(factor, factor, *sum, true),
                    false => simd.multiply_add(*sum, factor, factor),
                };
            }
        }
        let mut lanes = [0.0; LANES];
        for sum in sums {
            simd.store(black_box(&mut lanes), sum);
        }
        ROUNDS * SUMS * S::WIDTH * if in_pairs { 4 } else { 2 }
    }
}

/// Measures the operations a second of all cores together, with the instructions that products in this precision use.
pub fn arithmetic_limit(is_bf16: bool) -> f64 {
    let rates = (0..TRIES).map(|_| {
        let started = Instant::now();
        let operations: usize = rayon::broadcast(|_| Isa::best().run(Spin { is_bf16 })).into_iter().sum();
        operations as f64 / started.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}
