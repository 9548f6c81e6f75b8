//! Draws tokens from rows of logits on the host.

use anyhow::{Result, anyhow, ensure};
use rayon::prelude::*;
use rollbook_core::Sampling;
use rollbook_kernels::{sum, to_odds};

const NOT_FINITE: &str = "the model gave logits that are not finite numbers";
/// A run of this many tokens is drawn first, and then one of those, since a running sum does not vectorise.
const RUN: usize = 256;

/// One token to be drawn.
pub struct Draw {
    /// The row of logits.
    pub row: usize,
    /// How to draw.
    pub sampling: Sampling,
    /// A random number from `[0, 1)`.
    pub uniform: f64,
}

/// What was drawn.
pub struct Drawn {
    /// Its id.
    pub token: u32,
    /// In the distribution that it was drawn from.
    pub logprob: f32,
    /// The tokens that top-p and top-k left, in rising order; `None` if all were left.
    pub kept_ids: Option<Vec<u32>>,
}

impl Draw {
    /// Greedy choices report the log-probabilities of temperature 1, since their own are all 0.
    pub fn temperature(&self) -> f32 {
        if self.sampling.temperature == 0.0 { 1.0 } else { self.sampling.temperature as f32 }
    }
}

impl Drawn {
    /// From a device's answer: a token, whose id an f32 holds exactly, and its log-probability.
    pub(crate) fn from_pair(pair: &[f32]) -> Result<Self> {
        ensure!(pair[1].is_finite(), NOT_FINITE);
        Ok(Self { token: pair[0] as u32, logprob: pair[1], kept_ids: None })
    }
}

/// Draws of one row under one setting share their work.
pub(crate) fn draw_on_host(logits: &[f32], vocabulary: usize, draws: &[Draw]) -> Vec<Result<Drawn>> {
    let first_alike =
        |draw: &Draw| draws.iter().position(|seen| (seen.row, seen.sampling) == (draw.row, draw.sampling));
    let choices = draws.par_iter().enumerate().map(|(index, draw)| {
        (first_alike(draw) == Some(index))
            .then(|| Choices::new(&logits[draw.row * vocabulary..][..vocabulary], draw).ok())?
    });
    let choices: Vec<_> = choices.collect();
    let choices_of = |draw| choices[first_alike(draw)?].as_ref();
    draws
        .iter()
        .map(|draw| choices_of(draw).map(|choices| choices.pick(draw.uniform)).ok_or_else(|| anyhow!(NOT_FINITE)))
        .collect()
}

/// The distribution that tokens are really drawn from: after temperature, top-k and top-p.
struct Choices {
    kept_ids: Option<Vec<u32>>,
    /// The unnormalised probability of each token that remains.
    odds: Vec<f32>,
    /// Their sum in each run.
    runs: Vec<f64>,
    /// At temperature 0, the token that is always taken.
    greedy: Option<usize>,
}

impl Choices {
    fn new(logits: &[f32], draw @ Draw { sampling, .. }: &Draw) -> Result<Self> {
        let mut odds = logits.to_vec();
        let is_greedy = sampling.temperature == 0.0;
        let largest = to_odds(&mut odds, draw.temperature());
        let total = sum(&odds);
        ensure!(total.is_finite(), NOT_FINITE);

        let kept_ids = (sampling.truncates() && !is_greedy).then(|| keep(&odds, total, *sampling));
        if let Some(kept) = &kept_ids {
            odds = kept.iter().map(|&id| odds[id as usize]).collect();
        }
        let greedy = is_greedy.then(|| logits.iter().position(|&logit| logit == largest)).flatten();
        Ok(Self { kept_ids, runs: odds.chunks(RUN).map(sum).collect(), odds, greedy })
    }

