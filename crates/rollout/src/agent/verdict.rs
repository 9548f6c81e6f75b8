//! Whose doing an episode's end was. The policy's gets a reward, and the infrastructure's gets none.

use anyhow::anyhow;
use rollbook_core::StopReason;

use crate::recorder::Stop;

/// How the agent's work on a task ended.
pub(super) enum Exit {
    Finished,
    OutOfTime,
    /// It reported a failure, or crashed.
    Failed(String),
    /// Its environment or another of its models is broken, whatever the policy did.
    Broken(String),
}

pub(super) struct Evidence {
    pub exit: Exit,
    /// The budget, or the sampler's failure, that ended the policy's conversation.
    pub stop: Option<Stop>,
    /// How the last turn is not what the agent asked for.
    pub breach: Option<String>,
    /// If the policy had no turn, what the agent did instead.
    pub silence: Option<String>,
}

impl Evidence {
    /// `failure` is the reason of an episode that failed on the agent's side.
    pub(super) fn verdict(self, failure: StopReason) -> Stop {
        let because = |reason, cause: String| Stop(reason, Some(anyhow!(cause)));
        match (self.stop, self.exit, self.breach, self.silence) {
            (Some(stop @ Stop(_, Some(_))), ..) => stop,
            (_, Exit::Broken(cause), ..) => because(failure, cause),
            // An agent that gives up on meeting a budget was ended by that budget, or rambling would go unpunished.
            (Some(Stop(budget, _)), Exit::Failed(cause), ..) => because(budget, cause),
            (Some(budget), ..) => budget,
            (_, Exit::Failed(cause), Some(breach), _) => {
                because(StopReason::InvalidCallLimit, format!("{breach}; {cause}"))
            }
            (_, Exit::Failed(cause), ..) | (.., Some(cause)) => because(failure, cause),
            (_, Exit::OutOfTime, ..) => StopReason::TimeLimit.into(),
            (_, Exit::Finished, ..) => StopReason::Completed.into(),
        }
    }
}
