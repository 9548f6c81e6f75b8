//! One saved message, in any of the spellings of OpenAI, Anthropic, Bedrock, tau2-bench, verifiers and ATIF.

use anyhow::Result;
use rollbook_core::{BlameInput, Record, Role, refuse};
use serde::Deserialize;
use serde_json::Value;

use crate::fields::{into_text, take, take_at, unpack, without_secrets};
use crate::json;

/// A message before its calls and results are paired.
#[derive(Default)]
pub(crate) struct Saved {
    pub texts: Vec<String>,
    pub reasoning: Vec<String>,
    pub calls: Vec<SavedCall>,
    /// Results that it holds as blocks. They precede its own text.
    pub results: Vec<SavedResult>,
    /// Results that it holds as ATIF's observation. They follow it.
    pub observations: Vec<SavedResult>,
    pub tokens: Tokens,
    pub metadata: Record,
}

pub(crate) struct SavedCall {
    pub id: Option<String>,
    pub name: Option<String>,
    /// JSON, unless the model wrote something else.
    pub arguments: String,
}

pub(crate) struct SavedResult {
    pub call_id: Option<String>,
    pub text: String,
    pub is_error: bool,
    pub metadata: Record,
}

/// Each list is empty unless the file has it.
#[derive(Default)]
pub(crate) struct Tokens {
    /// The whole context.
    pub prompt_ids: Vec<u32>,
    pub sampled_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

impl Saved {
    pub(crate) fn read(value: Value) -> Result<(Role, Self)> {
        let Ok(Value::Object(mut fields)) = unpack(value) else { refuse!("it is not a JSON object") };
        // A choice in a response holds its message beside that message's log-probabilities.
        if fields.get("message").is_some_and(|message| message.get("role").is_some())
            && let Some(Value::Object(message)) = take(&mut fields, &["message"])
        {
            fields.extend(message);
        }
        let role = role(take(&mut fields, &["role", "source"]))?;
        let mut saved = Self::default();
        let content = take(&mut fields, &["content", "message"]);
        if role == Role::Tool && !content.as_ref().is_some_and(has_result_blocks) {
            saved.results.push(result(content, fields)?);
            return Ok((role, saved));
        }
        saved.add_content(content)?;
        for name in ["reasoning_content", "reasoning"] {
            if fields.get(name).is_some_and(Value::is_string) {
                saved.reasoning.extend(take(&mut fields, &[name]).map(into_text));
            }
        }
        let calls = take(&mut fields, &["tool_calls"]).map(list).transpose().blame("`tool_calls`")?;
        for listed in calls.into_iter().flatten().chain(take(&mut fields, &["function_call"])) {
            saved.calls.push(call(listed)?);
        }
        for observed in take_at(&mut fields, "observation.results").map(list).transpose()?.into_iter().flatten() {
            let Value::Object(mut observed) = observed else { refuse!("an observation is not a JSON object") };
            saved.observations.push(result(take(&mut observed, &["content"]), observed)?);
        }
        if role == Role::Assistant {
            saved.tokens = Tokens::take_from(&mut fields)?;
        }
        fields.retain(|_, value| !value.as_object().is_some_and(Record::is_empty));
        saved.metadata.extend(without_secrets(fields));
        Ok((role, saved))
    }

    fn add_content(&mut self, content: Option<Value>) -> Result<()> {
        match content {
            Some(Value::Array(blocks)) => blocks.into_iter().try_for_each(|block| self.add_block(block))?,
            other => self.texts.extend(other.map(into_text)),
        }
        Ok(())
    }

