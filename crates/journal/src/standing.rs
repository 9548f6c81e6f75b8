//! All that `status` shows of a run. [`Status`] was released with just its present fields, so the rest is here.

use anyhow::Result;
use rollbook_core::{Damaged, Split};
use rollbook_store::Store;
use serde::Serialize;

use crate::changes::Change;
use crate::ids::Round;
use crate::journal::Journal;
use crate::status::{Expected, Status, time};

#[doc(hidden)]
#[derive(Clone, Debug, Default, Serialize)]
pub struct Standing {
    #[serde(flatten)]
    pub status: Status,
    /// The tasks of the validation split, scored or not, or 0 before it is sampled.
    pub val_tasks: usize,
    /// Those of the test split.
    pub test_tasks: usize,
    /// Each evaluation that could not be scored and will be tried again, with the cause.
    pub pending_evaluations: Vec<String>,
    pub changes: Vec<Change>,
    /// The `schedule` and `run` commands that are working on it, or were until they were killed.
    pub processes: Vec<Process>,
    /// Whether its log cannot be read. Then only its name and reason say anything.
    pub is_damaged: bool,
}

/// A command that works on a run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// `schedule` or `run`.
    pub command: String,
    /// Its id on its own machine.
    pub pid: u32,
    /// Its last sign of life, in RFC 3339.
    pub last_seen: String,
    /// Whether it is still running.
    pub is_alive: bool,
}

#[doc(hidden)]
impl Standing {
    pub fn of_store(store: &Store) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for run in store.runs()? {
            match Journal::open(store, &run) {
                Ok(journal) if journal.events().is_empty() => {}
                Ok(journal) => all.push(Self::with_processes(&journal)?),
                Err(error) => {
                    let reason = error.downcast::<Damaged>()?.0;
                    let status = Status { run, reason, ..Status::default() };
                    all.push(Self { status, is_damaged: true, ..Self::default() });
                }
            }
        }
        Ok(all)
    }

    pub fn of_run(store: &Store, run: &str) -> Result<Self> {
        Self::with_processes(&Journal::find(store, run)?)
    }

    fn with_processes(journal: &Journal) -> Result<Self> {
        let beats = journal.store().heartbeats(journal.run())?.into_iter();
        let processes = beats.map(|beat| Process {
            is_alive: beat.is_alive(),
            last_seen: time(beat.at),
            pid: beat.pid,
            command: beat.command,
        });
        Ok(Self { processes: processes.collect(), ..Self::new(journal, None)? })
    }

    pub fn new(journal: &Journal, expected: Option<&Expected>) -> Result<Self> {
        let task_count = |split| {
            journal.policies().into_iter().find_map(|policy| journal.group_count(Round { policy, split })).unwrap_or(0)
        };
        let postponed = journal.postponed_rounds().into_iter();
        Ok(Self {
            status: Status::new(journal, expected)?,
            val_tasks: task_count(Split::Val),
            test_tasks: task_count(Split::Test),
            pending_evaluations: postponed
                .map(|(Round { policy, split }, cause)| format!("{policy} on {split}: {cause}"))
                .collect(),
            changes: journal.changes(),
            processes: Vec::new(),
            is_damaged: false,
        })
    }
}
