//! Stands in for vLLM and SGLang, with the routes, fields, defaults and refusals of their sources. It loads adapters
//! from their folders and samples the tiny model for real.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use rollbook_core::{Finish, Request, Rng, Route, RoutedCompletion, Sampling, Sequence, Target};
use rollbook_model::{AdapterFiles, Lora, ModelFiles};
use rollbook_train::{Checkpoint, Device, Example, Job, Learner, Under};
use serde_json::{Value, json};

use crate::server::{Answer, serve};
use crate::support::ids;

pub(crate) struct Mock {
    learner: Box<dyn Learner>,
    pub adapters: BTreeMap<String, AdapterFiles>,
    /// Every route but those that generate, in order.
    pub orders: Vec<String>,
    pub is_asleep: bool,
    /// It accepts adapters, and runs the base model.
    pub ignores_adapters: bool,
    /// Log-probabilities are taken before the temperature, as by vLLM's default.
    pub gives_raw_logprobs: bool,
    /// As with `--enable-return-routed-experts`.
    pub gives_routes: bool,
    /// The share of sampling requests that fail.
    pub failure_rate: f64,
    /// After this many more turns it forgets its adapters, as a server that is restarted does.
    pub turns_before_restart: Option<usize>,
    pub max_model_len: usize,
    rng: Rng,
}

pub(crate) fn start(model: &Path) -> (String, Arc<Mutex<Mock>>) {
    let learner = Device::Cpu
        .load(&ModelFiles::in_folder(model).unwrap(), Job { precision: None, rank: 8, tokens: 256 })
        .unwrap();
    let adapters = BTreeMap::new();
    let orders = Vec::new();
    let rng = Rng::new(0, "failures");
    let mock = Mock {
        learner,
        adapters,
        orders,
        is_asleep: false,
        ignores_adapters: false,
        gives_raw_logprobs: false,
        gives_routes: false,
        failure_rate: 0.0,
        turns_before_restart: None,
        max_model_len: 1 << 20,
        rng,
    };
    let mock = Arc::new(Mutex::new(mock));
    let served = mock.clone();
    (
        serve(move |request| {
            served.lock().unwrap().answer(&request.path, serde_json::from_slice(&request.body).unwrap())
        }),
        mock,
    )
}

/// The log-probability of each of `ids` from `start` on.
pub(crate) fn logprobs(learner: &dyn Learner, ids: Vec<u32>, start: usize, temperature: f64) -> Vec<f32> {
    let targets = (start..ids.len()).map(|position| Target { position, ..Target::default() }).collect();
    learner
        .logprobs(Under::Current, &[&Example::new(Sequence { ids, targets }, temperature, 0, 0.0)], usize::MAX)
        .unwrap()
        .concat()
}

/// The model has two layers.
fn write_routes(routes: &[Route], is_sglang: bool) -> String {
    let experts = routes.iter().flatten();
    if is_sglang {
        return BASE64_STANDARD.encode(Vec::from_iter(experts.flat_map(|&expert| i32::from(expert).to_le_bytes())));
    }
    let shape = format!("({}, 2, {})", routes.len(), routes[0].len() / 2);
    let header = format!("{:117}\n", format!("{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}, }}"));
    BASE64_STANDARD.encode(
        [b"\x93NUMPY\x01\x00v\x00", header.as_bytes(), &Vec::from_iter(experts.map(|&expert| expert as u8))].concat(),
    )
}

impl Mock {
    fn answer(&mut self, path: &str, body: Value) -> Option<Answer> {
        let refuse = |status, message: &str| Answer::json(status, json!({"error": {"message": message}}));
        let name = body["lora_name"].as_str().unwrap_or_default().to_owned();
        match path {
            "/v1/completions" | "/generate" => return self.generate(path == "/generate", &body),
            "/tokenize" => {
                return Answer::json(200, json!({"count": 1, "max_model_len": self.max_model_len, "tokens": [0]}));
            }
            "/v1/load_lora_adapter" if self.adapters.contains_key(&name) => {
                return refuse(400, "The lora adapter has already been loaded.");
            }
            "/load_lora_adapter" if self.adapters.contains_key(&name) => {
                return refuse(400, "Failed to load it because it is already loaded");
            }
            "/v1/load_lora_adapter" | "/load_lora_adapter" => {
                let read = |file| std::fs::read(Path::new(body["lora_path"].as_str().unwrap()).join(file));
                let (Ok(config), Ok(weights)) = (read("adapter_config.json"), read("adapter_model.safetensors")) else {
                    return refuse(404, "No adapter found");
                };
                self.adapters.insert(name, AdapterFiles { config, weights });
            }
            "/v1/unload_lora_adapter" | "/unload_lora_adapter" if self.adapters.remove(&name).is_some() => {}
            "/sleep?level=1" | "/wake_up" => self.is_asleep = path != "/wake_up",
            _ => return refuse(404, "Not Found"),
        }
        self.orders.push(path.to_owned());
        Some(Answer { status: 200, header: "content-type: text/plain".into(), body: b"Success".to_vec() })
    }

