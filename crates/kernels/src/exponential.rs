//! Exponentials and sums, written so that they vectorise.

use crate::simd::{LANES, vectorised};

/// What [`softmax`] finds beside the probabilities.
pub struct Softmax {
    /// The largest score.
    pub largest: f32,
    /// A score's log-probability is `(score − largest) / temperature − log_total`.
    pub log_total: f32,
    /// The entropy, in nats.
    pub entropy: f32,
}

/// The largest of `values`, passing over NaN.
pub fn largest(values: &[f32]) -> f32 {
    vectorised(
        #[inline(always)]
        || reduce(values, f32::NEG_INFINITY, larger),
    )
}

/// In parts, so that a vocabulary's many tiny odds are not rounded away beside a large one.
pub fn sum(values: &[f32]) -> f64 {
    vectorised(
        #[inline(always)]
        || {
            let mut total = 0.0;
            for part in values.chunks(1024) {
                total += f64::from(reduce(part, 0.0, |a, b| a + b));
            }
            total
        },
    )
}

/// Replaces each score with its probability over that of the largest, which it returns.
pub fn to_odds(scores: &mut [f32], temperature: f32) -> f32 {
    let largest = largest(scores);
    let coldness = temperature.recip();
    vectorised(
        #[inline(always)]
        || {
            for score in scores {
                *score = exp((*score - largest) * coldness);
            }
        },
    );
    largest
}

/// Replaces each score with its probability. A score may be −∞.
pub fn softmax(scores: &mut [f32], temperature: f32) -> Softmax {
    let largest = largest(scores);
    let coldness = temperature.recip();
    vectorised(
        #[inline(always)]
        || {
            let mut weighted = 0.0;
            let mut terms = [0.0; 1024];
            for part in scores.chunks_mut(terms.len()) {
                for (score, term) in part.iter_mut().zip(&mut terms) {
                    let exponent = (*score - largest) * coldness;
                    *score = exp(exponent);
                    *term = *score * larger(NEGLIGIBLE, exponent);
                }
                weighted += f64::from(reduce(&terms[..part.len()], 0.0, |a, b| a + b));
            }
            let total = sum(scores);
            let scale = total.recip() as f32;
            for odds in scores {
                *odds *= scale;
            }
            Softmax { largest, log_total: total.ln() as f32, entropy: (total.ln() - weighted / total) as f32 }
        },
    )
}

#[inline(always)]
pub(crate) fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Keeps independent lanes, which the compiler turns into vector instructions.
#[inline(always)]
fn reduce(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = combine(*lane, value);
        }
    }
    lanes.iter().chain(rest).copied().fold(start, combine)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for (lane, (a, b)) in lanes.iter_mut().zip(a.iter().zip(b)) {
            *lane += a * b;
        }
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// Below this exponent the result is 0, which keeps slow subnormal numbers out of the products that follow.
const NEGLIGIBLE: f32 = -44.0;

/// `e^x` for `x ≤ 0`, with no branch or call.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    exp_in::<false>(x)
}

/// `FUSED` nearly halves its instructions, but is very slow on a CPU that cannot multiply and add in one.
#[inline(always)]
pub(crate) fn exp_in<const FUSED: bool>(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first of which multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = multiply_add::<FUSED>(x, std::f32::consts::LOG2_E, ROUND);
    let halvings = shifted - ROUND;
    let rest = multiply_add::<FUSED>(halvings, -LN_2[1], multiply_add::<FUSED>(halvings, -LN_2[0], x));
    let mut taylor = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        taylor = multiply_add::<FUSED>(taylor, rest, coefficient);
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < NEGLIGIBLE { 0.0 } else { taylor * power }
}

#[inline(always)]
fn multiply_add<const FUSED: bool>(a: f32, b: f32, sum: f32) -> f32 {
    if FUSED { a.mul_add(b, sum) } else { a * b + sum }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_as_exact_as_an_f32() {
        for exp in [exp_in::<false>, exp_in::<true>] {
            for x in (0..44_000).map(|step| step as f32 * -0.001) {
                assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
            }
            assert!(exp(0.0) == 1.0 && exp(f32::NEG_INFINITY) == 0.0 && exp(f32::NAN).is_nan());
        }
    }
}
