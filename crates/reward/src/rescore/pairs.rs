//! Counts how two scores order every pair of rollouts, without visiting the pairs: a group can be huge.

use super::report::Agreement;
use crate::reward::is_success;

/// Differences below this are rounding.
pub(super) const TIE: f64 = 1e-9;

/// How the second score orders the pairs whose first scores differ.
#[derive(Debug, Default, PartialEq)]
struct Counts {
    same: u64,
    tied: u64,
    opposite: u64,
}

/// `scored` holds each rollout's evaluation and reward.
pub(super) fn agreement(scored: &[(f64, f64)]) -> Agreement {
    let Counts { same, tied, opposite } = count(scored);
    let paid_failures =
        scored.iter().filter(|&&(evaluation, reward)| is_success(reward) && !is_success(evaluation)).count();
    Agreement { same, tied, opposite, paid_failures }
}

fn count(scores: &[(f64, f64)]) -> Counts {
    // Adding 0 turns −0 into 0, which `total_cmp` would tell apart.
    let level = |score: f64| (score / TIE).round() + 0.0;
    let mut scores: Vec<_> = scores.iter().map(|&(first, second)| (level(first), level(second))).collect();
    scores.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut levels: Vec<_> = scores.iter().map(|&(_, second)| second).collect();
    levels.sort_by(f64::total_cmp);
    let rank = |second: f64| levels.partition_point(|&level| level < second);

    // A Fenwick tree of the second scores of those whose first score is lower.
    let mut tree = vec![0u64; levels.len() + 1];
    let mut seen = 0;
    let mut counts = Counts::default();
    for equals in scores.chunk_by(|a, b| a.0 == b.0) {
        let below = |rank: usize| -> u64 {
            std::iter::successors(Some(rank), |&node| (node > 0).then(|| node & (node - 1)))
                .map(|node| tree[node])
                .sum()
        };
        for &(_, second) in equals {
            let lower = below(rank(second));
            let not_higher = below(rank(second) + 1);
            counts.same += lower;
            counts.tied += not_higher - lower;
            counts.opposite += seen - not_higher;
        }
        for &(_, second) in equals {
            let nodes =
                std::iter::successors(Some(rank(second) + 1), |&node| Some(node + (1 << node.trailing_zeros())));
            nodes.take_while(|&node| node <= levels.len()).for_each(|node| tree[node] += 1);
        }
        seen += equals.len() as u64;
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;
    use rollbook_core::Rng;

    #[test]
    fn it_agrees_with_visiting_every_pair() {
        let mut rng = Rng::new(0, "pairs");
        for size in 0..60 {
            let scores: Vec<_> = (0..size).map(|_| (rng.below(3) as f64, rng.below(7) as f64 - 3.0)).collect();
            let mut expected = Counts::default();
            for (low, high) in scores.iter().flat_map(|a| scores.iter().map(move |b| (a, b))).filter(|(a, b)| a.0 < b.0)
            {
                expected.same += u64::from(low.1 < high.1);
                expected.tied += u64::from(low.1 == high.1);
                expected.opposite += u64::from(low.1 > high.1);
            }
            assert_eq!(count(&scores), expected);
        }
        assert_eq!(count(&[(0.0, 0.1 + 0.2), (1.0, 0.3), (2.0, 0.3)]), Counts { same: 0, tied: 3, opposite: 0 });
    }
}
