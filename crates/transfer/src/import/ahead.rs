//! Parses a log on a thread of its own, a little ahead of the one that turns its records into rows.

use std::sync::mpsc;

use anyhow::{Result, anyhow};
use rollbook_ingest::{Contents, Layout, LogFile, Logged, Unreadable};

/// Records are handed over this many at a time, or once their messages take this many bytes.
const RECORDS_AT_ONCE: usize = 256;
const BYTES_AT_ONCE: usize = 1 << 20;
const HANDFULS_AHEAD: usize = 16;
/// Records may be nested as deeply as on the main thread.
const STACK_BYTES: usize = 8 << 20;

type Entry = Result<Logged, Unreadable>;

fn text_bytes(entry: &Entry) -> usize {
    let episodes = entry.iter().map(|record| &record.imported.episode);
    episodes.flat_map(|episode| &episode.messages).map(|message| message.content.len()).sum()
}

/// Does what [`LogFile::read_run`] does.
pub(super) fn read(file: &LogFile, layout: &Layout, visit: impl FnMut(Entry) -> Result<()>) -> Result<Contents> {
    let (sender, handfuls) = mpsc::sync_channel(HANDFULS_AHEAD);
    let parse = move || {
        let mut handful = Vec::new();
        let mut bytes = 0;
        let contents = file.read_run(layout, &mut |entry| {
            bytes += text_bytes(&entry);
            handful.push(entry);
            if handful.len() == RECORDS_AT_ONCE || bytes >= BYTES_AT_ONCE {
                bytes = 0;
                sender.send(std::mem::take(&mut handful)).map_err(|_| anyhow!("the import has ended"))?;
            }
            Ok(())
        });
        sender.send(handful).ok();
        contents
    };
    std::thread::scope(|scope| {
        let parser = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, parse)?;
        handfuls.into_iter().flatten().try_for_each(visit)?;
        parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
