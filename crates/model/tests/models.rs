//! The model against values from transformers and PEFT.

#![allow(clippy::unwrap_used)]

mod bf16_attention;
mod branches;
mod checkpoints;
mod continuous;
mod quantised;
mod real;
mod reference;
mod routes;
#[path = "../../../tests/support.rs"]
mod support;

use std::path::Path;
use std::time::{Duration, Instant};

use reference::{check_lora, whole};
use rollbook_core::{Finish, Record, Request, Sampler, Sampling};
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

/// Runs a check under the CPU's own kernels and under burn's operations.
macro_rules! with_both_kernels {
    ($check:ident($($argument:expr),*)) => {
        $check::<Native>($($argument),*);
        $check::<Portable<Cpu>>($($argument),*);
    };
}
use with_both_kernels;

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
            if !folder.join(name).exists() {
                continue;
            }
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
    // With experts, the gap on so few tokens says only which side's rounding changed a route.
    let dense = tiny_models().into_iter().filter(|folder| !ModelFiles::in_folder(folder).unwrap().config.has_experts());
    let questions = Vec::from_iter(dense.map(|folder| {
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
fn a_stored_head_is_used_although_the_config_ties_it() {
    let source = tiny_model("llama");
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
    let source = tiny_model("granite4");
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
    // A mixture gets no drafts, which would be further nodes.
    let model = tiny(&tiny_model("gpt_oss"));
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
fn a_small_cache_changes_no_sample_and_keeps_the_prefix_that_all_share() {
    let mut model = tiny(&tiny_model("gpt_oss"));
    let prompts: Vec<Vec<u32>> = (0..6).map(|task| (0..40).chain([100 + task]).collect()).collect();
    let requests = Vec::from_iter(prompts.iter().zip(0..).map(|(prompt, seed)| request(prompt, 1.0, seed)));
    let runs = [usize::MAX, 100, 1].map(|tokens| {
        model.budget.cached_tokens = tokens;
        let mut sampler = sampler(&model);
        let completions = Vec::from_iter(sampler.sample(&requests).into_iter().map(Result::unwrap));
        assert!(sampler.cached().size() <= tokens.max(41 + 16));
        (completions, sampler.computed_tokens())
    });
    assert!(runs.iter().all(|(completions, _)| *completions == runs[0].0));
    assert_eq!(runs.map(|(_, computed)| computed), [40 + 6 * 16; 3]);
}

#[test]
fn a_bad_or_late_request_leaves_the_others_alone() {
    let mut sampler = sampler(&tiny(&tiny_model("granite4")));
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
