//! Pass rates and intervals. Each is `None` where it is undefined.

/// The normal quantile of a two-sided 95% interval.
const Z: f64 = 1.959_963_984_540_054;
/// Bounds the work that one row can ask for.
const MAX_K: f64 = 1e6;

/// The chance that all of `k` draws, without replacement, fall among `c` of `n`: `C(c, k) / C(n, k)`.
pub(crate) fn pass_power_k(n: f64, c: f64, k: f64) -> Option<f64> {
    let is_defined = (1.0..=n.min(MAX_K)).contains(&k) && (0.0..=n).contains(&c);
    is_defined.then(|| (0..k as u32).map(f64::from).map(|drawn| (c - drawn).max(0.0) / (n - drawn)).product())
}

/// The chance that at least one of `k` draws does.
pub(crate) fn pass_at_k(n: f64, c: f64, k: f64) -> Option<f64> {
    Some(1.0 - pass_power_k(n, n - c, k)?)
}

/// Wilson's 95% score interval, which stays honest at 0 and at 100%.
pub fn wilson(successes: f64, trials: f64) -> Option<[f64; 2]> {
    let centre = successes + Z * Z / 2.0;
    let spread = Z * (successes * (trials - successes) / trials + Z * Z / 4.0).sqrt();
    let bounds = [centre - spread, centre + spread].map(|bound| (bound / (trials + Z * Z)).clamp(0.0, 1.0));
    (trials > 0.0 && (0.0..=trials).contains(&successes)).then_some(bounds)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Wilson's bounds are the rates from which the observed one lies `Z` standard errors away.
    #[test]
    fn wilson_bounds_solve_the_score_equation() {
        for (successes, trials) in [(81.0, 263.0), (1.0, 29.0), (0.0, 20.0), (20.0, 20.0)] {
            let [low, high] = wilson(successes, trials).unwrap();
            assert!(high - low > 0.1);
            for bound in [low, high] {
                assert!(((successes / trials - bound).powi(2) - Z * Z * bound * (1.0 - bound) / trials).abs() < 1e-12);
            }
        }
        assert_eq!(wilson(0.0, 0.0), None);
    }
}
