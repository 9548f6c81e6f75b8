//! The sampler's cache, when requests branch off anywhere in what it has computed.

use rollbook_core::{Request, Rng, Sampler};
use rollbook_model::{Cpu, Kernels, Model, ModelFiles, Native, Portable, Precision, PrefixTree};
use serde_json::json;

use crate::support::*;
use crate::{base_logprobs, load, request, sampler};

pub(crate) fn with_long_context<K: Kernels>(name: &str, precision: Precision) -> Model<K> {
    let mut files = ModelFiles::in_folder(&tiny_model(name)).unwrap();
    files.config.context_length = 4096;
    load(&files, precision)
}

/// Each request continues, cuts or repeats an earlier sequence. Its answer must be what the trainer finds for it alone.
fn check_random_requests<K: Kernels>(name: &str, precision: Precision, longest_prompt: usize, tolerance: f64) {
    check_random_requests_to(&with_long_context::<K>(name, precision), name, longest_prompt, tolerance);
}

pub(crate) fn check_random_requests_to<K: Kernels>(
    model: &Model<K>,
    name: &str,
    longest_prompt: usize,
    tolerance: f64,
) {
    let mut shared = sampler(model);
    let mut rng = Rng::new(0, name);
    let mut seen = vec![Vec::from_iter((0..longest_prompt).map(|_| rng.below(256) as u32))];
    for _ in 0..6 {
        let contexts = Vec::from_iter((0..5).map(|_| {
            let mut context = seen[rng.below(seen.len())].clone();
            let cut = [0, 1, rng.below(12), rng.below(context.len())][rng.below(4)];
            context.truncate(context.len().saturating_sub(cut).max(1));
            context.extend((0..rng.below(3) * rng.below(4)).map(|_| rng.below(256) as u32));
            context
        }));
        // With two seeds, many follow tokens that an earlier request has sampled, and then leave them.
        let requests = contexts
            .iter()
            .map(|context| Request { max_tokens: 1 + rng.below(9), ..request(context, 1.0, rng.below(2) as u64) });
        for (context, answer) in contexts.iter().zip(shared.sample(&Vec::from_iter(requests))) {
            let turn = answer.unwrap();
            let sequence = [&context[..], &turn.ids].concat();
            assert_close(
                &turn.logprobs,
                &base_logprobs(model, &[json!(sequence)])[context.len() - 1..],
                [tolerance, 0.0],
                name,
            );
            seen.push(sequence);
        }
    }
}

#[test]
fn nothing_leaks_between_branches_of_a_recurrent_or_windowed_model() {
    for name in ["qwen3_5", "qwen3_5_moe", "gpt_oss"] {
        check_random_requests::<Native>(name, Precision::Bf16, 30, 2e-6);
        check_random_requests::<Portable<Cpu>>(name, Precision::F32, 30, 1e-4);
    }
    // This prompt takes two passes.
    check_random_requests::<Native>("qwen3_5", Precision::F32, 1100, 2e-6);
}

#[test]
fn episodes_that_only_go_on_have_no_token_computed_twice_by_a_recurrent_model() {
    let model = with_long_context::<Native>("qwen3_5", Precision::F32);
    let mut shared = sampler(&model);
    let mut tree = PrefixTree::default();
    let mut episodes = Vec::from_iter((0..8).map(|episode| [vec![7; 20], vec![episode / 4]].concat()));
    for turn in 0..3 {
        // Being greedy, a group's episodes part only where one ends before another.
        let requests = episodes
            .iter()
            .zip(0..)
            .map(|(context, index)| Request { max_tokens: 2 + index % 4, ..request(context, 0.0, 0) });
        let answers = shared.sample(&Vec::from_iter(requests));
        for (episode, answer) in episodes.iter_mut().zip(answers) {
            episode.extend(answer.unwrap().ids);
            tree.insert(&episode[..episode.len() - 1]);
            episode.extend([200 + turn; 3]);
        }
    }
    assert_eq!(shared.computed_tokens(), tree.size());
}

#[test]
fn a_context_that_leaves_a_sampled_reply_halfway_gets_new_nodes_for_that_reply_alone() {
    let model = with_long_context::<Native>("qwen3_5", Precision::F32);
    let mut shared = sampler(&model);
    let prompts = [[7; 20], [8; 20]];
    let reply = shared.sample(&prompts.each_ref().map(|prompt| request(prompt, 1.0, 0))).remove(0).unwrap().ids;
    let before = [shared.cached().size(), shared.computed_tokens()];
    let context = [&prompts[0][..], &reply[..10], &[reply[10] ^ 1]].concat();
    let next = [Request { max_tokens: 1, ..request(&context, 1.0, 0) }];
    assert_eq!(shared.sample(&next).remove(0).unwrap(), sampler(&model).sample(&next).remove(0).unwrap());
    assert_eq!([shared.cached().size(), shared.computed_tokens()], before.map(|count| count + 11));
}
