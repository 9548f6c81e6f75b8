//! From a row of logits in f32 to its scores, or to a token, in one launch. A block takes a row.

use burn::tensor::DType;
use cubecl::prelude::*;
use half::bf16;
use rollbook_model::RequiresGrad;
use rollbook_model::internal::{Distribution, Draw, Scores};

use crate::Tuned;
use crate::buffer::{Buffer, grid, threads};
use crate::reduce::{LOWEST, Reduction, WARP, across_block, across_lanes, lane, quick_exp, thread, warp};
use crate::rows::row;

const WARPS: usize = 32;
const THREADS: usize = WARPS * WARP;

#[derive(CubeLaunch, CubeType)]
pub struct Distributions {
    temperatures: Array<f32>,
    /// For each row and one more: where its part of `tokens` starts, and its part of `kept_ids`.
    starts: Array<u32>,
    tokens: Array<u32>,
    /// A row that has none keeps every token.
    kept_ids: Array<u32>,
}

/// The token that is `index`th among those that the row keeps.
#[cube]
fn kept_token(distributions: &Distributions, first_kept: usize, kept: usize, index: usize) -> usize {
    let mut token = index;
    if kept > 0 {
        token = distributions.kept_ids[first_kept + index] as usize;
    }
    token
}

/// It writes the first `requires_grad` of `residuals` and `d_entropies`.
#[cube(launch_unchecked)]
fn score_logits(
    logits: &Array<f32>,
    distributions: &Distributions,
    logprobs: &mut Array<f32>,
    entropies: &mut Array<f32>,
    residuals: &mut Array<bf16>,
    d_entropies: &mut Array<bf16>,
    vocabulary: usize,
    pitch: usize,
    requires_grad: usize,
) {
    let start = row() * vocabulary;
    let first_token = distributions.starts[2 * row()] as usize;
    let first_kept = distributions.starts[2 * row() + 1] as usize;
    let kept = distributions.starts[2 * row() + 3] as usize - first_kept;
    let count = select(kept > 0, kept, vocabulary);
    let coldness = 1.0 / distributions.temperatures[row()];
    if kept > 0 && requires_grad > 0 {
        for token in range_stepped(thread(), vocabulary, THREADS) {
            residuals[row() * pitch + token] = bf16::cast_from(0.0f32);
            if requires_grad > 1 {
                d_entropies[row() * pitch + token] = bf16::cast_from(0.0f32);
            }
        }
    }

    let mut own_largest = LOWEST.runtime();
    for index in range_stepped(thread(), count, THREADS) {
        own_largest = max(own_largest, logits[start + kept_token(distributions, first_kept, kept, index)]);
    }
    let largest = across_block(own_largest, WARPS, Reduction::Max);
    let mut own_total = 0.0f32;
    let mut own_exponents = 0.0f32;
    for index in range_stepped(thread(), count, THREADS) {
        let exponent = (logits[start + kept_token(distributions, first_kept, kept, index)] - largest) * coldness;
        own_total += quick_exp(exponent);
        own_exponents += quick_exp(exponent) * exponent;
    }
    let total = across_block(own_total, WARPS, Reduction::Sum);
    let log_total = f32::ln(total);
    let entropy = log_total - across_block(own_exponents, WARPS, Reduction::Sum) / total;

    if thread() == 0 {
        entropies[row()] = entropy;
    }
    for index in range_stepped(first_token + thread(), distributions.starts[2 * row() + 2] as usize, THREADS) {
        logprobs[index] = (logits[start + distributions.tokens[index] as usize] - largest) * coldness - log_total;
    }
    if requires_grad > 0 {
        let drawn = distributions.tokens[first_token] as usize;
        for index in range_stepped(thread(), count, THREADS) {
            let token = kept_token(distributions, first_kept, kept, index);
            let logprob = (logits[start + token] - largest) * coldness - log_total;
            let probability = quick_exp(logprob);
            residuals[row() * pitch + token] = bf16::cast_from(probability - f32::cast_from(token == drawn));
            if requires_grad > 1 {
                d_entropies[row() * pitch + token] = bf16::cast_from(-probability * (logprob + entropy));
            }
        }
    }
}

