//! A model behind an OpenAI-compatible endpoint: a prompted judge, or a reward model.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use rollbook_core::{BadInput, BlameInput, Missing, Record, Score, refuse, tagged, value_at};
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Scorer, Session, Verdict, check_limits};

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 16 << 20;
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
            params: Record::new(),
        }
    }
}

/// A model that scores rollouts.
#[derive(Clone)]
pub struct Model {
    settings: ModelSettings,
    templates: Arc<Environment<'static>>,
    agent: Agent,
}

impl Model {
    /// Checks the settings, and sends nothing.
    pub fn new(mut settings: ModelSettings) -> Result<Self> {
        let ModelSettings { url, model, prompt, scale, max_retries, .. } = &mut settings;
        if !url.starts_with("http://") && !url.starts_with("https://") || model.is_empty() {
            refuse!("it must set `model`, and `url` to an http:// or https:// address");
        } else if url.contains('@') {
            refuse!("`url` must hold no password; name the variable that has the key in `api_key_env`");
        } else if scale.is_some_and(|[low, high]| !(high - low).is_normal() || high < low) {
            refuse!("`scale` must be the lowest score and then the highest");
        } else if *max_retries > 20 {
            refuse!("max_retries is {max_retries}, and must be at most 20");
        }
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        templates.set_fuel(Some(FUEL));
        if let Some(prompt) = prompt {
            templates.add_template_owned("prompt", prompt.clone()).blame("`prompt`")?;
            if !url.contains("/chat/completions") {
                *url = format!("{}/chat/completions", url.trim_end_matches('/'));
            }
        }
        let agent = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(check_limits(settings.max_seconds, settings.max_concurrency)?));
        Ok(Self { settings, templates: Arc::new(templates), agent: agent.build().into() })
    }

    fn key(&self) -> Result<Option<String>> {
        let Some(name) = &self.settings.api_key_env else { return Ok(None) };
        // The name is not shown, in case the key itself was put there.
        match std::env::var(name) {
            Ok(key) if !key.trim().is_empty() => Ok(Some(key.trim().to_owned())),
            _ => refuse!("the environment variable that `api_key_env` names is not set"),
        }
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

    /// One request.
    fn send(&self, body: &str, key: Option<&str>) -> Result<Value, Failure> {
        let mut request = self.agent.post(&self.settings.url).content_type("application/json");
        if let Some(key) = key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let passing = |cause: ureq::Error| Failure::Passing(anyhow!("no answer: {cause}"), None);
        let mut response = request.send(body).map_err(passing)?;
        let text = response.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_string().map_err(passing)?;
        // Servers quote a key that they refuse.
        let text = key.map_or(text.clone(), |key| text.replace(key, "[redacted]"));
        let (status, start) = (response.status().as_u16(), text.chars().take(300).collect::<String>());
        let cause = format!("the server answered {status}: {start}");
        match status {
            200..300 => serde_json::from_str(&text)
                .map_err(|_| Failure::Passing(anyhow!("the answer is not JSON: {start}"), None)),
            408 | 409 | 429 | 500.. => {
                let asked = response.headers().get("retry-after").and_then(|wait| wait.to_str().ok()?.parse().ok());
                Err(Failure::Passing(anyhow!(cause), asked.map(Duration::from_secs)))
            }
            300..=399 | 401..=405 => Err(Failure::Lasting(BadInput(cause).into())),
            _ => Err(Failure::Lasting(anyhow!(cause))),
        }
    }
}

enum Failure {
    /// Worth another try, after as long as the server asks.
    Passing(anyhow::Error, Option<Duration>),
    Lasting(anyhow::Error),
}

impl Scorer for Model {
    fn identity(&self) -> Value {
        let ModelSettings { model, prompt, scale, score_at, request, params, .. } = &self.settings;
        json!({"model": model, "prompt": prompt, "scale": scale, "score_at": score_at, "request": request, "params": params})
    }

    fn check(&self, example: Value) -> Result<()> {
        self.key()?;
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
        let (body, key, mut retries) = (Value::from(body).to_string(), self.key()?, 0);
        loop {
            match self.send(&body, key.as_deref()) {
                Ok(reply) => return self.verdict(&reply),
                Err(Failure::Passing(_, asked)) if retries < self.settings.max_retries => {
                    std::thread::sleep(asked.unwrap_or(FIRST_WAIT * (1 << retries)).min(LONGEST_WAIT));
                    retries += 1;
                }
                Err(Failure::Passing(cause, _)) => return Err(cause.context(format!("after {retries} retries"))),
                Err(Failure::Lasting(cause)) => return Err(cause),
            }
        }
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
