//! `import`: other tools' logs into a run, all in one commit.

mod ahead;
mod notices;
mod parts;
mod tasks;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rollbook_chat::Vocabulary;
use rollbook_core::{BadInput, BlameInput, Progress, refuse};
use rollbook_ingest::{Contents, Layout, LogFile, Unreadable};
use rollbook_journal::{Journal, PolicyId};
use rollbook_store::Store;
use rollbook_store::rows::{ImportRow, to_json_column};

use parts::Parts;

/// Skipped records beyond these are only counted.
const MAX_NOTES: usize = 20;

/// What to import.
#[derive(Clone, Debug)]
pub struct Import {
    /// Files, folders and globs.
    pub paths: Vec<PathBuf>,
    /// The run that gets the rollouts.
    pub run: String,
    /// Where things are in the files.
    pub layout: Layout,
    /// Leave out the records that cannot be read, and import the rest.
    pub skip_bad: bool,
    /// A `tokenizer.json`, for `decode_tokens`.
    pub tokenizer: Option<PathBuf>,
}

/// What an import did.
#[derive(Clone, Debug, Default)]
pub struct ImportCounts {
    /// The rollouts that it added.
    pub rollouts: usize,
    /// The tasks that they attempt.
    pub groups: usize,
    /// Their messages.
    pub messages: usize,
    /// Their tool calls.
    pub calls: usize,
    /// The rollouts that came with a score.
    pub rewarded: usize,
    /// The rollouts that have log-probabilities.
    pub with_logprobs: usize,
    /// Records that the run already had.
    pub known: usize,
    /// Records that could not be read.
    pub bad: usize,
}

impl Import {
    /// Imports into the store at `location`, creating it if need be.
    pub fn run(&self, location: &Path, progress: &dyn Progress) -> Result<ImportCounts> {
        let files = LogFile::find(&self.paths)?;
        let mut journal = Journal::open(&Store::create(location)?, &self.run)?;
        // If another import takes our number, some of these records may have come with it.
        loop {
            journal.catch_up()?;
            if journal.is_prepared() {
                refuse!("the run `{}` belongs to a pipeline; import into a run of another name", self.run);
            }
            let tokenizer = self.new_tokenizer(&journal)?;
            let mut parts = Parts::new(&journal)?;
            if let Err(error) = self.read_all(&files, &mut parts, progress) {
                parts.abandon()?;
                return Err(error);
            }
            let has_advantages = parts.notices.advantages > 0;
            let (mut draft, counts) = parts.finish()?;
            if counts.rollouts == 0 && !has_advantages && tokenizer.is_none() {
                return Ok(counts);
            }
            if let Some(bytes) = tokenizer {
                draft.add_policy_file(format!("{}/tokenizer.json", PolicyId::BASE), bytes);
            }
            if journal.commit(&draft)? {
                return Ok(counts);
            }
        }
    }

    fn new_tokenizer(&self, journal: &Journal) -> Result<Option<Vec<u8>>> {
        let Some(path) = &self.tokenizer else { return Ok(None) };
        let bytes = std::fs::read(path).blame(path.display())?;
        Vocabulary::from_json(&bytes).blame(path.display())?;
        match journal.files(|_| true).iter().find(|file| file.tokenizer_of().is_some()) {
            Some(file) if journal.store().read(file)? != bytes => {
                refuse!("{}: the run `{}` already has another tokenizer", path.display(), self.run)
            }
            stored => Ok(stored.is_none().then_some(bytes)),
        }
    }

    fn read_all(&self, files: &[LogFile], parts: &mut Parts<'_>, progress: &dyn Progress) -> Result<()> {
        let mut first_foreign = None;
        let mut foreign_files = 0;
        for (index, file) in files.iter().enumerate() {
            progress.advance("files", index as u64, files.len() as u64);
            let foreign = self.read(file, parts, progress)?;
            if let Some(error) = foreign {
                foreign_files += 1;
                if foreign_files <= MAX_NOTES {
                    progress.note(&format!("passed over {error:#}"));
                }
                first_foreign.get_or_insert(error);
            }
        }
        progress.advance("files", 1, 1);
        if foreign_files > MAX_NOTES {
            progress.note(&format!("passed over {} more files that hold no conversation", foreign_files - MAX_NOTES));
        }
        let Layout { reward_at, expected_at, .. } = &self.layout;
        for (flag, path, is_found) in
            [("--reward-at", reward_at, parts.counts.rewarded > 0), ("--expected-at", expected_at, parts.has_expected)]
        {
            if let Some(path) = path.as_ref().filter(|_| parts.counts.rollouts > 0 && !is_found) {
                refuse!("{flag}: no new record has a value at `{path}`. Nothing was imported");
            }
        }
        parts.tasks.notes().into_iter().chain(parts.notices.notes()).for_each(|note| progress.note(&note));
        match parts.counts.rollouts + parts.counts.known {
            0 => Err(first_foreign
                .unwrap_or_else(|| BadInput(format!("{}: no record can be imported", self.paths[0].display())).into())),
            _ => Ok(()),
        }
    }

    /// Gives the reason if the file was only found beside logs, and is none itself.
    fn read(&self, file: &LogFile, parts: &mut Parts<'_>, progress: &dyn Progress) -> Result<Option<anyhow::Error>> {
        let name = file.path.display().to_string();
        let before = parts.counts.clone();
        let mut format = None;
        let mut foreign = None;
        let mut copies = HashMap::<String, usize>::new();
        let Contents { envelope, left_out } = ahead::read(file, &self.layout, |entry| match entry {
            Ok(record) => {
                if let Some((first, count)) = foreign.take() {
                    self.reject(first, count, &mut parts.counts, progress)?;
                }
                format.get_or_insert(record.imported.format);
                // Equal records in one file are separate rollouts, as when a policy repeats itself.
                let copy = copies.entry(record.imported.fingerprint.clone()).and_modify(|copy| *copy += 1).or_default();
                parts.add(record, *copy, &name)
            }
            Err(Unreadable { error, is_foreign: true }) if file.is_found && format.is_none() => {
                foreign.get_or_insert((error, 0)).1 += 1;
                Ok(())
            }
            Err(Unreadable { error, .. }) => self.reject(error, 1, &mut parts.counts, progress),
        })?;
        for what in left_out.iter().filter(|_| foreign.is_none()) {
            progress.note(&format!("{name}: left out {what}"));
        }
        let rollout_count = parts.counts.rollouts - before.rollouts;
        let bad_count = parts.counts.bad - before.bad;
        if let Some(format) = format.filter(|_| rollout_count > 0) {
            let run_id = self.run.clone();
            let import_number = parts.number;
            let metadata = to_json_column(envelope);
            parts.add_file(ImportRow {
                run_id,
                import_number,
                file: name,
                format: format.to_string(),
                rollout_count,
                bad_count,
                metadata,
            });
        }
        Ok(foreign.map(|(first, _)| first))
    }

    /// `error` is that of the first of `count` records.
    fn reject(
        &self,
        error: anyhow::Error,
        count: usize,
        counts: &mut ImportCounts,
        progress: &dyn Progress,
    ) -> Result<()> {
        if !self.skip_bad {
            refuse!("{error:#}. Nothing was imported; --skip-bad leaves out such records");
        }
        if counts.bad < MAX_NOTES {
            progress.note(&format!("skipped {error:#}"));
        }
        counts.bad += count;
        Ok(())
    }
}