    fn add_block(&mut self, block: Value) -> Result<()> {
        let Value::Object(mut block) = block else {
            self.texts.push(into_text(block));
            return Ok(());
        };
        // Anthropic names a block's kind in `type`, and Bedrock in its only key.
        let kind = block.get("type").and_then(Value::as_str).unwrap_or_default().to_owned();
        if let Some(used) = take(&mut block, &["toolUse"]) {
            self.calls.push(call(used)?);
        } else if kind.ends_with("tool_use") {
            self.calls.push(call(block.into())?);
        } else if let Some(Value::Object(mut answer)) = take(&mut block, &["toolResult"]) {
            self.results.push(result(take(&mut answer, &["content"]), answer)?);
        } else if kind.ends_with("tool_result") {
            block.shift_remove("type");
            self.results.push(result(take(&mut block, &["content"]), block)?);
        } else if let Some(thought) =
            ["thinking", "reasoningContent.reasoningText.text"].iter().find_map(|path| take_at(&mut block, path))
        {
            self.reasoning.push(into_text(thought));
        } else if let Some(text) = take(&mut block, &["text", "json", "refusal"]) {
            self.texts.push(into_text(text));
        } else if let Value::Array(others) = self.metadata.entry("other_blocks").or_insert(Value::Array(Vec::new())) {
            others.push(block.into());
        }
        Ok(())
    }
}

fn role(name: Option<Value>) -> Result<Role> {
    let Some(name) = name.map(into_text) else { refuse!("it has no `role`") };
    Ok(match name.trim().to_lowercase().as_str() {
        "system" | "developer" => Role::System,
        "user" | "human" => Role::User,
        "assistant" | "agent" | "ai" | "model" => Role::Assistant,
        "tool" | "tool_result" | "function" | "ipython" => Role::Tool,
        // mini-swe-agent closes a run with a note of its own under this role.
        "exit" => Role::System,
        _ => refuse!("the role `{}` is not system, user, assistant or tool", name.chars().take(40).collect::<String>()),
    })
}

pub(crate) fn list(value: Value) -> Result<Vec<Value>> {
    match unpack(value) {
        Ok(Value::Array(items)) => Ok(items),
        _ => refuse!("it is not a list"),
    }
}

fn has_result_blocks(content: &Value) -> bool {
    let is_result = |block: &Value| block["type"] == "tool_result" || block["toolResult"].is_object();
    content.as_array().is_some_and(|blocks| blocks.iter().any(is_result))
}

fn call(value: Value) -> Result<SavedCall> {
    let Ok(Value::Object(mut fields)) = unpack(value) else { refuse!("a tool call is not a JSON object") };
    let id = take(&mut fields, &["id", "tool_call_id", "toolUseId"]).map(into_text);
    if let Some(Value::Object(function)) = take(&mut fields, &["function", "custom"]) {
        fields = function;
    }
    let Some(name) = take(&mut fields, &["name", "function_name"]).map(into_text) else {
        refuse!("a tool call has no name");
    };
    let arguments = take(&mut fields, &["arguments", "input", "args", "parameters"]).map(into_text);
    let arguments = arguments.filter(|text| name.is_empty() || !text.trim().is_empty()).unwrap_or("{}".into());
    // One spelling for all, so that equal calls compare equal in SQL. A long number would lose digits by it.
    let arguments = match serde_json::from_str::<Record>(&arguments) {
        Ok(parsed) if !name.is_empty() && json::exact(&arguments) == arguments => Value::from(parsed).to_string(),
        _ => arguments,
    };
    Ok(SavedCall { id: id.filter(|id| !id.is_empty()), name: Some(name).filter(|name| !name.is_empty()), arguments })
}

fn result(content: Option<Value>, mut fields: Record) -> Result<SavedResult> {
    let names = ["tool_call_id", "tool_use_id", "toolUseId", "source_call_id", "id"];
    let call_id = take(&mut fields, &names).or_else(|| take_at(&mut fields, "tool_call_ids.0")).map(into_text);
    fields.shift_remove("tool_call_ids");
    let is_error = ["is_error", "error"].iter().any(|name| fields.get(*name).is_some_and(|mark| mark == true))
        || fields.get("status").is_some_and(|status| status == "error");

    // A list can be content blocks, or simply what the tool returned.
    let is_block =
        |item: &Value| ["text", "json", "image", "image_url", "source"].iter().any(|key| item.get(key).is_some());
    let has_only_block_keys =
        |item: &Value| item.get("type").is_some() || item.as_object().is_some_and(|keys| keys.len() == 1);
    let mut blocks = Saved::default();
    match content {
        Some(Value::Array(items))
            if !items.is_empty() && items.iter().all(|item| is_block(item) && has_only_block_keys(item)) =>
        {
            blocks.add_content(Some(items.into()))?
        }
        other => blocks.texts.extend(other.map(into_text)),
    }
    blocks.metadata.extend(without_secrets(fields));
    Ok(SavedResult {
        call_id: call_id.filter(|id| !id.is_empty()),
        text: blocks.texts.join("\n"),
        is_error,
        metadata: blocks.metadata,
    })
}

impl Tokens {
    fn take_from(fields: &mut Record) -> Result<Self> {
        let mut first = |paths: &[&str]| paths.iter().find_map(|path| take_at(fields, path));
        let prompt = first(&["prompt_token_ids", "metrics.prompt_token_ids", "tokens.prompt_ids"]);
        let sampled =
            first(&["token_ids", "completion_token_ids", "metrics.completion_token_ids", "tokens.completion_ids"]);
        let logprobs = first(&["logprobs.content", "metrics.logprobs", "tokens.completion_logprobs", "logprobs"]);
        let ids = |ids: Option<Value>| ids.map_or(Ok(Vec::new()), Vec::<u32>::deserialize).blame("its token ids");
        let mut tokens = Self { prompt_ids: ids(prompt)?, sampled_ids: ids(sampled)?, logprobs: Vec::new() };

        let entries = logprobs.as_ref().and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        for entry in entries {
            let Some(logprob) = entry.get("logprob").unwrap_or(entry).as_f64() else {
                refuse!("a log-probability is not a number");
            };
            tokens.logprobs.push(logprob as f32);
        }
        if tokens.sampled_ids.is_empty() {
            // vLLM can spell each token as its id, and llama.cpp gives the id beside it.
            let id = |entry: &Value| match entry["token"].as_str()?.strip_prefix("token_id:") {
                Some(id) => id.parse().ok(),
                None => u32::try_from(entry["id"].as_u64()?).ok(),
            };
            tokens.sampled_ids = entries.iter().map(id).collect::<Option<_>>().unwrap_or_default();
        }
        let ids = tokens.sampled_ids.len();
        let logprobs = tokens.logprobs.len();
        if ids != logprobs && ids.min(logprobs) > 0 {
            refuse!("it has {ids} token ids and {logprobs} log-probabilities");
        }
        Ok(tokens)
    }
}
