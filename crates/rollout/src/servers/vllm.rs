//! vLLM's `/v1/completions`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rollbook_core::{Request, Sampling, value_at};
use serde_json::{Value, json};

use super::{BAD_ROUTES, Sampled, Server, routes, seed, token};

fn first_choice(answer: &Value) -> &Value {
    value_at(answer, "choices.0").unwrap_or(&Value::Null)
}

pub(super) fn sample(
    server: &Server,
    adapter: Option<&str>,
    request: Request<'_>,
    known_routes: Option<usize>,
) -> Result<Sampled> {
    let mut body = json!({
        "model": adapter.unwrap_or(&server.model),
        "prompt": request.context,
        "max_tokens": request.max_tokens,
        "min_tokens": 0,
        "n": 1,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "top_k": if request.sampling.top_k == 0 { json!(-1) } else { json!(request.sampling.top_k) },
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": false,
        "seed": seed(request),
        "stop_token_ids": request.stop_ids,
        "logprobs": 0,
        "return_token_ids": true,
        "add_special_tokens": false,
        "skip_special_tokens": false,
        "cache_salt": adapter.unwrap_or("base"),
    });
    if let Some(known) = known_routes {
        body["routed_experts_prompt_start"] = known.into();
    }
    let answer = server.endpoint.post("/v1/completions", &body, Some(request.deadline))?;
    let choice = first_choice(&answer);
    ensure!(
        choice["prompt_token_ids"].is_null() || choice["prompt_token_ids"] == body["prompt"],
        "the sampler changed the prompt's tokens"
    );
    let lists = choice["token_ids"].as_array().zip(choice["logprobs"]["token_logprobs"].as_array());
    let lists = lists.filter(|(ids, logprobs)| ids.len() == logprobs.len());
    let tokens = lists.and_then(|(ids, logprobs)| {
        ids.iter().zip(logprobs).map(|(id, logprob)| token(id, logprob.as_f64())).collect()
    });
    let routes =
        known_routes.and(choice["routed_experts"].as_str()).map(routes::from_npy).transpose().context(BAD_ROUTES)?;
    Ok(Sampled { tokens, finish: choice["finish_reason"].clone(), routes: routes.unwrap_or_default() })
}

pub(super) fn score(server: &Server, adapter: Option<&str>, ids: &[u32]) -> Result<Option<Vec<f32>>> {
    let body = json!({"model": adapter.unwrap_or(&server.model), "prompt": ids, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0});
    let answer = server.endpoint.post("/v1/completions", &body, None)?;
    let places = first_choice(&answer)["prompt_logprobs"].as_array().into_iter().flatten().zip(ids).skip(1);
    Ok(places.map(|(place, id)| Some(place[id.to_string()]["logprob"].as_f64()? as f32)).collect())
}

/// Gives `None` if the server does not say, as behind a proxy that passes on only completions.
pub(super) fn context_length(server: &Server) -> Option<usize> {
    let answer = server.endpoint.post("/tokenize", &json!({"model": server.model, "prompt": "a"}), None).ok()?;
    answer["max_model_len"].as_u64()?.try_into().ok()
}

/// Samples a token from the likeliest two at a high temperature, and looks whether its log-probability is still the plain one.
pub(super) fn gives_raw_logprobs(server: &Server, ids: &[u32]) -> Result<bool> {
    const TRIES: u64 = 4;
    const ROUNDING: f32 = 0.05;
    for seed in 0..TRIES {
        let sampling = Sampling { temperature: 2.0, top_p: 1.0, top_k: 2 };
        let deadline = Instant::now() + Duration::from_secs(600);
        let context = &ids[..ids.len().div_ceil(seed as usize + 1)];
        let Sampled { tokens, .. } =
            sample(server, None, Request { context, max_tokens: 1, stop_ids: &[], sampling, seed, deadline }, None)?;
        let Some(&(id, given)) = tokens.as_ref().and_then(|tokens| tokens.first()) else { return Ok(false) };
        let raw = score(server, None, &[context, &[id]].concat())?.and_then(|logprobs| logprobs.last().copied());
        if raw.is_none_or(|raw| (raw - given).abs() > ROUNDING) {
            return Ok(false);
        }
    }
    Ok(true)
}
