//! What the trainer reports of an RL batch. `docs/metrics.md` defines the metrics.

use std::collections::HashSet;

use rollbook_core::{count_each, list_counts};
use rollbook_train::{Example, Measured, RouteCounts, Update};

use super::batch::Batch;
use super::mismatch::log_ratios;
use crate::metrics::{Metrics, max, mean, named, per_token};

fn excluded_reasons(batch: &Batch) -> impl Iterator<Item = &str> {
    batch.rows.iter().filter_map(|row| row.excluded_reason.as_deref())
}

fn offered_groups(batch: &Batch) -> usize {
    HashSet::<_>::from_iter(batch.rollouts.iter().map(|row| &row.group_id)).len()
}

pub(super) fn of_batch(batch: &Batch) -> Metrics {
    let trained = batch.rows.iter().filter(|row| row.excluded_reason.is_none());
    let staleness: Vec<f64> = trained.filter_map(|row| Some(row.staleness? as f64)).collect();
    let mut metrics = named([
        ("timing_s/rollout", max(&Vec::from_iter(batch.rollouts.iter().filter_map(|row| row.seconds)))),
        ("training/num_groups", offered_groups(batch) as f64),
        ("training/trained_groups", batch.groups().len() as f64),
        ("training/num_trajectories", batch.rows.len() as f64),
        ("training/datums_per_trajectory", batch.examples.len() as f64 / staleness.len() as f64),
        ("training/staleness/mean", mean(&staleness)),
        ("training/staleness/max", max(&staleness)),
    ]);
    for (reason, count) in count_each(excluded_reasons(batch)) {
        metrics.push((format!("training/excluded/{reason}"), count as f64));
    }
    for (tool, count) in count_each(batch.replay_misses.iter().map(String::as_str)) {
        metrics.push((format!("rollout/replay_misses/{tool}"), count as f64));
    }
    metrics
}

/// Compares the trainer with other policies. `mismatches` are its gaps to the sampler on the same weights.
pub(super) fn of_ratios(examples: &[Example], update: &Update, mismatches: &[f64]) -> Metrics {
    let k3 = |log_ratio: f64| log_ratio.exp_m1() - log_ratio;
    let mut kl_to_sampler = Vec::new();
    let mut kl_to_reference = Vec::new();
    for (example, Measured { logprobs, .. }) in examples.iter().zip(&update.measured) {
        kl_to_sampler.extend(log_ratios(example, logprobs).map(k3));
        kl_to_reference.extend(
            example.reference.iter().zip(logprobs).map(|(reference, trainer)| k3((reference - trainer).into())),
        );
    }
    named([
        ("training/clip_fraction", per_token(update, |measured| measured.clipped as f64)),
        ("training/kl", mean(&kl_to_sampler)),
        ("training/reference_kl", mean(&kl_to_reference)),
        ("training/mismatch/mean", mean(mismatches)),
        ("training/mismatch/max", max(mismatches)),
    ])
}

/// Gives nothing for a model with no experts.
pub(super) fn of_routes(RouteCounts { choices, replayed, overruled }: RouteCounts) -> Metrics {
    named([
        ("training/routes/replayed", replayed as f64 / choices as f64),
        ("training/routes/overruled", overruled as f64 / replayed as f64),
    ])
}

pub(super) fn summary(batch: &Batch) -> String {
    let offered = offered_groups(batch);
    let excluded = list_counts(excluded_reasons(batch));
    match batch.groups().len() {
        0 => format!("skipped: none of {offered} groups can be trained on (rollouts: {excluded})"),
        _ if excluded.is_empty() => format!("trained on all {offered} groups"),
        trained => format!("trained on {trained} of {offered} groups (rollouts left out: {excluded})"),
    }
}
