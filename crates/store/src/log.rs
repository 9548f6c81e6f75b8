//! A run's log: the numbered markers that say what has been committed.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use rollbook_core::refuse;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::store::Store;

pub(crate) const COMMITS: &str = "_commits";
const MAX_RUN_NAME: usize = 100;

/// One marker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub(crate) attempt: String,
    pub(crate) work: Vec<String>,
    /// What the writer said of it.
    pub event: Value,
    /// Its outputs.
    pub files: Vec<File>,
    /// The paths of earlier outputs that it deletes. They are never a table's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) removes: Vec<String>,
    /// The writer's clock, in seconds since 1970. It is only ever shown.
    #[serde(default)]
    pub at: u64,
}

/// A committed file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct File {
    /// Its published name within the store.
    pub path: String,
    pub(crate) attempt_path: String,
    /// In bytes.
    pub size: usize,
    pub(crate) sha256: String,
}

impl File {
    /// The table that it belongs to, if any.
    pub fn table(&self) -> Option<&str> {
        self.path.strip_prefix("tables/")?.split('/').next()
    }

    /// The run whose tokenizer it is, if it is one.
    pub fn tokenizer_of(&self) -> Option<&str> {
        self.path.strip_prefix("policies/")?.strip_suffix("/base/tokenizer.json")
    }
}

/// The commits of one run, as far as they have been read.
pub struct Log {
    pub(crate) store: Store,
    run: String,
    commits: Vec<Commit>,
    completed: HashSet<String>,
    removed: HashSet<String>,
}

impl Log {
    /// Reads the log of `run`, which is empty for a new one.
    pub fn open(store: &Store, run: &str) -> Result<Self> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !run.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !run.chars().all(is_plain)
            || run.len() > MAX_RUN_NAME
        {
            refuse!(
                "`{run}` cannot name a run: use at most {MAX_RUN_NAME} letters, digits, `.`, `_` and `-`, starting with a letter or digit"
            );
        }
        let (completed, removed) = Default::default();
        let mut log = Self { store: store.clone(), run: run.to_owned(), commits: Vec::new(), completed, removed };
        let listed = store.list(&format!("{COMMITS}/{run}"))?;
        let last = listed.iter().filter_map(|path| path.rsplit('/').next()?.strip_suffix(".json")?.parse().ok()).max();
        log.refresh()?;
        ensure!(
            log.commits.len() >= last.unwrap_or(0),
            "{} is missing, though later markers exist",
            store.describe(&log.next_marker())
        );
        Ok(log)
    }

    /// The run's name.
    pub fn run(&self) -> &str {
        &self.run
    }

    /// The commits, oldest first.
    pub fn commits(&self) -> &[Commit] {
        &self.commits
    }

    /// Whether a commit has completed `work`.
    pub fn has_completed(&self, work: &str) -> bool {
        self.completed.contains(work)
    }

    /// Whether a later commit has deleted `file`.
    pub fn has_removed(&self, file: &File) -> bool {
        self.removed.contains(&file.path)
    }

    /// Reads the commits that have been made since the last look.
    pub fn refresh(&mut self) -> Result<()> {
        while let Some(bytes) = self.store.get(&self.next_marker())? {
            let commit: Commit = serde_json::from_slice(&bytes)
                .with_context(|| format!("{} is damaged", self.store.describe(&self.next_marker())))?;
            self.completed.extend(commit.work.iter().cloned());
            self.removed.extend(commit.removes.iter().cloned());
            self.commits.push(commit);
        }
        Ok(())
    }

    pub(crate) fn next_marker(&self) -> String {
        format!("{COMMITS}/{}/{:010}.json", self.run, self.commits.len() + 1)
    }
}
