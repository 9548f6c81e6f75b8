//! Stands in for `gpu.rs` in a build without CUDA.

use anyhow::Result;
use rollbook_model::ModelFiles;

use crate::device::{Hardware, Job};
use crate::learner::Learner;

/// There is none.
pub(crate) enum Gpu {}

impl Gpu {
    pub(crate) fn run<T>(&self, _: impl FnOnce() -> Result<T>) -> Result<T> {
        match *self {}
    }

    pub(crate) fn release(&self) -> Result<()> {
        match *self {}
    }
}

fn lack() -> anyhow::Error {
    anyhow::anyhow!("this build has no CUDA; build with `--features cuda`")
}

pub(crate) fn find() -> Result<()> {
    Err(lack())
}

pub(crate) fn is_toolkit(_: &anyhow::Error) -> bool {
    false
}

pub(crate) fn load(_: &Hardware, _: &ModelFiles, _: Job) -> Result<Box<dyn Learner>> {
    Err(lack())
}

pub(crate) fn take_peak() -> Option<usize> {
    None
}

/// An error if a GPU has failed in this process.
pub fn check_devices() -> Result<()> {
    Ok(())
}
