//! The commit protocol: write an attempt, create the next marker if it is absent, then publish.
//!
//! No step depends on a clock or a lock. A process may die between any two, and any write may succeed and
//! still report an error, so the marker that is read back is the only word on who won.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use rollbook_core::sha256;

use crate::attempt::{ATTEMPTS, attempt_of, attempt_path, new_attempt, new_id};
use crate::draft::Draft;
use crate::file::File;
use crate::hints::now;
use crate::log::{Commit, Log, Marker};

/// How often to try a marker that stays absent.
const TRIES: usize = 3;

/// The end of a commit that did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Committed {
    /// The drafts are now part of the store.
    Ours,
    /// Another commit completed some of the same work first, and the drafts were discarded.
    Superseded,
}

fn files<'a>(commits: impl IntoIterator<Item = &'a Commit>) -> impl Iterator<Item = &'a File> {
    commits.into_iter().flat_map(|commit| &commit.files)
}

impl Log {
    /// Commits and publishes `draft`. After an error it may or may not be committed: read the log to see.
    pub fn commit(&mut self, draft: &Draft) -> Result<Committed> {
        let outcome = self.commit_all(std::slice::from_ref(draft))?;
        if outcome == Committed::Superseded {
            self.abandon(draft)?;
        }
        Ok(outcome)
    }

    /// The same for several, of which all take effect or none. If none does, their parts stay, for another try.
    pub fn commit_all(&mut self, drafts: &[Draft]) -> Result<Committed> {
        let commits = drafts.iter().map(|draft| {
            let work = draft.work.join(" ");
            let event = draft.event.clone();
            let removes = draft.removes.clone();
            Ok(Commit { work, event, files: [draft.parts.concat(), self.write(draft)?].concat(), removes, at: now() })
        });
        let commits = commits.collect::<Result<_>>();
        self.attempt = (new_attempt(self.run()), 0.into());
        let marker = Marker { id: new_id(), commits: commits?, aborts: Vec::new() };
        let written = || files(&marker.commits).map(|file| &file.attempt_path);
        self.store.sync(written())?;
        let outcome = self.append(&marker)?;
        match outcome {
            Committed::Ours => self.publish(&Vec::from_iter(&marker.commits)).map(|()| self.summarise(&marker))?,
            Committed::Superseded => {
                let attempted = marker
                    .commits
                    .iter()
                    .zip(drafts)
                    .flat_map(|(commit, draft)| commit.files.iter().rev().take(draft.outputs.len()));
                self.store.delete_all(attempted.map(|file| &file.attempt_path))?
            }
        }
        Ok(outcome)
    }

    /// Moves the outputs of `draft` out of memory, as a part of it.
    pub fn write_part(&self, draft: &mut Draft) -> Result<()> {
        let part = self.write(draft)?;
        draft.parts.push(part);
        draft.outputs.clear();
        Ok(())
    }

    /// Deletes the parts of a draft that is not committed, and will not be.
    pub fn abandon(&self, draft: &Draft) -> Result<()> {
        self.store.delete_all(draft.parts.iter().flatten().map(|file| &file.attempt_path))
    }

    fn write(&self, draft: &Draft) -> Result<Vec<File>> {
        let files = draft.outputs.iter().map(|(output, bytes, bounds)| {
            let attempt_path = attempt_path(&self.attempt.0, self.attempt.1.fetch_add(1, Ordering::Relaxed));
            self.store.put(&attempt_path, bytes.clone())?;
            let path = draft.published_path(self.run(), output);
            Ok(File { path, attempt_path, size: bytes.len(), sha256: sha256(bytes), bounds: bounds.clone() })
        });
        files.collect()
    }

    /// Publishes whatever a writer committed and then left, as when it was killed.
    pub fn finish_publishing(&self) -> Result<()> {
        let waiting: HashSet<String> =
            self.store.list(ATTEMPTS)?.into_iter().map(|listed| listed.location.into()).collect();
        let is_unfinished = |commit: &&Commit| commit.files.iter().any(|file| waiting.contains(&file.attempt_path));
        self.publish(&Vec::from_iter(self.commits().iter().filter(is_unfinished)))
    }

    pub(crate) fn append(&mut self, marker: &Marker) -> Result<Committed> {
        let json = Bytes::from(marker.to_json()?);
        let work: HashSet<_> = marker.commits.iter().flat_map(|commit| commit.work()).collect();
        let mut tries = 0;
        let mut checked = 0;
        loop {
            if self.commits()[checked..]
                .iter()
                .flat_map(|commit| commit.work.split(' '))
                .any(|done| work.contains(done))
            {
                return Ok(Committed::Superseded);
            }
            checked = self.commits().len();
            ensure!(
                !files(&marker.commits).any(|file| self.history.aborted.contains(attempt_of(&file.attempt_path))),
                "`rollbook clean` took this work for abandoned, and nothing was committed; run it again"
            );
            let number = self.history.markers + 1;
            let path = self.marker_path(self.history.markers + 1);
            let created = self.store.put_if_absent(&path, json.clone());
            match self.marker(number)? {
                Some(found) => {
                    let is_ours = found.id == marker.id;
                    self.add(found);
                    self.refresh()?;
                    if is_ours {
                        return Ok(Committed::Ours);
                    }
                    tries = 0;
                }
                None if tries + 1 < TRIES => tries += 1,
                None => {
                    let cause = created.err().unwrap_or_else(|| anyhow!("it was written and cannot be read back"));
                    return Err(cause.context(format!("cannot commit {}", self.store.describe(&path))));
                }
            }
        }
    }

    fn publish(&self, commits: &[&Commit]) -> Result<()> {
        let files = || files(commits.iter().copied());
        self.store.publish(&Vec::from_iter(files().filter(|file| !self.has_removed(file))))?;
        self.store.delete_all(commits.iter().flat_map(|commit| &commit.removes))?;
        self.store.delete_all(files().map(|file| &file.attempt_path))
    }
}
