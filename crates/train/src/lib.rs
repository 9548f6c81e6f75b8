//! Losses, the optimizer and checkpoints, behind an interface that hides the burn backend.

mod adamw;
mod device;
mod gradient;
mod learner;
mod loss;
mod schedule;
mod verify;

pub use adamw::AdamWSettings;
pub use device::{Device, Job, Placement};
pub use gradient::{Example, Gradient, Measured, Objective, gradient};
pub use learner::{Checkpoint, Learner, Update};
pub use loss::{Clip, ppo};
pub use schedule::Schedule;
pub use verify::{Gap, verify};
