//! The pipeline file, the stages and the loop that runs them, and the commands that work on a store alone.
//!
//! A stage reads the store, does whatever is pending, commits and returns. [`Run::run`] only calls
//! stages, and holds no state that the store does not, so running it again resumes.

mod bench;
mod check;
mod file;
mod resources;
mod run;
mod schedule;
mod scripts;
mod serve;
mod stages;
mod stop;

pub use bench::Bench;
pub use file::{DEFAULT_STORE, Pipeline};
pub use rollbook_audit::{Finding, Paired, Tracking, promote, report};
pub use rollbook_bench::{Subject, Timing, Work, generate};
pub use rollbook_core::Progress;
pub use rollbook_ingest::{Format, Layout};
pub use rollbook_journal::{Milestone, Selection, Stage, StageStatus, Status, Success};
pub use rollbook_reward::{
    Agreement, Comparison, Fork, HeldOut, Move, Report, Rescore, Summary, default_params, parse_params,
};
pub use rollbook_train::Gap;
pub use rollbook_transfer::{Import, ImportCounts, export_policy, export_rollouts};
pub use run::Run;
pub use schedule::schedule;
pub use serve::Serve;
pub use stop::Stop;