pub(crate) fn score(logits: &Buffer, distributions: &[Distribution<'_>], requires_grad: RequiresGrad) -> Scores<Tuned> {
    let mut starts = vec![0, 0];
    let mut tokens = Vec::new();
    let mut kept_ids = Vec::new();
    for distribution in distributions {
        tokens.extend(&distribution.tokens);
        kept_ids.extend(distribution.kept_ids.into_iter().flatten().map(|&id| id as usize));
        starts.extend([tokens.len(), kept_ids.len()]);
    }
    let logprobs = logits.blank([tokens.len(), 1], DType::F32);
    let entropies = logits.blank([distributions.len(), 1], DType::F32);
    let residuals = (requires_grad != RequiresGrad::None).then(|| logits.blank(logits.shape(), DType::BF16));
    let d_entropies =
        (requires_grad == RequiresGrad::LogprobsAndEntropies).then(|| logits.blank(logits.shape(), DType::BF16));
    let temperatures =
        Buffer::floats(distributions.iter().map(|distribution| distribution.temperature), logits.device());
    let [starts, tokens, kept_ids] = [starts, tokens, kept_ids].map(|values| Buffer::table(values, logits.device()));
    unsafe {
        score_logits::launch_unchecked(
            logits.client(),
            grid([distributions.len()]),
            threads(THREADS),
            logits.array(),
            DistributionsLaunch::new(temperatures.array(), starts.array(), tokens.array(), kept_ids.array()),
            logprobs.array(),
            entropies.array(),
            residuals.as_ref().unwrap_or(&entropies).array(),
            d_entropies.as_ref().unwrap_or(&entropies).array(),
            logits.width(),
            residuals.as_ref().map_or(0, Buffer::width),
            residuals.iter().chain(&d_entropies).count(),
        );
    }
    Scores { logprobs: logprobs.into(), entropies: entropies.into(), residuals, d_entropies }
}

/// Takes the last token with any odds that starts at or before the goal, as the host does. Each warp sums a run of
/// tokens, and the one whose run holds the goal then walks along it.
///
/// `draws` has a row of logits, a temperature and a uniform number for each block. `pairs` gets its token and log-probability.
#[cube(launch_unchecked)]
fn draw_tokens(logits: &Array<f32>, draws: &Array<f32>, pairs: &mut Array<f32>, vocabulary: usize) {
    let start = draws[3 * row()] as usize * vocabulary;
    let is_greedy = draws[3 * row() + 1] == 0.0;
    let coldness = 1.0 / select(is_greedy, 1.0, draws[3 * row() + 1]);
    let run = vocabulary.div_ceil(THREADS) * WARP;
    let first = warp() * run;
    let end = min(first + run, vocabulary);

    let mut own_largest = LOWEST.runtime();
    let mut own_likeliest = 0usize;
    for token in range_stepped(first + lane(), end, WARP) {
        if logits[start + token] > own_largest {
            own_largest = logits[start + token];
            own_likeliest = token;
        }
    }
    let largest = across_block(own_largest, WARPS, Reduction::Max);
    let likeliest =
        -across_block(select(own_largest == largest, -(own_likeliest as f32), LOWEST), WARPS, Reduction::Max);
    let mut own_total = 0.0f32;
    for token in range_stepped(first + lane(), end, WARP) {
        own_total += quick_exp((logits[start + token] - largest) * coldness);
    }
    let mut of_runs = SharedMemory::<f32>::new(WARPS);
    let of_run = across_lanes(own_total, WARP, Reduction::Sum);
    if lane() == 0 {
        of_runs[warp()] = of_run;
    }
    sync_cube();

    let total = across_lanes(of_runs[lane()], WARP, Reduction::Sum);
    let goal = draws[3 * row() + 2] * total;
    let before_run = sum_before(of_runs[lane()]);
    let is_reached = of_runs[lane()] > 0.0 && before_run <= goal;
    let chosen_run = across_lanes(select(is_reached, lane() as f32, 0.0), WARP, Reduction::Max) as usize;
    if warp() == chosen_run {
        let mut rest = goal - plane_shuffle(before_run, chosen_run as u32);
        let mut own_choice = first;
        for step in range_stepped(first, end, WARP) {
            let mut odds = 0.0f32;
            if step + lane() < end {
                odds = quick_exp((logits[start + step + lane()] - largest) * coldness);
            }
            let before = sum_before(odds);
            if odds > 0.0 && before <= rest {
                own_choice = step + lane();
            }
            rest -= across_lanes(odds, WARP, Reduction::Sum);
        }
        let token = select(is_greedy, likeliest, across_lanes(own_choice as f32, WARP, Reduction::Max));
        if lane() == 0 {
            pairs[2 * row()] = token;
            pairs[2 * row() + 1] = (logits[start + token as usize] - largest) * coldness - f32::ln(total);
        }
    }
}

/// The sum over the earlier lanes. It is exactly 0 if theirs all are.
#[cube]
fn sum_before(value: f32) -> f32 {
    let mut sum = select(lane() > 0, plane_shuffle_up(value, 1u32), 0.0);
    #[unroll]
    for level in 0..5u32 {
        let earlier = plane_shuffle_up(sum, 1u32 << level);
        sum += select(lane() as u32 >= 1u32 << level, earlier, 0.0);
    }
    sum
}

pub(crate) fn draw(logits: &Buffer, draws: &[Draw]) -> Buffer {
    let numbers =
        draws.iter().flat_map(|draw| [draw.row as f32, draw.sampling.temperature as f32, draw.uniform as f32]);
    let numbers = Buffer::floats(numbers, logits.device());
    let pairs = logits.blank([draws.len(), 2], DType::F32);
    unsafe {
        draw_tokens::launch_unchecked(
            logits.client(),
            grid([draws.len()]),
            threads(THREADS),
            logits.array(),
            numbers.array(),
            pairs.array(),
            logits.width(),
        );
    }
    pairs
}
