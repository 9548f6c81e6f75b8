//! Other programs that rollbook talks to: HTTP endpoints and child processes, each within limits.

mod endpoint;
mod gate;
mod process;

pub use endpoint::{Endpoint, Limits, is_loopback, key_from};
pub use gate::Gate;
pub use process::{Process, files_named, without_secrets};
