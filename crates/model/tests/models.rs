//! The model against values from transformers and PEFT.

#![allow(clippy::unwrap_used)]

mod reference;
#[path = "../../../tests/support.rs"]
mod support;

use std::path::Path;
use std::time::{Duration, Instant};

use reference::{check_lora, whole};
use rollbook_chat::Chat;
use rollbook_core::{Finish, Message, Record, Request, Role, Sampler, Sampling, Sequence, ToolCall, ToolSpec};
use rollbook_model::{
    Adapter, Config, Cpu, Kernels, Lora, Model, ModelFiles, Native, Portable, Precision, TreeSampler,
};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use support::*;

fn load<K: Kernels>(files: &ModelFiles, precision: Precision) -> Model<K> {
    Model::read(files, precision).unwrap()
}

fn tiny(folder: &Path) -> Model<Native> {
    load(&ModelFiles::in_folder(folder).unwrap(), Precision::F32)
}

/// Runs a check under the CPU's kernels and under those that a GPU uses.
macro_rules! with_both_kernels {
    ($check:ident($($argument:expr),*)) => {
        $check::<Native>($($argument),*);
        $check::<Portable<Cpu>>($($argument),*);
    };
}

fn neutral<K: Kernels>(model: &Model<K>) -> Adapter<K::Backend> {
    Adapter::new(&model.config, Lora { rank: 1, alpha: 1.0 }, 0, &model.device)
}

fn sampler<K: Kernels>(model: &Model<K>) -> TreeSampler<K> {
    TreeSampler::new(model, &neutral(model))
}

fn base_logprobs<K: Kernels>(model: &Model<K>, lists: &[Value]) -> Vec<f32> {
    let sequences: Vec<_> = lists.iter().map(whole).collect();
    let tempered: Vec<_> = sequences.iter().map(|sequence| (sequence, 1.0)).collect();
    model.logprobs(&neutral(model), &tempered, rollbook_model::RequiresGrad::None).unwrap().logprobs
}

fn request(context: &[u32], temperature: f64, seed: u64) -> Request<'_> {
    let sampling = Sampling { temperature, top_p: 1.0, top_k: 0 };
    let deadline = Instant::now() + Duration::from_secs(3600);
    Request { context, max_tokens: 16, stop_ids: &[], sampling, seed, deadline }
}

fn check_greedy<K: Kernels>(model: &Model<K>, prompt: &[u32], expected: &Value, tolerance: f64) {
    let request = Request { max_tokens: items(&expected["token_ids"]).len(), ..request(prompt, 0.0, 0) };
    let completion = sampler(model).sample(&[request]).remove(0).unwrap();
    assert_eq!(completion.ids, ids(&expected["token_ids"]));
    assert_close(&completion.logprobs, &numbers(&expected["logprobs"]), [tolerance, 0.0], "greedy");
}

#[test]
fn reference_logprobs_under_both_spellings_of_the_config() {
    for folder in tiny_models() {
        let expected = read_json(folder.join("expected.json"));
        for name in ["config.json", "config.legacy.json"] {
            let files = ModelFiles {
                config: Config::read(&folder.join(name)).unwrap(),
                ..ModelFiles::in_folder(&folder).unwrap()
            };
            let got = base_logprobs(&load::<Native>(&files, Precision::F32), items(&expected["input_ids"]));
            assert_close(&got, &numbers(&expected["logprobs"]), [1e-4, 0.0], &folder.join(name).to_string_lossy());
        }
    }
}

#[test]
fn reference_greedy_output() {
    fn check<K: Kernels>(folder: &Path) {
        let expected = &read_json(folder.join("expected.json"))["greedy"];
        let model = load::<K>(&ModelFiles::in_folder(folder).unwrap(), Precision::F32);
        check_greedy(&model, &ids(&expected["prompt_ids"]), expected, 1e-4);
    }
    for folder in tiny_models() {
        with_both_kernels!(check(&folder));
    }
}

#[test]
fn reference_lora_logprobs_and_gradients() {
    for folder in tiny_models() {
        with_both_kernels!(check_lora(&folder, Precision::F32, [1e-4, 1e-4]));
    }
}

