//! The user's files as rows: tasks, fixtures, demonstrations and other tools' logs.
//!
//! [`read_records`] reads a table from JSON, CSV or Parquet. [`read_tasks`] makes each record a [`PreparedTask`] with its split,
//! and a [`LogFile`] gives an [`Imported`] episode for each record of a log.
//!
//! A file that cannot be read is a [`rollbook_core::BadInput`] that names it, the place and the cause. In a log, one
//! [`Unreadable`] record need not end the others.

mod columns;
mod conversation;
mod delimited;
mod demonstrations;
mod fields;
mod items;
mod json;
mod json_cells;
mod logs;
mod message;
mod parquet;
mod prompts;
mod python_literal;
mod records;
mod sop_bench;
mod splits;
mod tasks;

pub use demonstrations::{Demonstration, read_demonstrations};
pub use logs::{Entry, Format, Imported, Layout, LogFile, Unreadable};
pub use records::read_records;
pub use sop_bench::SopBench;
pub use tasks::{Expected, PreparedTask, TaskSettings, read_tasks};
#[doc(hidden)]
pub use {
    logs::{Contents, Logged, Position},
    tasks::{Supplement, read_tasks_with},
};
