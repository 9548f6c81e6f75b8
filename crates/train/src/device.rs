//! The choice of hardware.

use anyhow::Result;
use rollbook_core::BlameInput;
use rollbook_model::{Cpu, Kernels, Model, ModelFiles};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::learner::{BurnLearner, Learner};

/// Where the model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    /// CUDA if this build has it and the machine has a GPU, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The first NVIDIA GPU. It needs a build with `--features cuda`.
    Cuda,
}

impl Device {
    /// Loads a model's weights on this device.
    pub fn load(self, files: &ModelFiles) -> Result<Box<dyn Learner>> {
        match (self, cuda()) {
            (Self::Cpu, _) | (Self::Auto, Err(_)) => load::<Cpu>(files),
            (_, load_on_gpu) => load_on_gpu.blame("model.device is \"cuda\"")?(files),
        }
    }
}

type Loader = fn(&ModelFiles) -> Result<Box<dyn Learner>>;

fn load<B: Kernels>(files: &ModelFiles) -> Result<Box<dyn Learner>> {
    let model = Model::<B>::read(files.config.clone(), &files.shards, Default::default());
    Ok(Box::new(BurnLearner::new(model.blame(files.folder.display())?)))
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Result<Loader> {
    anyhow::bail!("this build has no CUDA; build with `--features cuda`")
}

/// Looks for the driver's device file first, because burn panics on another thread without a driver.
#[cfg(feature = "cuda")]
fn cuda() -> Result<Loader> {
    let has_driver = ["/dev/nvidiactl", "/dev/dxg"].iter().any(|file| std::path::Path::new(file).exists());
    anyhow::ensure!(has_driver, "this machine has no NVIDIA driver");
    Ok(load::<burn::backend::Cuda>)
}
