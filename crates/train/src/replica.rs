//! One copy of the frozen weights, on the CPU or on a GPU.

use std::sync::Arc;

use anyhow::Result;
use rollbook_model::{Kernels, Model};

use crate::gpu::Gpu;

#[derive(Clone)]
pub(crate) struct Replica<K: Kernels> {
    pub model: Model<K>,
    pub gpu: Option<Arc<Gpu>>,
}

impl<K: Kernels> Replica<K> {
    pub(crate) fn on_cpu(model: Model<K>) -> Self {
        Self { model, gpu: None }
    }

    /// All work on the model goes through this, so that none is trusted after its GPU has failed.
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.gpu {
            Some(gpu) => gpu.run(work),
            None => work(),
        }
    }

    /// Sampling and training fill different pools of a GPU's memory, and burn frees neither by itself. An inference
    /// server may want it too.
    pub(crate) fn release_memory(&self) -> Result<()> {
        self.gpu.iter().try_for_each(|gpu| gpu.release())
    }
}

/// Does each replica's share at once, and returns the results in order.
pub(crate) fn in_parallel<S: Send, T: Send>(shares: Vec<S>, work: impl Fn(S) -> T + Sync) -> Vec<T> {
    if shares.len() == 1 {
        return shares.into_iter().map(work).collect();
    }
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(shares.into_iter().map(|share| scope.spawn(|| work(share))));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
