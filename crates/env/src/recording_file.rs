//! Adding to a file of recordings, so that it never keeps half a line.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Appends whole lines or nothing. Even with no lines, it mends what a writer left who was killed within one.
pub(crate) fn append(path: &Path, lines: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().create(true).read(true).append(true).open(path)?;
    // Several workers may record to one file.
    file.lock()?;
    end_last_line(&mut file, path)?;
    let length = file.metadata()?.len();
    file.write_all(lines.as_bytes()).inspect_err(|_| _ = file.set_len(length))
}

fn end_last_line(file: &mut File, path: &Path) -> io::Result<()> {
    let mut last = [b'\n'];
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    if last == [b'\n'] {
        return Ok(());
    }
    let text = std::fs::read(path)?;
    let start = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
    let is_cut_short =
        serde_json::from_slice::<serde::de::IgnoredAny>(&text[start..]).is_err_and(|error| error.is_eof());
    if is_cut_short { file.set_len(start as u64) } else { file.write_all(b"\n") }
}
