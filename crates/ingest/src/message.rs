//! One saved message, in the spelling of any provider, framework or benchmark that a format can hold.

use anyhow::{Context, Result};
use rollbook_core::{BlameInput, Record, Role, refuse};
use serde::Deserialize;
use serde_json::Value;

use crate::fields::{first, into_text, is_error, nested, take, take_at, without_secrets};
use crate::json;

/// The fields that can hold what a tool gave.
const RESULTS: &[&str] = &["content", "response", "result", "output"];
const RESULT_BLOCKS: &[&str] = &["toolResult", "functionResponse", "function_response"];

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
    /// The tool that the log says gave it.
    pub name: Option<String>,
    pub text: String,
    pub is_error: bool,
    pub metadata: Record,
}

/// Each list is empty unless the file has it.
#[derive(Default)]
pub(crate) struct Tokens {
    /// The whole context.
    pub prompt_ids: Vec<u32>,
    /// In place of that, what the context has gained since the turn before.
    pub added_ids: Option<Vec<u32>>,
    pub sampled_ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

impl Saved {
    pub(crate) fn read(value: Value) -> Result<(Role, Self)> {
        let Value::Object(mut fields) = nested(value) else { refuse!("it is not a JSON object") };
        unwrap(&mut fields);
        let role = role(take(&mut fields, &["role", "source", "from", "type"]))?;
        let mut saved = Self::default();
        let content = take(&mut fields, &["content", "message", "parts", "contents", "value", "text", "refusal"]);
        if role == Role::Tool && !content.as_ref().is_some_and(has_result_blocks) {
            let content = content.or_else(|| take(&mut fields, RESULTS));
            saved.results.push(result(content, fields)?);
            return Ok((role, saved));
        }
        saved.add_content(content)?;
        for path in ["reasoning_content", "reasoning", "thinking", "additional_kwargs.reasoning_content"] {
            if first(&fields, &[path]).is_some_and(Value::is_string) {
                saved.reasoning.extend(take_at(&mut fields, path).map(into_text));
            }
        }
        if role == Role::Assistant {
            saved.split_reasoning();
        }
        // LangChain has each call twice: parsed, and as the provider wrote it, which has the broken ones too.
        let parsed = take(&mut fields, &["tool_calls", "toolCalls"]);
        let calls = take_at(&mut fields, "additional_kwargs.tool_calls").or(parsed).filter(|calls| calls != "");
        let calls = calls.map(list).transpose().blame("`tool_calls`")?;
        let single =
            ["function_call", "additional_kwargs.function_call"].iter().find_map(|path| take_at(&mut fields, path));
        for listed in calls.into_iter().flatten().chain(single) {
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

    /// As for a sampled turn, only a block that opens the message is reasoning, and it may never be closed.
    fn split_reasoning(&mut self) {
        let Some(text) = self.texts.first_mut() else { return };
        let Some(opened) = text.trim_start().strip_prefix("<think>") else { return };
        let (reasoning, rest) = opened.split_once("</think>").unwrap_or((opened, ""));
        self.reasoning.push(reasoning.trim().to_owned());
        *text = rest.trim_start().to_owned();
    }

    fn add_content(&mut self, content: Option<Value>) -> Result<()> {
        match content {
            Some(Value::Array(blocks)) => blocks.into_iter().try_for_each(|block| self.add_block(block))?,
            Some(block) if block["type"] == "text" => self.add_block(block)?,
            other => self.texts.extend(other.map(into_text)),
        }
        Ok(())
    }

    fn add_block(&mut self, block: Value) -> Result<()> {
        let Value::Object(mut block) = block else {
            self.texts.push(into_text(block));
            return Ok(());
        };
        if let Some(inner) = take(&mut block, &["message_content"]) {
            return self.add_block(inner);
        }
        // Most name a block's kind in `type`. Bedrock and Gemini name it in its only key.
        let kind = block.get("type").and_then(Value::as_str).unwrap_or_default().replace('-', "_");
        let is_thought =
            ["thinking", "reasoning"].contains(&&*kind) || block.get("thought").is_some_and(|mark| mark == true);
        if let Some(used) = take(&mut block, &["toolUse", "functionCall", "function_call"]) {
            self.calls.push(call(used)?);
        } else if kind.ends_with("tool_use") || kind == "tool_call" || kind == "function_call" {
            self.calls.push(call(block.into())?);
        } else if let Some(Value::Object(mut answer)) = take(&mut block, RESULT_BLOCKS) {
            self.results.push(result(take(&mut answer, RESULTS), answer)?);
        } else if is_result_kind(&kind) {
            block.shift_remove("type");
            self.results.push(result(take(&mut block, RESULTS), block)?);
        } else if let Some(thought) = ["thinking", "reasoning", "reasoningContent.reasoningText.text"]
            .iter()
            .find_map(|path| take_at(&mut block, path))
            .or_else(|| is_thought.then(|| take(&mut block, &["text", "content"]))?)
        {
            self.reasoning.push(into_text(thought));
        } else if let Some(text) = take(&mut block, &["text", "json", "refusal"])
            .or_else(|| (kind == "text").then(|| take(&mut block, &["content"]))?)
        {
            self.texts.push(into_text(text));
        } else if let Value::Array(others) = self.metadata.entry("other_blocks").or_insert(Value::Array(Vec::new())) {
            others.push(block.into());
        }
        Ok(())
    }
}

/// Brings up the fields of a message that lies within another object.
fn unwrap(fields: &mut Record) {
    // A choice holds its message beside that message's log-probabilities, and LangChain's forms beside its class.
    let holds = |key: &str, mark: &str| fields.get(key).is_some_and(|inner| inner.get(mark).is_some());
    let wrappers = [("message", "role"), ("content", "parts"), ("data", "content"), ("kwargs", "content")];
    let wrapper = wrappers
        .into_iter()
        .find(|&(key, mark)| holds(key, mark) && (key == "message" || !fields.contains_key("role")));
    if let Some(Value::Object(inner)) = wrapper.and_then(|(key, _)| take(fields, &[key])) {
        let class = fields.get("id").and_then(|path| path.as_array()?.last()).cloned();
        if let Some(class) = class.filter(|_| fields.contains_key("lc")) {
            fields.insert("type".into(), class);
            fields.shift_remove("id");
        }
        fields.extend(inner);
    }
}

fn role(name: Option<Value>) -> Result<Role> {
    let Some(name) = name.map(into_text) else { refuse!("it has no `role`") };
    Ok(match name.trim().to_lowercase().trim_end_matches("chunk").trim_end_matches("message") {
        "system" | "developer" => Role::System,
        "user" | "human" => Role::User,
        "assistant" | "agent" | "ai" | "model" | "gpt" | "chatbot" => Role::Assistant,
        "tool" | "tool_result" | "function" | "ipython" | "observation" => Role::Tool,
        // mini-swe-agent closes a run with a note of its own under this role.
        "exit" => Role::System,
        _ => refuse!("the role `{}` is not system, user, assistant or tool", name.chars().take(40).collect::<String>()),
    })
}

pub(crate) fn list(value: Value) -> Result<Vec<Value>> {
    match nested(value) {
        Value::Array(items) => Ok(items),
        _ => refuse!("it is not a list"),
    }
}

fn is_result_kind(kind: &str) -> bool {
    kind.ends_with("tool_result") || ["tool-result", "tool_call_response"].contains(&kind)
}

fn has_result_blocks(content: &Value) -> bool {
    let is_result = |block: &Value| {
        block["type"].as_str().is_some_and(is_result_kind) || RESULT_BLOCKS.iter().any(|key| block[key].is_object())
    };
    content.as_array().is_some_and(|blocks| blocks.iter().any(is_result))
}

fn call(value: Value) -> Result<SavedCall> {
    let Value::Object(mut fields) = nested(value) else { refuse!("a tool call is not a JSON object") };
    if let Some(Value::Object(inner)) = take(&mut fields, &["tool_call"]) {
        fields = inner;
    }
    let id = take(&mut fields, &["call_id", "id", "tool_call_id", "toolUseId", "toolCallId"]).map(into_text);
    match take(&mut fields, &["function", "custom"]).map(nested) {
        Some(Value::Object(function)) => fields = function,
        Some(name) => _ = fields.entry("name").or_insert(name),
        None => {}
    }
    let Some(name) = take(&mut fields, &["name", "function_name", "tool_name", "toolName"]).map(into_text) else {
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
    let names = ["tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "call_id", "source_call_id", "id"];
    let call_id = take(&mut fields, &names).or_else(|| take_at(&mut fields, "tool_call_ids.0")).map(into_text);
    fields.shift_remove("tool_call_ids");
    let name =
        first(&fields, &["name", "function", "tool_name", "toolName"]).and_then(Value::as_str).map(str::to_owned);
    let is_error = ["is_error", "isError", "error"].iter().filter_map(|name| fields.get(*name)).any(is_error)
        || fields.get("status").is_some_and(|status| status == "error" || status == "failed");
    // Inspect shows the model the error's message in place of the content.
    let error = first(&fields, &["error.message", "error"]).filter(|error| is_error && error.is_string());
    let content = content.filter(|content| content != "").or(error.cloned());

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
        name,
        text: blocks.texts.join("\n"),
        is_error,
        metadata: blocks.metadata,
    })
}

impl Tokens {
    fn take_from(fields: &mut Record) -> Result<Self> {
        let mut first = |paths: &[&str]| paths.iter().find_map(|path| take_at(fields, path));
        let prompt = first(&["prompt_token_ids", "metrics.prompt_token_ids", "tokens.prompt_ids"]);
        let added = first(&["tokens.added_ids"]);
        let sampled = first(&[
            "token_ids",
            "completion_token_ids",
            "generation_token_ids",
            "metrics.completion_token_ids",
            "tokens.completion_ids",
        ]);
        let logprobs = first(&[
            "logprobs.content",
            "metrics.logprobs",
            "tokens.completion_logprobs",
            "generation_log_probs",
            "logprobs",
        ]);
        let ids = |ids: Option<Value>| ids.map_or(Ok(Vec::new()), Vec::<u32>::deserialize).blame("its token ids");
        let mut tokens = Self {
            prompt_ids: ids(prompt)?,
            added_ids: added.map(|added| ids(Some(added))).transpose()?,
            sampled_ids: ids(sampled)?,
            logprobs: Vec::new(),
        };

        let entries = logprobs.as_ref().and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        for entry in entries {
            tokens.logprobs.push(match entry.get("logprob").unwrap_or(entry) {
                Value::Null => f32::NAN,
                lowest if lowest == "-Infinity" => f32::NEG_INFINITY,
                other => other.as_f64().context("it is not a number").blame("a log-probability")? as f32,
            });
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
