//! SQL over a store: the session, rollbook's functions, and the queries that are stages.

mod answer;
mod columns;
mod describe;
mod errors;
mod files;
mod functions;
mod params;
mod rates;
mod script;
mod session;
mod snapshot;
mod stages;

pub use script::{Script, ScriptKind};
pub use snapshot::{Rows, Snapshot};