/// This needs no PyTorch, so it has only a ceiling: on random models of this size, PyTorch in bf16 is up to 0.2 nats off.
#[test]
fn reference_lora_logprobs_and_gradients_in_bf16() {
    for folder in tiny_models() {
        with_both_kernels!(check_lora(&folder, Precision::Bf16, [0.2, 0.1]));
    }
}

#[test]
#[ignore = "needs Python with transformers"]
fn reference_logprobs_in_bf16_are_as_close_as_pytorchs() {
    let questions = Vec::from_iter(tiny_models().into_iter().map(|folder| {
        let expected = read_json(folder.join("expected.json"));
        json!({"folder": folder, "sequences": expected["input_ids"], "exact": expected["logprobs"]})
    }));
    for (question, theirs) in questions.iter().zip(items(&ask_peer("bf16_logprobs.py", &json!(questions)))) {
        let files = ModelFiles::in_folder(Path::new(question["folder"].as_str().unwrap())).unwrap();
        let exact = numbers(&question["exact"]);
        let gap = |got: Vec<f64>| {
            (got.iter().zip(&exact).map(|(got, exact)| (got - exact).powi(2)).sum::<f64>() / exact.len() as f64).sqrt()
        };
        let ours = base_logprobs(&load::<Native>(&files, Precision::Bf16), items(&question["sequences"]));
        let ours = gap(ours.into_iter().map(f64::from).collect());
        let theirs = gap(numbers(theirs));
        println!("{}: rollbook is {ours:.4} nats off, and PyTorch {theirs:.4}", question["folder"]);
        assert!(ours > 0.0 && ours <= theirs);
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn reference_smollm2_rendering_logprobs_and_greedy_output() {
    let expected = read_json(vectors().join("smollm2.json"));
    let [name, revision] = ["model", "revision"].map(|key| expected[key].as_str().unwrap());
    let files = ModelFiles::from_hub(name, revision, &|_, _, _| {}).unwrap();
    let model = load::<Native>(&files, Precision::F32);
    let chat = Chat::read(&files.folder, &[], &Record::new()).unwrap();
    let in_bf16 = load::<Native>(&files, files.saved_precision().unwrap());
    assert!(!items(&expected["conversations"]).is_empty());
    for case in items(&expected["conversations"]) {
        let message = |saved: &Value| {
            Message::new(serde_json::from_value(saved["role"].clone()).unwrap(), saved["content"].as_str().unwrap())
        };
        let mut messages: Vec<_> = items(&case["messages"]).iter().map(message).collect();
        let text = chat.render(&messages, true).unwrap();
        let tokens = ids(&case["token_ids"]);
        assert_eq!(text, case["text"]);
        assert_eq!(chat.encode(&text).unwrap(), tokens);
        assert_close(
            &base_logprobs(&model, &[case["token_ids"].clone()]),
            &numbers(&case["logprobs"]),
            [1e-3, 0.0],
            "logprobs",
        );
        check_greedy(&model, &tokens, &case["greedy"], 1e-3);
        let rounded = base_logprobs(&in_bf16, &[case["token_ids"].clone()]);
        let exact = numbers(&case["logprobs"]);
        assert_close(&rounded, &exact, [0.25, 0.0], "logprobs in bf16");
        let mean = rounded.iter().zip(&exact).map(|(&a, b)| (f64::from(a) - b).abs()).sum::<f64>() / exact.len() as f64;
        assert!((1e-4..0.03).contains(&mean), "bf16 is off by {mean} on average");

        // Built turn by turn, the conversation has the same tokens, and the same ones carry loss.
        messages.push(Message::new(Role::Assistant, "Done."));
        let sequence = Sequence::from_turns(&chat.demonstrate(&messages).unwrap()).unwrap().remove(0);
        assert_eq!(sequence.ids[..tokens.len()], tokens);
        let mask =
            (0..tokens.len()).map(|index| u32::from(sequence.targets.iter().any(|target| target.position == index)));
        assert_eq!(mask.collect::<Vec<_>>(), ids(&case["assistant_mask"]));
    }
}

#[test]
#[ignore = "needs Python with transformers and PEFT"]
fn new_random_granites_of_every_kind_match_transformers_and_peft() {
    let unusual = json!({"position_embedding_type": null, "tie_word_embeddings": false, "attention_bias": true});
    let with_biases = json!({"mlp_bias": true, "attention_bias": true});
    for (seed, model_type, settings) in [(1, "granitemoehybrid", unusual), (2, "granite", with_biases)] {
        let folder = tempfile::tempdir().unwrap();
        let question = json!({"folder": folder.path(), "seed": seed, "model_type": model_type, "settings": settings});
        ask_peer("granite_vectors.py", &question);
        with_both_kernels!(check_lora(folder.path(), Precision::F32, [1e-4, 1e-4]));
    }
}

#[test]
#[ignore = "downloads Granite 4.0 350M, and needs Python with transformers and PEFT"]
fn granite_has_the_tokens_logprobs_and_gradients_of_transformers_and_peft() {
    let files = ModelFiles::from_hub("ibm-granite/granite-4.0-350m", "main", &|_, _, _| {}).unwrap();
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    let tool = ToolSpec { name: "weather".into(), description: "Gives the <weather> & é.".into(), parameters };
    let call = ToolCall { name: "weather".into(), arguments: Record::from_iter([("city".into(), "Århus".into())]) };
    let said = [
        (Role::System, "Be brief."),
        (Role::User, "Rain in Århus?"),
        (Role::Assistant, ""),
        (Role::Tool, "dry"),
        (Role::Assistant, "No."),
    ];
    let mut messages = said.map(|(role, text)| Message::new(role, text));
    let mut saved = said.map(|(role, text)| json!({"role": role, "content": text}));
    saved[2]["tool_calls"] = json!([{"type": "function", "function": call}]);
    messages[2].tool_calls.push(call.clone());

    let folder = tempfile::tempdir().unwrap();
    let tools = json!([{"type": "function", "function": tool}]);
    ask_peer(
        "granite_vectors.py",
        &json!({"folder": folder.path(), "seed": 0, "model": files.folder, "messages": saved, "tools": tools}),
    );
    let expected = read_json(folder.path().join("expected.json"));

    let chat = Chat::read(&files.folder, &[tool], &Record::new()).unwrap();
    let turn_by_turn = Sequence::from_turns(&chat.demonstrate(&messages).unwrap()).unwrap();
    // The template ends on a newline, which follows the last turn.
    assert_eq!([&turn_by_turn[0].ids[..], &chat.encode("\n").unwrap()].concat(), ids(&expected["input_ids"][0]));
    let as_text = r#"<tool_call>{"name": "weather", "arguments": "{\"city\": \"Århus\"}"}</tool_call>"#;
    assert_eq!(chat.parse(as_text).calls, [Ok(call)]);

    check_lora::<Native>(folder.path(), Precision::F32, [1e-3, 1e-3]);
    let rounded = base_logprobs(&load::<Native>(&files, Precision::Bf16), items(&expected["input_ids"]));
    let mean_gap = |rounded: Vec<f64>| {
        let gaps = rounded.iter().zip(numbers(&expected["logprobs"])).map(|(rounded, exact)| (rounded - exact).abs());
        gaps.sum::<f64>() / rounded.len() as f64
    };
    let ours = mean_gap(rounded.into_iter().map(f64::from).collect());
    let theirs = mean_gap(numbers(&expected["logprobs_in_bf16"]));
    println!("in bf16, rollbook is off by {ours} nats on average, and transformers by {theirs}");
    assert!((1e-4..theirs.min(0.08)).contains(&ours));
}

#[test]
fn a_stored_head_is_used_although_the_config_ties_it() {
    let source = repository().join("tests/vectors/tiny/llama");
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(source.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let mut config = read_json(source.join("config.json"));
    config["tie_word_embeddings"] = true.into();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let tokens = [json!([4, 9, 200, 31])];
    assert_eq!(base_logprobs(&tiny(folder.path()), &tokens), base_logprobs(&tiny(&source), &tokens));
}

#[test]
fn sharded_weights_give_the_same_model_and_a_lost_shard_is_named() {
    let source = tiny_models().remove(0);
    let folder = tempfile::tempdir().unwrap();
    let bytes = std::fs::read(source.join("model.safetensors")).unwrap();
    let mut weight_map = Record::new();
    for (index, part) in SafeTensors::deserialize(&bytes).unwrap().tensors().chunks(8).enumerate() {
        let name = format!("part-{index}.safetensors");
        weight_map.extend(part.iter().map(|(tensor, _)| (tensor.clone(), json!(name))));
        safetensors::serialize_to_file(part.to_vec(), None, &folder.path().join(name)).unwrap();
    }
    std::fs::write(folder.path().join("model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string())
        .unwrap();
    std::fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
    let tokens = [json!([4, 9, 200, 31])];
    assert_eq!(base_logprobs(&tiny(folder.path()), &tokens), base_logprobs(&tiny(&source), &tokens));

    std::fs::remove_file(folder.path().join("part-1.safetensors")).unwrap();
    assert!(ModelFiles::in_folder(folder.path()).unwrap_err().to_string().contains("part-1.safetensors"));
}

#[test]
fn a_shared_cache_changes_no_sample_and_computes_each_prefix_once() {
    let model = tiny(&tiny_models()[0]);
    let prompts: Vec<Vec<u32>> = (0..3).map(|task| (0..40).chain([100 + task]).collect()).collect();
    let requests: Vec<_> = (0..12).map(|seed| request(&prompts[seed % 3], 0.5, seed as u64)).collect();
    let mut shared = sampler(&model);
    let mut tree = rollbook_model::PrefixTree::default();
    for (request, together) in requests.iter().zip(shared.sample(&requests)) {
        let alone = sampler(&model).sample(std::slice::from_ref(request)).remove(0).unwrap();
        let together = together.unwrap();
        assert_eq!(together.ids, alone.ids);
        assert_eq!(together.logprobs, alone.logprobs);
        tree.insert(&[request.context, &together.ids[..15]].concat());
    }
    assert_eq!(shared.computed_tokens(), tree.size());
    assert!(tree.size() > 43 + 3 * 15, "the rollouts of a task must have their own random streams");
}

#[test]
fn a_small_cache_changes_no_sample_and_only_costs_work() {
    let mut model = tiny(&tiny_models()[0]);
    let prompts: Vec<Vec<u32>> = (0..6).map(|task| (0..40).chain([100 + task]).collect()).collect();
    let requests = Vec::from_iter(prompts.iter().zip(0..).map(|(prompt, seed)| request(prompt, 1.0, seed)));
    let runs = [usize::MAX, 100, 1].map(|tokens| {
        model.budget.cached_tokens = tokens;
        let mut sampler = sampler(&model);
        (Vec::from_iter(sampler.sample(&requests).into_iter().map(Result::unwrap)), sampler.computed_tokens())
    });
    assert!(runs.iter().all(|(completions, _)| *completions == runs[0].0));
    assert_eq!(runs.map(|(_, computed)| computed), [1, 2, 6].map(|waves| 40 * waves + 6 * 16));
}

#[test]
fn a_bad_or_late_request_leaves_the_others_alone() {
    let mut sampler = sampler(&tiny(&tiny_models()[0]));
    let good = request(&[1, 2], 0.0, 0);
    let long = vec![1; sampler.context_length() - 3];
    let first = sampler.sample(std::slice::from_ref(&good)).remove(0).unwrap();
    let requests = [
        request(&[1, 99_999], 1.0, 0),
        request(&long, 1.0, 0),
        Request { deadline: Instant::now(), ..good },
        Request { stop_ids: &first.ids[..1], ..good },
        good,
    ];
    let answers = sampler.sample(&requests);
    let finishes: Vec<_> = answers.iter().map(|answer| Some(answer.as_ref().ok()?.finish)).collect();
    assert_eq!(finishes, [None, None, Some(Finish::Deadline), Some(Finish::Stop), Some(Finish::Length)]);
    assert_close(&answers[3].as_ref().unwrap().logprobs, &first.logprobs[..1], [1e-5, 0.0], "the stop token");
}
