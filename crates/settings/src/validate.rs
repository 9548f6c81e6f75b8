//! The range of every numeric setting.

use std::ops::Bound::{Excluded, Included};
use std::ops::RangeBounds;

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use rollbook_ingest::{Expected, TaskSettings};
use rollbook_journal::Stage;
use rollbook_rollout::{Server, VerifiersSettings};
use rollbook_train::{Aggregation, Surrogate};
use serde_json::json;

use crate::cadence::Cadence;
use crate::settings::Settings;

const MILLION: usize = 1_000_000;
const MAX_GPUS: usize = 64;

fn whole(key: &str, value: usize, least: usize, most: usize) -> Result<()> {
    if !(least..=most).contains(&value) {
        refuse!("{key} is {value}, and must be from {least} to {most}");
    }
    Ok(())
}

fn real(key: &str, value: f64, range: impl RangeBounds<f64>) -> Result<()> {
    if !range.contains(&value) {
        let words = |bound, included, excluded| match bound {
            Included(limit) => format!("{included} {limit}"),
            Excluded(limit) => format!("{excluded} {limit}"),
            _ => "finite".to_owned(),
        };
        refuse!(
            "{key} is {value}, and must be {} and {}",
            words(range.start_bound(), "at least", "above"),
            words(range.end_bound(), "at most", "below")
        );
    }
    Ok(())
}

pub fn validate(settings: &Settings) -> Result<()> {
    let Settings { model, from, tasks, sft, rollout, train, optimizer, eval, .. } = settings;
    let positive = |most: f64| (Excluded(0.0), Included(most));
    if model.name.is_empty() {
        refuse!("model.name must name a model on the Hugging Face hub, or a folder");
    }
    validate_verifiers(settings)?;
    let sources = [tasks.path.is_some(), tasks.query.is_some(), tasks.sop_bench.is_some(), settings.makes_tasks()];
    if sources.into_iter().filter(|&is_set| is_set).count() != 1 {
        refuse!(
            "set one of tasks.path, tasks.query and tasks.sop_bench, unless environment.openenv.seeds or [verifiers] makes the tasks"
        );
    }
    if tasks.gold_query.is_some() && !matches!(&tasks.expected, Expected::Column(column) if column == "expected") {
        refuse!("set tasks.expected or tasks.gold_query, not both");
    }
    validate_sampler(settings)?;
    if from.policy.is_some() && from.adapter.is_some() {
        refuse!("set from.policy or from.adapter, not both");
    }
    for (key, numbers) in [("model.devices", &model.devices), ("model.sampling_devices", &model.sampling_devices)] {
        whole(&format!("the length of {key}"), numbers.len(), 0, MAX_GPUS)?;
        if let Some((_, number)) = numbers.iter().enumerate().find(|(index, number)| numbers[..*index].contains(number))
        {
            refuse!("{key} names GPU {number} twice");
        }
    }
    if let Some(bits) = model.quantize {
        if bits != 8 && bits != 4 {
            refuse!("model.quantize is {bits}, and must be 8 or 4");
        }
        if settings.sampler.kind.loads_adapters() {
            refuse!(
                "model.quantize needs the built-in sampler, since a server would sample from other weights than the trainer has"
            );
        }
    }
    whole("model.lora_rank", model.lora_rank, 1, 1024)?;
    real("model.lora_alpha", model.lora_alpha, positive(1e4))?;
    real("tasks.val_share", tasks.val_share, 0.0..1.0)?;
    real("tasks.test_share", tasks.test_share, 0.0..1.0)?;

    whole("sft.steps", sft.steps, 1, MILLION)?;
    whole("sft.batch_size", sft.batch_size, 1, 65_536)?;
    real("sft.learning_rate", sft.learning_rate, positive(1.0))?;

    whole("rollout.tasks_per_step", rollout.tasks_per_step, 1, 65_536)?;
    match rollout.fullness() {
        Some(fullness) => {
            whole("rollout.live_groups", fullness.live_groups, 1, 65_536)?;
            let least = fullness.live_groups.max(rollout.tasks_per_step);
            whole("rollout.max_tasks_per_step", fullness.max_groups, least, 4 * 65_536)?;
        }
        None if rollout.max_tasks_per_step.is_some() => refuse!("rollout.max_tasks_per_step needs rollout.live_groups"),
        None => {}
    }
    whole("rollout.group_size", rollout.group_size, 2, 1024)?;
    real("rollout.temperature", rollout.temperature, 0.01..=10.0)?;
    real("rollout.top_p", rollout.top_p, positive(1.0))?;
    whole("rollout.top_k", rollout.top_k, 0, MILLION)?;
    whole("rollout.max_turns", rollout.max_turns, 1, 10_000)?;
    whole("rollout.max_tokens_per_turn", rollout.max_tokens_per_turn, 1, 10 * MILLION)?;
    whole("rollout.max_tokens_per_episode", rollout.max_tokens_per_episode, 2, 10 * MILLION)?;
    real("rollout.max_seconds", rollout.max_seconds, positive(604_800.0))?;
    whole("rollout.max_concurrency", rollout.max_concurrency, 1, 4096)?;

    whole("train.steps", train.steps, 0, MILLION)?;
    real("train.learning_rate", train.learning_rate, positive(1.0))?;
    whole("train.updates_per_step", train.updates_per_step, 1, rollout.tasks_per_step)?;
    validate_loss(settings)?;
    whole("train.max_steps_off_policy", train.max_steps_off_policy, 0, 1000)?;
    real("train.max_mismatch", train.max_mismatch, positive(100.0))?;

    real("optimizer.beta1", optimizer.beta1, 0.0..1.0)?;
    real("optimizer.beta2", optimizer.beta2, 0.0..1.0)?;
    real("optimizer.weight_decay", optimizer.weight_decay, 0.0..=1.0)?;
    real("optimizer.max_grad_norm", optimizer.max_grad_norm, positive(1e6))?;
    whole("optimizer.micro_batch_tokens", optimizer.micro_batch_tokens, 1, 10 * MILLION)?;
    whole("optimizer.keep_last", optimizer.keep_last.unwrap_or(1), 1, MILLION)?;
    whole("optimizer.keep_every", optimizer.keep_every.unwrap_or(1), 1, MILLION)?;
    Stage::ALL.into_iter().try_for_each(|stage| Cadence::of(stage, &settings.schedule).map(drop))?;

    let needs_audit =
        ["reward_hacking", "paid_behaviour", "ignored_field", "costs_outweigh_success", "wrong_for_some_tasks"];
    if let Some(rule) =
        settings.diagnose.gates.iter().find(|rule| !settings.diagnose.audit && needs_audit.contains(&rule.as_str()))
    {
        refuse!("the gate `{rule}` could never open with diagnose.audit = false");
    }
    real("check.max_lazy_success", settings.check.max_lazy_success, 0.0..=1.0)?;
    whole("diagnose.sample", settings.diagnose.sample, 1, MILLION)?;
    whole("diagnose.every", settings.diagnose.every, 1, MILLION)?;
    whole("eval.patience", eval.patience.unwrap_or(1), 1, MILLION)?;
    whole("eval.every", eval.every, 1, MILLION)?;
    whole("eval.group_size", eval.group_size, 1, 1024)?;
    whole("eval.top_k", eval.top_k.unwrap_or(0), 0, MILLION)?;
    real("eval.top_p", eval.top_p.unwrap_or(1.0), positive(1.0))?;
    eval.temperature
        .filter(|&value| value != 0.0)
        .map_or(Ok(()), |value| real("eval.temperature, unless 0,", value, 0.01..=10.0))
}

