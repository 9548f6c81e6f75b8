//! A model behind an OpenAI-compatible endpoint: a prompted judge, or a reward model.

use std::sync::Arc;

use anyhow::{Context, Result};
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use rollbook_core::{BlameInput, Missing, Record, Score, refuse, tagged, value_at};
use rollbook_remote::{Endpoint, Limits};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Scorer, Session, Verdict, check_limits};

/// Ends a prompt template that loops without end.
const FUEL: u64 = 10_000_000;

/// The keys of a model's TOML file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    url: String,
    model: String,
    api_key_env: Option<String>,
    /// Makes it a judge. Without one, it is a reward model.
    pub prompt: Option<String>,
    scale: Option<[f64; 2]>,
    score_at: String,
    /// Further fields of each request.
    request: Record,
    max_seconds: f64,
    max_retries: u32,
    max_concurrency: usize,
    max_requests_per_second: Option<f64>,
    /// Variables of the prompt.
    pub params: Record,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self {
            url: String::new(),
            model: String::new(),
            api_key_env: None,
            prompt: None,
            scale: None,
            score_at: "data.0.data".into(),
            request: Record::new(),
            max_seconds: 120.0,
            max_retries: 4,
            max_concurrency: 8,
            max_requests_per_second: None,
            params: Record::new(),
        }
    }
}

/// A model that scores rollouts.
#[derive(Clone)]
pub struct Model {
    settings: ModelSettings,
    templates: Arc<Environment<'static>>,
    endpoint: Arc<Endpoint>,
}

impl Model {
    /// Checks the settings, and sends nothing.
    pub fn new(settings: ModelSettings) -> Result<Self> {
        let ModelSettings { url, model, api_key_env, prompt, scale, .. } = &settings;
        let ModelSettings { max_seconds, max_retries, max_concurrency, max_requests_per_second, .. } = settings;
        if url.is_empty() || model.is_empty() {
            refuse!("it must set `model`, and `url` to an http:// or https:// address");
        } else if scale.is_some_and(|[low, high]| !(high - low).is_normal() || high < low) {
            refuse!("`scale` must be the lowest score and then the highest");
        }
        check_limits(max_seconds, max_concurrency)?;
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        templates.set_fuel(Some(FUEL));
        if let Some(prompt) = prompt {
            templates.add_template_owned("prompt", prompt.clone()).blame("`prompt`")?;
        }
        let open = if prompt.is_some() { Endpoint::for_chat } else { Endpoint::new };
        let endpoint = open(
            url,
            api_key_env.as_deref(),
            Limits { max_seconds, max_retries, max_concurrency, max_requests_per_second },
        )?;
        Ok(Self { settings, templates: Arc::new(templates), endpoint: Arc::new(endpoint) })
    }

    fn verdict(&self, reply: &Value) -> Result<Verdict> {
        let ModelSettings { prompt, scale, score_at, .. } = &self.settings;
        let (number, reason) = if prompt.is_some() {
            let message = value_at(reply, "choices.0.message")
                .with_context(|| format!("the answer is not a chat completion: {:.300}", reply.to_string()))?;
            let text = message["content"].as_str().unwrap_or_default();
            let conclusion = text.rsplit("</think>").next().unwrap_or(text);
            (tagged(conclusion, "score").unwrap_or(conclusion).trim().parse::<f64>().ok(), Some(text.to_owned()))
        } else {
            // A reward model that scores every token has read the whole episode at the last.
            let lists = std::iter::successors(value_at(reply, score_at), |value| value.as_array()?.last());
            let Some(number) = lists.last().and_then(Value::as_f64) else {
                refuse!("the answer has no number at `{score_at}`")
            };
            (Some(number), None)
        };
        let scaled = number.filter(|number| number.is_finite()).and_then(|number| match *scale {
            Some([low, high]) => (low..=high).contains(&number).then(|| (number - low) / (high - low)),
            None => Some(number),
        });
        Ok(Verdict { score: Score::from(scaled.ok_or(Missing::Unreadable)), reason })
    }
}

impl Scorer for Model {
    fn identity(&self) -> Value {
        let ModelSettings { model, prompt, scale, score_at, request, params, .. } = &self.settings;
        json!({"model": model, "prompt": prompt, "scale": scale, "score_at": score_at, "request": request, "params": params})
    }

    fn check(&self, example: Value) -> Result<()> {
        self.endpoint.check()?;
        let Ok(template) = self.templates.get_template("prompt") else { return Ok(()) };
        let is_known = |name: &String| {
            ["transcript", "params"].contains(&name.as_str())
                || example.get(name).is_some()
                || self.templates.globals().any(|(global, _)| global == name)
        };
        match template.undeclared_variables(false).into_iter().filter(|name| !is_known(name)).min() {
            Some(name) => refuse!("`prompt` reads `{name}`, which a rollout does not have"),
            None => Ok(()),
        }
    }

    /// The messages of the request.
    fn input(&self, mut rollout: Value) -> Result<Value> {
        let Ok(template) = self.templates.get_template("prompt") else { return Ok(rollout["messages"].take()) };
        (rollout["transcript"], rollout["params"]) =
            (transcript(&rollout["messages"]).into(), self.settings.params.clone().into());
        // Jinja would write "None", which a judge would take for the answer.
        if rollout["final_text"].is_null() {
            rollout["final_text"] = "".into();
        }
        Ok(json!([{"role": "user", "content": template.render(Serde(&rollout)).blame("`prompt`")?}]))
    }

    fn max_concurrency(&self) -> usize {
        self.settings.max_concurrency
    }

    fn session(&self) -> Result<Box<dyn Session>> {
        Ok(Box::new(self.clone()))
    }
}

impl Session for Model {
    fn score(&mut self, messages: &Value) -> Result<Verdict> {
        let mut body = self.settings.request.clone();
        body.extend([
            ("model".to_owned(), self.settings.model.as_str().into()),
            ("messages".to_owned(), messages.clone()),
        ]);
        self.verdict(&self.endpoint.post("", &body.into(), None)?)
    }
}

/// Every line of content is indented, so that none can pass for another speaker's heading.
fn transcript(messages: &Value) -> String {
    let mut lines = Vec::new();
    for message in messages.as_array().into_iter().flatten() {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]);
        let calls = calls.map(|call| format!("call {} {}", text(&call["name"]), text(&call["arguments"])));
        lines.push(format!("[{}]", text(&message["role"])));
        for part in [text(&message["content"])].into_iter().chain(calls) {
            lines.extend(part.lines().map(|line| format!("  {line}")));
        }
    }
    lines.join("\n")
}
