//! The user's files as rows: tasks, fixtures and demonstrations.

mod delimited;
mod demonstrations;
mod parquet;
mod records;
mod splits;
mod tasks;

pub use demonstrations::{Demonstration, read_demonstrations};
pub use records::read_records;
pub use tasks::{Expected, PreparedTask, TaskSettings, read_tasks};
