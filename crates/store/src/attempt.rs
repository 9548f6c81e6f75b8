//! Attempts: the folders that hold outputs until they are published, and clearing those that never will be.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use crate::compaction::COMPACTED;
use crate::hints::now;
use crate::log::{COMMITS, Log, Marker};
use crate::store::Store;

pub(crate) const ATTEMPTS: &str = "_attempts";

pub(crate) fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// It names its run, whose log decides its fate.
pub(crate) fn new_attempt(run: &str) -> String {
    format!("{run}+{}", new_id())
}

/// The suffix keeps an attempt's copy out of a glob for `*.parquet` over the whole store.
pub(crate) fn attempt_path(attempt: &str, name: impl std::fmt::Display) -> String {
    format!("{ATTEMPTS}/{attempt}/{name}.part")
}

pub(crate) fn attempt_of(path: &str) -> &str {
    path.split('/').nth(1).unwrap_or_default()
}

impl Store {
    /// Deletes the attempts that have not been written to for `idle`, and gives how many that was.
    ///
    /// The clock only chooses them. A marker aborts them first, so a writer that was merely slow fails, and commits nothing.
    pub fn clear_attempts(&self, idle: Duration) -> Result<usize> {
        let mut attempts: BTreeMap<String, (u64, Vec<String>)> = BTreeMap::new();
        for object in self.list(ATTEMPTS)? {
            let (touched, paths) = attempts.entry(attempt_of(object.location.as_ref()).to_owned()).or_default();
            *touched = object.last_modified.timestamp().try_into().unwrap_or(0).max(*touched);
            paths.push(object.location.into());
        }
        attempts.retain(|_, (touched, _)| now().saturating_sub(*touched) >= idle.as_secs());
        let run_of = |attempt: &'_ String| attempt.split_once('+').map(|(run, _)| run.to_owned());
        for run in HashSet::<_>::from_iter(attempts.keys().filter_map(run_of)) {
            let aborts =
                Vec::from_iter(attempts.keys().filter(|attempt| run_of(attempt).as_ref() == Some(&run)).cloned());
            let mut log = Log::open(self, &run)?;
            log.append(&Marker { id: new_id(), commits: Vec::new(), aborts })?;
            // Whatever was committed before that marker must outlive its attempt.
            log.finish_publishing()?;
        }
        self.delete_all(attempts.values().flat_map(|(_, paths)| paths))?;
        self.sweep(idle);
        Ok(attempts.len())
    }

    /// A write to a local folder goes to `name#1` first, which no listing shows, and which a kill leaves.
    fn sweep(&self, idle: Duration) {
        let within = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let areas = self.folder.iter().flat_map(|folder| [ATTEMPTS, COMMITS, COMPACTED].map(|area| folder.join(area)));
        for path in areas.flat_map(within).flat_map(within) {
            let age = path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
            if age >= Some(idle) && path.file_name().is_some_and(|name| name.to_string_lossy().contains('#')) {
                std::fs::remove_file(&path).and_then(|()| std::fs::remove_dir(path.with_file_name(""))).ok();
            }
        }
    }
}
