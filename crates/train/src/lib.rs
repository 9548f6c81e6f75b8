//! Losses, the optimizer and checkpoints, behind an interface that hides the burn backend.

mod adamw;
mod device;
mod example;
mod gradient;
mod learner;
mod loss;
mod objective;
mod schedule;
mod verify;

pub use adamw::AdamWSettings;
pub use device::{Device, Job, Placement};
pub use example::{Example, Measured};
pub use gradient::{Gradient, gradient};
pub use learner::{Checkpoint, Learner, Under, Update};
pub use loss::{Clip, KlEstimator, Surrogate};
pub use objective::{Aggregation, Loss, Objective};
pub use schedule::Schedule;
pub use verify::{Gap, verify};
