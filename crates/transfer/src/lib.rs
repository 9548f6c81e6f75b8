//! Import and export.

mod export;
mod import;

pub use export::{export_policy, export_rollouts};
pub use import::{Import, ImportCounts};
