//! Which rollouts an RL step may train on. No filter can let in one that these rules keep out.

/// What is known of one rollout that is offered to a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer<'a> {
    /// Its task has the content of a held-out one, or is unknown.
    pub is_held_out: bool,
    /// `None` if its policy is no ancestor of the trainer's.
    pub staleness: Option<usize>,
    pub reward: Option<f64>,
    pub advantage: Option<f64>,
    pub has_tokens: bool,
    /// Why the pipeline's filter would leave it out.
    pub filtered: Option<&'a str>,
}

impl<'a> Offer<'a> {
    /// The advantage to train with, or the first reason not to train.
    pub(super) fn admit(&self, max_staleness: usize) -> Result<f64, &'a str> {
        if self.is_held_out {
            return Err("held_out");
        }
        if self.staleness.ok_or("not_ancestor")? > max_staleness {
            return Err("stale");
        }
        self.reward.ok_or("no_reward")?;
        let advantage = self.advantage.ok_or("no_advantage")?;
        if !self.has_tokens {
            return Err("no_tokens");
        }
        self.filtered.map_or(Ok(advantage), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_has_its_own_reason_even_if_the_filter_passes_everything() {
        let good = Offer {
            is_held_out: false,
            staleness: Some(3),
            reward: Some(1.0),
            advantage: Some(0.5),
            has_tokens: true,
            filtered: None,
        };
        assert_eq!(good.admit(3), Ok(0.5));
        for (offer, reason) in [
            (Offer { is_held_out: true, ..good }, "held_out"),
            (Offer { staleness: None, ..good }, "not_ancestor"),
            (Offer { staleness: Some(4), ..good }, "stale"),
            (Offer { reward: None, ..good }, "no_reward"),
            (Offer { advantage: None, ..good }, "no_advantage"),
            (Offer { has_tokens: false, ..good }, "no_tokens"),
            (Offer { filtered: Some("dead_group"), ..good }, "dead_group"),
        ] {
            assert_eq!(offer.admit(3), Err(reason));
        }
    }
}
