//! `rollbook compact`, `clean` and `verify`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use rollbook_store::Store;

use crate::text::printable;

pub(crate) fn compact(store: &Store, out: &mut impl Write) -> Result<()> {
    for log in store.logs()? {
        let copies = log.compact()?;
        let sources: usize = copies.iter().map(|copy| copy.sources.len()).sum();
        writeln!(out, "{}: queries read {} copies in place of {sources} files", log.run(), copies.len())?;
    }
    Ok(())
}

pub(crate) fn clean(store: &Store, idle: Duration, out: &mut impl Write) -> Result<()> {
    Ok(writeln!(out, "Cleared {} attempts.", store.clear_attempts(idle)?)?)
}

pub(crate) fn verify(store: &Store, out: &mut impl Write) -> Result<()> {
    let (files, problems) = store.verify()?;
    problems.iter().try_for_each(|problem| writeln!(out, "{}", printable(problem)))?;
    ensure!(problems.is_empty(), "the store has {} problems", problems.len());
    Ok(writeln!(out, "All {files} files are as they were committed.")?)
}
