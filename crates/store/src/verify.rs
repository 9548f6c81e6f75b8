//! Checks a store against its markers.

use std::collections::HashSet;

use anyhow::Result;

use crate::log::Log;
use crate::store::Store;

impl Store {
    /// Reads every marker and every file. Gives the number of files, and a line for each thing that is wrong.
    pub fn verify(&self) -> Result<(usize, Vec<String>)> {
        // Listed first, since a file is committed before it is published.
        let published = self.list("tables")?;
        let mut problems = Vec::new();
        let mut committed = HashSet::new();
        let mut unread = HashSet::new();
        for run in self.runs()? {
            match Log::replay(self, &run) {
                Ok(mut log) => {
                    problems.extend(log.verify()?);
                    committed.extend(log.files().map(|file| file.path.clone()));
                }
                Err(error) => {
                    problems.push(format!("{error:#}"));
                    unread.insert(run);
                }
            }
        }
        let is_known =
            |path: &&str| committed.contains(*path) || path.split('/').nth(2).is_some_and(|run| unread.contains(run));
        let strays = published
            .iter()
            .map(|object| object.location.as_ref())
            .filter(|path| path.ends_with(".parquet") && !is_known(path));
        problems
            .extend(strays.map(|path| {
                format!("{} is in no commit, and other programs would read its rows", self.describe(path))
            }));
        Ok((committed.len(), problems))
    }
}

impl Log {
    fn verify(&mut self) -> Result<Vec<String>> {
        let store = self.store.clone();
        let unreadable = Vec::from_iter(self.files().filter_map(|file| Some((file.clone(), store.read(file).err()?))));
        // A trainer may have deleted an optimizer's state meanwhile.
        self.refresh()?;
        let lost = unreadable.iter().filter(|(file, _)| !self.has_removed(file));
        let mut problems = Vec::from_iter(lost.map(|(_, error)| format!("{error:#}")));
        if self
            .commits()
            .iter()
            .zip(Self::open(&store, self.run())?.commits())
            .any(|(stored, summarised)| stored != summarised)
        {
            problems.push(format!("{} differs from the markers; delete it", store.describe(&self.summary_path())));
        }
        for copy in self.compacted()? {
            if store.get(&copy.file.path)?.is_some_and(|bytes| rollbook_core::sha256(&bytes) != copy.file.sha256) {
                problems.push(format!(
                    "{} is damaged; `rollbook compact` writes it again",
                    store.describe(&copy.file.path)
                ));
            }
        }
        Ok(problems)
    }
}
