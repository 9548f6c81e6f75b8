//! A run's summary: all that its first markers say, in one compressed file, so that opening the run reads only a few.

use std::io::Write;

use anyhow::Result;
use serde_json::json;

use crate::log::{Commit, History, Log, Marker};

/// A new summary is written after this many markers, or commits.
const SUMMARY_EVERY: usize = 8;
/// Commits are compressed for good once there are this many new ones.
const COMMITS_PER_FRAME: usize = 128;

/// The start of the summary, which each later one repeats. A zstd file may be any number of frames.
#[derive(Default)]
pub(crate) struct Compressed {
    frames: Vec<u8>,
    commits: usize,
}

fn frame(text: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
    encoder.include_checksum(true)?;
    encoder.write_all(text)?;
    Ok(encoder.finish()?)
}

/// The summary's JSON from the commit at `first` to the last, with the list left open.
fn text_from(first: usize, commits: &[Commit]) -> Result<Vec<u8>> {
    let mut text = Vec::from(if first == 0 { r#"{"commits":["# } else { "" });
    for (index, commit) in commits.iter().enumerate().skip(first) {
        text.extend((index > 0).then_some(b','));
        serde_json::to_writer(&mut text, commit)?;
    }
    Ok(text)
}

impl Compressed {
    fn summary(&mut self, History { markers, last, commits, aborted, removed }: &History) -> Result<Vec<u8>> {
        if commits.len() >= self.commits + COMMITS_PER_FRAME {
            self.frames.extend(frame(&text_from(self.commits, commits)?)?);
            self.commits = commits.len();
        }
        let mut text = text_from(self.commits, commits)?;
        let rest = json!({"markers": markers, "last": last, "aborted": aborted, "removed": removed}).to_string();
        write!(text, "],{}", &rest[1..])?;
        Ok([&self.frames[..], &frame(&text)?].concat())
    }
}

impl Log {
    /// A summary only saves time, so one that is damaged, or is of markers that have been replaced, is passed over.
    pub(crate) fn summary(&self) -> Result<Option<History>> {
        let json = self.store.get(&self.summary_path())?.and_then(|bytes| zstd::decode_all(&*bytes).ok());
        let Some(summary) = json.and_then(|json| serde_json::from_slice::<History>(&json).ok()) else {
            return Ok(None);
        };
        Ok(self.marker(summary.markers)?.is_some_and(|last| last.id == summary.last).then_some(summary))
    }

    /// Of racing writers the last wins, even with an older summary, which does no harm.
    pub(crate) fn summarise(&mut self, own: &Marker) {
        if self.history.markers.is_multiple_of(SUMMARY_EVERY) || own.commits.len() >= SUMMARY_EVERY {
            let summary = self.compressed.summary(&self.history);
            summary.and_then(|bytes| self.store.put(&self.summary_path(), bytes.into())).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_of_many_frames_reads_as_the_whole_history() {
        let mut history = History { last: "id".into(), removed: ["gone".to_owned()].into(), ..History::default() };
        let mut compressed = Compressed::default();
        for count in [0, 1, COMMITS_PER_FRAME - 1, 0, 5, 3 * COMMITS_PER_FRAME] {
            let commit =
                |at| Commit { work: format!("w{at}"), event: json!("\""), files: Vec::new(), removes: Vec::new(), at };
            history.commits.extend((0..count as u64).map(commit));
            history.markers += 1;
            let json = zstd::decode_all(&*compressed.summary(&history).unwrap()).unwrap();
            assert!(serde_json::from_slice::<History>(&json).unwrap() == history);
        }
        assert_eq!(compressed.commits, history.commits.len());
    }
}
