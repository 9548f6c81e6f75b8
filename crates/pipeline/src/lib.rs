//! The pipeline file, the stages and the loop that runs them, and the commands that work on a store alone.
//!
//! A stage reads the store, does whatever is pending, commits and returns. [`Run::run`] only calls
//! stages, and holds no state that the store does not, so running it again resumes.

mod bench;
mod cadence;
mod check;
mod compare;
mod diagnosis;
mod event;
mod export;
mod file;
mod fullness;
mod import;
mod ledger;
mod mlflow;
mod params;
mod policy;
mod progress;
mod promote;
mod report;
mod rescore;
mod resources;
mod reward;
mod round;
mod run;
mod schedule;
mod scripts;
mod selection;
mod serve;
mod settings;
mod stage;
mod stages;
mod status;
mod stop;
mod validate;

pub use bench::{Bench, Subject, Timing, Work, generate};
pub use compare::Paired;
pub use diagnosis::Finding;
pub use event::Success;
pub use export::{export_policy, export_rollouts};
pub use file::{DEFAULT_STORE, Pipeline, parse_params};
pub use import::{Import, ImportCounts};
pub use mlflow::Tracking;
pub use params::default_params;
pub use progress::Progress;
pub use promote::promote;
pub use report::report;
pub use rescore::{Agreement, Comparison, Fork, HeldOut, Move, Report, Rescore, Summary};
pub use rollbook_ingest::{Format, Layout};
pub use rollbook_train::Gap;
pub use run::Run;
pub use schedule::schedule;
pub use selection::Selection;
pub use serve::Serve;
pub use stage::Stage;
pub use status::{Milestone, StageStatus, Status};
pub use stop::Stop;
