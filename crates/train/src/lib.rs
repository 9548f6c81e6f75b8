//! Losses, the optimizer and checkpoints, behind an interface that hides the burn backend.
//!
//! [`Device::load`] gives a [`Learner`]: a base model with an adapter and its optimizer. It makes one [`Update`] on some
//! [`Example`]s under an [`Objective`], and is saved as a [`Checkpoint`].
//!
//! A job that cannot fit is refused with a [`rollbook_core::BadInput`] before the weights are read. A GPU that fails gives a
//! [`rollbook_core::DeviceFailed`].

mod adamw;
mod device;
mod example;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;
mod gradient;
mod learner;
mod loss;
mod objective;
mod replica;
mod routes;
mod samplers;
mod schedule;
mod verify;

pub use adamw::AdamWSettings;
pub use device::{Device, Hardware, Job, KernelSet, Placement};
pub use example::{Example, Measured};
#[doc(hidden)]
pub use gpu::check_devices;
pub use gradient::{Gradient, gradient};
pub use learner::{Checkpoint, Learner, Under, Update};
pub use loss::{Aggregation, Clip, KlEstimator, Loss, Surrogate};
pub use objective::Objective;
pub use schedule::Schedule;
pub use verify::{Gap, verify};
#[doc(hidden)]
pub use {rollbook_model::internal::RouteCounts, routes::SampledRoutes};
