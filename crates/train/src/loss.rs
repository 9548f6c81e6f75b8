//! Losses per token. Summing and normalising are the caller's, over the whole batch.

use burn::prelude::*;

/// Keeps `exp` finite when a token's probability has moved absurdly far.
const MAX_LOG_RATIO: f64 = 20.0;

/// Bounds on the ratio of the trainer's probability to the sampler's. They are not epsilons.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clip {
    /// Below this, a token with a negative advantage is pushed down no further.
    pub low: f64,
    /// Above this, a token with a positive advantage is pushed up no further.
    pub high: f64,
}

/// The clipped PPO loss of each token (Schulman et al., 2017), and whether the clip held it.
///
/// One branch is selected, rather than the maximum of two taken, so that the gradient comes out
/// exactly once where both are equal.
pub fn ppo<B: Backend>(
    logprobs: Tensor<B, 1>,
    sampler_logprobs: Tensor<B, 1>,
    advantages: Tensor<B, 1>,
    clip: Clip,
) -> (Tensor<B, 1>, Tensor<B, 1, Bool>) {
    let ratio = (logprobs - sampler_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp();
    let clipped = ratio.clone().detach().clamp(clip.low, clip.high) * advantages.clone().neg();
    let unclipped = ratio * advantages.neg();
    let is_clipped = clipped.clone().greater(unclipped.clone());
    (unclipped.mask_where(is_clipped.clone(), clipped), is_clipped)
}
