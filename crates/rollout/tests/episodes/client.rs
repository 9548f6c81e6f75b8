//! An outside agent that is a closure, and speaks plain HTTP.

use std::path::Path;

use rollbook_core::Episode;
use rollbook_rollout::{Agent, Budgets};
use serde_json::{Value, json};

use crate::Stage;
use crate::server::{Answer, serve};

/// An agent's side of one episode.
#[derive(Clone)]
pub(crate) struct Client(pub Value);

impl Client {
    pub(crate) fn send(&self, url: &str, headers: &[(&str, &str)], body: &str) -> (u16, Value) {
        let mut request = ureq::post(url).config().http_status_as_error(false).proxy(None).build();
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let mut response = request.send(body).unwrap();
        (response.status().as_u16(), serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap())
    }

    pub(crate) fn text(&self, pointer: &str) -> &str {
        self.0.pointer(pointer).unwrap().as_str().unwrap()
    }

    pub(crate) fn bearer(&self) -> String {
        format!("Bearer {}", self.text("/api_key"))
    }

    pub(crate) fn post(&self, path: &str, body: Value) -> (u16, Value) {
        self.send(
            &format!("{}/{path}", self.text("/base_url")),
            &[("authorization", &self.bearer())],
            &body.to_string(),
        )
    }

    pub(crate) fn say(&self, messages: &[&Value]) -> Value {
        let tools = json!([{"type": "function", "function": {"name": "look", "parameters": {}}}]);
        let (status, mut answer) =
            self.post("chat/completions", json!({"messages": messages, "tools": tools, "temperature": 0}));
        assert_eq!(status, 200, "{answer}");
        answer["choices"][0]["message"].take()
    }
}

pub(crate) fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

pub(crate) fn result_of(call: &Value) -> Value {
    json!({"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": [{"type": "text", "text": "clear"}]})
}

/// `agent` is posted its task, and gives the status to answer with.
pub(crate) fn play(
    template: &str,
    turns: &[&str],
    budgets: Budgets,
    agent: impl Fn(Client) -> u16 + Send + Sync + 'static,
) -> (Stage, Episode, Vec<Vec<u32>>) {
    let stage = with_agent(template, json!({}), agent);
    // Cut at `¦`, so that the ids are not those of the whole text.
    let turns = Vec::from_iter(
        turns.iter().map(|text| text.split('¦').flat_map(|piece| stage.chat.encode(piece).unwrap()).collect()),
    );
    let (episode, contexts) = stage.recite(&turns, budgets, 9999);
    (stage, episode, contexts)
}

/// `settings` are those of `[agent]`, beside its URL.
pub(crate) fn with_agent(
    template: &str,
    settings: Value,
    agent: impl Fn(Client) -> u16 + Send + Sync + 'static,
) -> Stage {
    let mut settings = settings;
    settings["url"] =
        serve(move |request| Answer::json(agent(Client(serde_json::from_slice(&request.body).unwrap())), json!({})))
            .into();
    settings["max_request_bytes"] = 4096.into();
    let agent = Agent::new(&serde_json::from_value(settings).unwrap(), Path::new("")).unwrap();
    Stage { agent: Some(agent), ..Stage::with(template, json!({})) }
}
