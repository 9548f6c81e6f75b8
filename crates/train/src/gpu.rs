//! Loads a model onto GPUs: it plans each one's memory, checks its arithmetic, and then reads the weights.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, bail};
use rollbook_core::{BlameInput, DeviceFailed, refuse};
pub(crate) use rollbook_gpu::Gpu;
pub use rollbook_gpu::check as check_devices;
use rollbook_gpu::{Cuda, Lack, Memory, Tuned};
use rollbook_model::{Budget, Footprint, Kernels, Model, ModelFiles, Portable, Precision, Shape};

use crate::device::{Device, Hardware, Job, KernelSet, Placement};
use crate::learner::{BurnLearner, Learner};
use crate::replica::Replica;
use crate::verify::{Comparison, Gap};

/// The first with bf16.
const AMPERE: i32 = 80;
/// Enough tokens for products in large tiles.
const FIRST_CHECK: Comparison = Comparison { tokens: 220, sampled: 4 };

pub(crate) fn find() -> Result<()> {
    Ok(rollbook_gpu::find().map(drop)?)
}

pub(crate) fn is_toolkit(lack: &anyhow::Error) -> bool {
    matches!(lack.downcast_ref(), Some(Lack::Toolkit(_)))
}

pub(crate) fn take_peak() -> Option<usize> {
    Gpu::take_peak()
}

pub(crate) fn load(hardware: &Hardware, files: &ModelFiles, job: Job) -> Result<Box<dyn Learner>> {
    let precision = job.precision.unwrap_or(Precision::Bf16);
    let is_tunable = precision == Precision::Bf16 && Tuned::can_attend(files.config.attention_heads());
    match hardware.kernels == KernelSet::Tuned && is_tunable {
        true => load_with::<Tuned>(hardware, files, job, precision, "tuned kernels"),
        false => load_with::<Portable<Cuda>>(hardware, files, job, precision, "burn's operations"),
    }
}

/// How one GPU's memory is spent.
struct Plan {
    number: usize,
    gpu: Arc<Gpu>,
    budget: Budget,
    max_cached_nodes: usize,
}

fn load_with<K: Kernels<Backend = Cuda>>(
    hardware: &Hardware,
    files: &ModelFiles,
    job: Job,
    precision: Precision,
    kernels: &str,
) -> Result<Box<dyn Learner>> {
    let training = if hardware.training.is_empty() { &[0][..] } else { &hardware.training };
    let sampling = if hardware.sampling.is_empty() { training } else { &hardware.sampling };
    let footprint = Footprint::new::<K>(&files.config, precision, job.rank, job.tokens).without_host_part();
    let mut plans = Vec::new();
    for &number in BTreeSet::from_iter(training.iter().chain(sampling)) {
        let gpu = Gpu::open(number)?;
        if precision == Precision::Bf16 && gpu.capability < AMPERE {
            refuse!("GPU {number} ({}) has no bf16; set model.precision = \"f32\"", gpu.name);
        }
        // An earlier model of this process may have left pages behind.
        gpu.release()?;
        let footprint =
            footprint.beside_samplers(if sampling.contains(&number) { hardware.samplers_beside } else { 0 });
        let memory = gpu.memory()?;
        let budget = budget(footprint, memory, job, number)?;
        plans.push(Plan {
            number,
            gpu,
            budget,
            max_cached_nodes: footprint.tokens_in_table(largest_usual_buffer(memory)),
        });
    }

    let mut replicas = BTreeMap::new();
    for Plan { number, gpu, budget, max_cached_nodes } in &plans {
        check_arithmetic::<K>(gpu, files, precision).map_err(|error| error.context(format!("GPU {number}")))?;
        let mut replica = read::<K>(gpu, files, precision)?;
        replica.model.budget = *budget;
        replica.model.max_cached_nodes = *max_cached_nodes;
        replicas.insert(*number, replica);
    }
    let names = Vec::from_iter(plans.iter().map(|Plan { number, gpu, .. }| format!("GPU {number} ({})", gpu.name)));
    let placement = Placement {
        device: format!("{} with {kernels}", names.join(" and ")),
        precision,
        bytes: footprint.training(replicas[&training[0]].model.budget),
    };
    let [trainers, samplers] =
        [training, sampling].map(|numbers| numbers.iter().map(|number| replicas[number].clone()).collect());
    Ok(Box::new(BurnLearner::new(trainers, samplers, placement)))
}

fn read<K: Kernels<Backend = Cuda>>(gpu: &Arc<Gpu>, files: &ModelFiles, precision: Precision) -> Result<Replica<K>> {
    let model = gpu.keep(|| Model::read_onto(files, precision, gpu.device.clone()).blame(files.folder.display()))?;
    Ok(Replica { model, gpu: Some(gpu.clone()) })
}

/// CubeCL carves buffers out of pages, whose sizes are fixed shares of the card: a sixteenth, a quarter of that, and so on.
/// A buffer of over half the first takes a page that is a quarter of the card.
fn largest_usual_buffer(memory: Memory) -> usize {
    memory.total / 32
}

fn budget(footprint: Footprint, memory: Memory, job: Job, number: usize) -> Result<Budget> {
    let Memory { free, total } = memory;
    let largest_usual = largest_usual_buffer(memory);
    let largest_possible = (total / 4).min(size_of::<f32>() * u32::MAX as usize);
    job.check_room(footprint.largest_buffer(), &format!("one buffer on GPU {number}"), largest_possible)?;
    let part_empty_pages = total / 12 + if footprint.largest_buffer() > largest_usual { total / 4 } else { 0 };
    job.check_room(footprint.least() + part_empty_pages, &format!("the free part of GPU {number}"), free)?;
    Ok(footprint.budget(free - part_empty_pages, usize::MAX))
}

/// Samples from and differentiates a small model with this one's heads and kinds of layers, on the GPU and on the CPU.
fn check_arithmetic<K: Kernels<Backend = Cuda>>(
    gpu: &Arc<Gpu>,
    files: &ModelFiles,
    precision: Precision,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    Shape::sample_of(&files.config).write(folder.path())?;
    let mut sample = ModelFiles::in_folder(folder.path())?;
    sample.config.quantize(files.config.quantized());
    let files = &sample;
    let job = Job { precision: Some(Precision::F32), rank: 8, tokens: FIRST_CHECK.tokens };
    let replicas = vec![read::<K>(gpu, files, precision)?];
    let learner =
        BurnLearner::new(replicas.clone(), replicas, Placement { device: String::new(), precision, bytes: 0 });
    let gaps = FIRST_CHECK.run(Box::new(learner), || Device::Cpu.load(files, job), files, job.rank);
    check_devices()?;
    let wrong = match gaps {
        Err(error) => format!("{error:#}"),
        Ok(gaps) => match gaps.iter().find(|gap| gap.value.is_nan() || gap.value > gap.tolerance) {
            Some(Gap { name, value, tolerance }) => format!("{name}: {value:.3}, where rounding explains {tolerance}"),
            None => return gpu.release(),
        },
    };
    bail!(DeviceFailed(format!(
        "it computes a small model wrongly ({wrong}); try another GPU or driver, or the other model.kernels"
    )))
}
