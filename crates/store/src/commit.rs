//! The commit protocol: write an attempt, create the next marker if it is absent, then publish.
//!
//! No step depends on a clock or a lock. A process may die between any two, and any write may succeed and
//! still report an error, so the marker that is read back is the only word on who won.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use rollbook_core::sha256;

use crate::draft::{ATTEMPTS, Draft, attempt_path, new_attempt};
use crate::hints::now;
use crate::log::{Commit, File, Log};

/// How often to try a marker that stays absent.
const TRIES: usize = 3;

/// The end of a commit that did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Committed {
    /// The draft is now part of the store.
    Ours,
    /// Another commit completed some of the same work first, and the draft was discarded.
    Superseded,
}

impl Log {
    /// Commits and publishes `draft`. After an error it may or may not be committed: read the log to see.
    pub fn commit(&mut self, draft: &Draft) -> Result<Committed> {
        let attempt = new_attempt();
        let files = [draft.parts.concat(), self.write(draft, &attempt)?].concat();
        let (work, event, removes) = (draft.work.clone(), draft.event.clone(), draft.removes.clone());
        let commit = Commit { attempt, work, event, files, removes, at: now() };
        let outcome = self.append(&commit)?;
        match outcome {
            Committed::Ours => self.publish(&commit)?,
            Committed::Superseded => self.clear(&commit)?,
        }
        Ok(outcome)
    }

    /// Moves the outputs of `draft` out of memory, as a part of it. Such a draft can be committed only once.
    pub fn write_part(&self, draft: &mut Draft) -> Result<()> {
        let part = self.write(draft, &new_attempt())?;
        draft.parts.push(part);
        draft.outputs.clear();
        Ok(())
    }

    /// Deletes the parts of a draft that was never given to [`Self::commit`].
    pub fn abandon(&self, draft: Draft) -> Result<()> {
        draft.parts.iter().flatten().try_for_each(|file| self.store.delete(&file.attempt_path))
    }

    fn write(&self, draft: &Draft, attempt: &str) -> Result<Vec<File>> {
        let files = draft.outputs.iter().enumerate().map(|(index, (output, bytes))| {
            let (path, attempt_path) = (draft.published_path(self.run(), output), attempt_path(attempt, index));
            self.store.put(&attempt_path, bytes.clone())?;
            Ok(File { path, attempt_path, size: bytes.len(), sha256: sha256(bytes) })
        });
        files.collect()
    }

    /// Publishes whatever a writer committed and then left, as when it was killed.
    pub fn finish_publishing(&self) -> Result<()> {
        let waiting: HashSet<String> = self.store.list(ATTEMPTS)?.into_iter().collect();
        let is_unfinished = |commit: &&Commit| commit.files.iter().any(|file| waiting.contains(&file.attempt_path));
        self.commits().iter().filter(is_unfinished).try_for_each(|commit| self.publish(commit))
    }

    fn append(&mut self, commit: &Commit) -> Result<Committed> {
        let marker = Bytes::from(serde_json::to_vec_pretty(commit)?);
        let mut tries = 0;
        loop {
            if commit.work.iter().any(|work| self.has_completed(work)) {
                return Ok(Committed::Superseded);
            }
            let (path, known) = (self.next_marker(), self.commits().len());
            let created = self.store.put_if_absent(&path, marker.clone());
            self.refresh()?;
            match self.commits().get(known) {
                Some(found) if found.attempt == commit.attempt => return Ok(Committed::Ours),
                Some(_) => tries = 0,
                None if tries + 1 < TRIES => tries += 1,
                None => {
                    let cause = created.err().unwrap_or_else(|| anyhow!("it was written and cannot be read back"));
                    return Err(cause.context(format!("cannot commit {}", self.store.describe(&path))));
                }
            }
        }
    }

    fn publish(&self, commit: &Commit) -> Result<()> {
        let mut kept = commit.files.iter().filter(|file| !self.has_removed(file));
        kept.try_for_each(|file| self.store.publish(&file.attempt_path, &file.path))?;
        commit.removes.iter().try_for_each(|path| self.store.delete(path))?;
        self.clear(commit)
    }

    fn clear(&self, commit: &Commit) -> Result<()> {
        commit.files.iter().try_for_each(|file| self.store.delete(&file.attempt_path))
    }
}
