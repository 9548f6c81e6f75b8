//! Moves rollouts and policies between a store and other tools.
//!
//! An [`Import`] turns other tools' logs, which `rollbook-ingest` reads, into a run. [`export_rollouts`] writes OpenAI chat
//! JSONL, and [`export_policy`] a PEFT adapter or a merged model.
//!
//! An import is one commit, and an exported policy appears whole, so a failure leaves neither half done. A record that
//! cannot be read is a [`rollbook_core::BadInput`] that names its file and line.

mod export;
mod import;

pub use export::{export_policy, export_rollouts};
pub use import::{Import, ImportCounts};
