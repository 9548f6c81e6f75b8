//! The metrics that several stages write, and that no pipeline key replaces. `docs/metrics.md` defines them.

use std::path::Path;

use anyhow::Result;
use rollbook_core::Phase;
use rollbook_query::{Script, ScriptKind, Snapshot};
use rollbook_store::rows::MetricRow;
use rollbook_train::{Example, Measured, Update};

use crate::file::Pipeline;

pub(crate) const LOSS: &str = "training/loss";

/// Values by name, in the order in which they are stored.
pub(crate) type Metrics = Vec<(String, f64)>;

/// A value that is not finite, such as a mean of nothing, is left out.
pub(crate) fn named(values: impl IntoIterator<Item = (&'static str, f64)>) -> Metrics {
    values.into_iter().filter(|(_, value)| value.is_finite()).map(|(name, value)| (name.to_owned(), value)).collect()
}

pub(crate) fn value(metrics: &Metrics, wanted: &str) -> Option<f64> {
    metrics.iter().find(|(name, _)| name == wanted).map(|(_, value)| *value)
}

/// Adds those of `more` whose names a user's own metrics have not taken.
pub(crate) fn add_missing(metrics: &mut Metrics, more: impl IntoIterator<Item = (String, f64)>) {
    let missing = Vec::from_iter(more.into_iter().filter(|(name, _)| value(metrics, name).is_none()));
    metrics.extend(missing);
}

pub(crate) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub(crate) fn max(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NAN, f64::max)
}

pub(crate) fn per_token(update: &Update, value: fn(&Measured) -> f64) -> f64 {
    let tokens: usize = update.measured.iter().map(|measured| measured.logprobs.len()).sum();
    update.measured.iter().map(value).sum::<f64>() / tokens as f64
}

pub(crate) fn rows(pipeline: &Pipeline, phase: Phase, step: usize, metrics: Metrics) -> Vec<MetricRow> {
    let is_warm_up_update = phase == Phase::Sft && step > 0;
    let reward_version = (!is_warm_up_update).then_some(&pipeline.scripts.reward.version);
    let row = |(name, value)| MetricRow {
        run_id: pipeline.name.clone(),
        phase,
        step,
        name,
        value,
        reward_version: reward_version.cloned(),
    };
    metrics.into_iter().map(row).collect()
}

fn shipped(name: &str) -> Result<Script> {
    Script::find(ScriptKind::Metrics, name, Path::new(""))
}

/// Measures the turns and tokens of any rollouts, and the mean of each component of their rewards.
pub(crate) fn of_rollouts(snapshot: &Snapshot) -> Result<Metrics> {
    let mut metrics = snapshot.metrics(&shipped("turns")?, &[])?;
    let components: Vec<(String, Option<f64>)> = snapshot.query(&shipped("components")?)?.read()?;
    metrics.extend(
        components.into_iter().filter_map(|(name, value)| Some((name, value.filter(|value| value.is_finite())?))),
    );
    Ok(metrics)
}

/// One of the many metrics by tool, family or ending.
pub(crate) struct Detail {
    pub step: usize,
    pub name: String,
    pub value: f64,
}

/// Gives them in the order of their steps and names.
pub(crate) fn breakdown(snapshot: &Snapshot) -> Result<Vec<Detail>> {
    let rows: Vec<(usize, Option<String>, Option<f64>)> = snapshot.query(&shipped("breakdown")?)?.read()?;
    let details = rows.into_iter().filter_map(|(step, name, value)| Some(Detail { step, name: name?, value: value? }));
    let mut details = Vec::from_iter(details);
    details.sort_by(|a, b| (a.step, &a.name).cmp(&(b.step, &b.name)));
    details.dedup_by(|a, b| (a.step, &a.name) == (b.step, &b.name));
    Ok(details)
}

/// Measures an update of the warm-up or of RL.
pub(crate) fn of_update(examples: &[Example], update: &Update, learning_rate: f64) -> Metrics {
    let tokens = examples.iter().map(|example| example.sequence.ids.len()).sum::<usize>() as f64;
    let trainable = examples.iter().map(|example| example.sequence.targets.len()).sum::<usize>() as f64;
    named([
        (LOSS, update.measured.iter().map(|measured| measured.loss).sum()),
        ("training/entropy", per_token(update, |measured| measured.entropy)),
        ("training/grad_norm", update.grad_norm),
        ("training/learning_rate", learning_rate),
        ("training/num_datums", examples.len() as f64),
        ("training/total_tokens", tokens),
        ("training/trainable_token_positions", trainable),
        ("training/nontrainable_token_positions", tokens - trainable),
        ("training/trainable_token_ratio", trainable / tokens),
        ("training/computed_tokens", update.computed_tokens as f64),
    ])
}
