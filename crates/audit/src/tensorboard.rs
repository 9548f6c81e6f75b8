//! Copies a run's metrics into a folder for TensorBoard. Each file has some commits, and its name says which.

use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, Progress, fingerprint, refuse};
use rollbook_journal::Journal;
use rollbook_store::rows::MetricRow;
use serde_json::json;

use crate::mlflow::metric;
use crate::settings::TensorBoardSettings;

const MAKER: &str = ".rollbook-";

/// Writes what the run's own folder within `folder` lacks, and gives how many values that was.
pub fn write_events(journal: &Journal, folder: &Path) -> Result<usize> {
    let commits = journal.log().commits();
    let Some(first) = commits.first() else { return Ok(0) };
    let folder = folder.join(journal.run());
    std::fs::create_dir_all(&folder).blame(folder.display())?;
    let prefix = format!("events.out.tfevents.{}{MAKER}{}.", first.at, fingerprint(json!(first)));
    let mut written = 0;
    for entry in std::fs::read_dir(&folder).blame(folder.display())? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        match name.strip_prefix(&prefix).and_then(|count| count.parse::<usize>().ok()) {
            Some(count) => written = written.max(count),
            None if name.contains(MAKER) => {
                refuse!(
                    "{} has the metrics of another run of that name; move it away, or choose another folder",
                    folder.display()
                )
            }
            None => {}
        }
    }
    let mut metrics = Vec::new();
    for commit in commits.iter().skip(written) {
        let rows = journal.store().rows::<MetricRow>(&journal.without_lost(commit.files.clone()))?;
        metrics.extend(rows.into_iter().map(|row| metric(row, commit.at)));
    }
    if !metrics.is_empty() {
        // TensorBoard may look at any moment, and reads files in the order of their names.
        let scratch = tempfile::tempdir_in(&folder).blame(folder.display())?;
        let staged = scratch.path().join("staged");
        std::fs::write(&staged, rollbook_report::event_file(&metrics)).blame(folder.display())?;
        std::fs::rename(staged, folder.join(format!("{prefix}{:010}", commits.len()))).blame(folder.display())?;
    }
    Ok(metrics.len())
}

/// Writes a pipeline's run, if its settings name a folder. A failure only delays that.
pub fn send_to_tensorboard(settings: &TensorBoardSettings, journal: &Journal, progress: &dyn Progress) {
    if let Some(Err(error)) = settings.folder.as_ref().map(|folder| write_events(journal, folder)) {
        progress.note(&format!("tensorboard: not written, and training goes on: {error:#}"));
    }
}
