//! `rollbook compact`, `clean`, `delete` and `verify`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use rollbook_core::one_line;
use rollbook_pipeline::deletable;
use rollbook_store::{Store, Survey};

pub(crate) fn compact(store: &Store, out: &mut impl Write) -> Result<()> {
    let Survey { logs, damaged } = store.survey()?;
    for log in logs {
        let copies = log.compact()?;
        let sources: usize = copies.iter().map(|copy| copy.sources.len()).sum();
        writeln!(out, "{}: queries read {} copies in place of {sources} files", log.run(), copies.len())?;
    }
    damaged.into_values().next().map_or(Ok(()), |first| Err(first.into()))
}

pub(crate) fn delete(store: &Store, run: &str, is_confirmed: bool, out: &mut impl Write) -> Result<()> {
    let holdings = deletable(store, run)?;
    let what = format!("the run `{run}`: {} files, {:.1} MB", holdings.files(), holdings.bytes as f64 / 1e6);
    if !is_confirmed {
        return Ok(writeln!(
            out,
            "This would delete {what}, with all its rollouts and policies.\nNothing was deleted. To go ahead, add --yes."
        )?);
    }
    holdings.delete()?;
    Ok(writeln!(out, "Deleted {what}.")?)
}

pub(crate) fn clean(store: &Store, idle: Duration, out: &mut impl Write) -> Result<()> {
    Ok(writeln!(out, "Cleared {} attempts.", store.clear_attempts(idle)?)?)
}

pub(crate) fn verify(store: &Store, out: &mut impl Write) -> Result<()> {
    let (files, problems) = store.verify()?;
    problems.iter().try_for_each(|problem| writeln!(out, "{}", one_line(problem)))?;
    ensure!(problems.is_empty(), "the store has {} problems", problems.len());
    Ok(writeln!(out, "All {files} files are as they were committed.")?)
}
