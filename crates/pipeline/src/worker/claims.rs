//! How workers split a round. Claims only save effort: whoever commits a group first has it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rollbook_core::Split;
use rollbook_journal::Round;
use rollbook_store::Log;

/// How long to wait for another worker, with no idea yet how long its work takes.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);

/// One worker's view of the others.
#[derive(Default)]
pub(crate) struct Claims {
    /// A scheduled worker will be called again, so it can leave claimed groups alone for a while.
    pub is_patient: bool,
    /// When each claim was first met. Only this process's clock is used, so machines need not agree on the time.
    met: HashMap<String, Instant>,
    /// How long its own last groups took.
    pub pace: Option<Duration>,
}

fn name(round: Round, groups: &[usize]) -> String {
    format!("{round}-g{:04}", groups.first().unwrap_or(&0))
}

pub(super) fn release(log: &Log, round: Round, groups: &[usize]) {
    log.release(&name(round, groups));
}

impl Claims {
    /// Takes the first of `choices` that nobody has claimed, or else, if it `is_idle`, one whose worker may have died.
    pub(super) fn take<'a>(
        &mut self,
        log: &Log,
        round: Round,
        choices: impl Iterator<Item = &'a [usize]>,
        is_idle: bool,
    ) -> Option<&'a [usize]> {
        let can_wait = self.is_patient && round.split == Split::Train;
        let patience = self.pace.map_or(FIRST_PATIENCE, |pace| 3 * pace + Duration::from_secs(1));
        let mut overdue = None;
        for groups in choices {
            let name = name(round, groups);
            if log.claim(&name) {
                return Some(groups);
            }
            // The oldest claims come first, and are the likeliest to be about to end.
            if self.met.entry(name).or_insert_with(Instant::now).elapsed() >= patience || !can_wait {
                overdue = Some(groups);
            }
        }
        overdue.filter(|_| is_idle)
    }
}

#[cfg(test)]
mod tests {
    use rollbook_store::Store;

    use super::*;

    #[test]
    fn only_an_idle_worker_takes_over_the_claim_of_another() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::open(&Store::create(folder.path()).unwrap(), "run").unwrap();
        let round = Round::of_step(1);
        let take = |claims: &mut Claims, is_idle| claims.take(&log, round, [0, 1].chunks(1), is_idle);
        assert_eq!(take(&mut Claims::default(), true), Some(&[0][..]));

        let mut second = Claims::default();
        assert_eq!(take(&mut second, false), Some(&[1][..]));
        assert_eq!(take(&mut second, false), None);

        release(&log, round, &[0]);
        assert_eq!(take(&mut second, false), Some(&[0][..]));
        assert_eq!(take(&mut Claims { is_patient: true, ..Claims::default() }, true), None);
        assert_eq!(take(&mut Claims::default(), true), Some(&[1][..]));
    }
}
