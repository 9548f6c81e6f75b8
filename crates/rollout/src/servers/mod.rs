//! Inference servers. Every sampling field is sent, since a server fills in what is left out with defaults of its own.

mod chat;
mod llama_cpp;
pub(crate) mod probe;
mod routes;
mod sglang;
mod vllm;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rollbook_core::{Completion, Finish, Record, Request, Route, RoutedCompletion, Sampling, refuse, sections};
use rollbook_remote::{Endpoint, Limits};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// What samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SamplerKind {
    /// rollbook itself.
    BuiltIn,
    /// vLLM, by token ids.
    Vllm,
    /// SGLang, by token ids.
    Sglang,
    /// llama.cpp, by token ids.
    #[serde(alias = "llama.cpp")]
    LlamaCpp,
    /// Any OpenAI-compatible chat endpoint.
    Chat,
}

impl SamplerKind {
    /// Whether it cannot be given a new policy.
    pub fn is_fixed(self) -> bool {
        matches!(self, Self::LlamaCpp | Self::Chat)
    }

    /// Whether it is a server that is given each policy as an adapter.
    pub fn loads_adapters(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }
}

sections! {
    /// What samples the episodes.
    pub SamplerSettings {
        /// `built_in`, `vllm` or `sglang`; or for a policy that is not trained, `llama_cpp` or `chat`.
        kind: SamplerKind = SamplerKind::BuiltIn,
        /// The server's address.
        url: Option<String> = None,
        /// Its name for the base model. By default `model.name`.
        model: Option<String> = None,
        /// The variable that holds its key.
        api_key_env: Option<String> = None,
        /// Where rollbook writes adapters for the server to load.
        adapter_folder: PathBuf = "adapters".into(),
        /// That folder as the server sees it, if it has another path there.
        server_adapter_folder: Option<PathBuf> = None,
        /// Sampling stops if the server's log-probabilities differ from the trainer's by more nats per token than this.
        max_probe_gap: f64 = 0.1,
        /// Put vLLM to sleep whenever it is not sampling, so that the trainer can use its GPU.
        sleep: bool = false,
        /// Further fields of each request to a `chat` endpoint.
        request: Record = Record::new(),
        /// Time per request.
        max_seconds: f64 = 600.0,
        /// Further tries after a failure that may pass.
        max_retries: u32 = 4,
        /// Requests under way, for each stage.
        max_concurrency: usize = 64,
        /// By default, no limit.
        max_requests_per_second: Option<f64> = None,
    }
}

/// An inference server.
pub struct Server {
    kind: SamplerKind,
    endpoint: Endpoint,
    model: String,
    request: Record,
}

/// One policy on a server.
#[derive(Clone, Copy)]
pub struct Served<'a> {
    /// Where.
    pub server: &'a Server,
    /// The name that it is loaded under; `None` for the base model.
    pub adapter: Option<&'a str>,
    /// The most tokens that a context and its completion may hold together.
    pub context_length: usize,
}

impl Server {
    /// Checks the settings, and sends nothing. `None` for the built-in sampler.
    pub fn new(settings: &SamplerSettings, base_model: &str) -> Result<Option<Self>> {
        let SamplerSettings { kind, max_seconds, max_retries, max_concurrency, max_requests_per_second, .. } =
            *settings;
        let limits = Limits { max_seconds, max_retries, max_concurrency, max_requests_per_second };
        let key = settings.api_key_env.as_deref();
        let endpoint = match (kind, &settings.url) {
            (SamplerKind::BuiltIn, _) => return Ok(None),
            (_, None) => refuse!("it needs a `url`"),
            (SamplerKind::Chat, _) if settings.model.is_none() => refuse!("a chat endpoint needs a `model`"),
            (SamplerKind::Chat, Some(url)) => Endpoint::for_chat(url, key, limits)?,
            (_, Some(url)) => Endpoint::new(url.trim_end_matches('/').trim_end_matches("/v1"), key, limits)?,
        };
        if settings.sleep && kind != SamplerKind::Vllm {
            refuse!("only vLLM can `sleep`");
        }
        let model = settings.model.clone().unwrap_or(base_model.to_owned());
        Ok(Some(Self { kind, endpoint, model, request: settings.request.clone() }))
    }

    fn order(&self, path: &str, body: Value) -> Result<()> {
        self.endpoint.post_for(path, &body, None, |_, _| Ok(())).with_context(|| format!("the sampler's {path}"))
    }

    fn lora_route(&self, verb: &str) -> String {
        format!("{}/{verb}_lora_adapter", if self.kind == SamplerKind::Vllm { "/v1" } else { "" })
    }

    /// Has it load the adapter in a folder of its own. A name stands for one adapter for ever, so it may have it already.
    pub fn load(&self, name: &str, folder: &str) -> Result<()> {
        self.load_adapter(name, folder, false)
    }

    /// The same. vLLM must be told of an adapter that `covers_experts`, since PEFT keeps those of all experts in one pair.
    #[doc(hidden)]
    pub fn load_adapter(&self, name: &str, folder: &str, covers_experts: bool) -> Result<()> {
        let mut body = json!({"lora_name": name, "lora_path": folder});
        if covers_experts && self.kind == SamplerKind::Vllm {
            body["is_3d_lora_weight"] = true.into();
        }
        let is_there = |error: &anyhow::Error| {
            ["already been loaded", "already loaded"].iter().any(|words| format!("{error:#}").contains(words))
        };
        self.order(&self.lora_route("load"), body).or_else(|error| if is_there(&error) { Ok(()) } else { Err(error) })
    }

