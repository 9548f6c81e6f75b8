//! What another engine, such as a cluster, needs to run this crate's queries.

use std::sync::OnceLock;

use anyhow::Result;
use datafusion::execution::SessionState;

pub use crate::files::Files;
pub use crate::session::{runtime, session};

type Engine = Box<dyn Fn(SessionState) -> Result<SessionState> + Send + Sync>;

pub(crate) static ENGINE: OnceLock<Engine> = OnceLock::new();

/// From now on, every query of this process that reads a file runs in the session that `adapt` makes of its own.
pub fn use_engine(adapt: Engine) {
    ENGINE.get_or_init(|| adapt);
}
