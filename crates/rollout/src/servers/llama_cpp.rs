//! llama.cpp's `/completion`. It ends turns on the model's own end tokens.

use anyhow::{Context, Result, ensure};
use rollbook_core::Request;
use serde_json::json;

use super::{Sampled, Server, seed, token};

pub(super) fn sample(server: &Server, _: Option<&str>, request: Request<'_>, _: Option<usize>) -> Result<Sampled> {
    let body = json!({
        "prompt": request.context,
        "n_predict": request.max_tokens,
        // In the order of the built-in sampler, and with no penalty among them.
        "samplers": ["temperature", "top_k", "top_p"],
        "temperature": request.sampling.temperature,
        "dynatemp_range": 0.0,
        "top_k": request.sampling.top_k,
        "top_p": request.sampling.top_p,
        "min_p": 0.0,
        "repeat_penalty": 1.0,
        "mirostat": 0,
        "seed": seed(request),
        "n_probs": 1,
        "post_sampling_probs": true,
        "return_tokens": true,
        "cache_prompt": true,
    });
    let answer = server.endpoint.post("/completion", &body, Some(request.deadline))?;
    ensure!(
        answer["truncated"] != true,
        "the sampler ran out of context; raise its limit to rollout.max_tokens_per_episode"
    );
    let ids = answer["tokens"].as_array();
    let chances = answer["completion_probabilities"].as_array();
    let tokens = ids.and_then(|ids| match chances.filter(|chances| chances.len() == ids.len()) {
        Some(chances) => {
            ids.iter().zip(chances).map(|(id, chance)| token(id, chance["prob"].as_f64().map(f64::ln))).collect()
        }
        // It gives no probability for a token that ends within a character. A fixed policy can do without.
        None => ids.iter().map(|id| Some((token(id, Some(0.0))?.0, f32::NAN))).collect(),
    });
    Ok(Sampled { tokens, finish: answer["stop_type"].clone(), routes: Vec::new() })
}

pub(super) fn decode(server: &Server, ids: &[u32]) -> Result<String> {
    let answer = server.endpoint.post("/detokenize", &json!({"tokens": ids}), None).context("the sampler")?;
    Ok(answer["content"].as_str().unwrap_or_default().to_owned())
}
