//! Deleting a run.

use anyhow::Result;

use crate::attempt::{ATTEMPTS, attempt_of};
use crate::compaction::COMPACTED;
use crate::hints::HINTS;
use crate::log::{COMMITS, Log, TOMBSTONE};
use crate::store::Store;
use crate::table::Table;

/// Everything that a store holds for one run. It is found by listing, so the run's log need not be whole.
pub struct Holdings {
    log: Log,
    paths: Vec<String>,
    pub bytes: u64,
}

impl Holdings {
    pub fn of(store: &Store, run: &str) -> Result<Self> {
        let log = Log::empty(store, run)?;
        let tables = Table::all()?.iter().map(|table| format!("tables/{}", table.name));
        let areas = [COMMITS, COMPACTED, "policies"].into_iter().chain(HINTS).map(str::to_owned).chain(tables);
        let mut objects = store.list(ATTEMPTS)?;
        objects.retain(|object| {
            attempt_of(object.location.as_ref()).split_once('+').is_some_and(|(owner, _)| owner == run)
        });
        for area in areas {
            objects.extend(store.list(&format!("{area}/{run}"))?);
        }
        let bytes = objects.iter().map(|object| object.size).sum();
        Ok(Self { log, paths: objects.into_iter().map(|object| object.location.into()).collect(), bytes })
    }

    pub fn files(&self) -> usize {
        self.paths.len()
    }

    /// The first marker is spoilt first and deleted last, so that a deletion which is cut short shows as one.
    pub fn delete(mut self) -> Result<()> {
        let store = &self.log.store;
        let first = self.log.marker_path(1);
        store.delete(&self.log.summary_path())?;
        store.put(&first, TOMBSTONE.into())?;
        store.sync([&first])?;
        self.paths.retain(|path| *path != first);
        self.paths.push(format!("{}.html", self.log.run()));
        store.delete_all(&self.paths)?;
        if let Some(folder) = &store.folder {
            // It is empty unless it has held policies, whose folders have just gone.
            std::fs::remove_dir(folder.join("policies").join(self.log.run())).ok();
        }
        store.delete(&first)
    }
}