    fn generate(&mut self, is_sglang: bool, body: &Value) -> Option<Answer> {
        let (context, settings, name) = match is_sglang {
            true => (ids(&body["input_ids"]), &body["sampling_params"], body["lora_path"].as_str()),
            false => (ids(&body["prompt"]), body, body["model"].as_str().filter(|&name| name != "model")),
        };
        if self.is_asleep || name.is_some_and(|name| !self.adapters.contains_key(name)) || settings["top_k"] == 0 {
            return Answer::json(404, json!({"error": "asleep, or no such model"}));
        }
        match name.filter(|_| !self.ignores_adapters) {
            Some(name) => {
                self.learner.restore(&Checkpoint { adapter: self.adapters[name].clone(), optimizer: None }).unwrap()
            }
            None => self.learner.reset(Lora { rank: 8, alpha: 8.0 }, 0),
        }
        if body["prompt_logprobs"] == 0 || body["logprob_start_len"] == 0 {
            let scored = [None]
                .into_iter()
                .chain(logprobs(&*self.learner, context.clone(), 1, 1.0).into_iter().map(Some))
                .zip(&context);
            let (ours, theirs): (Vec<_>, Vec<_>) = scored
                .map(|(own, id)| (json!([own, id, null]), own.map(|own| json!({id.to_string(): {"logprob": own}}))))
                .unzip();
            return Answer::json(
                200,
                if is_sglang {
                    json!({"meta_info": {"input_token_logprobs": ours}})
                } else {
                    json!({"choices": [{"prompt_logprobs": theirs}]})
                },
            );
        }
        let is_probe = settings["max_tokens"] == 1;
        if !is_probe && self.rng.uniform() < self.failure_rate {
            return [400, 429, 500]
                .get(self.rng.below(4))
                .and_then(|&status| Answer::json(status, json!({"error": "injected"})));
        }

        if !is_probe {
            if self.turns_before_restart == Some(0) {
                self.adapters.clear();
            }
            self.turns_before_restart = self.turns_before_restart.and_then(|turns| turns.checked_sub(1));
        }

        // What is left out takes the model's own defaults, which here are Qwen3's.
        let number = |name: &str, default: f64| settings[name].as_f64().unwrap_or(default);
        let sampling = Sampling {
            temperature: number("temperature", 0.6),
            top_p: number("top_p", 0.95),
            top_k: number("top_k", 20.0) as usize,
        };
        assert_eq!(
            [number("repetition_penalty", 1.1), number("min_p", 0.1), number("presence_penalty", 1.5)],
            [1.0, 0.0, 0.0]
        );
        let [max_tokens, seed] = if is_sglang {
            [number("max_new_tokens", 128.0), number("sampling_seed", 0.0)]
        } else {
            [number("max_tokens", 16.0), number("seed", 0.0)]
        };
        let stop_ids = ids(&settings["stop_token_ids"]);
        let deadline = Instant::now() + Duration::from_secs(600);
        let request = Request {
            context: &context,
            max_tokens: max_tokens as usize,
            stop_ids: &stop_ids,
            sampling,
            seed: seed as u64,
            deadline,
        };
        let known = body[if is_sglang { "routed_experts_start_len" } else { "routed_experts_prompt_start" }]
            .as_u64()
            .unwrap_or(0);
        let RoutedCompletion { completion: mut turn, routes } =
            self.learner.sampler().unwrap().sample_routed(&[request], &[known as usize]).remove(0).unwrap();
        let gives_routes = self.gives_routes && (!is_sglang || body["return_routed_experts"] == true);
        let routes = gives_routes.then(|| write_routes(&routes, is_sglang));
        if self.gives_raw_logprobs {
            turn.logprobs = logprobs(&*self.learner, [&context[..], &turn.ids].concat(), context.len(), 1.0);
        }
        let finish = if turn.finish == Finish::Stop { "stop" } else { "length" };
        let entries =
            Value::from_iter(turn.logprobs.iter().zip(&turn.ids).map(|(logprob, id)| json!([logprob, id, null])));
        Answer::json(
            200,
            match is_sglang {
                true => {
                    json!({"meta_info": {"finish_reason": {"type": finish}, "routed_experts": routes, "output_token_logprobs": (body["return_logprob"] == true).then_some(entries)}})
                }
                false => json!({"choices": [{
                    "finish_reason": finish,
                    "token_ids": (body["return_token_ids"] == true).then_some(turn.ids),
                    "prompt_token_ids": context,
                    "routed_experts": routes,
                    "logprobs": body["logprobs"].is_u64().then(|| json!({"token_logprobs": turn.logprobs})),
                }]}),
            },
        )
    }
}
