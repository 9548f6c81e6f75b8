//! The loss against reference values, and the gradient against other ways of computing it.

#![allow(clippy::unwrap_used)]

#[path = "../../../tests/support.rs"]
mod support;

use std::path::Path;
use std::time::{Duration, Instant};

use rollbook_core::{Request, Rng, Sampler, Sampling, Sequence, Target, Turn};
use rollbook_model::{
    Adapter, AdapterFiles, Cpu, Kernels, Model, ModelFiles, Native, Portable, Precision, TreeSampler, to_floats,
};
use rollbook_train::{Aggregation, Example, Gradient, KlEstimator, Loss, Objective, Surrogate, gradient};
use support::*;

fn ppo() -> Objective {
    Objective::Rl(Loss::plain(Surrogate::Ppo))
}

/// Each tiny model, with an adapter that is far from zero.
fn policies() -> impl Iterator<Item = (Model<Native>, Adapter<Cpu>)> {
    policies_in(Precision::F32)
}

fn policies_in<K: Kernels>(precision: Precision) -> impl Iterator<Item = (Model<K>, Adapter<K::Backend>)> {
    tiny_models().into_iter().map(move |folder| policy(&folder, precision))
}

/// For tests that need only one. Its distributions are wide enough that top-p leaves a choice, and so a gradient.
fn llama<K: Kernels>() -> (Model<K>, Adapter<K::Backend>) {
    policy(&repository().join("tests/vectors/tiny/llama"), Precision::F32)
}

fn policy<K: Kernels>(folder: &Path, precision: Precision) -> (Model<K>, Adapter<K::Backend>) {
    let mut files = ModelFiles::in_folder(folder).unwrap();
    files.config.context_length = 1024;
    let model = Model::read(&files, precision).unwrap();
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"]
        .map(|name| std::fs::read(folder.join("adapter").join(name)).unwrap());
    let adapter = Adapter::from_peft(&AdapterFiles { config, weights }, &model.config, &model.device).unwrap();
    (model, adapter)
}

fn flat(gradient: &Gradient<Cpu>) -> Vec<f32> {
    gradient.tensors.iter().flat_map(|tensor| to_floats(tensor.clone()).unwrap()).collect()
}

fn example(ids: Vec<u32>, positions: impl IntoIterator<Item = usize>, advantage: f64) -> Example {
    let targets = positions.into_iter().map(|position| Target { position, ..Target::default() });
    let rollout = ids.len();
    Example::new(Sequence { ids, targets: targets.collect() }, 1.0, rollout, advantage)
}

/// Stores the log-probabilities that give each target the ratio `ratio()`.
fn set_ratios(model: &Model<Native>, adapter: &Adapter<Cpu>, examples: &mut [Example], mut ratio: impl FnMut() -> f64) {
    let measured = gradient(model, adapter, examples, Objective::CrossEntropy, usize::MAX).unwrap().measured;
    for (example, measured) in examples.iter_mut().zip(measured) {
        for (target, logprob) in example.sequence.targets.iter_mut().zip(measured.logprobs) {
            target.sampler_logprob = Some(logprob - ratio().ln() as f32);
        }
    }
}

/// The gradient of each example on its own, weighted by its share of the targets.
fn separately(model: &Model<Native>, adapter: &Adapter<Cpu>, examples: &[Example], objective: Objective) -> Vec<f32> {
    let total: usize = examples.iter().map(|example| example.sequence.targets.len()).sum();
    let parts = examples.iter().map(|example| {
        let share = example.sequence.targets.len() as f32 / total as f32;
        let alone = gradient(model, adapter, std::slice::from_ref(example), objective, usize::MAX).unwrap();
        flat(&alone).into_iter().map(|value| value * share).collect::<Vec<_>>()
    });
    parts.reduce(|sum, part| sum.iter().zip(part).map(|(a, b)| a + b).collect()).unwrap()
}

/// Sequences of the given lengths, each of which branches off an earlier one, with gaps in their masks.
fn branching(rng: &mut Rng, lengths: &[usize]) -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    for &length in lengths {
        let mut ids = examples.get(rng.below(examples.len())).map_or(Vec::new(), |parent| parent.sequence.ids.clone());
        ids.truncate((1 + rng.below(length - 2)).min(ids.len().saturating_sub(2)));
        ids.resize_with(length, || rng.below(256) as u32);
        examples.push(example(
            ids,
            (1..length).filter(|position| position % 7 < 4 || position + 1 == length),
            rng.uniform() - 0.5,
        ));
    }
    examples
}

#[test]
fn a_tree_has_the_gradient_of_separate_sequences() {
    for (seed, (model, adapter)) in policies().enumerate() {
        let mut rng = Rng::new(seed as u64, "tree");
        let mut examples = branching(&mut rng, &[150, 140, 60, 90, 160, 30]);
        examples.push(examples[2].clone());
        examples[3].temperature = 0.7;
        set_ratios(&model, &adapter, &mut examples, || 0.6 + 0.8 * rng.uniform());
        for objective in [ppo(), Objective::CrossEntropy] {
            let tree = gradient(&model, &adapter, &examples, objective, usize::MAX).unwrap();
            assert!(tree.micro_batches == 1 && tree.computed_tokens < 600);
            assert_same_gradient(
                &flat(&tree),
                &separately(&model, &adapter, &examples, objective),
                "the tree's gradient",
            );
        }
    }
}

