//! Other programs that rollbook talks to: HTTP endpoints and child processes, each within limits.
//!
//! An [`Endpoint`] posts JSON with retries. A [`Process`] is a child that is spoken to in lines, and a [`PythonWorker`] is one
//! that runs a user's function. A [`Semaphore`] limits how many work at once.
//!
//! An error that would befall every request, such as a refused key, is a [`rollbook_core::BadInput`]. Others may pass.

mod endpoint;
mod guard;
mod imports;
mod local_server;
mod process;
mod python;
mod semaphore;

#[doc(hidden)]
pub use endpoint::Signer;
pub use endpoint::{Endpoint, Limits, is_loopback, key_from};
#[doc(hidden)]
pub use imports::Sources;
pub use imports::imported_by;
#[doc(hidden)]
pub use local_server::LocalServer;
pub use process::{Process, files_named, without_secrets};
pub use python::{PythonWorker, Unanswered, split_reference};
pub use semaphore::Semaphore;
/// The name that [`Semaphore`] was released under.
pub use semaphore::Semaphore as Gate;
