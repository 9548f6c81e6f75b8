//! The choice of hardware, and fitting a job into its memory.

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use rollbook_model::{Cpu, Footprint, Kernels, Model, ModelFiles, Native, Portable, Precision};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::learner::{BurnLearner, Learner};

/// A CPU's memory is shared with other programs, so beyond this, layers are computed again however much is free.
const MAX_ACTIVATIONS_ON_CPU: usize = 3 << 30;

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

/// What a model is loaded for.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// By default bf16 on a GPU, and on a CPU that of the saved weights.
    pub precision: Option<Precision>,
    /// The adapter's rank.
    pub rank: usize,
    /// The most tokens in one training pass.
    pub tokens: usize,
}

/// Where and how a model was loaded.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The hardware, for a person.
    pub device: String,
    /// Of the weights.
    pub precision: Precision,
    /// An estimate for the job's longest training pass, with the weights.
    pub bytes: usize,
}

struct Hardware {
    name: String,
    memory: usize,
    max_activations: usize,
}

impl Device {
    /// Loads a model's weights on this device, unless the job cannot fit there.
    pub fn load(self, files: &ModelFiles, job: Job) -> Result<Box<dyn Learner>> {
        match (self != Self::Cpu).then(cuda::find) {
            Some(Ok(gpu)) => cuda::load(files, job, gpu),
            Some(Err(error)) if self == Self::Cuda => Err(error).blame("model.device is \"cuda\""),
            _ => {
                let saved = || files.saved_precision().blame(files.folder.display());
                load::<Native>(files, job, job.precision.map_or_else(saved, Ok)?, cpu(Native::instruction_set()))
            }
        }
    }

    /// The bytes in use on this device, if it is a GPU. burn keeps what it has freed, so after an update this is its peak.
    pub fn gpu_memory(self) -> Option<usize> {
        (self != Self::Cpu).then(cuda::used_memory)?
    }
}

/// burn's own operations, on the CPU and in f32, which every other way of running is checked against.
pub(crate) fn load_reference(files: &ModelFiles, job: Job) -> Result<Box<dyn Learner>> {
    load::<Portable<Cpu>>(files, job, Precision::F32, cpu("burn's operations"))
}

fn cpu(kernels: &str) -> Hardware {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let memory = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    Hardware { name: format!("the CPU ({kernels})"), memory: memory as usize, max_activations: MAX_ACTIVATIONS_ON_CPU }
}

fn load<K: Kernels>(
    files: &ModelFiles,
    job: Job,
    precision: Precision,
    hardware: Hardware,
) -> Result<Box<dyn Learner>> {
    let (footprint, Hardware { name, memory, max_activations }) =
        (Footprint::new::<K>(&files.config, precision, job.rank, job.tokens), hardware);
    if footprint.least() > memory {
        refuse!(
            "passes of {} tokens through this model need about {:.1} GB, and {name} has {:.1} GB; \
             lower rollout.max_tokens_per_episode or optimizer.micro_batch_tokens, or use a smaller model",
            job.tokens,
            footprint.least() as f64 / 1e9,
            memory as f64 / 1e9
        );
    }
    let mut model = Model::<K>::read(files, precision).blame(files.folder.display())?;
    model.budget = footprint.budget(memory, max_activations);
    let placement = Placement { device: name, precision, bytes: footprint.training(model.budget) };
    Ok(Box::new(BurnLearner::new(model, placement)))
}

#[cfg(not(feature = "cuda"))]
mod cuda {
    use super::*;

    pub(super) fn find() -> Result<std::convert::Infallible> {
        anyhow::bail!("this build has no CUDA; build with `--features cuda`")
    }

    pub(super) fn load(_: &ModelFiles, _: Job, gpu: std::convert::Infallible) -> Result<Box<dyn Learner>> {
        match gpu {}
    }

    pub(super) fn used_memory() -> Option<usize> {
        None
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use anyhow::{anyhow, ensure};
    use cudarc::driver::CudaContext;

    use super::*;

    /// The first GPU's name, and its free and total bytes. Without their libraries, cudarc and burn would panic.
    #[allow(unsafe_code)]
    fn ask() -> Result<(String, (usize, usize))> {
        // SAFETY: these load NVIDIA's own libraries, as burn is about to.
        let (has_driver, has_compiler) =
            unsafe { (cudarc::driver::sys::is_culib_present(), cudarc::nvrtc::sys::is_culib_present()) };
        ensure!(has_driver, "this machine has no NVIDIA driver");
        ensure!(
            has_compiler,
            "NVRTC was not found; install the CUDA toolkit, and put its libraries on LD_LIBRARY_PATH"
        );
        let answer = CudaContext::new(0).and_then(|gpu| Ok((gpu.name()?, gpu.mem_get_info()?)));
        answer.map_err(|error| anyhow!("the NVIDIA driver found no usable GPU: {error:?}"))
    }

    pub(super) fn find() -> Result<Hardware> {
        let (name, (_, memory)) = ask()?;
        Ok(Hardware { name, memory, max_activations: usize::MAX })
    }

    pub(super) fn load(files: &ModelFiles, job: Job, gpu: Hardware) -> Result<Box<dyn Learner>> {
        super::load::<Portable<burn::backend::Cuda>>(files, job, job.precision.unwrap_or(Precision::Bf16), gpu)
    }

    pub(super) fn used_memory() -> Option<usize> {
        ask().ok().map(|(_, (free, total))| total - free)
    }
}