/// Summing the advantages on the shared token first would give no gradient at all.
#[test]
fn opposite_advantages_on_a_shared_token_are_clipped_each_on_its_own() {
    let (model, adapter) = llama::<Native>();
    for (ratio, clipped) in [(1.5, [1, 0]), (0.5, [0, 1])] {
        let mut examples = [1.0, -1.0].map(|advantage| example(vec![7, 8, 9, 10], [3], advantage));
        set_ratios(&model, &adapter, &mut examples, || ratio);
        let tree = gradient(&model, &adapter, &examples, ppo(), usize::MAX).unwrap();
        assert_eq!((tree.computed_tokens, [tree.measured[0].clipped, tree.measured[1].clipped]), (3, clipped));
        assert_same_gradient(&flat(&tree), &separately(&model, &adapter, &examples, ppo()), "the tree's gradient");
    }
}

#[test]
fn one_two_and_seven_micro_batches_give_one_gradient_in_any_order() {
    let (model, adapter) = llama::<Native>();
    let mut rng = Rng::new(1, "micro");
    let mut examples = branching(&mut rng, &[5, 500, 40, 200, 12, 90, 300]);
    set_ratios(&model, &adapter, &mut examples, || 0.6 + 0.8 * rng.uniform());
    examples.push(example(vec![1, 2, 3], [], 1.0));
    // One rollout has two sequences, which end up in different micro-batches.
    examples[2].rollout = examples[1].rollout;
    examples.iter_mut().for_each(|example| example.reference = vec![-5.0; example.advantages.len()]);
    use Aggregation::*;
    let losses = [
        (Surrogate::Ppo, TokenMean),
        (Surrogate::Cispo, SeqMeanTokenSumNorm),
        (Surrogate::ImportanceSampling, TokenSum),
        (Surrogate::Gspo, SeqMeanTokenMean),
    ];
    let losses = losses.map(|(surrogate, aggregation)| {
        let clip = Surrogate::Ppo.default_clip();
        let kl = Some((KlEstimator::K3, 0.01));
        Objective::Rl(Loss { aggregation, clip, kl, ..Loss::plain(surrogate) })
    });
    for objective in losses.into_iter().chain([Objective::CrossEntropy]) {
        let whole = gradient(&model, &adapter, &examples, objective, usize::MAX).unwrap();
        assert_eq!(whole.micro_batches, 1);
        for (budget, count) in [(whole.computed_tokens - 1, 2), (1, 7)] {
            rng.shuffle(&mut examples);
            let split = gradient(&model, &adapter, &examples, objective, budget).unwrap();
            assert_eq!(split.micro_batches, count);
            assert_same_gradient(&flat(&split), &flat(&whole), "the accumulated gradient");
        }
    }
}

#[test]
fn an_empty_mask_gives_a_zero_gradient() {
    let (model, adapter) = llama::<Native>();
    let empty = gradient(&model, &adapter, &[example(vec![1, 2, 3], [], 1.0)], ppo(), 100).unwrap();
    assert!(flat(&empty).iter().all(|&value| value == 0.0));
}

/// Two targets around a tool result must cost what each costs alone, so the tokens between add nothing.
#[test]
fn tokens_that_were_not_sampled_carry_no_loss() {
    let (model, adapter) = llama::<Native>();
    let both = [example(vec![1, 2, 3, 4, 5, 6, 99, 98], [1, 5], 0.0)];
    let each = [example(vec![1, 2, 50, 51], [1], 0.0), example(vec![1, 2, 3, 4, 5, 6], [5], 0.0)];
    let together = gradient(&model, &adapter, &both, Objective::CrossEntropy, 100).unwrap();
    assert_same_gradient(
        &flat(&together),
        &separately(&model, &adapter, &each, Objective::CrossEntropy),
        "the gradient",
    );
}

#[test]
fn ppo_refuses_tokens_without_the_samplers_logprobs() {
    let (model, adapter) = llama::<Native>();
    let error = gradient(&model, &adapter, &[example(vec![1, 2], [1], 1.0)], ppo(), 100).err().unwrap();
    assert!(error.to_string().contains("needs the sampler's log-probabilities"));
}

