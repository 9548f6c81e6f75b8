//! The losses of RL, token by token. `docs/algorithms.md` has the formulas.

use burn::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Keeps `exp` finite when a token's probability has moved absurdly far.
const MAX_LOG_RATIO: f64 = 20.0;
const MAX_SEQUENCE_LOG_RATIO: f64 = 10.0;
const MAX_K3: f64 = 10.0;

/// How a token's advantage and ratio become its loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Surrogate {
    /// A token whose ratio has passed a bound is moved no further (Schulman et al., 2017).
    Ppo,
    /// The ratio is a clamped weight, so every token keeps a gradient (MiniMax, 2025).
    Cispo,
    /// The ratio is a weight, with no bounds.
    ImportanceSampling,
    /// PPO on the geometric mean of a rollout's ratios (Zheng et al., 2025).
    Gspo,
}

impl Surrogate {
    /// The bounds that suit it. A mean over a rollout moves far less than one token's ratio.
    pub fn default_clip(self) -> Clip {
        let [low, high] = match self {
            Self::Ppo | Self::ImportanceSampling => [0.8, 1.2],
            Self::Cispo => [0.0, 6.0],
            Self::Gspo => [0.9997, 1.0004],
        };
        Clip { low, high, dual: None }
    }
}

/// Bounds on the ratio of the trainer's probability to the sampler's. They are not epsilons.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clip {
    /// Below this, a token with a negative advantage is pushed down no further.
    pub low: f64,
    /// Above this, a token with a positive advantage is pushed up no further.
    pub high: f64,
    /// Above this, a token with a negative advantage has no gradient either (Ye et al., 2020).
    pub dual: Option<f64>,
}

/// An estimate of the KL divergence to the reference from one sampled token (Schulman, 2020).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KlEstimator {
    /// The log-ratio.
    K1,
    /// Half its square.
    K2,
    /// `r − 1 − ln r`, of the reference's probability over the trainer's.
    K3,
}

/// The loss of each token, and whether a bound held it.
///
/// `log_ratio` has the gradient of `logprobs`. One branch is selected, rather than the maximum of two
/// taken, so that the gradient comes out exactly once where both are equal.
pub(crate) fn surrogate<B: Backend>(
    kind: Surrogate,
    clip: Clip,
    [logprobs, log_ratio, advantages]: [Tensor<B, 1>; 3],
) -> (Tensor<B, 1>, Tensor<B, 1, Bool>) {
    let ratio = match kind {
        Surrogate::Gspo => log_ratio.clamp_max(MAX_SEQUENCE_LOG_RATIO).exp(),
        _ => weight(log_ratio),
    };
    let (fixed, cost) = (ratio.clone().detach(), advantages.neg());
    let bounded = fixed.clone().clamp(clip.low, clip.high);
    match kind {
        Surrogate::ImportanceSampling => (ratio * cost, fixed.lower_elem(0.0)),
        Surrogate::Cispo => (bounded.clone() * cost * logprobs, bounded.not_equal(fixed)),
        Surrogate::Ppo | Surrogate::Gspo => {
            let (unclipped, clipped) = (ratio * cost.clone(), bounded * cost.clone());
            let is_clipped = clipped.clone().greater(unclipped.clone());
            let losses = unclipped.mask_where(is_clipped.clone(), clipped);
            let Some(dual) = clip.dual else { return (losses, is_clipped) };
            let is_far = cost.clone().greater_elem(0.0).bool_and(fixed.greater_elem(dual));
            (losses.mask_where(is_far, cost * dual), is_clipped)
        }
    }
}

pub(crate) fn weight<B: Backend>(log_ratio: Tensor<B, 1>) -> Tensor<B, 1> {
    log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
}

/// `log_ratio` is the trainer's log-probability less the reference's.
pub(crate) fn kl<B: Backend>(estimator: KlEstimator, log_ratio: Tensor<B, 1>) -> Tensor<B, 1> {
    match estimator {
        KlEstimator::K1 => log_ratio,
        KlEstimator::K2 => log_ratio.clone() * log_ratio / 2.0,
        KlEstimator::K3 => {
            let reversed = log_ratio.neg().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO);
            (reversed.clone().exp() - reversed - 1.0).clamp_max(MAX_K3)
        }
    }
}