    /// Has it forget an adapter.
    pub fn unload(&self, name: &str) -> Result<()> {
        self.order(&self.lora_route("unload"), json!({"lora_name": name}))
    }

    /// Asleep, vLLM keeps its weights in the host's memory, and drops its cache.
    pub fn set_awake(&self, is_awake: bool) -> Result<()> {
        self.order(if is_awake { "/wake_up" } else { "/sleep?level=1" }, json!({}))
    }

    /// The log-probability of each of `ids` after the first, at temperature 1.
    pub fn score(&self, adapter: Option<&str>, ids: &[u32]) -> Result<Vec<f32>> {
        let logprobs = if self.kind == SamplerKind::Vllm {
            vllm::score(self, adapter, ids)
        } else {
            sglang::score(self, adapter, ids)
        }?;
        logprobs
            .filter(|logprobs| logprobs.len() + 1 == ids.len())
            .context("the sampler did not give the prompt's log-probabilities")
    }

    /// Fails if vLLM was started in a way that would spoil episodes of `tokens` under `sampling`. `ids` is any prompt.
    #[doc(hidden)]
    pub fn check_setup(&self, ids: &[u32], sampling: Sampling, tokens: usize) -> Result<()> {
        if self.kind != SamplerKind::Vllm {
            return Ok(());
        }
        if let Some(most) = vllm::context_length(self).filter(|&most| most < tokens) {
            refuse!(
                "the server reads at most {most} tokens, and an episode can have {tokens}; start it with --max-model-len {tokens}, \
                 or set rollout.max_tokens_per_episode = {most}"
            );
        }
        let is_neutral = sampling == Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
        if !is_neutral && vllm::gives_raw_logprobs(self, ids)? {
            refuse!(
                "the server's log-probabilities ignore the temperature, top_p and top_k; start it with --logprobs-mode processed_logprobs"
            );
        }
        Ok(())
    }

    /// Fails if llama.cpp, which cannot be probed, does not read `ids` as `text`.
    pub fn check_vocabulary(&self, ids: &[u32], text: &str) -> Result<()> {
        if self.kind == SamplerKind::LlamaCpp && llama_cpp::decode(self, ids)?.trim() != text.trim() {
            refuse!("the model on the llama.cpp server has another vocabulary than model.name");
        }
        Ok(())
    }
}

impl Served<'_> {
    pub(crate) fn speaks_text(&self) -> bool {
        self.server.kind == SamplerKind::Chat
    }

    /// A server that has not answered by the deadline has failed, which says nothing of the policy.
    /// With `known_routes`, it is asked for the routes of the tokens past that many.
    pub(crate) fn sample(&self, request: Request<'_>, known_routes: Option<usize>) -> Result<RoutedCompletion> {
        let sample = match self.server.kind {
            SamplerKind::Vllm => vllm::sample,
            SamplerKind::Sglang => sglang::sample,
            _ => llama_cpp::sample,
        };
        let Sampled { tokens, finish, mut routes } = sample(self.server, self.adapter, request, known_routes)?;
        let tokens = tokens.context("the sampler did not give token ids with their log-probabilities")?;
        let (ids, mut logprobs): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
        logprobs.retain(|logprob| !logprob.is_nan());
        let finish = match finish.as_str() {
            Some("stop" | "eos") => Finish::Stop,
            Some("length" | "limit") if ids.last().is_some_and(|last| request.stop_ids.contains(last)) => Finish::Stop,
            Some("length" | "limit") => Finish::Length,
            _ => anyhow::bail!("the sampler ended a turn with {finish}"),
        };
        ensure!(
            (1..=request.max_tokens).contains(&ids.len()),
            "the sampler gave {} tokens where at most {} were asked for",
            ids.len(),
            request.max_tokens
        );
        // A server whose own context is shorter would otherwise pass for a policy that rambles.
        ensure!(
            finish == Finish::Stop || ids.len() == request.max_tokens,
            "the sampler ran out of context; raise its limit to rollout.max_tokens_per_episode"
        );
        // An older server gives those of the whole context.
        let wanted = (request.context.len() + ids.len() - 1).saturating_sub(known_routes.unwrap_or(usize::MAX));
        routes.drain(..routes.len().saturating_sub(wanted));
        Ok(RoutedCompletion { completion: Completion { ids, logprobs, kept_ids: None, finish }, routes })
    }
}

/// What a server says of a turn.
struct Sampled {
    /// Each id with its log-probability, which is NaN for all or for none.
    tokens: Option<Vec<(u32, f32)>>,
    /// Its word for why they end.
    finish: Value,
    /// Those of the last tokens that it read.
    routes: Vec<Route>,
}

const BAD_ROUTES: &str = "the sampler's `routed_experts` cannot be read";

fn token(id: &Value, logprob: Option<f64>) -> Option<(u32, f32)> {
    Some((u32::try_from(id.as_u64()?).ok()?, logprob.filter(|logprob| logprob.is_finite())? as f32))
}

/// Some servers take only 31 bits.
fn seed(request: Request<'_>) -> u64 {
    request.seed >> 33
}