/// Two turns, so that the second is sampled from a warm cache, after tokens that were not sampled.
fn play(sampler: &mut dyn Sampler, sampling: Sampling) -> Vec<Example> {
    let mut episodes: Vec<(Vec<u32>, Vec<Turn>)> = vec![Default::default(); 6];
    for (turn, added) in [vec![3, 1, 4, 1, 5], vec![9, 2, 6]].into_iter().enumerate() {
        episodes.iter_mut().for_each(|(context, _)| context.extend(&added));
        let deadline = Instant::now() + Duration::from_secs(3600);
        let requests = (0..).zip(&episodes).map(|(seed, (context, _))| Request {
            context,
            max_tokens: 12,
            stop_ids: &[],
            sampling,
            seed,
            deadline,
        });
        let completions = sampler.sample(&requests.collect::<Vec<_>>());
        for ((context, turns), completion) in episodes.iter_mut().zip(completions) {
            let rollbook_core::Completion { ids, logprobs, kept_ids, .. } = completion.unwrap();
            context.extend(&ids);
            turns.push(Turn {
                parent_turn: turn.checked_sub(1),
                context_ids: added.clone(),
                sampled_ids: ids,
                logprobs,
                kept_ids,
            });
        }
    }
    let sequences = episodes.iter().flat_map(|(_, turns)| Sequence::from_turns(turns).unwrap());
    sequences.map(|sequence| Example::new(sequence, sampling.temperature, 0, 1.0)).collect()
}

/// On a CPU it holds in bf16 too, since sampler and trainer round the same numbers.
#[test]
fn unchanged_weights_give_a_ratio_of_one_under_every_sampling_setting() {
    check_ratios::<Native>(Precision::F32, 1e-5);
    check_ratios::<Native>(Precision::Bf16, 1e-5);
    check_ratios::<Portable<Cpu>>(Precision::F32, 1e-3);
    check_ratios::<Portable<Cpu>>(Precision::Bf16, 0.1);
}

fn check_ratios<K: Kernels>(precision: Precision, tolerance: f64) {
    for (model, adapter) in policies_in::<K>(precision) {
        for temperature in [0.6, 1.0, 1.3] {
            for (top_p, top_k) in [(1.0, 0), (0.9, 0), (1.0, 20)] {
                let sampling = Sampling { temperature, top_p, top_k };
                let examples = play(&mut TreeSampler::new(&model, &adapter), sampling);
                let measured = gradient(&model, &adapter, &examples, ppo(), 64).unwrap().measured;
                let stored = examples
                    .iter()
                    .flat_map(|example| &example.sequence.targets)
                    .map(|target| target.sampler_logprob.unwrap());
                let trainer = measured.iter().flat_map(|measured| &measured.logprobs);
                let ratios: Vec<f32> = trainer.zip(stored).map(|(trainer, stored)| (trainer - stored).exp()).collect();
                assert_close(&ratios, &[1.0; 6 * 24], [tolerance, 0.0], &format!("{sampling:?}"));
            }
        }
    }
}

/// The reference gradients are of log-probabilities, at temperature 1 and over the whole vocabulary; this covers the rest.
#[test]
fn the_gradient_under_temperature_top_p_and_an_entropy_bonus_is_the_slope_of_the_loss() {
    check_slopes::<Native>();
    check_slopes::<Portable<Cpu>>();
}

fn check_slopes<K: Kernels<Backend = Cpu>>() {
    let (model, adapter) = llama::<K>();
    let mut examples =
        play(&mut TreeSampler::new(&model, &adapter), Sampling { temperature: 0.6, top_p: 0.9, top_k: 0 });
    examples.iter_mut().for_each(|example| example.advantages.fill(0.0));
    for objective in
        [Objective::CrossEntropy, Objective::Rl(Loss { entropy_bonus: 0.5, ..Loss::plain(Surrogate::Ppo) })]
    {
        let at_start = gradient(&model, &adapter, &examples, objective, 1000).unwrap();
        let norm = flat(&at_start).iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let loss_at = |distance: f64| {
            let moved = adapter.parameters.iter().zip(&at_start.tensors);
            let moved = moved.map(|(start, slope)| start.clone() + slope.clone() * (distance / norm));
            let moved = Adapter { lora: adapter.lora, parameters: moved.collect() };
            let measured = gradient(&model, &moved, &examples, objective, 1000).unwrap().measured;
            measured.iter().map(|measured| measured.loss).sum::<f64>()
        };
        assert_close(&[(loss_at(1e-3) - loss_at(-1e-3)) / 2e-3], &[norm], [0.0, 0.01], "the slope");
    }
}

/// Alone, its two sequences have mean ratios of 2 and 1/2, and one of them would be clipped.
#[test]
fn gspo_takes_one_ratio_for_a_rollout_whose_history_was_rewritten() {
    let (model, adapter) = llama::<Native>();
    let mut examples = [vec![1, 2, 3], vec![4, 5, 6]].map(|ids| example(ids, [2], 1.0));
    let mut ratios = [2.0, 0.5].into_iter();
    set_ratios(&model, &adapter, &mut examples, || ratios.next().unwrap());
    let gspo = gradient(&model, &adapter, &examples, Objective::Rl(Loss::plain(Surrogate::Gspo)), 1).unwrap();
    let plain = gradient(&model, &adapter, &examples, Objective::CrossEntropy, 1).unwrap();
    assert_same_gradient(&flat(&gspo), &flat(&plain), "the gradient at a ratio of 1");
}
