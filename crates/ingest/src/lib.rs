//! The user's files as rows: tasks, fixtures, demonstrations and other tools' logs.

mod conversation;
mod delimited;
mod demonstrations;
mod fields;
mod logs;
mod message;
mod parquet;
mod records;
mod splits;
mod tasks;

pub use demonstrations::{Demonstration, read_demonstrations};
pub use logs::{Entry, Format, Imported, Layout, LogFile, Unreadable};
pub use records::read_records;
pub use tasks::{Expected, PreparedTask, TaskSettings, read_tasks};
