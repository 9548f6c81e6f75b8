//! Asking stages to return early.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rollbook_store::Store;

/// Stages look at this between commits, so nothing is left half done.
#[derive(Clone, Debug, Default)]
pub struct Stop {
    /// Set it to stop. A warm-up under way is given up, since it is one commit and may be long.
    pub flag: Arc<AtomicBool>,
    /// No work begins after this. A warm-up under way is finished, or it might never be.
    pub deadline: Option<Instant>,
}

impl Stop {
    pub(crate) fn is_flagged(&self) -> bool {
        self.flag.load(Ordering::SeqCst)
    }

    pub(crate) fn is_due(&self) -> bool {
        self.is_flagged() || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Makes a query or a scorer that works on `store` give up once it is time to stop.
    pub(crate) fn applied_to(&self, store: Store) -> Store {
        let stop = self.clone();
        store.stopping_when(move || stop.is_due())
    }

    /// Returns false if it is time to stop before `is_ready`. A signal handler can only set a flag, so this polls.
    pub(crate) fn wait_until(&self, mut is_ready: impl FnMut() -> bool) -> bool {
        while !self.is_due() && !is_ready() {
            std::thread::sleep(Duration::from_millis(20));
        }
        !self.is_due()
    }
}
