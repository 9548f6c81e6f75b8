//! Attention in bf16, which a model must ask for. A CPU with no instructions for that stays in f32.

use rollbook_model::{Footprint, ModelFiles, Native, Precision, Shape};

use crate::branches::{check_random_requests_to, with_long_context};
use crate::reference::check_lora_of;
use crate::support::*;
use crate::{base_logprobs, load};

fn has_instructions() -> bool {
    Native::instruction_set() == "AVX-512 BF16"
}

#[test]
fn it_keeps_the_tolerances_of_bf16() {
    for folder in tiny_models() {
        let mut files = ModelFiles::in_folder(&folder).unwrap();
        files.config.allow_bf16_attention(true);
        check_lora_of::<Native>(files, Precision::Bf16, [0.2, 0.1]);
    }
}

#[test]
fn the_sampler_agrees_with_the_trainer_whatever_the_cache_forgets() {
    for name in ["granite4", "qwen3_5", "gpt_oss"] {
        for cached_tokens in [usize::MAX, 150] {
            let mut model = with_long_context::<Native>(name, Precision::Bf16);
            model.config.allow_bf16_attention(true);
            model.budget.cached_tokens = cached_tokens;
            check_random_requests_to(&model, name, 120, 2e-6);
        }
    }
}

#[test]
fn it_changes_only_a_model_in_bf16_on_a_cpu_with_the_instructions() {
    let folder = tiny_model("llama");
    let expected = read_json(folder.join("expected.json"));
    for (precision, is_changed) in [(Precision::F32, false), (Precision::Bf16, has_instructions())] {
        let mut files = ModelFiles::in_folder(&folder).unwrap();
        let by_default = base_logprobs(&load::<Native>(&files, precision), items(&expected["input_ids"]));
        files.config.allow_bf16_attention(true);
        let allowed = base_logprobs(&load::<Native>(&files, precision), items(&expected["input_ids"]));
        assert_eq!(allowed != by_default, is_changed, "{precision}");
    }
}

#[test]
fn the_plan_counts_the_smaller_cache() {
    let cached_tokens = |is_allowed| {
        let mut config = Shape::named("qwen3-0.6b").unwrap().config().unwrap();
        config.allow_bf16_attention(is_allowed);
        Footprint::new::<Native>(&config, Precision::Bf16, 1, 1).budget(32 << 30, 0).cached_tokens as f64
    };
    // A token has 28 layers of 1,024 keys and as many values, and a hidden state of 1,024 in f32.
    let expected = if has_instructions() { 57.0 / 29.0 } else { 1.0 };
    assert_close(&[cached_tokens(true) / cached_tokens(false)], &[expected], [0.01, 0.0], "the cache's room");
}
