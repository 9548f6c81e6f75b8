//! Compaction: large copies of a table's many small files. The originals stay, so a copy can be deleted at any time.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use rollbook_core::{fingerprint, sha256};
use serde::{Deserialize, Serialize};

use crate::encoding::{Opened, writer};
use crate::file::{Bounds, File};
use crate::log::Log;
use crate::table::Table;

pub(crate) const COMPACTED: &str = "_compacted";
/// A copy is built in memory.
const COPY_BYTES: usize = 64 << 20;
const MAX_OPEN_GROUP_BYTES: usize = 128 << 20;

/// One file with the rows of several.
#[derive(Clone, Serialize, Deserialize)]
pub struct Compacted {
    /// Their table.
    pub table: String,
    /// The copy.
    pub file: File,
    /// Their paths.
    pub sources: Vec<String>,
}

impl Log {
    fn index_path(&self) -> String {
        format!("{COMPACTED}/{}/index.json", self.run())
    }

    /// The run's copies, of which no two share a source. One may be gone by the time that it is read.
    pub fn compacted(&self) -> Result<Vec<Compacted>> {
        let index = self.store.get(&self.index_path())?.and_then(|json| serde_json::from_slice(&json).ok());
        let mut copies: Vec<Compacted> = index.unwrap_or_default();
        // A copy's name is a hash of its sources, which tells if the run has been replaced by another of its name.
        let files: BTreeMap<_, _> =
            self.files().filter(|_| !copies.is_empty()).map(|file| (&file.path, file)).collect();
        copies.retain(|copy| {
            let sources: Option<Vec<_>> = copy.sources.iter().map(|path| files.get(path).copied()).collect();
            sources.is_some_and(|sources| copy.file.path == self.copy_path(&sources))
        });
        Ok(copies)
    }

    /// Brings the run's copies up to date, and gives them. Only the last of each table is ever written again.
    pub fn compact(&self) -> Result<Vec<Compacted>> {
        let old = self.compacted()?;
        let mut copies = Vec::new();
        for table in Table::all()? {
            let mut sets = vec![Vec::new()];
            let mut bytes = 0;
            for file in self.files().filter(|file| file.table() == Some(table.name)) {
                if bytes + file.size > COPY_BYTES {
                    sets.push(Vec::new());
                    bytes = 0;
                }
                sets.last_mut().into_iter().for_each(|set| set.push(file));
                bytes += file.size;
            }
            for set in sets.iter().filter(|set| set.len() > 1) {
                let path = self.copy_path(set);
                let kept = old.iter().find(|copy| copy.file.path == path && self.store.read(&copy.file).is_ok());
                copies.push(kept.cloned().map_or_else(|| self.copy(table, set), Ok)?);
            }
        }
        self.store.put(&self.index_path(), serde_json::to_vec(&copies)?.into())?;
        let listed = self.store.list(&format!("{COMPACTED}/{}", self.run()))?;
        let wanted: HashSet<_> = copies.iter().map(|copy| copy.file.path.clone()).chain([self.index_path()]).collect();
        let unwanted = Vec::from_iter(
            listed.into_iter().map(|object| String::from(object.location)).filter(|path| !wanted.contains(path)),
        );
        self.store.delete_all(&unwanted)?;
        Ok(copies)
    }

    /// The suffix keeps it out of a glob for `*.parquet` over the whole store.
    fn copy_path(&self, sources: &[&File]) -> String {
        let hashes = sources.iter().map(|file| format!("{} {}", file.path, file.sha256));
        format!("{COMPACTED}/{}/{}.copy", self.run(), fingerprint(hashes.collect()))
    }

    fn copy(&self, table: &Table, sources: &[&File]) -> Result<Compacted> {
        let mut writer = writer(table.schema())?;
        for file in sources {
            for batch in Opened::new(self.store.read(file)?)?.decode(table.schema())? {
                writer.write(&batch?)?;
                if writer.memory_size() > MAX_OPEN_GROUP_BYTES {
                    writer.flush()?;
                }
            }
        }
        let bytes = writer.into_inner()?;
        let path = self.copy_path(sources);
        let bounds = sources.iter().map(|file| file.bounds.clone()).fold(Bounds::default(), Bounds::with);
        let file = File { attempt_path: path.clone(), path, size: bytes.len(), sha256: sha256(&bytes), bounds };
        self.store.put(&file.path, bytes.into())?;
        self.store.sync([&file.path])?;
        Ok(Compacted {
            table: table.name.to_owned(),
            file,
            sources: sources.iter().map(|file| file.path.clone()).collect(),
        })
    }
}
