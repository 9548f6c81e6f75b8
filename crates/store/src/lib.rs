//! Tables of Parquet files on object storage, and the log that commits them.
//!
//! A writer fills a [`Draft`] and commits it to its run's [`Log`]. A reader takes its list of
//! [`File`]s from the log, and never writes. `docs/store.md` describes the protocol.
//!
//! A commit is whole or absent, whenever the writer dies. Of two writers of the same work one wins, and the other is told
//! so by [`Committed`], which is no error. A file that is missing or damaged is an error that names it.

mod attempt;
#[doc(hidden)]
mod aws;
mod commit;
mod compaction;
mod corrections;
#[doc(hidden)]
mod deletion;
mod draft;
mod encoding;
mod episode;
mod file;
mod hints;
mod location;
mod log;
mod parts;
#[doc(hidden)]
mod presence;
mod reading;
mod recent;
pub mod rows;
mod store;
mod summary;
mod table;
mod verify;

pub use commit::Committed;
pub use compaction::Compacted;
pub use draft::Draft;
pub use episode::EpisodeRows;
pub use file::{Bounds, File};
pub use hints::Failure;
pub use location::is_url;
pub use log::{Commit, Log};
pub use store::Store;
pub use table::{Column, Row, Table, to_batch};
#[doc(hidden)]
pub use {
    aws::AwsSigner,
    deletion::Holdings,
    presence::{Heartbeat, Presence},
    store::Survey,
};
