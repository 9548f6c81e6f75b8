//! SQL over a store: the session, rollbook's functions, and the queries that are stages.

mod answer;
mod functions;
mod rates;
mod script;
mod snapshot;
mod stages;

pub use script::{Script, ScriptKind};
pub use snapshot::{Rows, Snapshot};
pub use stages::{Missing, Score};
