//! The sequences of a batch, and what the trainer saw of each.

use rollbook_core::Sequence;

/// One sequence of a batch. Its lists have one value for each target.
#[derive(Clone, Debug)]
pub struct Example {
    /// Its tokens and targets.
    pub sequence: Sequence,
    /// The sampler's temperature; 1 for a demonstration.
    pub temperature: f64,
    /// The same for the sequences of one rollout, which has several if its history was rewritten.
    pub rollout: usize,
    /// Cross-entropy ignores them.
    pub advantages: Vec<f32>,
    /// The reference policy's log-probabilities. Only a KL penalty needs them.
    pub reference: Vec<f32>,
    /// The log-probabilities at the start of the step, if the weights have moved since.
    pub proximal: Vec<f32>,
}

impl Example {
    /// With one advantage for all its targets.
    pub fn new(sequence: Sequence, temperature: f64, rollout: usize, advantage: f64) -> Self {
        let advantages = vec![advantage as f32; sequence.targets.len()];
        Self { sequence, temperature, rollout, advantages, reference: Vec::new(), proximal: Vec::new() }
    }
}

/// What the trainer saw of one example, before the update.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    /// The trainer's log-probability of each target.
    pub logprobs: Vec<f32>,
    /// The sum of the targets' entropies.
    pub entropy: f64,
    /// Its part of the batch's loss.
    pub loss: f64,
    /// The number of targets that a bound held.
    pub clipped: usize,
}
