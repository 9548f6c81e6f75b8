//! Calls that an agent makes to its own judge, summariser or embedder. They go on to those models' servers, and nothing is kept.

use std::collections::HashMap;

use anyhow::Result;
use indexmap::IndexMap;
use rollbook_core::BlameInput;
use rollbook_remote::{Endpoint, Limits, Signer, key_from};
use serde_json::Value;

use super::call::Refusal;
use crate::agent::OtherModelSettings;

/// The agent's own client tries again.
const LIMITS: Limits =
    Limits { max_seconds: 600.0, max_retries: 0, max_concurrency: 64, max_requests_per_second: None };

#[derive(Default)]
pub(crate) struct OtherModels(HashMap<String, Endpoint>);

impl OtherModels {
    pub(crate) fn new(settings: &IndexMap<String, OtherModelSettings>) -> Result<Self> {
        let endpoints = settings
            .iter()
            .map(|(name, model)| Ok((name.clone(), endpoint(model).blame(format!("agent.other_models.{name}"))?)));
        endpoints.collect::<Result<_>>().map(Self)
    }

    pub(super) fn has(&self, model: &str) -> bool {
        self.0.contains_key(model)
    }

    /// Posts `body` to its model's server, and gives the text of the answer.
    pub(super) fn forward(&self, route: &str, body: &Value) -> Result<String, Refusal> {
        let model = body["model"].as_str().unwrap_or_default();
        let endpoint = self.0.get(model).ok_or_else(|| Refusal::invalid("there is no such model"))?;
        let answer = endpoint.post_for(&format!("/{route}"), body, None, |_, text| Ok(text.to_owned()));
        answer.map_err(|cause| Refusal::new(502, "other_model_failed", format_args!("the model `{model}`: {cause:#}")))
    }
}

fn endpoint(model: &OtherModelSettings) -> Result<Endpoint> {
    let key = key_from(model.api_key_env.as_deref())?;
    let for_anthropic: Signer = Box::new(move |url, _| {
        let version = ("anthropic-version".to_owned(), "2023-06-01".to_owned());
        let headers = key.iter().map(|key| ("x-api-key".to_owned(), key.clone())).chain([version]);
        Ok(headers.filter(|_| url.contains("/messages")).collect())
    });
    Ok(Endpoint::new(&model.url, model.api_key_env.as_deref(), LIMITS)?.with_signer(Some(for_anthropic)))
}
