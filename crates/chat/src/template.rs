//! Runs a Jinja chat template as transformers runs it.

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use rollbook_core::Record;
use serde_json::Value;

use crate::python_json::dumps;
use crate::sources::{Sources, without_generation_tags};

const DEFAULT: &str = "the chat template";
const TOOL_USE: &str = "the chat template `tool_use`";
/// Ends a template that loops without end. Real ones use a few hundred per message.
const FUEL: u64 = 50_000_000;

const DAYS_TO_2025: u64 = 20_089;

pub(crate) struct Template {
    environment: Environment<'static>,
    /// Special tokens and the user's options.
    variables: Record,
    pub sources: Sources,
}

impl Template {
    pub(crate) fn new(sources: Sources, variables: Record) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        // minijinja would take none for an empty list.
        environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        // A fixed date, so that neither midnight nor resuming on another day changes a prompt.
        let now = chrono::DateTime::UNIX_EPOCH + chrono::Days::new(DAYS_TO_2025);
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            now.format(format).write_to(&mut text).map(|()| text).map_err(invalid)
        });
        environment.add_template_owned(DEFAULT, without_generation_tags(&sources.default))?;
        if let Some(source) = &sources.tool_use {
            environment.add_template_owned(TOOL_USE, without_generation_tags(source))?;
        }
        Ok(Self { environment, variables, sources })
    }

    /// `prompt` appends the opening of an assistant's turn.
    pub(crate) fn render(&self, messages: Vec<Value>, tools: Option<Vec<Value>>, prompt: bool) -> Result<String> {
        let name = if tools.is_some() && self.sources.tool_use.is_some() { TOOL_USE } else { DEFAULT };
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), tools.into());
        variables.insert("add_generation_prompt".into(), prompt.into());
        Ok(self.environment.get_template(name)?.render(Serde(variables))?)
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Jinja's own filter escapes HTML, which transformers turns off.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    dumps(value, options.get::<Option<usize>>("indent")?.map(|width| width.min(16))).map_err(invalid)
}
