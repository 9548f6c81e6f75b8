//! Finds a model's chat templates, as transformers does.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, refuse};
use serde_json::Value;

/// Gives a conversation with tools the form of [`crate::tools::Syntax::Prompted`], for the template that follows it.
const TOOL_PROMPT: &str = include_str!("tool_prompt.jinja");

/// The same, for [`crate::tools::Syntax::GraniteList`].
const LISTED_CALLS: &str = include_str!("listed_calls.jinja");

/// The Jinja of a model's chat templates.
#[derive(Clone)]
pub(crate) struct Sources {
    pub default: String,
    /// For conversations that offer tools, if the model has a template of its own for those.
    pub tool_use: Option<String>,
}

impl Sources {
    /// Files replace whatever `settings`, which is `tokenizer_config.json`, has.
    pub(crate) fn read(folder: &Path, settings: &Value) -> Result<Self> {
        let file = |name: &str| {
            let path = folder.join(name);
            path.exists().then(|| std::fs::read_to_string(&path).blame(path.display())).transpose()
        };
        let mut default = file("additional_chat_templates/default.jinja")?.or(file("chat_template.jinja")?);
        let mut tool_use = file("additional_chat_templates/tool_use.jinja")?;
        if default.is_none() && tool_use.is_none() {
            let saved = &settings["chat_template"];
            let listed =
                |name: &str| saved.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
            let named = |name: &str| listed(name).or(saved[name].as_str());
            default = saved.as_str().or(named("default")).map(str::to_owned);
            tool_use = named("tool_use").map(str::to_owned);
        }
        match default.or(tool_use.clone()) {
            Some(default) => Ok(Self { default, tool_use }),
            None => {
                refuse!("the model in {} has no chat template; use its instruction-tuned release", folder.display())
            }
        }
    }

    /// The default template, made to write the tool prompt itself.
    pub(crate) fn with_tool_prompt(&self) -> String {
        format!("{TOOL_PROMPT}{}", self.default)
    }

    /// The template for tools, made to write calls itself.
    pub(crate) fn with_listed_calls(&self) -> String {
        format!("{LISTED_CALLS}{}", self.tool_use.as_ref().unwrap_or(&self.default))
    }
}

/// transformers marks an assistant's text with `{% generation %}`, which writes nothing and opens a scope, as `with` does.
pub(crate) fn without_generation_tags(source: &str) -> String {
    let tags = source.split_inclusive("%}").map(|piece| {
        let Some((before, tag)) = piece.rsplit_once("{%") else { return piece.to_owned() };
        match tag.trim_matches(|c: char| "-+%}".contains(c) || c.is_whitespace()) {
            "generation" | "endgeneration" => format!("{before}{{%{}", tag.replace("generation", "with")),
            _ => piece.to_owned(),
        }
    });
    tags.collect()
}
