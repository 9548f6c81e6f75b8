//! Which optimizer states a run keeps.

use rollbook_core::Phase;
use rollbook_journal::{Journal, OPTIMIZER, PolicyId};
use rollbook_settings::Settings;
use rollbook_store::Draft;

/// Picks those of the policies made at `steps` that are neither among the `last`, nor in force after a multiple of `every`.
fn expired(steps: &[usize], last: usize, every: usize) -> Vec<usize> {
    let older = steps.windows(2).take(steps.len().saturating_sub(last));
    older.filter(|pair| pair[0].next_multiple_of(every) >= pair[1]).map(|pair| pair[0]).collect()
}

/// Has the commit that makes the policy of `step` delete the states that expire with it.
pub(super) fn expire_optimizers(settings: &Settings, journal: &Journal, step: usize, draft: &mut Draft) {
    let Some(last) = settings.optimizer.keep_last else { return };
    let earlier = journal.policies().into_iter().filter(|policy| policy.phase == Phase::Rl).map(|policy| policy.step);
    let every = settings.optimizer.keep_every.unwrap_or(settings.eval.every);
    let expired = expired(&Vec::from_iter(earlier.chain([step])), last, every);
    let is_expired = |policy: PolicyId| policy.phase == Phase::Rl && expired.binary_search(&policy.step).is_ok();
    let files = journal.files(|event| event.policy().is_some_and(is_expired));
    files.iter().filter(|file| file.path.ends_with(OPTIMIZER)).for_each(|file| draft.remove_policy_file(file));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_that_stood_in_for_a_skipped_step_is_kept_for_it() {
        assert_eq!(expired(&[1, 2, 3, 4, 5, 7, 8, 9, 10], 2, 3), [1, 2, 4, 7, 8]);
        assert_eq!(expired(&[1, 2], 1, 100), [1]);
        assert!(expired(&[1, 2], 5, 100).is_empty());
    }
}
