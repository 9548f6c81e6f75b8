//! The transformer's arithmetic on an NVIDIA GPU: the [`Tuned`] kernels, and a [`Gpu`] whose failures are never lost.
//!
//! Only rollbook's other crates use it, and it may change in any release.
//!
//! [`Gpu::run`] waits for its work. After any failure it gives a [`rollbook_core::DeviceFailed`], and no result.

// Kernels are launched without CubeCL's bounds checks. Each takes its sizes from the shapes of its buffers, and the
// tests run them on an emulated GPU that checks every access.
#![allow(unsafe_code)]
// A kernel's buffers are its arguments, and CubeCL has no iterators.
#![allow(clippy::too_many_arguments, clippy::needless_range_loop, clippy::explicit_counter_loop)]
// `#[cube]` makes public items.
#![allow(unreachable_pub)]

mod attention;
mod buffer;
mod delta;
mod device;
mod failure;
mod gates;
mod heads;
mod logits;
mod norms;
mod product;
mod quantised;
mod reduce;
mod rows;
mod tiles;
mod toolkit;
mod tuned;

pub use burn_cuda::{Cuda, CudaDevice};
pub use device::{Gpu, Memory};
pub use failure::check;
pub use toolkit::{Lack, find};
pub use tuned::Tuned;
