//! A run's log: the numbered markers that say what has been committed.

use std::collections::HashSet;
use std::sync::atomic::AtomicUsize;

use anyhow::{Result, bail};
use rollbook_core::{Damaged, refuse, sha256};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::attempt::new_attempt;
use crate::file::File;
use crate::store::Store;
use crate::summary::Compressed;

pub(crate) const COMMITS: &str = "_commits";
const MAX_RUN_NAME: usize = 100;

/// One piece of work, with its outputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    /// The names of what it completes, between spaces.
    pub(crate) work: String,
    /// What the writer said of it.
    pub event: Value,
    /// Its outputs.
    pub files: Vec<File>,
    /// The paths of earlier outputs that it deletes. They are never a table's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) removes: Vec<String>,
    /// The writer's clock, in seconds since 1970. It is only ever shown.
    pub at: u64,
}

impl Commit {
    /// Names what it completes.
    #[doc(hidden)]
    pub fn work(&self) -> impl Iterator<Item = &str> {
        self.work.split(' ')
    }
}

/// Commits that take effect together.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Marker {
    /// Tells its writer that it is its own.
    pub id: String,
    pub commits: Vec<Commit>,
    /// Attempts that can no longer be committed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aborts: Vec<String>,
}

/// This opens a marker's last field, which is a hash of all the text before it. Release d311aea wrote none.
const CHECKSUM: &str = r#","checksum":""#;
/// This takes the place of a run's first marker while the run is being deleted.
pub(crate) const TOMBSTONE: &[u8] = b"being deleted";

impl Marker {
    pub(crate) fn to_json(&self) -> Result<String> {
        let mut json = serde_json::to_string(self)?;
        json.pop();
        Ok(format!("{json}{CHECKSUM}{}\"}}", sha256(json.as_bytes())))
    }

    fn from_json(bytes: &[u8]) -> Result<Self> {
        let json = str::from_utf8(bytes)?;
        let checked = json.strip_suffix("\"}").and_then(|json| json.rsplit_once(CHECKSUM));
        if checked.is_some_and(|(text, hash)| sha256(text.as_bytes()) != hash) {
            bail!("it does not have its own checksum");
        }
        Ok(serde_json::from_str(json)?)
    }
}

pub(crate) fn is_run_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_plain) && name.len() <= MAX_RUN_NAME
}

/// All that some first markers say. It is also what a summary holds.
#[derive(Default, PartialEq, Deserialize)]
pub(crate) struct History {
    pub markers: usize,
    /// The id of the last.
    pub last: String,
    pub commits: Vec<Commit>,
    pub aborted: HashSet<String>,
    pub removed: HashSet<String>,
}

/// The commits of one run, as far as they have been read.
pub struct Log {
    pub(crate) store: Store,
    run: String,
    pub(crate) history: History,
    /// Where its next outputs go, and how many are there.
    pub(crate) attempt: (String, AtomicUsize),
    pub(crate) compressed: Compressed,
}

impl Log {
    /// Reads the log of `run`, which is empty for a new one.
    pub fn open(store: &Store, run: &str) -> Result<Self> {
        let mut log = Self::empty(store, run)?;
        log.history = log.summary()?.unwrap_or_default();
        log.read_rest()
    }

    /// Reads only the first commit of `run`, which may be whole where the rest is not.
    #[doc(hidden)]
    pub fn first_commit(store: &Store, run: &str) -> Result<Option<Commit>> {
        let log = Self::empty(store, run)?;
        for number in 1.. {
            let Some(marker) = log.marker(number)? else { break };
            if let Some(first) = marker.commits.into_iter().next() {
                return Ok(Some(first));
            }
        }
        Ok(None)
    }

    /// Reads every marker, and no summary.
    pub(crate) fn replay(store: &Store, run: &str) -> Result<Self> {
        Self::empty(store, run)?.read_rest()
    }

    pub(crate) fn empty(store: &Store, run: &str) -> Result<Self> {
        if !is_run_name(run) {
            refuse!(
                "`{run}` cannot name a run: use at most {MAX_RUN_NAME} letters, digits, `.`, `_` and `-`, starting with a letter or digit"
            );
        }
        Ok(Self {
            store: store.clone(),
            run: run.to_owned(),
            history: History::default(),
            attempt: (new_attempt(run), 0.into()),
            compressed: Compressed::default(),
        })
    }

    fn read_rest(mut self) -> Result<Self> {
        let listed =
            self.store.list_after(&format!("{COMMITS}/{}", self.run), &self.marker_path(self.history.markers))?;
        let numbers = listed.iter().filter_map(|object| {
            let number = object.location.filename()?.strip_suffix(".json")?.parse().ok()?;
            (object.location.as_ref() == self.marker_path(number)).then_some(number)
        });
        let last = numbers.max().unwrap_or(0);
        self.refresh()?;
        if self.history.markers < last {
            return Err(self.damaged(self.history.markers + 1, "is missing, though later markers exist"));
        }
        // A copy of another run's folder would show that run's rows twice.
        let first_file = self.files().find(|file| file.table().is_some());
        if let Some(owner) = first_file.and_then(|file| file.path.split('/').nth(2)).filter(|owner| *owner != self.run)
        {
            let folder = self.store.describe(&format!("{COMMITS}/{}", self.run));
            bail!(Damaged(format!("{folder} is a copy of the log of the run `{owner}`; move it out of the store")));
        }
        Ok(self)
    }

    fn damaged(&self, number: usize, symptom: &str) -> anyhow::Error {
        let path = self.store.describe(&self.marker_path(number));
        Damaged(format!(
            "{path} {symptom}; restore it from a backup. With none, the run `{0}` and its forks cannot go on, but a new run can \
             start from any of their adapters: pass --set from.adapter=FOLDER, with a folder from {1}. `rollbook delete {0}` gives the run up",
            self.run,
            self.store.describe("policies")
        ))
        .into()
    }

    /// The run's name.
    pub fn run(&self) -> &str {
        &self.run
    }

    /// The commits, oldest first.
    pub fn commits(&self) -> &[Commit] {
        &self.history.commits
    }

    /// Every output that no later commit has deleted.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.commits().iter().flat_map(|commit| &commit.files).filter(|file| !self.has_removed(file))
    }

    /// Whether a later commit has deleted `file`.
    pub fn has_removed(&self, file: &File) -> bool {
        self.history.removed.contains(&file.path)
    }

    /// Reads the commits that have been made since the last look.
    pub fn refresh(&mut self) -> Result<()> {
        while let Some(marker) = self.marker(self.history.markers + 1)? {
            self.add(marker);
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, Marker { id, commits, aborts }: Marker) {
        let history = &mut self.history;
        history.markers += 1;
        history.last = id;
        history.removed.extend(commits.iter().flat_map(|commit| commit.removes.clone()));
        history.commits.extend(commits);
        history.aborted.extend(aborts);
    }

    pub(crate) fn marker(&self, number: usize) -> Result<Option<Marker>> {
        let Some(bytes) = self.store.get(&self.marker_path(number))? else { return Ok(None) };
        if bytes == TOMBSTONE {
            let run = &self.run;
            bail!(Damaged(format!("the run `{run}` is half deleted; finish that with `rollbook delete {run} --yes`")));
        }
        Marker::from_json(&bytes).map(Some).map_err(|cause| self.damaged(number, &format!("is damaged ({cause})")))
    }

    pub(crate) fn marker_path(&self, number: usize) -> String {
        format!("{COMMITS}/{}/{number:010}.json", self.run)
    }

    pub(crate) fn summary_path(&self) -> String {
        format!("{COMMITS}/{}/summary.json.zst", self.run)
    }
}
