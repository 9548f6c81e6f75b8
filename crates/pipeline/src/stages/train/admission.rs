//! Which rollouts an RL step may train on. No filter can let in one that these rules keep out.

/// What is known of one rollout that is offered to a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    /// Its task has the content of a held-out one, or is unknown.
    pub is_held_out: bool,
    /// Its task was dropped or corrected after it was drawn.
    pub is_withdrawn: bool,
    /// Its sampler cannot be given a new policy.
    pub is_fixed: bool,
    /// `None` if its policy is no ancestor of the trainer's.
    pub staleness: Option<usize>,
    pub reward: Option<f64>,
    /// For every one of its turns.
    pub has_advantage: bool,
    pub has_tokens: bool,
}

impl Offer {
    /// The first reason not to train on it.
    pub(super) fn objection(&self, max_staleness: usize) -> Option<&'static str> {
        let reasons = [
            ("held_out", self.is_held_out),
            ("task_changed", self.is_withdrawn),
            ("fixed_policy", self.is_fixed),
            ("not_ancestor", self.staleness.is_none()),
            ("stale", self.staleness > Some(max_staleness)),
            ("no_reward", self.reward.is_none()),
            ("no_advantage", !self.has_advantage),
            ("no_tokens", !self.has_tokens),
        ];
        reasons.into_iter().find_map(|(reason, holds)| holds.then_some(reason))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_has_its_own_reason() {
        let good = Offer {
            is_held_out: false,
            is_withdrawn: false,
            is_fixed: false,
            staleness: Some(3),
            reward: Some(1.0),
            has_advantage: true,
            has_tokens: true,
        };
        assert_eq!(good.objection(3), None);
        for (offer, reason) in [
            (Offer { is_held_out: true, ..good }, "held_out"),
            (Offer { is_withdrawn: true, ..good }, "task_changed"),
            (Offer { is_fixed: true, ..good }, "fixed_policy"),
            (Offer { staleness: None, ..good }, "not_ancestor"),
            (Offer { staleness: Some(4), ..good }, "stale"),
            (Offer { reward: None, ..good }, "no_reward"),
            (Offer { has_advantage: false, ..good }, "no_advantage"),
            (Offer { has_tokens: false, ..good }, "no_tokens"),
        ] {
            assert_eq!(offer.objection(3), Some(reason));
        }
    }
}
