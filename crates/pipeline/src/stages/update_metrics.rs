//! The metrics that only the trainer can measure. `docs/metrics.md` defines them.

use rollbook_train::{AdamWSettings, Example, Measured, Update};

pub(super) const LOSS: &str = "training/loss";
pub(super) const MISMATCH: &str = "training/mismatch/mean";

pub(super) type Metrics = Vec<(String, f64)>;

pub(super) fn named(values: impl IntoIterator<Item = (&'static str, f64)>) -> Metrics {
    // A mean of nothing is left out.
    values.into_iter().filter(|(_, value)| value.is_finite()).map(|(name, value)| (name.to_owned(), value)).collect()
}

pub(super) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub(super) fn max(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NAN, f64::max)
}

fn per_token(update: &Update, value: fn(&Measured) -> f64) -> f64 {
    update.measured.iter().map(value).sum::<f64>()
        / update.measured.iter().map(|m| m.logprobs.len()).sum::<usize>() as f64
}

/// Those of any update.
pub(super) fn of_update(examples: &[Example], update: &Update, adamw: AdamWSettings) -> Metrics {
    let total = |count: fn(&Example) -> usize| examples.iter().map(count).sum::<usize>() as f64;
    named([
        (LOSS, per_token(update, |measured| measured.loss)),
        ("training/entropy", per_token(update, |measured| measured.entropy)),
        ("training/grad_norm", update.grad_norm),
        ("training/learning_rate", adamw.learning_rate),
        ("training/num_datums", examples.len() as f64),
        ("training/total_tokens", total(|example| example.sequence.ids.len())),
        ("training/trainable_token_positions", total(|example| example.sequence.targets.len())),
        ("training/computed_tokens", update.computed_tokens as f64),
    ])
}

/// Those that compare the trainer with the sampler. `is_fresh` tells whether an example was sampled
/// from the weights being trained, in which case any difference is a fault and not drift.
pub(super) fn of_ratios(examples: &[Example], update: &Update, is_fresh: impl Fn(usize) -> bool) -> Metrics {
    let (mut divergences, mut mismatches) = (Vec::new(), Vec::new());
    for (index, (example, measured)) in examples.iter().zip(&update.measured).enumerate() {
        for (target, &trainer) in example.sequence.targets.iter().zip(&measured.logprobs) {
            let log_ratio = f64::from(trainer - target.sampler_logprob.unwrap_or(f32::NAN));
            divergences.push(log_ratio.exp_m1() - log_ratio);
            mismatches.extend(is_fresh(index).then(|| log_ratio.abs()));
        }
    }
    named([
        ("training/clip_fraction", per_token(update, |measured| measured.clipped as f64)),
        ("training/kl", mean(&divergences)),
        (MISMATCH, mean(&mismatches)),
        ("training/mismatch/max", max(&mismatches)),
    ])
}

pub(super) fn value(metrics: &Metrics, wanted: &str) -> Option<f64> {
    metrics.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value)
}
