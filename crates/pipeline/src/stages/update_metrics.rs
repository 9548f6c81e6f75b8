//! The metrics that no pipeline key replaces. `docs/metrics.md` defines them.

use anyhow::Result;
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_train::{AdamWSettings, Example, Measured, Update};

pub(super) const LOSS: &str = "training/loss";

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

/// Those of the turns and tokens of any rollouts.
pub(super) fn of_turns(snapshot: &Snapshot) -> Result<Metrics> {
    snapshot.metrics(&Script::find(ScriptKind::Metrics, "turns", "".as_ref())?, &[])
}

/// The mean of each component of the rewards.
pub(super) fn of_components(snapshot: &Snapshot) -> Result<Metrics> {
    let rows: Vec<(String, Option<f64>)> =
        snapshot.query(&Script::find(ScriptKind::Metrics, "components", "".as_ref())?)?.read()?;
    Ok(rows.into_iter().filter_map(|(name, value)| Some((name, value.filter(|value| value.is_finite())?))).collect())
}

/// Those of any update.
pub(super) fn of_update(examples: &[Example], update: &Update, adamw: AdamWSettings) -> Metrics {
    let total = |count: fn(&Example) -> usize| examples.iter().map(count).sum::<usize>() as f64;
    let (tokens, trainable) =
        (total(|example| example.sequence.ids.len()), total(|example| example.sequence.targets.len()));
    named([
        (LOSS, update.measured.iter().map(|measured| measured.loss).sum()),
        ("training/entropy", per_token(update, |measured| measured.entropy)),
        ("training/grad_norm", update.grad_norm),
        ("training/learning_rate", adamw.learning_rate),
        ("training/num_datums", examples.len() as f64),
        ("training/total_tokens", tokens),
        ("training/trainable_token_positions", trainable),
        ("training/nontrainable_token_positions", tokens - trainable),
        ("training/trainable_token_ratio", trainable / tokens),
        ("training/computed_tokens", update.computed_tokens as f64),
    ])
}

/// The log-ratio of `logprobs` to the sampler's, for each of an example's targets.
pub(super) fn log_ratios(example: &Example, logprobs: &[f32]) -> impl Iterator<Item = f64> {
    let pairs = example.sequence.targets.iter().zip(logprobs);
    pairs.map(|(target, now)| f64::from(now - target.sampler_logprob.unwrap_or(f32::NAN)))
}

/// Those that compare the trainer with other policies. `mismatches` are its gaps to the sampler on the same weights.
pub(super) fn of_ratios(examples: &[Example], update: &Update, mismatches: &[f64]) -> Metrics {
    let (mut to_sampler, mut to_reference) = (Vec::new(), Vec::new());
    let k3 = |log_ratio: f64| log_ratio.exp_m1() - log_ratio;
    for (example, Measured { logprobs, .. }) in examples.iter().zip(&update.measured) {
        to_sampler.extend(log_ratios(example, logprobs).map(k3));
        to_reference
            .extend(example.reference.iter().zip(logprobs).map(|(reference, now)| k3((reference - now).into())));
    }
    named([
        ("training/clip_fraction", per_token(update, |measured| measured.clipped as f64)),
        ("training/kl", mean(&to_sampler)),
        ("training/reference_kl", mean(&to_reference)),
        ("training/mismatch/mean", mean(mismatches)),
        ("training/mismatch/max", max(mismatches)),
    ])
}

pub(super) fn value(metrics: &Metrics, wanted: &str) -> Option<f64> {
    metrics.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value)
}