fn validate_verifiers(settings: &Settings) -> Result<()> {
    let Settings { verifiers, agent, tasks, environment, .. } = settings;
    if !settings.uses_verifiers() {
        if json!(verifiers) != json!(VerifiersSettings::default()) {
            refuse!("verifiers.taskset must name an installed environment");
        }
        return Ok(());
    }
    if !agent.command.is_empty() || agent.url.is_some() || environment.openenv.is_set() {
        refuse!(
            "a verifiers environment has its own loop, so agent.command, agent.url and environment.openenv cannot be set"
        );
    }
    if tasks.system.is_some() || tasks.system_template.is_some() || tasks.prompt != TaskSettings::default().prompt {
        refuse!(
            "a verifiers environment writes its own prompts; change them under verifiers.config.taskset, not [tasks]"
        );
    }
    if tasks.val_path.is_some() || tasks.test_path.is_some() {
        refuse!(
            "a verifiers environment plays only its own tasks, so tasks.val_path and tasks.test_path cannot be set"
        );
    }
    whole("verifiers.max_tasks", verifiers.max_tasks.unwrap_or(MILLION), 3, MILLION)
}

fn validate_loss(settings: &Settings) -> Result<()> {
    let train = &settings.train;
    let loss = settings.loss();
    let above = |least: f64| (Excluded(least), Included(1e6));
    real("train.clip_low", loss.clip.low, 0.0..=1.0)?;
    real("train.clip_high", loss.clip.high, above(1.0))?;
    train.dual_clip.map_or(Ok(()), |dual| real("train.dual_clip", dual, above(1.0)))?;
    real("train.max_decoupled_weight", train.max_decoupled_weight, above(1.0))?;
    whole("train.norm_length", loss.norm_length, 1, 10 * MILLION)?;
    real("train.kl_coefficient", train.kl_coefficient, 0.0..=1e3)?;
    real("train.entropy_bonus", train.entropy_bonus, 0.0..=1e3)?;
    if train.loss != Surrogate::Ppo && (train.decoupled || train.dual_clip.is_some()) {
        refuse!("train.decoupled and train.dual_clip need train.loss = \"ppo\"");
    }
    if train.loss == Surrogate::Gspo && loss.aggregation != Aggregation::SeqMeanTokenMean {
        refuse!("train.loss = \"gspo\" is defined only with train.aggregation = \"seq-mean-token-mean\"");
    }
    Ok(())
}

fn validate_sampler(settings: &Settings) -> Result<()> {
    let Settings { sampler, rollout, from, .. } = settings;
    Server::new(sampler, "").blame("[sampler]")?;
    real("sampler.max_probe_gap", sampler.max_probe_gap, (Excluded(0.0), Included(100.0)))?;
    if sampler.kind.loads_adapters() && rollout.sampling().truncates() {
        refuse!(
            "a server does not say which tokens top-p or top-k kept, so RL needs rollout.top_p = 1 and rollout.top_k = 0; [eval] can have others"
        );
    }
    if sampler.kind.is_fixed() && (from.policy.is_some() || from.adapter.is_some()) {
        refuse!("this sampler cannot be given an adapter; export the policy with --merged, and serve that");
    }
    Ok(())
}
