//! Discounted returns.

/// For each of `turn_count` turns, the discounted sum of the rewards from that turn on. What `reward` has beyond
/// `turn_rewards` was earned by the episode as a whole, and so comes with its last turn.
pub(crate) fn returns_to_go(turn_rewards: &[f64], reward: f64, turn_count: usize, gamma: f64) -> Vec<f64> {
    let (sum, size) = turn_rewards.iter().fold((0.0, 0.0), |(sum, size), part| (sum + part, size + part.abs()));
    // Rounding alone must not become a reward, which normalising would magnify.
    let mut later = if (reward - sum).abs() <= 2e-15 * size { 0.0 } else { reward - sum };
    let mut returns = vec![0.0; turn_count];
    for (turn, own) in returns.iter_mut().enumerate().rev() {
        *own = turn_rewards.get(turn).unwrap_or(&0.0) + later;
        later = gamma * *own;
    }
    returns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_episodes_own_reward_comes_with_the_last_turn() {
        assert_eq!(returns_to_go(&[], 8.0, 3, 0.5), [2.0, 4.0, 8.0]);
        assert_eq!(returns_to_go(&[1.0, 0.0, 2.0], 11.0, 3, 0.5), [3.5, 5.0, 10.0]);
        assert_eq!(returns_to_go(&[0.1, 0.2, 0.0], 0.3, 3, 0.0), [0.1, 0.2, 0.0]);
    }
}
