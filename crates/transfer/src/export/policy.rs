//! A stored policy as a folder, with all that it needs to behave as it did in training.

use std::path::Path;

use anyhow::{Context, Result};
use rollbook_chat::Chat;
use rollbook_core::{BlameInput, Progress, Record, ToolSpec, refuse};
use rollbook_journal::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, FoundPolicy, Journal, PolicyChoice, PolicyId};
use rollbook_model::{AdapterFiles, Config, ModelFiles, chat_files};
use rollbook_store::Store;
use rollbook_store::rows::PolicyRow;
use serde::Deserialize;
use serde_json::{Value, json};

/// The part of `policies.settings` that exporting needs.
#[derive(Deserialize)]
struct Trained {
    model: TrainedModel,
    rollout: TrainedRollout,
    system: Option<String>,
    tools: Vec<ToolSpec>,
}

#[derive(Deserialize)]
struct TrainedModel {
    template_options: Record,
    quantize: Option<usize>,
}

#[derive(Deserialize)]
struct TrainedRollout {
    temperature: f64,
    top_p: f64,
    top_k: usize,
    max_turns: usize,
    max_tokens_per_turn: usize,
}

/// Writes the policy that `choice` names into the new `folder`, as a PEFT adapter or merged into its base
/// model. Returns the policy's version.
pub fn export_policy(
    store: &Store,
    choice: &str,
    is_merged: bool,
    folder: &Path,
    progress: &dyn Progress,
) -> Result<String> {
    let FoundPolicy { journal, policy, .. } = PolicyChoice::parse(choice).or_best().find(store)?;
    let row = journal.policy_row(policy)?;
    if folder.exists() && folder.read_dir().map_or(true, |mut entries| entries.next().is_some()) {
        refuse!("{} already exists; name a new or empty folder", folder.display());
    }
    // Built beside its place and then moved, so that a failure leaves no half of a model.
    let parent = std::path::absolute(folder)?.with_file_name("");
    std::fs::create_dir_all(&parent).blame(parent.display())?;
    let scratch = tempfile::tempdir_in(&parent).blame(parent.display())?;
    let staged = scratch.path().join("policy");
    write_files(&journal, policy, &row, is_merged, &staged, progress)
        .with_context(|| format!("nothing was written to {}", folder.display()))?;
    std::fs::rename(&staged, folder).blame(folder.display())?;
    Ok(row.policy_version)
}

fn write_files(
    journal: &Journal,
    policy: PolicyId,
    row: &PolicyRow,
    is_merged: bool,
    staged: &Path,
    progress: &dyn Progress,
) -> Result<()> {
    std::fs::create_dir(staged)?;
    for name in chat_files() {
        if let Some(bytes) = journal.policy_file(PolicyId::BASE, name)? {
            std::fs::create_dir_all(staged.join(name).with_file_name(""))?;
            std::fs::write(staged.join(name), bytes)?;
        }
    }
    let trained: Trained = serde_json::from_str(&row.settings)?;
    write_settings(row, &trained, staged)?;
    let adapter = journal.adapter(policy)?.map(|files| AdapterFiles { config: files.config, weights: files.weights });
    match (adapter, is_merged) {
        (adapter, true) => {
            let mut files = ModelFiles::pinned(&row.base_model, &row.base_revision, &row.policy_version, progress)?;
            files.config.quantize(trained.model.quantize);
            files.write_merged(adapter.as_ref(), staged)?;
        }
        (Some(adapter), false) => {
            if let Some(bits) = trained.model.quantize {
                progress.note(&format!(
                    "the adapter was trained on weights of {bits} bits, so on the published ones it is not quite the same policy; --merged is"
                ));
            }
            if let Some(renamed) = adapter.for_server(&Config::read(&staged.join("config.json"))?)? {
                write_adapter(renamed, &staged.join("vllm"))?;
                progress.note(
                    "give vLLM the folder `vllm` within the export; it would pass over the names that PEFT needs",
                );
            }
            // Beside an adapter, this would make transformers look for a whole model.
            std::fs::remove_file(staged.join("config.json"))?;
            name_plain_tokenizer(&staged.join("tokenizer_config.json"))?;
            write_adapter(adapter, staged)?;
        }
        (None, false) => refuse!("{} is the base model, and has no adapter; pass --merged", row.policy_version),
    }
    Ok(())
}

/// Makes transformers take `tokenizer.json` as it is. With no `config.json` to overrule it, the class that a model names may
/// split text by rules of its own, as Granite's `GPT2Tokenizer` does.
fn name_plain_tokenizer(path: &Path) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    let mut settings: Record = serde_json::from_slice(&std::fs::read(path)?).blame(path.display())?;
    settings.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    // Before transformers 5, that class also gives `token_type_ids`, which `generate` refuses.
    settings.entry("model_input_names").or_insert(json!(["input_ids", "attention_mask"]));
    Ok(std::fs::write(path, serde_json::to_vec_pretty(&settings)?)?)
}

fn write_adapter(adapter: AdapterFiles, folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join(ADAPTER_CONFIG), adapter.config)?;
    std::fs::write(folder.join(ADAPTER_WEIGHTS), adapter.weights)
}

/// The base model's own sampling defaults are replaced whole, since any of them would change the policy.
fn write_settings(row: &PolicyRow, Trained { model, rollout, system, tools }: &Trained, folder: &Path) -> Result<()> {
    let chat = Chat::read(folder, tools, &model.template_options)?;
    if let Some(template) = chat.template_with_tool_prompt()? {
        std::fs::write(folder.join("chat_template.jinja"), template)?;
        // Either would be chosen before that one.
        std::fs::remove_dir_all(folder.join("additional_chat_templates")).ok();
    }
    let mut stop_ids = chat.stop_ids().to_vec();
    stop_ids.sort_unstable();
    stop_ids.dedup();
    let generation = json!({
        "do_sample": true,
        "temperature": rollout.temperature,
        "top_p": rollout.top_p,
        "top_k": rollout.top_k,
        "max_new_tokens": rollout.max_tokens_per_turn,
        "eos_token_id": stop_ids,
    });
    let about = json!({
        "policy_version": row.policy_version,
        "base_model": row.base_model,
        "base_revision": row.base_revision,
        "quantize": model.quantize,
        "system": system,
        "tools": tools.iter().map(|tool| json!({"type": "function", "function": tool})).collect::<Value>(),
        "tool_prompt": chat.tool_prompt()?,
        "template_options": model.template_options,
        "max_turns": rollout.max_turns,
    });
    for (name, value) in [("generation_config.json", generation), ("rollbook.json", about)] {
        std::fs::write(folder.join(name), serde_json::to_vec_pretty(&value)?)?;
    }
    Ok(())
}
