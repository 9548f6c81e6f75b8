//! SQL over a store: the session, rollbook's functions, and the queries that are stages.
//!
//! A [`Script`] is a query with its parameters, shipped or from a file. It runs on a [`Snapshot`], which is the tables as
//! some commits left them, and gives [`Rows`]. Queries only read.
//!
//! A mistake in a script, or a result of the wrong shape for its stage, is a [`rollbook_core::BadInput`] that names the script.

mod advantages;
mod answer;
mod chains;
mod checked;
mod columns;
mod depth;
mod describe;
mod dialect;
mod effort;
pub mod engine;
mod errors;
mod exact_match;
mod execution;
mod feed;
mod files;
mod functions;
mod grades;
mod group_windows;
mod locality;
mod members;
mod numbers;
mod params;
mod pieces;
mod plan_search;
mod rates;
mod result;
mod result_rows;
mod returns;
mod scores;
mod script;
mod session;
mod snapshot;
mod stages;
mod statistics;
mod version;
mod views;
mod vocabularies;

pub use advantages::Advantage;
pub use script::{Script, ScriptKind};
pub use snapshot::{Member, Rows, Snapshot};
#[doc(hidden)]
pub use {advantages::AdvantageColumns, members::Members, pieces::Pieces, rates::wilson};
