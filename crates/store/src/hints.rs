//! What processes tell each other outside the log. Losing any of it costs effort or news, and never a row.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use object_store::{Error, PutMode};
use serde::{Deserialize, Serialize};

use crate::log::Log;

/// The folders that hold them.
pub(crate) const HINTS: [&str; 3] = ["_claims", "_failures", crate::presence::PROCESSES];

/// The last time that a stage failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// Its clock, in seconds since 1970.
    pub at: u64,
    /// How many commits it had read.
    pub commits: usize,
    /// The error.
    pub message: String,
}

pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

impl Log {
    /// Tells other workers to leave `work` alone. Returns false if one of them has done so first.
    pub fn claim(&self, work: &str) -> bool {
        let objects = self.store.objects();
        let path = self.claim_path(work).into();
        let created = self.store.block_on(objects.put_opts(&path, Vec::new().into(), PutMode::Create.into()));
        !matches!(created, Err(Error::AlreadyExists { .. }))
    }

    /// Ends the claim on `work`, whoever made it.
    pub fn release(&self, work: &str) {
        self.store.delete(&self.claim_path(work)).ok();
    }

    /// Replaces a stage's last failure. The store may be the very thing that failed.
    pub fn record_failure(&self, stage: &str, message: String) {
        if let Ok(json) = serde_json::to_vec(&Failure { at: now(), commits: self.commits().len(), message }) {
            self.store.put(&self.failure_path(stage), json.into()).ok();
        }
    }

    /// For a stage whose success may leave no commit to show it.
    pub fn forget_failure(&self, stage: &str) {
        if self.last_failure(stage).is_ok_and(|failure| failure.is_some()) {
            self.store.delete(&self.failure_path(stage)).ok();
        }
    }

    /// A stage's last failure, if it has had one.
    pub fn last_failure(&self, stage: &str) -> Result<Option<Failure>> {
        Ok(self.store.get(&self.failure_path(stage))?.and_then(|json| serde_json::from_slice(&json).ok()))
    }

    fn claim_path(&self, work: &str) -> String {
        format!("_claims/{}/{work}", self.run())
    }

    fn failure_path(&self, stage: &str) -> String {
        format!("_failures/{}/{stage}.json", self.run())
    }
}
