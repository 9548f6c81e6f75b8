//! One GPU, which does one piece of work at a time.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use burn_cuda::CudaDevice;
use cubecl::stream_id::StreamId;
use cudarc::driver::CudaContext;
use rollbook_core::{DeviceFailed, refuse};

use crate::buffer::client;
use crate::{failure, toolkit};

static OPENED: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());

/// A GPU that this process uses.
pub struct Gpu {
    /// The name that burn has for it.
    pub device: CudaDevice,
    /// Its model.
    pub name: String,
    /// Such as 90 for an H100.
    pub capability: i32,
    context: Arc<CudaContext>,
    /// While one thread holds it, no other allocates, or takes the errors that the stream has collected.
    turn: Mutex<()>,
    peak: AtomicUsize,
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// What no program holds.
    pub free: usize,
    /// The size of the card.
    pub total: usize,
}

fn failed(cause: impl std::fmt::Display) -> anyhow::Error {
    DeviceFailed(cause.to_string()).into()
}

impl Gpu {
    /// GPUs are numbered from 0, among those that `CUDA_VISIBLE_DEVICES` shows.
    pub fn open(number: usize) -> Result<Arc<Self>> {
        let capabilities = toolkit::find()?;
        let Some(&capability) = capabilities.get(number) else {
            refuse!("there is no GPU {number}; this machine's are numbered from 0 to {}", capabilities.len() - 1);
        };
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = opened.get(&number) {
            return Ok(gpu.clone());
        }
        let context = CudaContext::new(number).map_err(failed)?;
        let gpu = Self {
            device: CudaDevice::new(number),
            name: context.name().map_err(failed)?,
            capability,
            context,
            turn: Mutex::new(()),
            peak: AtomicUsize::new(0),
        };
        Ok(opened.entry(number).or_insert(Arc::new(gpu)).clone())
    }

    /// Does `work`, waits for the GPU, and gives the result only if nothing failed. All work must go through this.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        // Buffers of different streams would be synchronised at each use.
        StreamId { value: 0 }.executes(|| {
            failure::watch(|| {
                let outcome = work();
                cubecl::future::block_on(client(&self.device).sync()).map_err(failed)?;
                // Pools only grow between calls of `release`.
                let Memory { free, total } = self.memory()?;
                self.peak.fetch_max(total - free, Ordering::Relaxed);
                outcome
            })
        })
    }

    /// As [`Self::run`], for what stays. Each buffer gets an allocation of its own size, outside the pools.
    pub fn keep<T: Send>(&self, load: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.run(|| client(&self.device).memory_persistent_allocation((), |()| load()).map_err(failed)?)
    }

    /// Gives the driver back the pools' empty pages.
    pub fn release(&self) -> Result<()> {
        self.run(|| {
            client(&self.device).memory_cleanup();
            Ok(())
        })
    }

    /// Asks the driver how much is free now.
    pub fn memory(&self) -> Result<Memory> {
        self.context.bind_to_thread().map_err(failed)?;
        let (free, total) = self.context.mem_get_info().map_err(failed)?;
        Ok(Memory { free, total })
    }

    /// The most bytes that have been in use on any GPU that was opened, since the last call.
    pub fn take_peak() -> Option<usize> {
        let opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        opened.values().map(|gpu| gpu.peak.swap(0, Ordering::Relaxed)).max()
    }
}
