//! A stand-in for NVIDIA's driver, for tests. It is never shipped.
//!
//! Built as `libcuda.so` and put first on the library path, it takes the PTX that the real NVRTC made, and interprets it a
//! warp at a time. So an unchanged `--features cuda` binary executes its kernels on a machine with no GPU.
//!
//! It faults on an access that is misaligned or outside the device's allocations, and on a warp that can never reconverge. New
//! memory holds NaN. A warp runs until it meets a barrier, so a missing barrier usually gives a wrong result. Everything is
//! synchronous, so it shows nothing of speed or of the order of streams. [`settings`] lists its switches.

// A driver's interface is raw pointers.
#![allow(unsafe_code)]

mod arithmetic;
mod block;
mod driver;
mod instruction;
mod matrix;
mod memory;
mod module;
mod settings;

/// What a kernel did wrong, or what cannot be interpreted.
type Result<T> = std::result::Result<T, String>;

const WARP: usize = 32;

/// One register of a warp. The bits above a value's type are arbitrary.
type Lanes = [u64; WARP];

/// The lanes that are in `mask`.
fn lanes(mask: u32) -> impl Iterator<Item = usize> {
    (0..WARP).filter(move |lane| mask >> lane & 1 == 1)
}
