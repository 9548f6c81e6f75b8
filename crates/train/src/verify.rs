//! Checks a device's log-probabilities and gradients against a reference.

use std::time::{Duration, Instant};

use anyhow::Result;
use burn::prelude::{Tensor, TensorData};
use rollbook_core::{Request, Rng, RoutedCompletion, Sampling, Sequence, Turn};
use rollbook_model::{Adapter, AdapterFiles, Cpu, Lora, ModelFiles, Precision};

use crate::device::{Device, Hardware, Job, KernelSet, Placement};
use crate::example::Example;
use crate::gpu::check_devices;
use crate::learner::{Checkpoint, Learner};
use crate::routes::SampledRoutes;

const EPISODES: usize = 4;
const PROMPT: usize = 40;
/// Above this many tokens the reference runs on the device too, since the CPU would take many minutes.
const MAX_TOKENS_ON_CPU: usize = 2048;

/// One difference, and the most that rounding explains.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    /// What differs.
    pub name: &'static str,
    /// The size of the difference.
    pub value: f64,
    /// The limit for the device's precision.
    pub tolerance: f64,
}

/// The device samples some episodes under an adapter that is not zero, and it and burn's own operations on the CPU
/// differentiate them.
pub fn verify(device: Device, files: &ModelFiles, job: Job) -> Result<(Placement, [Gap; 3])> {
    Hardware::from(device).verify(files, Job { tokens: 256, ..job })
}

impl Hardware {
    /// As [`verify`], on episodes that have the job's tokens in all, of which there are at least 256.
    pub fn verify(&self, files: &ModelFiles, job: Job) -> Result<(Placement, [Gap; 3])> {
        let learner = self.load(files, job)?;
        let placement = learner.placement().clone();
        let device = if job.tokens > MAX_TOKENS_ON_CPU { self.device } else { Device::Cpu };
        let reference = Self { device, kernels: KernelSet::Portable, ..self.clone() };
        let load_reference = || reference.load(files, Job { precision: Some(Precision::F32), ..job });
        Ok((placement, Comparison { tokens: job.tokens, sampled: 24 }.run(learner, load_reference, files, job.rank)?))
    }
}

/// The episodes that two learners are compared on.
pub(crate) struct Comparison {
    /// At least as many as their tree has.
    pub tokens: usize,
    /// Each episode samples this many tokens.
    pub sampled: usize,
}

impl Comparison {
    pub(crate) fn run(
        &self,
        mut learner: Box<dyn Learner>,
        load_reference: impl FnOnce() -> Result<Box<dyn Learner>>,
        files: &ModelFiles,
        rank: usize,
    ) -> Result<[Gap; 3]> {
        learner.restore(&Checkpoint { adapter: moved_adapter(files, rank)?, optimizer: None })?;
        let (examples, routes) = self.sample(&*learner, files)?;
        let targets = examples.iter().flat_map(|example| &example.sequence.targets);
        let sampled: Vec<f32> = targets.filter_map(|target| target.sampler_logprob).collect();
        let [logprobs, gradient] = learner.differentiate_routed(&examples, &routes)?;
        let precision = learner.placement().precision;
        let checkpoint = learner.checkpoint("", None)?;
        drop(learner);

        let mut reference = load_reference()?;
        reference.restore(&checkpoint)?;
        let [true_logprobs, true_gradient] = reference.differentiate_routed(&examples, &routes)?;
        let mean_gap = |other: &[f32]| gaps(&logprobs, other).map(f64::abs).sum::<f64>() / logprobs.len() as f64;
        let error = norm(gaps(&gradient, &true_gradient)) / norm(true_gradient.iter().copied().map(f64::from));
        // A GPU's f32 products round to 19 bits.
        let [nats, share] = if precision == Precision::Bf16 { [0.05, 0.1] } else { [0.005, 0.01] };
        let found = [
            ("log-probabilities against the reference, mean nats", mean_gap(&true_logprobs), nats),
            ("sampler against trainer, mean nats", mean_gap(&sampled), nats),
            ("gradient against the reference, share of its norm", error, share),
        ];
        Ok(found.map(|(name, value, tolerance)| Gap { name, value, tolerance }))
    }

    /// Each prompt is shared by two episodes, so that the tree branches. The first takes the tokens that are left over.
    fn sample(&self, learner: &dyn Learner, files: &ModelFiles) -> Result<(Vec<Example>, SampledRoutes)> {
        let long = self.tokens - EPISODES * self.sampled - (EPISODES - 1) * PROMPT;
        let prompts = Vec::from_iter((0..EPISODES).map(|episode| {
            let mut rng = Rng::new(1, episode / 2);
            let length = if episode < 2 { long } else { PROMPT };
            Vec::from_iter((0..length).map(|_| rng.below(files.config.vocab_size) as u32))
        }));
        let deadline = Instant::now() + Duration::from_secs(86_400);
        let sampling = Sampling { temperature: 0.8, top_p: 1.0, top_k: 0 };
        let requests = prompts.iter().zip(0..).map(|(context, seed)| Request {
            context,
            max_tokens: self.sampled,
            stop_ids: &[],
            sampling,
            seed,
            deadline,
        });
        let completions = learner.sampler()?.sample_routed(&Vec::from_iter(requests), &[0; EPISODES]);
        check_devices()?;
        let mut examples = Vec::new();
        let mut sampled_routes = SampledRoutes::default();
        for (rollout, (answer, prompt)) in completions.into_iter().zip(&prompts).enumerate() {
            let RoutedCompletion { completion, routes } = answer?;
            let turns = [Turn {
                context_ids: prompt.clone(),
                sampled_ids: completion.ids,
                logprobs: completion.logprobs,
                ..Turn::default()
            }];
            let sequence = Sequence::from_turns(&turns)?.remove(0);
            sampled_routes.add(rollout, &sequence, &turns, &[(0, routes)])?;
            examples.push(Example::new(sequence, sampling.temperature, rollout, 1.0));
        }
        Ok((examples, sampled_routes))
    }
}

/// A new adapter's B is zero, which would hide the gradient of A. This one's is a tenth of the size of its A.
fn moved_adapter(files: &ModelFiles, rank: usize) -> Result<AdapterFiles> {
    let mut adapter =
        Adapter::<Cpu>::new(&files.config, Lora { rank, alpha: 2.0 * rank as f64 }, 0, &Default::default());
    for (index, pair) in adapter.parameters.chunks_mut(2).enumerate() {
        let mut rng = Rng::new(0, index);
        let bound = 0.1 / (pair[0].dims()[1] as f64).sqrt();
        let shape @ [outputs, inner] = pair[1].dims();
        let values = (0..outputs * inner).map(|_| ((2.0 * rng.uniform() - 1.0) * bound) as f32);
        pair[1] = Tensor::from_data(TensorData::new(values.collect(), shape), &Default::default());
    }
    adapter.to_peft(&files.config, "", None)
}

fn gaps(a: &[f32], b: &[f32]) -> impl Iterator<Item = f64> {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b))
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}
