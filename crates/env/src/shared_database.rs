//! A database that no episode can change, and that all therefore share.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rusqlite::Connection;

use crate::database;

/// Most queries take far less. A call that has waited this long makes a copy, so that a runaway query holds up no other episode.
const PATIENCE: Duration = Duration::from_millis(100);

pub(crate) struct SharedDatabase {
    idle: Mutex<Vec<Connection>>,
    freed: Condvar,
    /// It is `None` if a copy would lack something, as it would temporary tables.
    image: Option<Vec<u8>>,
}

impl SharedDatabase {
    pub(crate) fn new(seeded: Connection) -> Result<Self> {
        let has_temporary: bool =
            seeded.query_row("select exists (select 1 from temp.sqlite_master)", [], |row| row.get(0))?;
        let image = (!has_temporary).then(|| database::image_of(&seeded));
        Ok(Self { idle: Mutex::new(vec![seeded]), freed: Condvar::new(), image })
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let connection = self.take()?;
        let outcome = work(&connection);
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(connection);
        self.freed.notify_one();
        outcome
    }

    fn take(&self) -> Result<Connection> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            idle = self
                .freed
                .wait_timeout_while(idle, PATIENCE, |idle| idle.is_empty())
                .unwrap_or_else(PoisonError::into_inner)
                .0;
            if let Some(connection) = idle.pop() {
                return Ok(connection);
            } else if let Some(image) = &self.image {
                drop(idle);
                return database::open(Some(image));
            }
        }
    }
}
