//! The choice of hardware, and loading a model onto it.

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use rollbook_model::{Cpu, Footprint, Kernels, Model, ModelFiles, Native, Portable, Precision};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::gpu;
use crate::learner::{BurnLearner, Learner};
use crate::replica::Replica;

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
    /// NVIDIA GPUs. It needs a build with `--features cuda`.
    Cuda,
}

/// Whose kernels compute.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KernelSet {
    /// rollbook's own, wherever they can run the model.
    #[default]
    Tuned,
    /// burn's own operations.
    Portable,
}

/// All that is chosen about hardware.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    pub device: Device,
    pub kernels: KernelSet,
    /// The GPUs that train. With none, it is the first.
    pub training: Vec<usize>,
    /// The GPUs that sample. With none, it is those that train.
    pub sampling: Vec<usize>,
    /// How many samplers may be alive while the trainer works.
    pub samplers_beside: usize,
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
    /// The precision of the weights.
    pub precision: Precision,
    /// An estimate for the job's longest training pass, with the weights.
    pub bytes: usize,
}

impl Device {
    /// Loads a model's weights on this device, unless the job cannot fit there.
    pub fn load(self, files: &ModelFiles, job: Job) -> Result<Box<dyn Learner>> {
        Hardware::from(self).load(files, job)
    }

    /// The most bytes that have been in use on one GPU since the last call, if this device is one.
    pub fn gpu_memory(self) -> Option<usize> {
        (self != Self::Cpu).then(gpu::take_peak)?
    }
}

impl From<Device> for Hardware {
    fn from(device: Device) -> Self {
        Self { device, ..Self::default() }
    }
}

impl Hardware {
    /// Loads a model's weights on each device, unless the job cannot fit there.
    pub fn load(&self, files: &ModelFiles, job: Job) -> Result<Box<dyn Learner>> {
        if self.device == Device::Cpu {
            return self.load_on_cpu(files, job, "");
        }
        match gpu::find() {
            Ok(()) => gpu::load(self, files, job),
            Err(lack) if self.device == Device::Cuda => Err(lack).blame("model.device is \"cuda\""),
            Err(lack) if self.training.len() + self.sampling.len() > 0 => Err(lack).blame("the pipeline names GPUs"),
            Err(lack) if gpu::is_toolkit(&lack) => {
                self.load_on_cpu(files, job, &format!(", and not on this machine's GPU ({lack})"))
            }
            Err(_) => self.load_on_cpu(files, job, ""),
        }
    }

    fn load_on_cpu(&self, files: &ModelFiles, job: Job, remark: &str) -> Result<Box<dyn Learner>> {
        let precision = job.precision.map_or_else(|| files.saved_precision().blame(files.folder.display()), Ok)?;
        match self.kernels {
            KernelSet::Tuned => {
                on_cpu::<Native>(files, job, precision, format!("the CPU ({}){remark}", Native::instruction_set()))
            }
            KernelSet::Portable => {
                on_cpu::<Portable<Cpu>>(files, job, precision, format!("the CPU (burn's operations){remark}"))
            }
        }
    }
}

fn on_cpu<K: Kernels>(files: &ModelFiles, job: Job, precision: Precision, name: String) -> Result<Box<dyn Learner>> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let memory = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) as usize;
    let footprint = Footprint::new::<K>(&files.config, precision, job.rank, job.tokens);
    job.check_room(footprint.least(), &name, memory)?;
    let mut model = Model::<K>::read(files, precision).blame(files.folder.display())?;
    model.budget = footprint.budget(memory, MAX_ACTIVATIONS_ON_CPU);
    let placement = Placement { device: name, precision, bytes: footprint.training(model.budget) };
    let replicas = vec![Replica::on_cpu(model)];
    Ok(Box::new(BurnLearner::new(replicas.clone(), replicas, placement)))
}

impl Job {
    pub(crate) fn check_room(&self, needed: usize, device: &str, memory: usize) -> Result<()> {
        if needed > memory {
            refuse!(
                "passes of {} tokens through this model need about {:.1} GB, and {device} has {:.1} GB; \
                 lower rollout.max_tokens_per_episode or optimizer.micro_batch_tokens, or use a smaller model, or with the tuned kernels set model.quantize",
                self.tokens,
                needed as f64 / 1e9,
                memory as f64 / 1e9
            );
        }
        Ok(())
    }
}
