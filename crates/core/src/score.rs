//! What a reward says of one rollout.

use serde::{Deserialize, Serialize};

use crate::{Record, StopReason};

/// One rollout's score.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// A finite number, or why there is none. A missing reward is never 0.
    pub reward: Result<f64, Missing>,
    /// The part of the reward that each turn earned, if the reward says.
    pub turn_rewards: Option<Vec<f64>>,
    /// Further numbers, by name.
    pub components: Record,
}

/// Why a rollout has no reward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Missing {
    /// The sampler or the environment failed.
    Failure,
    /// The reward abstains on the rollout's stop reason.
    StopReason,
    /// The query gave no row for it.
    Omitted,
    /// The reward gave null.
    Null,
    /// The reward gave NaN or an infinity.
    NotFinite,
    /// A model's answer held no score within its scale.
    Unreadable,
    /// The program or the model failed on it, and the user chose to go on.
    ScorerFailed,
}

impl Missing {
    /// Why a rollout that ended so gets no reward, whatever the reward would say.
    pub fn for_ending(stop_reason: StopReason, abstain_on: &[StopReason]) -> Option<Self> {
        let chosen = abstain_on.contains(&stop_reason).then_some(Self::StopReason);
        stop_reason.is_failure().then_some(Self::Failure).or(chosen)
    }
}

impl Score {
    /// A score of the whole episode.
    pub fn of(reward: Option<f64>) -> Self {
        let is_finite = |reward: f64| if reward.is_finite() { Ok(reward) } else { Err(Missing::NotFinite) };
        reward.ok_or(Missing::Null).and_then(is_finite).into()
    }

    /// The sum of `parts`, each earned by a turn or else by the whole episode. If one is missing, so is the
    /// sum. `None` if a part names a turn that the episode does not have.
    pub fn of_parts(parts: &[(Option<usize>, Option<f64>)], turn_count: usize) -> Option<Self> {
        let mut turn_rewards = None;
        for (turn, reward) in parts.iter().filter_map(|&(turn, reward)| Some((turn?, reward))) {
            *turn_rewards.get_or_insert_with(|| vec![0.0; turn_count]).get_mut(turn)? = reward.unwrap_or_default();
        }
        // In one order, so that equal parts give equal sums.
        let mut parts = parts.to_vec();
        parts.sort_by_key(|(turn, _)| *turn);
        let score = Self::of(parts.into_iter().try_fold(0.0, |sum, (_, reward)| Some(sum + reward?)));
        Some(Self { turn_rewards: turn_rewards.filter(|_| score.reward.is_ok()), ..score })
    }
}

impl From<Result<f64, Missing>> for Score {
    fn from(reward: Result<f64, Missing>) -> Self {
        Self { reward, turn_rewards: None, components: Record::new() }
    }
}
