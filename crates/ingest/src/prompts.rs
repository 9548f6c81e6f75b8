//! The messages that a task opens with, from templates over its columns or from a column that lists them.

use anyhow::Result;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior};
use rollbook_core::{BlameInput, Record, Role, content_hash, refuse};
use serde::Serialize;
use serde_json::Value;

use crate::columns;
use crate::message::Saved;
use crate::tasks::{TaskSettings, prompt_column, text};

const PROMPT: &str = "tasks.prompt";
const SYSTEM: &str = "tasks.system_template";
/// Ends a template that loops without end.
const FUEL: u64 = 1_000_000;

pub(crate) struct Prompts<'a> {
    settings: &'a TaskSettings,
    templates: Environment<'a>,
}

/// One message of a prompt.
#[derive(Serialize)]
pub(crate) struct Said {
    role: Role,
    content: String,
}

pub(crate) struct Opening {
    /// The task's own system message.
    pub system: Option<String>,
    /// What stands between that and the prompt, such as worked examples.
    pub history: Vec<Said>,
    pub prompt: String,
}

impl Opening {
    /// Only the prompt counts, since the same question after other instructions or examples still leaks a held-out task.
    pub(crate) fn content_hash(&self) -> String {
        content_hash(&self.prompt)
    }

    /// The id of a task that has none.
    pub(crate) fn id(&self) -> String {
        let before = self.system.iter().chain(self.history.iter().map(|said| &said.content));
        content_hash(&Vec::from_iter(before.chain([&self.prompt]).map(String::as_str)).join("\n"))
    }
}

fn is_message(value: &minijinja::Value) -> bool {
    let has_role =
        value.get_attr("role").is_ok_and(|role| matches!(role.as_str(), Some("system" | "user" | "assistant")));
    has_role && value.get_attr("content").is_ok_and(|content| !content.is_undefined())
}

impl<'a> Prompts<'a> {
    pub(crate) fn new(settings: &'a TaskSettings) -> Result<Self> {
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        templates.set_fuel(Some(FUEL));
        templates.set_formatter(|output, state, value| {
            let is_list =
                value.kind() == ValueKind::Seq && value.get_item_by_index(0).is_ok_and(|first| is_message(&first));
            if is_list || is_message(value) {
                let cause =
                    "messages cannot be written into text; name their column alone, or write the `content` of one";
                return Err(Error::new(ErrorKind::InvalidOperation, cause));
            }
            minijinja::escape_formatter(output, state, value)
        });
        templates.add_template(PROMPT, &settings.prompt).blame(PROMPT)?;
        if let Some(source) = &settings.system_template {
            templates.add_template(SYSTEM, source).blame(SYSTEM)?;
        }
        Ok(Self { settings, templates })
    }

    /// Each variable that the templates read, after the key of its template. With `nested`, one may have dots.
    pub(crate) fn variables(&self, nested: bool) -> Vec<(&str, String)> {
        let mut variables = Vec::new();
        for (key, template) in self.templates.templates() {
            variables.extend(template.undeclared_variables(nested).into_iter().map(|name| (key, name)));
        }
        variables.retain(|(_, name)| self.templates.globals().all(|(global, _)| global != name));
        variables.sort();
        variables
    }

    pub(crate) fn opening(&self, variables: &Record) -> Result<Opening> {
        let render = |key: &str| {
            let text = self.templates.get_template(key)?.render(Serde(variables));
            text.blame(format_args!("{key} cannot be filled in from this row"))
        };
        let system = self.settings.system_template.as_ref().map(|_| render(SYSTEM)).transpose()?;
        let system = system.filter(|text| !text.trim().is_empty());
        let column =
            self.settings.prompt.trim().strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}")).map(str::trim);
        let listed = column.and_then(|column| columns::get(variables, column)?.as_array());
        if let Some(messages) = listed.filter(|messages| messages.iter().any(|first| first.get("role").is_some())) {
            let opening = from_messages(messages).blame(format_args!("`{}`", column.unwrap_or_default()))?;
            return Ok(Opening { system: system.or(opening.system), ..opening });
        }
        if self.settings.prompt == prompt_column() {
            text(variables, "prompt")?;
        }
        Ok(Opening { system, history: Vec::new(), prompt: render(PROMPT)? })
    }
}

fn from_messages(messages: &[Value]) -> Result<Opening> {
    let numbered = (1..).zip(messages).map(|(number, message)| said(message).blame(format_args!("message {number}")));
    let mut history = numbered.collect::<Result<Vec<_>>>()?;
    let Some(last) = history.pop().filter(|last| last.role == Role::User && !last.content.trim().is_empty()) else {
        refuse!("its last message must be the user's, and not empty; an answer cannot be begun for the model");
    };
    let has_system = history.first().is_some_and(|first| first.role == Role::System);
    let system = has_system.then(|| history.remove(0).content);
    Ok(Opening { system, history, prompt: last.content })
}

fn said(message: &Value) -> Result<Said> {
    let mut parts = message["content"].as_array().into_iter().flatten();
    if let Some(part) = parts.find(|part| !part.is_string() && !part["text"].is_string()) {
        refuse!("it has a part of the type {}, and only text is supported", part["type"]);
    }
    let (role, saved) = Saved::read(message.clone())?;
    if role == Role::Tool || !saved.calls.is_empty() || !saved.results.is_empty() {
        refuse!("a prompt cannot hold tool calls or their results");
    }
    if saved.texts.is_empty() {
        refuse!("it has no `content`");
    }
    Ok(Said { role, content: saved.texts.join("\n") })
}
