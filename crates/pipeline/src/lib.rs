//! The pipeline file, the stages, and the loop that runs them.
//!
//! A stage reads the store, does whatever is pending, commits and returns. [`Run::run`] only calls
//! stages, and holds no state that the store does not, so running it again resumes.

mod file;
mod ledger;
mod progress;
mod resources;
mod round;
mod run;
mod scripts;
mod settings;
mod stages;
mod status;
mod validate;

pub use file::{DEFAULT_STORE, Pipeline};
pub use ledger::Success;
pub use progress::Progress;
pub use run::{Run, Stage};
pub use status::{Milestone, Status};