    fn pick(&self, uniform: f64) -> Drawn {
        let total: f64 = self.runs.iter().sum();
        let index = self.greedy.unwrap_or_else(|| {
            let (run, rest) = reach(self.runs.iter().copied(), uniform * total);
            run * RUN + reach(self.odds[run * RUN..].iter().take(RUN).map(|&odds| odds.into()), rest).0
        });
        let token = self.kept_ids.as_ref().map_or(index as u32, |kept| kept[index]);
        Drawn { token, logprob: (f64::from(self.odds[index]) / total).ln() as f32, kept_ids: self.kept_ids.clone() }
    }
}

/// The last index with any odds that starts at or before `goal`, and how far into it the goal is.
fn reach(odds: impl Iterator<Item = f64>, mut goal: f64) -> (usize, f64) {
    let mut reached = (0, goal);
    for (index, odds) in odds.enumerate() {
        if odds > 0.0 && goal >= 0.0 {
            reached = (index, goal);
        }
        goal -= odds;
    }
    reached
}

fn keep(odds: &[f32], mut total: f64, sampling: Sampling) -> Vec<u32> {
    let of = |id: &u32| f64::from(odds[*id as usize]);
    // The tokens below this floor together hold less than top-p drops, so they need no sorting.
    let floor = if sampling.top_k == 0 { total * (1.0 - sampling.top_p) / odds.len() as f64 } else { 0.0 };
    let mut ids: Vec<u32> = (0..odds.len() as u32).filter(|id| of(id) >= floor).collect();
    let likeliest_first = |a: &u32, b: &u32| of(b).total_cmp(&of(a)).then(a.cmp(b));
    if (1..ids.len()).contains(&sampling.top_k) {
        ids.select_nth_unstable_by(sampling.top_k, likeliest_first);
        ids.truncate(sampling.top_k);
        total = ids.iter().map(of).sum();
    }
    ids.sort_unstable_by(likeliest_first);
    let mut held = 0.0;
    ids.retain(|id| {
        let is_needed = held < sampling.top_p * total;
        held += of(id);
        is_needed
    });
    ids.sort_unstable();
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(temperature: f64, top_p: f64, top_k: usize) -> Draw {
        Draw { row: 0, sampling: Sampling { temperature, top_p, top_k }, uniform: 0.0 }
    }

    fn choices(temperature: f64, top_p: f64, top_k: usize) -> Choices {
        Choices::new(&[0.15f32, 0.5, 0.05, 0.3].map(f32::ln), &draw(temperature, top_p, top_k)).unwrap()
    }

    #[test]
    fn tokens_are_drawn_as_often_as_their_reported_probability_says() {
        let squares = [0.0225, 0.25, 0.0025, 0.09].map(|odds| odds / 0.365);
        for (choices, expected) in [
            (choices(1.0, 1.0, 0), [0.15, 0.5, 0.05, 0.3]),
            (choices(0.5, 1.0, 0), squares),
            (choices(1.0, 0.7, 0), [0.0, 0.625, 0.0, 0.375]),
            (choices(1.0, 1.0, 3), [0.15 / 0.95, 0.5 / 0.95, 0.0, 0.3 / 0.95]),
            (choices(1.0, 0.6, 2), [0.0, 1.0, 0.0, 0.0]),
        ] {
            let mut shares = [0.0f32; 4];
            for draw in 0..1000 {
                let Drawn { token, logprob, .. } = choices.pick(f64::from(draw) / 1000.0);
                assert!((logprob.exp() - expected[token as usize]).abs() < 1e-6);
                shares[token as usize] += 0.001;
            }
            assert!(shares.iter().zip(expected).all(|(share, p)| (share - p).abs() < 0.002), "{shares:?}");
        }
    }

    #[test]
    fn greedy_takes_the_likeliest_token() {
        assert_eq!(choices(0.0, 0.5, 0).pick(0.99).token, 1);
    }

    #[test]
    fn broken_logits_are_an_error() {
        assert!(Choices::new(&[0.0, f32::NAN], &draw(1.0, 1.0, 0)).is_err());
        assert!(Choices::new(&[0.0, f32::INFINITY], &draw(1.0, 1.0, 0)).is_err());
    }
}
