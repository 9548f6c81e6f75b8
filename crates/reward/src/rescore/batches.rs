//! Which sets go through one query together. On a step of ordinary size, starting a query costs as much as running it.

use rollbook_core::Split;
use rollbook_journal::{Journal, RolloutSet};
use rollbook_store::File;

const MAX_SETS: usize = 48;
/// A batch's files of rollouts take at most this, which is some thousands of short ones,
const MAX_ROLLOUT_BYTES: usize = 1 << 19;
/// and with its messages, calls and tokens, at most this.
const MAX_BYTES: usize = 16 << 20;

/// What decides whether sets can be put together.
struct Load {
    /// `None` unless they are rounds.
    is_training: Option<bool>,
    /// The tasks and their corrections.
    shared: Vec<File>,
    /// The least and the greatest rollout id, if the files of rollouts follow one another in the order of those.
    ids: Option<[String; 2]>,
    rollout_bytes: usize,
    bytes: usize,
}

/// Gives the range of two, if the second follows the first.
fn joined(first: &Option<[String; 2]>, second: &Option<[String; 2]>) -> Option<[String; 2]> {
    let ([least, end], [start, greatest]) = first.as_ref().zip(second.as_ref())?;
    (end < start).then(|| [least.clone(), greatest.clone()])
}

impl Load {
    fn of(journal: &Journal, set: RolloutSet) -> Self {
        let is_shared = |file: &File| matches!(file.table(), None | Some("tasks" | "answers" | "corrections"));
        let (shared, own): (Vec<_>, Vec<_>) = journal.set_files(set, |_| false).into_iter().partition(is_shared);
        let rollouts = own.iter().filter(|file| file.table() == Some("rollouts"));
        Self {
            ids: rollouts
                .clone()
                .map(|file| file.bounds.rollout_id.clone())
                .reduce(|all, next| joined(&all, &next))
                .flatten(),
            is_training: if let RolloutSet::Round(round) = set { Some(round.split == Split::Train) } else { None },
            shared,
            rollout_bytes: rollouts.map(|file| file.size).sum(),
            bytes: own.iter().map(|file| file.size).sum(),
        }
    }

    fn takes(&self, next: &Self) -> bool {
        self.is_training.is_some()
            && self.is_training == next.is_training
            && joined(&self.ids, &next.ids).is_some()
            && self.shared == next.shared
            && self.rollout_bytes + next.rollout_bytes <= MAX_ROLLOUT_BYTES
            && self.bytes + next.bytes <= MAX_BYTES
    }
}

/// The sets keep their order. Unless they `may_join`, each is alone.
pub(super) fn of(journal: &Journal, sets: &[RolloutSet], may_join: bool) -> Vec<Vec<RolloutSet>> {
    let mut batches: Vec<(Vec<RolloutSet>, Load)> = Vec::new();
    for &set in sets {
        let next = Load::of(journal, set);
        match batches.last_mut().filter(|(batch, load)| may_join && batch.len() < MAX_SETS && load.takes(&next)) {
            Some((batch, load)) => {
                batch.push(set);
                load.ids = joined(&load.ids, &next.ids);
                load.rollout_bytes += next.rollout_bytes;
                load.bytes += next.bytes;
            }
            None => batches.push((vec![set], next)),
        }
    }
    batches.into_iter().map(|(batch, _)| batch).collect()
}
