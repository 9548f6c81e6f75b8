//! SQL over a store: the session, rollbook's functions, and the queries that are stages.

mod answer;
mod columns;
mod describe;
pub mod engine;
mod errors;
mod execution;
mod feed;
mod files;
mod functions;
mod numbers;
mod params;
mod rates;
mod result_rows;
mod returns;
mod script;
mod session;
mod snapshot;
mod stages;
mod statistics;
mod views;
mod vocabularies;

pub use script::{Script, ScriptKind};
pub use snapshot::{Member, Rows, Snapshot};
pub use stages::Advantage;
