//! The user's files as rows: tasks, fixtures, demonstrations and other tools' logs.

mod columns;
mod conversation;
mod delimited;
mod demonstrations;
mod fields;
mod logs;
mod message;
mod parquet;
mod prompts;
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
pub use tasks::{Supplement, read_tasks_with};
