//! The tokens that an inference server must score as the trainer does, to show that it runs a policy.

use anyhow::{Context as _, Result};
use rollbook_core::{Sequence, Split, Target};
use rollbook_journal::Journal;
use rollbook_rollout::ServerProbe;
use rollbook_train::{Example, Learner, Under};

use crate::context::Context;

/// The trainer keeps a probe with each policy, so that a worker needs no weights of its own.
pub(crate) const FILE: &str = "probe.json";
const MAX_TOKENS: usize = 256;

/// Gives the start of a training task's first context.
pub(crate) fn ids(context: &Context<'_>, journal: &Journal) -> Result<Vec<u32>> {
    let tasks = context.tasks(journal)?;
    let task = tasks.iter().find(|task| task.split == Some(Split::Train)).context("there is no training task")?;
    let mut ids = context.chat(journal)?.context(&task.task().opening())?.ids;
    ids.truncate(MAX_TOKENS);
    Ok(ids)
}

/// Scores those tokens under the base model, and under the learner's policy.
pub(crate) fn of(context: &Context<'_>, journal: &Journal, learner: &dyn Learner) -> Result<ServerProbe> {
    let ids = ids(context, journal)?;
    let targets = (1..ids.len()).map(|position| Target { position, ..Target::default() }).collect();
    let example = Example::new(Sequence { ids: ids.clone(), targets }, 1.0, 0, 0.0);
    let base = learner.logprobs(Under::Stored(None), &[&example], usize::MAX)?.concat();
    let policy = learner.logprobs(Under::Current, &[&example], usize::MAX)?.concat();
    Ok(ServerProbe { ids, base, policy })
}
