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
        match self {
            Self::Ppo | Self::ImportanceSampling => Clip { low: 0.8, high: 1.2, dual: None },
            Self::Cispo => Clip { low: 0.0, high: 6.0, dual: None },
            Self::Gspo => Clip { low: 0.9997, high: 1.0004, dual: None },
        }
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

/// How the losses of tokens become that of a batch. The names are verl's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Aggregation {
    /// Every token counts the same.
    TokenMean,
    /// Every rollout counts the same.
    SeqMeanTokenMean,
    /// The mean of each rollout's sum, over a fixed length.
    SeqMeanTokenSumNorm,
    /// The plain sum.
    TokenSum,
}

/// A loss of RL, with all its terms.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// Its main term.
    pub surrogate: Surrogate,
    /// The bounds of that term's ratio.
    pub clip: Clip,
    /// It applies to every term.
    pub aggregation: Aggregation,
    /// The fixed length of [`Aggregation::SeqMeanTokenSumNorm`].
    pub norm_length: usize,
    /// A penalty for leaving the reference, and its coefficient.
    pub kl: Option<(KlEstimator, f64)>,
    /// The coefficient of the entropy, which is subtracted.
    pub entropy_bonus: f64,
    /// If set, ratios are taken to the policy at the start of the step, and weighted by that policy's ratio to
    /// the sampler (Hilton et al., 2022). A token whose weight exceeds this has no loss, as in AReaL.
    pub max_decoupled_weight: Option<f64>,
}

impl Loss {
    /// Makes a loss of the main term alone, with the default bounds, as a mean over tokens.
    pub fn plain(surrogate: Surrogate) -> Self {
        Self {
            surrogate,
            clip: surrogate.default_clip(),
            aggregation: if surrogate == Surrogate::Gspo {
                Aggregation::SeqMeanTokenMean
            } else {
                Aggregation::TokenMean
            },
            norm_length: 1,
            kl: None,
            entropy_bonus: 0.0,
            max_decoupled_weight: None,
        }
    }
}

/// What the loss knows of some sampled tokens. Each tensor has one value for each token.
pub(crate) struct Tokens<B: Backend> {
    /// The gradient flows into these, and into the entropies.
    pub trainer_logprobs: Tensor<B, 1>,
    pub entropies: Tensor<B, 1>,
    pub sampler_logprobs: Tensor<B, 1>,
    /// These are the trainer's at the start of the step.
    pub proximal_logprobs: Tensor<B, 1>,
    /// Only a KL penalty needs these.
    pub reference_logprobs: Option<Tensor<B, 1>>,
    /// Only GSPO needs these: for each token, its whole rollout's mean log-ratio of trainer to sampler.
    pub sequence_log_ratios: Option<Tensor<B, 1>>,
    pub advantages: Tensor<B, 1>,
}

pub(crate) struct TokenLosses<B: Backend> {
    pub losses: Tensor<B, 1>,
    /// This marks the tokens that a bound held.
    pub is_clipped: Tensor<B, 1, Bool>,
}

/// Gives the RL loss of each token.
pub(crate) fn token_losses<B: Backend>(loss: Loss, tokens: Tokens<B>) -> TokenLosses<B> {
    let Tokens {
        trainer_logprobs,
        entropies,
        sampler_logprobs,
        proximal_logprobs,
        reference_logprobs,
        sequence_log_ratios,
        advantages,
    } = tokens;

    // The ratio says how much likelier a token has become since it was sampled or, if decoupled, since the step began.
    let old_logprobs = if loss.max_decoupled_weight.is_some() { &proximal_logprobs } else { &sampler_logprobs };
    let ratio = match sequence_log_ratios {
        None => ratio_of(trainer_logprobs.clone() - old_logprobs.clone()),
        Some(sequence_log_ratios) => {
            // It has the rollout's value, and each token's own gradient.
            let log_ratio = trainer_logprobs.clone() - trainer_logprobs.clone().detach() + sequence_log_ratios;
            log_ratio.clamp_max(MAX_SEQUENCE_LOG_RATIO).exp()
        }
    };
    let detached_ratio = ratio.clone().detach();
    let clipped_ratio = detached_ratio.clone().clamp(loss.clip.low, loss.clip.high);
    let cost = advantages.neg();

    let (mut losses, mut is_clipped) = match loss.surrogate {
        Surrogate::ImportanceSampling => (ratio * cost, detached_ratio.zeros_like().bool()),
        Surrogate::Cispo => {
            (clipped_ratio.clone() * cost * trainer_logprobs.clone(), clipped_ratio.not_equal(detached_ratio))
        }
        Surrogate::Ppo | Surrogate::Gspo => {
            let unclipped = ratio * cost.clone();
            let clipped = clipped_ratio * cost.clone();
            // One branch is selected, and no maximum taken, so that the gradient comes out once where both are equal.
            let is_clipped = clipped.clone().greater(unclipped.clone());
            let mut losses = unclipped.mask_where(is_clipped.clone(), clipped);
            if let Some(dual) = loss.clip.dual {
                let is_far = cost.clone().greater_elem(0.0).bool_and(detached_ratio.greater_elem(dual));
                losses = losses.mask_where(is_far, cost * dual);
            }
            (losses, is_clipped)
        }
    };

    if let Some(max_weight) = loss.max_decoupled_weight {
        let staleness_ratio = ratio_of(proximal_logprobs - sampler_logprobs);
        let is_too_stale = staleness_ratio.clone().greater_elem(max_weight);
        losses = losses * staleness_ratio.mask_fill(is_too_stale.clone(), 0.0);
        is_clipped = is_clipped.bool_or(is_too_stale);
    }
    if let Some(((estimator, coefficient), reference_logprobs)) = loss.kl.zip(reference_logprobs) {
        losses = losses + kl(estimator, trainer_logprobs - reference_logprobs) * coefficient;
    }
    TokenLosses { losses: losses - entropies * loss.entropy_bonus, is_clipped }
}

fn ratio_of<B: Backend>(log_ratio: Tensor<B, 1>) -> Tensor<B, 1> {
    log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
}

/// `log_ratio` is the trainer's log-probability less the reference's.
fn kl<B: Backend>(estimator: KlEstimator, log_ratio: Tensor<B, 1>) -> Tensor<B, 1> {
    match estimator {
        KlEstimator::K1 => log_ratio,
        KlEstimator::K2 => log_ratio.clone() * log_ratio / 2.0,
        KlEstimator::K3 => {
            let reversed = log_ratio.neg().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO);
            (reversed.clone().exp() - reversed - 1.0).clamp_max(MAX_K3)
        }
    }
}
