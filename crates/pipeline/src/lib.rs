//! The pipeline file, the stages, and the loops that call them.
//!
//! A [`Pipeline`] is a checked pipeline file, and a [`Run`] binds one to a store. A stage is a function that reads
//! the run's journal, does whatever is pending, commits and returns. [`Run::run`] and [`schedule`] only call stages,
//! and hold no state that the store does not, so starting again resumes.
//!
//! A stage that fails has committed whole pieces of work or nothing. Its error is a [`rollbook_core::BadInput`] if
//! trying again cannot help, and a [`rollbook_core::Gated`] if a finding pauses training.
//!
//! This crate also exports the commands that need only a store, which live in the crates below it.

mod advice;
mod bench;
mod check;
mod context;
mod curriculum;
mod file;
mod imitation;
mod learner;
mod line_ends;
mod metrics;
mod new_policy;
mod pins;
mod run;
mod schedule;
mod scripts;
mod serve;
mod server_probe;
mod stages;
mod stop;
mod trackers;
mod worker;

pub use bench::Bench;
pub use file::{DEFAULT_STORE, Pipeline};
#[doc(hidden)]
pub use rollbook_audit::{DiagnoseSettings, Diagnosis, write_events};
pub use rollbook_audit::{Finding, Paired, Tracking, promote, report};
pub use rollbook_bench::{Subject, Timing, Work, generate};
pub use rollbook_core::Progress;
pub use rollbook_ingest::{Format, Layout};
#[doc(hidden)]
pub use rollbook_journal::deletable;
#[doc(hidden)]
pub use rollbook_journal::{Change, Process, Standing};
pub use rollbook_journal::{Milestone, Selection, Stage, StageStatus, Status, Success};
#[doc(hidden)]
pub use rollbook_model::Native;
pub use rollbook_reward::{
    Agreement, Comparison, Fork, HeldOut, Move, Report, Rescore, Summary, default_params, parse_params,
};
pub use rollbook_train::Gap;
pub use rollbook_transfer::{Import, ImportCounts, export_policy, export_rollouts};
pub use run::Run;
pub use schedule::schedule;
pub use serve::Serve;
pub use stop::Stop;
