//! Other programs that rollbook talks to: HTTP endpoints and child processes, each within limits.

mod endpoint;
mod gate;
mod imports;
mod process;
mod python;

pub use endpoint::{Endpoint, Limits, is_loopback, key_from};
pub use gate::Gate;
pub use imports::imported_by;
pub use process::{Process, files_named, without_secrets};
pub use python::{PythonWorker, Unanswered, split_reference};
