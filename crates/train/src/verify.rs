//! Checks a device's log-probabilities and gradients against burn's own operations on the CPU.

use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{Request, Rng, Sampling, Sequence, Turn};
use rollbook_model::{Lora, ModelFiles, Precision};

use crate::adamw::AdamWSettings;
use crate::device::{Device, Job, Placement, load_reference};
use crate::example::Example;
use crate::learner::Learner;
use crate::objective::Objective;

const EPISODES: usize = 4;
const PROMPT: usize = 40;
const SAMPLED: usize = 24;

/// One difference, and the most that rounding explains.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    /// What differs.
    pub name: &'static str,
    /// By how much.
    pub value: f64,
    /// The limit for the device's precision.
    pub tolerance: f64,
}

/// The device samples some episodes under an adapter that is not zero, and both sides differentiate them.
pub fn verify(device: Device, files: &ModelFiles, job: Job) -> Result<(Placement, [Gap; 3])> {
    let job = Job { tokens: EPISODES * (PROMPT + SAMPLED), ..job };
    let mut learner = device.load(files, job)?;
    learner.reset(Lora { rank: job.rank, alpha: 2.0 * job.rank as f64 }, 0);
    let adamw = AdamWSettings { learning_rate: 1e-4, betas: [0.9, 0.95], weight_decay: 0.0, max_grad_norm: 1.0 };
    learner.update(&sample(&*learner, files, 0)?, Objective::CrossEntropy, job.tokens, adamw)?;

    let examples = sample(&*learner, files, 1)?;
    let targets = examples.iter().flat_map(|example| &example.sequence.targets);
    let sampled: Vec<f32> = targets.filter_map(|target| target.sampler_logprob).collect();
    let [logprobs, gradient] = learner.differentiate(&examples)?;
    let (placement, checkpoint) = (learner.placement().clone(), learner.checkpoint("", None)?);
    drop(learner);

    let mut reference = load_reference(files, job)?;
    reference.restore(&checkpoint)?;
    let [true_logprobs, true_gradient] = reference.differentiate(&examples)?;
    let mean_gap = |other: &[f32]| gaps(&logprobs, other).map(f64::abs).sum::<f64>() / logprobs.len() as f64;
    let error = norm(gaps(&gradient, &true_gradient)) / norm(true_gradient.iter().copied().map(f64::from));
    // A GPU's f32 products round to 19 bits.
    let [nats, share] = if placement.precision == Precision::Bf16 { [0.05, 0.1] } else { [0.005, 0.01] };
    let found = [
        ("log-probabilities against the reference, mean nats", mean_gap(&true_logprobs), nats),
        ("sampler against trainer, mean nats", mean_gap(&sampled), nats),
        ("gradient against the reference, share of its norm", error, share),
    ];
    Ok((placement, found.map(|(name, value, tolerance)| Gap { name, value, tolerance })))
}

fn gaps(a: &[f32], b: &[f32]) -> impl Iterator<Item = f64> {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b))
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// Each prompt is shared by two episodes, so that the tree branches.
fn sample(learner: &dyn Learner, files: &ModelFiles, seed: u64) -> Result<Vec<Example>> {
    let prompts = (0..EPISODES).map(|episode| {
        let mut rng = Rng::new(seed, episode / 2);
        Vec::from_iter((0..PROMPT).map(|_| rng.below(files.config.vocab_size) as u32))
    });
    let (prompts, deadline) = (Vec::from_iter(prompts), Instant::now() + Duration::from_secs(86_400));
    let sampling = Sampling { temperature: 0.8, top_p: 1.0, top_k: 0 };
    let requests = prompts.iter().zip(0..).map(|(context, seed)| Request {
        context,
        max_tokens: SAMPLED,
        stop_ids: &[],
        sampling,
        seed,
        deadline,
    });
    let mut examples = Vec::new();
    for (completion, prompt) in learner.sampler()?.sample(&Vec::from_iter(requests)).into_iter().zip(&prompts) {
        let completion = completion?;
        let turn = Turn {
            context_ids: prompt.clone(),
            sampled_ids: completion.ids,
            logprobs: completion.logprobs,
            ..Turn::default()
        };
        let example = |sequence| Example::new(sequence, sampling.temperature, 0, 1.0);
        examples.extend(Sequence::from_turns(&[turn])?.into_iter().map(example));
    }
    Ok(examples)
}
