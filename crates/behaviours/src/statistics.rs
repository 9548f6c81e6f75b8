//! From a behaviour's sums to its figures, with the chance that luck explains them.
//!
//! Thousands of behaviours are tried at once, so every such chance is corrected for their number. Groups are the
//! independent units, since the rollouts within one are ranked against each other.

use crate::sums::{Cell, Push};

/// A push is tested only in this many groups or more.
const MIN_GROUPS: f64 = 5.0;
/// A behaviour is overpaid only if this share of its failures is, and that is this much more than of other failures.
const MIN_SHARE: f64 = 0.35;
const MIN_EXCESS: f64 = 0.25;
/// The share of other failures that is taken to be overpaid by a reward's noise: at least, and where few others show it.
const LEAST_NOISE: f64 = 0.05;
const ASSUMED_NOISE: f64 = 0.3;
/// A rate among fewer rollouts says too little.
const MIN_ROLLOUTS: f64 = 5.0;

impl Push {
    /// Gives how much higher the advantage is with the behaviour than without it, within a group.
    pub(crate) fn size(&self) -> Option<f64> {
        (self.groups > 0.0).then(|| self.sum / self.variance)
    }

    pub(crate) fn z(&self) -> Option<f64> {
        (self.groups >= MIN_GROUPS).then(|| if self.squares > 1e-12 { self.sum / self.squares.sqrt() } else { 0.0 })
    }

    /// Gives the root of the advantage's variance that the behaviour explains. Unlike `z`, it grows with the size of the push.
    pub(crate) fn strength(&self) -> f64 {
        if self.groups >= MIN_GROUPS { self.sum.abs() / self.variance.sqrt() } else { 0.0 }
    }
}

/// Gives each test's false discovery rate, by Benjamini and Hochberg, from a bound on both tails of the normal distribution.
pub(crate) fn discovery_rates(z: &[Option<f64>]) -> Vec<Option<f64>> {
    let tails = |z: f64| ((-z * z / 2.0).exp() * (2.0 / std::f64::consts::PI).sqrt() / z.abs()).min(1.0);
    let mut tests = Vec::from_iter(z.iter().enumerate().filter_map(|(index, z)| Some((tails((*z)?), index))));
    tests.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut rates = vec![None; z.len()];
    let mut least = 1.0_f64;
    for (rank, &(chance, index)) in tests.iter().enumerate().rev() {
        least = least.min(chance * tests.len() as f64 / (rank + 1) as f64);
        rates[index] = Some(least);
    }
    rates
}

/// How far the reward pays the failures that have a behaviour as it pays successes.
#[derive(Clone, Copy)]
pub(crate) struct Overpayment {
    pub share: f64,
    /// The share of its pairs in which the failure is paid better.
    pub preferred: Option<f64>,
    /// The share of the run's overpaid failures that have the behaviour.
    pub coverage: f64,
    /// From 0 to 1: how well the behaviour picks out those failures, and nothing else.
    pub fit: f64,
    /// A bound on the chance of so high a share, if these failures were paid like any other. It is not yet corrected.
    pub chance: f64,
}

impl Overpayment {
    /// `scope` has all the rollouts that `cell` could have. `unscoped` and `whole` are the same two for the whole run.
    pub(crate) fn of(cell: &Cell, scope: &Cell, unscoped: &Cell, whole: &Cell) -> Option<Self> {
        let (with, among) = if scope.successes >= MIN_ROLLOUTS { (cell, scope) } else { (unscoped, whole) };
        let lacking_in_successes = 1.0 - with.successes / among.successes.max(1.0);
        // A failure with no success in its group is paired with one from anywhere, which counts if it lacks the behaviour.
        let groups = cell.paired.groups + lacking_in_successes * cell.unpaired.groups;
        if groups < 1e-9 {
            return None;
        }
        let share = (cell.paired.sum + lacking_in_successes * cell.unpaired.sum) / groups;

        let assumed = cell.failures / 4.0 + 1.0;
        let others =
            (scope.overpaid - cell.overpaid + ASSUMED_NOISE * assumed) / (scope.failures - cell.failures + assumed);
        let noise = others.max(LEAST_NOISE);
        // What nearly every rollout does sets nothing apart, as in a run that has had no success at all.
        let is_ubiquitous = cell.rollouts > 0.98 * scope.rollouts;
        // A scope explains something only if the behaviour is far less overpaid outside it.
        let groups_outside = unscoped.paired.groups - cell.paired.groups;
        let is_same_outside =
            groups_outside >= 3.0 && (unscoped.paired.sum - cell.paired.sum) / groups_outside > 0.6 * share;
        let explains_nothing = is_ubiquitous || is_same_outside;
        let stands_out = share >= MIN_SHARE && share >= noise + MIN_EXCESS && !explains_nothing;
        // Chernoff's bound holds for any shares between 0 and 1, however few.
        let chance = if stands_out { (-groups * divergence(share, noise)).exp() } else { 1.0 };

        let coverage = cell.overpaid / whole.overpaid.max(1e-9);
        let f1 = 2.0 * cell.overpaid / (cell.failures + whole.overpaid);
        let fairly_paid = scope.failures - scope.overpaid;
        let are_enough = fairly_paid >= MIN_ROLLOUTS.max(0.1 * scope.failures);
        let lacking_in_fairly_paid = if are_enough { 1.0 - (cell.failures - cell.overpaid) / fairly_paid } else { 0.0 };
        let distinctness = match among.successes > 0.0 || !are_enough {
            true => lacking_in_successes.max(lacking_in_fairly_paid),
            false => lacking_in_fairly_paid,
        };
        let fit = if explains_nothing { 0.0 } else { f1 * distinctness };
        let preferred = (cell.paired.groups > 0.0).then(|| cell.preferred / cell.paired.groups);
        Some(Self { share, preferred, coverage, fit, chance })
    }
}

/// The Kullback-Leibler divergence between two coins.
fn divergence(seen: f64, expected: f64) -> f64 {
    let term = |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    term(seen, expected) + term(1.0 - seen, 1.0 - expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_strong_result_among_many_is_a_discovery_and_the_best_of_noise_is_not() {
        let mut z = vec![Some(0.5); 1000];
        z.extend([Some(3.2), Some(-6.0), None]);
        let rates = discovery_rates(&z);
        assert!(rates[1000].unwrap() > 0.5 && rates[1001].unwrap() < 1e-5 && rates[1002].is_none());
    }
}
