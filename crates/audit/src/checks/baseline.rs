//! What the starting policy's rollouts on the validation tasks say of a pipeline.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use anyhow::Result;
use rollbook_core::Episode;
use rollbook_journal::Success;
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{RolloutRow, Severity};
use serde::Deserialize;

use crate::finding::{Finding, MAX_EXAMPLES};

/// `max_turns` should be about this many times what a right episode takes.
const TURN_MARGIN: f64 = 1.5;

/// What the reward and the evaluation say of one rollout.
#[derive(Deserialize)]
pub struct Graded {
    rollout_id: String,
    has_reward: bool,
    is_right: bool,
    is_overpaid: bool,
}

impl Graded {
    pub fn read(scored: &Snapshot) -> Result<Vec<Self>> {
        let sql = "select rollout_id, reward is not null as has_reward, coalesce(success = 1, false) as is_right,
            coalesce(is_overpaid, false) as is_overpaid from graded_rollouts order by 1";
        scored.query(&Script::new("check", sql))?.read()
    }
}

/// RL needs some successes to amplify, and some failures to mend.
pub fn foothold(policy_version: &str, success: Success, useful: RangeInclusive<f64>) -> Finding {
    let summary = format!("{policy_version} succeeds on {success} of val tasks.");
    if success.rate < *useful.start() {
        let advice = "There is next to nothing to amplify. Use a better model, simpler tasks or a warm-up; about 20% is a good start.";
        return Finding::new("foothold", Severity::Warning, summary, advice);
    }
    let severity = if success.rate > *useful.end() { Severity::Note } else { Severity::Ok };
    Finding::new("foothold", severity, summary, "RL will add little; use harder tasks.")
}

pub fn reward_on_baseline(graded: &[Graded]) -> Finding {
    const RULE: &str = "reward_on_baseline";
    let total = graded.len();
    if !graded.iter().any(|rollout| rollout.has_reward) {
        let summary = format!("The reward gives no value to any of {total} real rollouts.");
        return Finding::new(
            RULE,
            Severity::Warning,
            summary,
            "Nothing would be trained. Read rewards.missing_reason.",
        );
    }
    let overpaid =
        Vec::from_iter(graded.iter().filter(|rollout| rollout.is_overpaid).map(|rollout| rollout.rollout_id.clone()));
    let problem = (!overpaid.is_empty()).then(|| {
        format!(
            "The reward pays {} of {total} real rollouts like successes, and the evaluation rejects them.",
            overpaid.len()
        )
    });
    let fine = "The reward pays no real failure like a success.";
    let finding = Finding::of_check(RULE, problem, fine, "Read them, and tighten the reward.");
    Finding { examples: overpaid.into_iter().take(MAX_EXAMPLES).collect(), ..finding }
}

pub fn max_turns(baseline: &[(RolloutRow, Episode)], graded: &[Graded], limit: usize) -> Option<Finding> {
    let right: HashSet<_> =
        graded.iter().filter(|rollout| rollout.is_right).map(|rollout| &rollout.rollout_id).collect();
    let mut turns = Vec::from_iter(
        baseline.iter().filter(|(row, _)| right.contains(&row.rollout_id)).map(|(row, _)| row.turn_count),
    );
    turns.sort_unstable();
    // An episode of one turn has no use for more.
    let usual = *turns.get(turns.len() * 9 / 10).filter(|&&usual| usual > 1)?;
    let wanted = (usual as f64 * TURN_MARGIN).ceil() as usize;
    let severity = if limit < wanted {
        Severity::Warning
    } else if limit > 3 * wanted {
        Severity::Note
    } else {
        Severity::Ok
    };
    let summary = format!("Nine in ten right episodes take at most {usual} turns, and rollout.max_turns is {limit}.");
    Some(Finding::new("max_turns", severity, summary, &format!("Set it to about {wanted}.")))
}
