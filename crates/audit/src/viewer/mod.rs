//! What the viewer shows, whether it is served by `ui` or written into a report.
//!
//! A [`RunView`] is one run as of some commit, with a slim row for each rollout in memory. A [`Listing`] filters, sorts
//! and searches those rows, and [`episodes`] reads rollouts whole.

mod episodes;
mod listing;
mod run;
mod series;

use anyhow::Result;
use rollbook_query::{Rows, Script, Snapshot};
use serde_json::Value;

pub use episodes::episodes;
pub use listing::Listing;
pub use run::RunView;

/// `params` is an object, whose values are bound and never become SQL.
pub(crate) fn ask(snapshot: &Snapshot, sql: &str, params: Value) -> Result<Rows> {
    snapshot.query(&Script { params: serde_json::from_value(params)?, ..Script::new("the viewer", sql) })
}
