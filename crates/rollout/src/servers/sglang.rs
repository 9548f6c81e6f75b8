//! SGLang's `/generate`. Its log-probabilities come as `[logprob, id, text]`.

use anyhow::{Context, Result};
use rollbook_core::Request;
use serde_json::{Value, json};

use super::{BAD_ROUTES, Sampled, Server, routes, seed, token};

fn tokens(entries: &Value, skipped: usize) -> Option<Vec<(u32, f32)>> {
    entries.as_array()?.iter().skip(skipped).map(|entry| token(&entry[1], entry[0].as_f64())).collect()
}

pub(super) fn sample(
    server: &Server,
    adapter: Option<&str>,
    request: Request<'_>,
    known_routes: Option<usize>,
) -> Result<Sampled> {
    let sampling = json!({
        "max_new_tokens": request.max_tokens,
        "min_new_tokens": 0,
        "n": 1,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "top_k": if request.sampling.top_k == 0 { json!(-1) } else { json!(request.sampling.top_k) },
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "sampling_seed": seed(request),
        "stop_token_ids": request.stop_ids,
        "skip_special_tokens": false,
        "no_stop_trim": true,
    });
    let mut body = json!({"input_ids": request.context, "lora_path": adapter, "sampling_params": sampling, "return_logprob": true, "logprob_start_len": -1});
    if let Some(known) = known_routes {
        body["return_routed_experts"] = true.into();
        body["routed_experts_start_len"] = known.into();
    }
    let about = &server.endpoint.post("/generate", &body, Some(request.deadline))?["meta_info"];
    let tokens = tokens(&about["output_token_logprobs"], 0);
    let length = request.context.len() + tokens.as_ref().map_or(0, Vec::len);
    let given = known_routes.zip(about["routed_experts"].as_str());
    let routes = given
        .map(|(known, text)| routes::from_words(text, length.saturating_sub(known + 1)))
        .transpose()
        .context(BAD_ROUTES)?;
    Ok(Sampled { tokens, finish: about["finish_reason"]["type"].clone(), routes: routes.unwrap_or_default() })
}

pub(super) fn score(server: &Server, adapter: Option<&str>, ids: &[u32]) -> Result<Option<Vec<f32>>> {
    let sampling = json!({"max_new_tokens": 1, "temperature": 1.0});
    let body = json!({"input_ids": ids, "lora_path": adapter, "sampling_params": sampling, "return_logprob": true, "logprob_start_len": 0});
    let scored = tokens(&server.endpoint.post("/generate", &body, None)?["meta_info"]["input_token_logprobs"], 1);
    Ok(scored.map(|tokens| tokens.into_iter().map(|(_, logprob)| logprob).collect()))
}
