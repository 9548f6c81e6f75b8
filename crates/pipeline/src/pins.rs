//! What a pipeline file decides for the life of its run, and what it may change. The values are stored, so their form must never change.

use rollbook_core::{Record, fingerprint};
use rollbook_journal::{Journal, Pin, Pins};
use rollbook_query::Script;
use rollbook_settings::Settings;
use serde_json::{Value, json};

use crate::file::Pipeline;
use crate::scripts::Scripts;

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
        (Pin::LoraExperts, model.lora_experts.to_string()),
        (Pin::Quantize, model.quantize.map_or("none".to_owned(), |bits| bits.to_string())),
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
pub(crate) fn of_task_query(pipeline: &Pipeline, journal: &Journal) -> String {
    let tasks = &pipeline.settings.tasks;
    let first =
        json!([tasks.val_share, tasks.test_share, tasks.id, tasks.family, tasks.system, tasks.prompt, tasks.expected]);
    // A run that uses none of these keeps the value that it was first pinned with.
    let later = json!([tasks.val_count, tasks.test_count, tasks.split_by, tasks.system_template, tasks.gold_query]);
    let is_unused = later.as_array().into_iter().flatten().all(Value::is_null);
    let reading = if is_unused { first } else { json!([first, later, tasks.val_values, tasks.test_values]) };
    let Some(query) = &pipeline.scripts.tasks else {
        return if pipeline.settings.makes_tasks() { fingerprint(reading) } else { "none".to_owned() };
    };
    // Release d311aea hashed the query's comments and spacing too.
    let verbatim = fingerprint(json!([query.text, reading]));
    if journal.has_pinned(Pin::TaskQuery, &verbatim) { verbatim } else { fingerprint(json!([query.code(), reading])) }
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

/// Whether two values of [`of_warm_up`] differ at most in their query's comments and spacing.
pub(crate) fn is_same_warm_up(a: &str, b: &str) -> bool {
    let plain = |json: &str| {
        let mut settings: Value = serde_json::from_str(json).ok()?;
        let query = settings.get_mut("query")?;
        *query = query.as_str().map(|text| Script::new("", text).code()).into();
        Some(settings)
    };
    plain(a) == plain(b)
}

/// Gives the settings that shape a step and may change between steps, unless the run has recorded just these.
pub(crate) fn new_settings(pipeline: &Pipeline, journal: &Journal) -> Option<Record> {
    let settings = &pipeline.settings;
    let sections = [
        ("rollout", json!(settings.rollout)),
        ("curriculum", json!(settings.curriculum)),
        ("advantage", json!(settings.advantage)),
        ("train", json!(settings.train)),
        ("optimizer", json!(settings.optimizer)),
    ];
    let mut now = Record::new();
    for (section, keys) in sections {
        now.extend(
            keys.as_object().into_iter().flatten().map(|(key, value)| (format!("{section}.{key}"), value.clone())),
        );
    }
    let Scripts { curriculum, method, filter, .. } = &pipeline.scripts;
    for (key, script) in [("curriculum.method", curriculum), ("advantage.method", method), ("train.filter", filter)] {
        now.insert(key.to_owned(), format!("{}@{}", script.name, script.version(&Value::Null)).into());
    }
    (journal.recorded_settings() != Some(&now)).then_some(now)
}
