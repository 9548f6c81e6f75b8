//! What a pipeline file decides for the life of its run. The values are stored, so their form must never change.

use rollbook_core::fingerprint;
use rollbook_journal::{Pin, Pins};
use rollbook_settings::Settings;
use serde_json::{Value, json};

use crate::file::Pipeline;

/// Gives the pins that need no other file, and which every stage therefore checks.
pub(crate) fn of_settings(pipeline: &Pipeline) -> Pins {
    let settings @ Settings { seed, model, from, tasks, sampler, .. } = &pipeline.settings;
    let source = match pipeline.model_folder {
        Some(_) => "a folder".to_owned(),
        None => format!("{}@{}", model.name, model.revision),
    };
    let fixed_policy = settings.fixed_model().map(|name| format!("{name} on {}", json!(sampler.kind)));
    let mut pins = Pins::from([
        (Pin::Seed, seed.to_string()),
        (Pin::HeldOutShares, format!("{} and {}", tasks.val_share, tasks.test_share)),
        (Pin::ModelSource, source),
        (Pin::FixedPolicy, fixed_policy.unwrap_or("none".to_owned())),
        (Pin::LoraRank, model.lora_rank.to_string()),
        (Pin::LoraAlpha, model.lora_alpha.to_string()),
        (Pin::TemplateOptions, Value::from(model.template_options.clone()).to_string()),
        (Pin::Evaluation, pipeline.scripts.evaluation.label()),
    ]);
    // A fork can be resumed by its name alone.
    if let Some(policy) = &from.policy {
        pins.insert(Pin::Start, format!("{policy} {} its optimizer", if from.optimizer { "with" } else { "without" }));
    }
    pins
}

/// Gives the value of [`Pin::TaskQuery`]. It leaves out paths, which differ with the working folder.
pub(crate) fn of_task_query(pipeline: &Pipeline) -> String {
    let Some(query) = &pipeline.scripts.tasks else { return "none".to_owned() };
    let tasks = &pipeline.settings.tasks;
    let first =
        json!([tasks.val_share, tasks.test_share, tasks.id, tasks.family, tasks.system, tasks.prompt, tasks.expected]);
    // A run that uses none of these keeps the value that it was first pinned with.
    let later = json!([tasks.val_count, tasks.test_count, tasks.split_by, tasks.system_template, tasks.gold_query]);
    let is_unused = later.as_array().into_iter().flatten().all(Value::is_null);
    let reading = if is_unused { first } else { json!([first, later, tasks.val_values, tasks.test_values]) };
    fingerprint(json!([query.text, reading]))
}

/// Gives what a warm-up was made with. It leaves out the path of the demonstrations, whose content is pinned.
pub(crate) fn of_warm_up(pipeline: &Pipeline) -> Value {
    let sft = &pipeline.settings.sft;
    json!({
        "query": pipeline.scripts.sft.as_ref().map(|query| &query.text),
        "steps": sft.steps,
        "batch_size": sft.batch_size,
        "learning_rate": sft.learning_rate,
        "warmup_steps": sft.warmup_steps,
    })
}
