//! Every loss against reference values, through the code that an update runs.

#[path = "../../../../tests/support.rs"]
#[allow(clippy::unwrap_used)]
mod support;

use rollbook_core::{Sequence, Target};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::*;
use crate::loss::Clip;
use support::*;

fn parse<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

/// The trainer never sees a masked token, so they are dropped here too.
fn trained(batch: &Value, values: &Value, row: usize) -> Vec<f32> {
    let cells = numbers(&values[row]).into_iter().zip(numbers(&batch["mask"][row]));
    cells.filter(|(_, mask)| *mask == 1.0).map(|(value, _)| value as f32).collect()
}

fn example(rollout: usize, sampler: Vec<f32>, advantages: Vec<f32>) -> Example {
    let targets = sampler.into_iter().map(|logprob| Target { sampler_logprob: Some(logprob), ..Target::default() });
    Example { advantages, ..Example::new(Sequence { ids: Vec::new(), targets: targets.collect() }, 1.0, rollout, 0.0) }
}

fn loss_of(loss_fn: &Value, aggregation: Aggregation, norm_length: usize) -> Loss {
    let is_kl = loss_fn["kind"] == "kl";
    let plain = Loss::plain(if is_kl { Surrogate::Ppo } else { parse(&loss_fn["kind"]) });
    let kl = if is_kl { loss_fn } else { &loss_fn["kl"] };
    let clip = loss_fn["low"].as_f64().zip(loss_fn["high"].as_f64());
    Loss {
        clip: clip.map_or(plain.clip, |(low, high)| Clip { low, high, dual: loss_fn["dual_clip"].as_f64() }),
        kl: kl.is_object().then(|| (parse(&kl["estimator"]), kl["beta"].as_f64().unwrap_or(1.0))),
        aggregation,
        norm_length,
        ..plain
    }
}

#[test]
fn reference_losses_and_gradients() {
    let vectors = read_json(vectors().join("losses.json"));
    let tolerance = ["atol", "rtol"].map(|key| vectors["tolerance"]["float32"][key].as_f64().unwrap());
    let cases = items(&vectors["batches"])
        .iter()
        .flat_map(|batch| items(&batch["results"]).iter().map(move |result| (batch, result)));
    assert!(cases.clone().count() > 0);
    for (batch, result) in cases {
        let loss_fn = &vectors["loss_fns"][result["loss_fn"].as_str().unwrap()];
        let rows = 0..items(&batch["mask"]).len();
        let loss = loss_of(loss_fn, parse(&result["aggregation"]), parse(&vectors["norm_length"]));
        let examples = Vec::from_iter(rows.clone().map(|row| {
            let [sampler, mut advantages, reference] =
                ["behaviour_logprobs", "advantages", "ref_logprobs"].map(|key| trained(batch, &batch[key], row));
            if loss_fn["kind"] == "kl" {
                advantages.fill(0.0);
            }
            Example { reference, ..example(row, sampler, advantages) }
        }));

        // Each sequence is a micro-batch of its own.
        let batch_loss = BatchLoss::new(Objective::Rl(loss), &examples);
        let parts = Vec::from_iter(examples.iter().filter(|example| !example.advantages.is_empty()).map(|example| {
            let logprobs = trained(batch, &batch["logprobs"], example.rollout);
            batch_loss.of(&[example], &logprobs, &vec![0.0; logprobs.len()]).unwrap()
        }));
        let what = format!("{} {} {}", batch["name"], result["loss_fn"], result["aggregation"]);
        let total = |value: fn(&Measured) -> f64| parts.iter().flat_map(|part| &part.measured).map(value).sum::<f64>();
        assert_close(&[total(|measured| measured.loss)], &numbers(&result["loss"]), tolerance, &what);
        let gradient = Vec::from_iter(parts.iter().flat_map(|part| part.d_logprobs.clone()));
        assert_close(
            &gradient,
            &Vec::from_iter(rows.flat_map(|row| trained(batch, &result["grad"], row))),
            tolerance,
            &what,
        );
        if let Some(expected) = result["clip_fraction"].as_f64() {
            assert_close(
                &[total(|measured| measured.clipped as f64) / gradient.len().max(1) as f64],
                &[expected],
                tolerance,
                &what,
            );
        }
    }
}

/// Each token has an advantage of 1. They differ in the weight of its start of the step, and its ratio since.
#[test]
fn decoupled_ppo_clips_the_move_since_the_step_began_and_only_weighs_the_move_before() {
    let cases = [(2.0f32, 1.0f32, -2.0), (2.0, 1.1, -2.2), (0.5, 1.3, 0.0), (6.0, 1.0, 0.0)];
    let proximal = cases.map(|(weight, ..)| weight.ln() - 3.0).to_vec();
    let logprobs = cases.map(|(weight, ratio, _)| (weight * ratio).ln() - 3.0);
    let examples = [Example { proximal, ..example(0, vec![-3.0; 4], vec![1.0; 4]) }];
    let gradient = |max_decoupled_weight| {
        let loss = Loss { max_decoupled_weight, aggregation: Aggregation::TokenSum, ..Loss::plain(Surrogate::Ppo) };
        BatchLoss::new(Objective::Rl(loss), &examples).of(&[&examples[0]], &logprobs, &[0.0; 4]).unwrap().d_logprobs
    };
    assert_close(&gradient(Some(5.0)), &cases.map(|case| case.2), [1e-5, 0.0], "decoupled");
    assert_close(&gradient(None), &[0.0, 0.0, -0.65, 0.0], [1e-5, 0.0], "plain");
}
