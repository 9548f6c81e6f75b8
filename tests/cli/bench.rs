//! `bench` counts what it says, and a job that cannot run is refused before it starts. No test judges a time.

use serde_json::{Value, json};

use crate::crossing::Crossing;
use crate::folder::{Folder, assert_says};
use crate::support::items;

fn bench(folder: &Folder, flags: &str) -> Value {
    serde_json::from_str(&folder.ok(&format!("bench --device cpu --format json {flags}")).0).unwrap()
}

#[test]
fn rollout_tokens_and_computed_tokens_are_counted_apart() {
    let folder = Folder::new();
    let episode = |last| json!({"context_ids": [[1, 2], [4]], "sampled_ids": [[3], [5, last]], "logprobs": [[-7], [-7, -7]], "advantage": 1});
    folder.write_lines("alike.jsonl", [6, 7, 8].map(episode));
    let rows = bench(&folder, "--shape tiny --repeats 1 --train 3x20 --batch alike.jsonl --decode 5x7 --step");
    let counts = items(&rows)
        .iter()
        .map(|row| ["work", "rollout_tokens", "sampled_tokens", "computed_tokens"].map(|key| &row[key]));
    assert_eq!(
        json!(Vec::from_iter(counts.take(3))),
        json!([["train 3x20", 60, 57, 57], ["batch alike", 18, 9, 5], ["decode 5x7", 75, 35, 70]])
    );
    let number = |key: &str| rows[3][key].as_f64().unwrap();
    assert_eq!(number("rollout_tokens") - number("sampled_tokens"), 64.0 * 165.0);
    assert!(
        number("computed_tokens") > number("sampled_tokens") && number("computed_tokens") < number("rollout_tokens")
    );
    assert!(
        (0.0..1.0).contains(&number("store_share")) && number("peak_bytes") > 1e6 && rows[3]["precision"] == "bf16"
    );
    assert!(!folder.path("rollbook-store").exists());

    assert_says(&folder.ok("bench --shape tiny --repeats 1 --train 1x2").0, &["the median of 1", "train 1x2"]);
    folder.write("uneven.jsonl", episode(6).to_string().replace(",[4]", ""));
    assert_says(&folder.fails("bench --shape tiny --batch uneven.jsonl", 2), &["uneven.jsonl, line 1", "each turn"]);
    assert_says(&folder.fails("bench --shape qwen3-7b", 2), &["did you mean"]);
    assert_says(&folder.fails("bench --shape tiny --train 1x70000", 2), &["the model reads 65536 tokens"]);
}

#[test]
fn verify_sees_the_rounding_of_bf16_and_next_to_none_in_f32() {
    let gaps = |precision| {
        let rows = bench(&Folder::new(), &format!("--shape tiny --verify --set model.precision={precision}"));
        [0, 1, 2].map(|row| rows[row]["gap"].as_f64().unwrap())
    };
    let [logprobs, sampler, gradient] = gaps("bf16");
    let exact = gaps("f32");
    assert!(logprobs > 1e-5 && gradient > 1e-4 && sampler < 1e-5, "{logprobs} {sampler} {gradient}");
    assert!(exact.iter().all(|&gap| gap < 1e-5), "{exact:?}");

    let rounded = gaps("bf16 --set model.bf16_attention=true");
    let has_instructions = rollbook_model::Native::instruction_set() == "AVX-512 BF16";
    assert!(rounded[1] < 1e-5 && (rounded[0] != logprobs) == has_instructions, "{rounded:?}");
}

#[test]
fn a_job_that_cannot_fit_the_memory_is_refused_before_the_weights_are_read() {
    let crossing = Crossing::new();
    crossing.edit("model/config.json", |text| {
        let mut config: serde_json::Value = serde_json::from_str(&text).unwrap();
        config["num_hidden_layers"] = 100.into();
        config["intermediate_size"] = 16_000_000.into();
        config.to_string()
    });
    crossing.stages("prepare", "");
    assert_says(&crossing.fails("sft crossing.toml", 2), &["need about", "GB", "lower rollout.max_tokens_per_episode"]);
}

#[test]
#[cfg(not(feature = "cuda"))]
fn asking_for_cuda_in_a_build_without_it_names_the_flag() {
    assert_says(&Folder::new().fails("bench --shape tiny --device cuda", 2), &["--features cuda"]);
}
