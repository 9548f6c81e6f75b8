//! A limit on how many threads do something at once.

use std::sync::{Condvar, Mutex, PoisonError};

/// Lets a fixed number of threads through at a time.
pub struct Semaphore {
    free: Mutex<usize>,
    freed: Condvar,
}

struct Pass<'a>(&'a Semaphore);

impl Semaphore {
    /// Makes room for `width` threads.
    pub fn new(width: usize) -> Self {
        Self { free: Mutex::new(width), freed: Condvar::new() }
    }

    /// Makes room for as many threads as there are cores, so that time limits measure work and not the queue.
    pub fn per_core() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// Waits for room, and then does `work`.
    pub fn pass<T>(&self, work: impl FnOnce() -> T) -> T {
        let free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        *self.freed.wait_while(free, |free| *free == 0).unwrap_or_else(PoisonError::into_inner) -= 1;
        let _pass = Pass(self);
        work()
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        *self.0.free.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        self.0.freed.notify_one();
    }
}
