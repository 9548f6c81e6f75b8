//! Draws one token from one row of logits.

use anyhow::{Result, ensure};
use rollbook_core::Sampling;

use crate::cpu::{exp, largest};

/// The distribution that tokens are really drawn from: after temperature, top-k and top-p.
pub(crate) struct Choices {
    /// The tokens that remain, in rising order; `None` if all do.
    pub kept_ids: Option<Vec<u32>>,
    /// The unnormalised probability of each token that remains.
    odds: Vec<f32>,
    total: f64,
    /// At temperature 0, the token that is always taken.
    greedy: Option<usize>,
}

impl Choices {
    /// Greedy choices report the log-probabilities of temperature 1, since their own are all 0.
    pub(crate) fn new(logits: &[f32], sampling: Sampling) -> Result<Self> {
        let largest = largest(logits);
        let is_greedy = sampling.temperature == 0.0;
        let temperature = if is_greedy { 1.0 } else { sampling.temperature as f32 };
        let mut odds: Vec<f32> = logits.iter().map(|logit| exp((logit - largest) / temperature)).collect();
        let mut total = sum(&odds);
        ensure!(total.is_finite(), "the model gave logits that are not finite numbers");

        let kept_ids = (sampling.truncates() && !is_greedy).then(|| keep(&odds, total, sampling));
        if let Some(kept) = &kept_ids {
            odds = kept.iter().map(|&id| odds[id as usize]).collect();
            total = sum(&odds);
        }
        let greedy = is_greedy.then(|| logits.iter().position(|&logit| logit == largest)).flatten();
        Ok(Self { kept_ids, odds, total, greedy })
    }

    /// The token that a uniform draw from `[0, 1)` selects, and its log-probability.
    pub(crate) fn pick(&self, uniform: f64) -> (u32, f32) {
        let mut reached = 0.0;
        let passes = |&odds: &f32| {
            reached += f64::from(odds);
            reached > uniform * self.total
        };
        // `total` was summed in this order, so the last possible token always passes.
        let index = self.greedy.or_else(|| self.odds.iter().position(passes)).unwrap_or(0);
        let token = self.kept_ids.as_ref().map_or(index as u32, |kept| kept[index]);
        (token, (f64::from(self.odds[index]) / self.total).ln() as f32)
    }
}

fn sum(odds: &[f32]) -> f64 {
    odds.iter().copied().map(f64::from).sum()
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

    fn choices(temperature: f64, top_p: f64, top_k: usize) -> Choices {
        Choices::new(&[0.15f32, 0.5, 0.05, 0.3].map(f32::ln), Sampling { temperature, top_p, top_k }).unwrap()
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
                let (token, logprob) = choices.pick(f64::from(draw) / 1000.0);
                assert!((logprob.exp() - expected[token as usize]).abs() < 1e-6);
                shares[token as usize] += 0.001;
            }
            assert!(shares.iter().zip(expected).all(|(share, p)| (share - p).abs() < 0.002), "{shares:?}");
        }
    }

    #[test]
    fn greedy_takes_the_likeliest_token() {
        assert_eq!(choices(0.0, 0.5, 0).pick(0.99).0, 1);
    }

    #[test]
    fn broken_logits_are_an_error() {
        let sampling = Sampling { temperature: 1.0, top_p: 1.0, top_k: 0 };
        assert!(Choices::new(&[0.0, f32::NAN], sampling).is_err());
        assert!(Choices::new(&[0.0, f32::INFINITY], sampling).is_err());
    }
}
