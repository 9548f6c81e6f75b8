//! The person whom the agent serves, from a script or played by a model.

use std::time::Instant;

use anyhow::{Context, Result};
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use rollbook_core::{BlameInput, Message, Role, Task, refuse, value_at};
use rollbook_remote::{Endpoint, Limits};
use serde_json::{Value, json};

use crate::settings::UserSettings;

/// Ends a prompt template that loops without end.
const FUEL: u64 = 1_000_000;

pub(crate) enum User {
    /// Its lines are in this column of the task.
    Scripted(String),
    Played(Box<(UserSettings, Endpoint)>),
}

fn script(task: &Task, column: &str) -> Result<Vec<String>> {
    match task.input.get(column) {
        None => Ok(Vec::new()),
        // A CSV cell can hold a list only as JSON text.
        Some(Value::String(text)) if !text.starts_with("[\"") && text != "[]" => Ok(vec![text.clone()]),
        Some(Value::String(text)) => serde_json::from_str(text).blame(format!("`{column}` is not a list of texts")),
        Some(list) => serde_json::from_value(list.clone()).blame(format!("`{column}` is not a list of texts")),
    }
}

fn instructions(settings: &UserSettings, task: &Task) -> Result<String> {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    jinja.set_fuel(Some(FUEL));
    let own = jinja.render_str(&settings.prompt, Serde(&task.input)).blame("environment.user.prompt")?;
    Ok(format!("{own}\n\nYou write the user's side. When the conversation is over, write only {}", settings.stop))
}

impl User {
    pub(crate) fn new(settings: &UserSettings) -> Result<Option<Self>> {
        let UserSettings { max_concurrency, max_requests_per_second, .. } = *settings;
        match (&settings.script, &settings.url) {
            (None, None) if settings.prompt.is_empty() => Ok(None),
            (Some(column), None) => Ok(Some(Self::Scripted(column.clone()))),
            (None, Some(url))
                if [&settings.model, &settings.prompt, &settings.stop].iter().all(|text| !text.is_empty()) =>
            {
                let limits = Limits { max_seconds: 120.0, max_retries: 4, max_concurrency, max_requests_per_second };
                let endpoint = Endpoint::for_chat(url, settings.api_key_env.as_deref(), limits)?;
                endpoint.check()?;
                Ok(Some(Self::Played(Box::new((settings.clone(), endpoint)))))
            }
            _ => refuse!("set either `script`, or `url`, `model` and `prompt`"),
        }
    }

    /// Fails if it cannot take its part in `task`.
    pub(crate) fn check(&self, task: &Task) -> Result<()> {
        match self {
            Self::Scripted(column) => script(task, column).map(drop),
            Self::Played(played) => instructions(&played.0, task).map(drop),
        }
    }

    /// The user's next message, or `None` if the conversation is over.
    pub(crate) fn reply(
        &self,
        task: &Task,
        messages: &[Message],
        seed: u64,
        deadline: Instant,
    ) -> Result<Option<String>> {
        let said = messages.iter().filter(|message| message.role == Role::User).count();
        let (settings, endpoint) = match self {
            Self::Scripted(column) => return Ok(script(task, column)?.into_iter().nth(said.saturating_sub(1))),
            Self::Played(played) => &**played,
        };
        // It sees what was said to it, and no call, result or reasoning. Many templates want a user to speak first.
        let mut seen = vec![
            json!({"role": "system", "content": instructions(settings, task)?}),
            json!({"role": "user", "content": "Hello."}),
        ];
        for (index, message) in messages.iter().enumerate() {
            let is_addressed = messages.get(index + 1).is_none_or(|next| next.role == Role::User);
            match message.role {
                Role::User => seen.push(json!({"role": "assistant", "content": message.content})),
                Role::Assistant if is_addressed => seen.push(json!({"role": "user", "content": message.content})),
                _ => {}
            }
        }
        let UserSettings { model, temperature, max_tokens, stop, .. } = settings;
        let body = json!({"model": model, "messages": seen, "temperature": temperature, "top_p": 1, "max_tokens": max_tokens, "seed": seed >> 33});
        let answer = endpoint.post("", &body, Some(deadline)).context("the simulated user")?;
        let text = value_at(&answer, "choices.0.message.content")
            .and_then(Value::as_str)
            .context("the simulated user wrote nothing")?;
        let text = text.rsplit("</think>").next().unwrap_or(text).trim();
        Ok((!text.contains(stop.as_str())).then(|| text.to_owned()))
    }
}
