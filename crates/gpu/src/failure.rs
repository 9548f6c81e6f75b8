//! Remembers the first failure of any GPU, for the rest of the process.
//!
//! CubeCL reports a failed allocation only by a panic on its own thread, which it then swallows. Later kernels that
//! need the buffer are dropped in the same way, and those after them compute on garbage.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;

use anyhow::Result;
use rollbook_core::DeviceFailed;

/// CubeCL's messages can hold a kernel's whole source.
const MAX_CAUSE_CHARS: usize = 600;

static FIRST: OnceLock<String> = OnceLock::new();

thread_local! {
    static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
}

/// An error if a GPU has failed. What its memory holds is then unknown, so nothing more is computed.
pub fn check() -> Result<()> {
    FIRST.get().map_or(Ok(()), |cause| Err(DeviceFailed(cause.clone()).into()))
}

fn record(cause: &str) {
    FIRST.get_or_init(|| match cause.contains("can't allocate buffer") || cause.contains("OUT_OF_MEMORY") {
        true => "it ran out of memory; stop other programs that use it, or lower rollout.max_tokens_per_episode or \
                 optimizer.micro_batch_tokens"
            .to_owned(),
        false => Vec::from_iter(cause.split_whitespace()).join(" ").chars().take(MAX_CAUSE_CHARS).collect(),
    });
}

/// Call it once, before CubeCL starts.
pub(crate) fn catch_panics() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let is_cubecls = std::thread::current().name().is_some_and(|name| name.starts_with("DSD-"));
        match is_cubecls || IS_WATCHED.get() {
            true => record(panic.payload_as_str().unwrap_or("a panic")),
            false => usual(panic),
        }
    }));
}

/// Gives the result of `work`, unless a GPU has failed by the time that it ends.
pub(crate) fn watch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    check()?;
    let was_watched = IS_WATCHED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_WATCHED.set(was_watched);
    let outcome = outcome.unwrap_or_else(|_| Err(DeviceFailed("a panic".to_owned()).into()));
    if let Some(DeviceFailed(cause)) = outcome.as_ref().err().and_then(|error| error.downcast_ref()) {
        record(cause);
    }
    check().and(outcome)
}
