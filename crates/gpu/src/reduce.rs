//! Sums and maxima over the threads of a warp or a block, in a fixed order. Every thread gets the result.

use cubecl::prelude::*;

pub(crate) const WARP: usize = 32;
/// Below any logit or score, and still a number.
pub(crate) const LOWEST: f32 = -1e30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Max,
}

#[cube]
pub fn thread() -> usize {
    UNIT_POS_X as usize
}

#[cube]
pub fn lane() -> usize {
    thread() % WARP
}

#[cube]
pub fn warp() -> usize {
    thread() / WARP
}

/// Reduces over each run of `width` lanes.
#[cube]
pub fn across_lanes(value: f32, #[comptime] width: usize, #[comptime] reduction: Reduction) -> f32 {
    let mut result = value;
    #[unroll]
    for level in 0..comptime![width.ilog2()] {
        let other = plane_shuffle_xor(result, 1u32 << level);
        if comptime![reduction == Reduction::Sum] {
            result += other;
        } else {
            result = max(result, other);
        }
    }
    result
}

#[cube]
pub fn across_block(value: f32, #[comptime] warps: usize, #[comptime] reduction: Reduction) -> f32 {
    let mut of_warps = SharedMemory::<f32>::new(warps);
    let own = across_lanes(value, WARP, reduction);
    if lane() == 0 {
        of_warps[warp()] = own;
    }
    sync_cube();
    let result = across_lanes(of_warps[lane() % warps], warps, reduction);
    // The next reduction may use the same memory.
    sync_cube();
    result
}

/// The hardware's own, which is right to about six digits.
#[cube(fast_math = FastMath::ReducedPrecision | FastMath::NotNaN | FastMath::NotInf)]
pub fn quick_exp(value: f32) -> f32 {
    f32::exp(value)
}
