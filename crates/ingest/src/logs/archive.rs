//! Inspect's `.eval` files: a zip with a header, and a JSON file for each sample.

use std::fs::File;
use std::io::Read;

use anyhow::Result;
use rollbook_core::{BlameInput, Record, refuse};
use serde_json::Value;
use zip::ZipArchive;

use super::LogFile;
use super::files::Unpacked;
use super::lexer::MAX_RECORD_BYTES;
use super::scan::Found;
use crate::json;

struct Archive {
    zip: ZipArchive<File>,
    /// The bytes that it may still unpack to.
    room: u64,
}

impl Archive {
    fn read(&mut self, name: &str) -> Result<Value> {
        let entry = Unpacked(self.zip.by_name(name)?.take(self.room));
        let mut text = Vec::new();
        let outcome = entry.take(MAX_RECORD_BYTES as u64 + 1).read_to_end(&mut text);
        self.room -= text.len() as u64;
        if outcome? > MAX_RECORD_BYTES {
            refuse!("a sample can have at most {} MiB", MAX_RECORD_BYTES >> 20);
        }
        json::record(&text, 1)
    }
}

/// Visits the samples, numbered in the order of their names, and returns the header.
pub(super) fn samples(file: &LogFile, visit: &mut dyn FnMut(Found<'_>) -> Result<()>) -> Result<Record> {
    let open =
        || anyhow::Ok(Archive { zip: ZipArchive::new(File::open(&file.path)?)?, room: file.max_unpacked_bytes()? });
    let mut archive = match open() {
        Ok(archive) => archive,
        Err(cause) => {
            return visit(Found { line: 1, record: Err(cause), envelope: &Record::new() }).map(|()| Record::new());
        }
    };
    // An evaluation that is still running has only the second.
    let Some(name) =
        ["header.json", "_journal/start.json"].into_iter().find(|name| archive.zip.index_for_name(name).is_some())
    else {
        refuse!("{}: it is a zip file, and not one of Inspect's; unpack it first", file.path.display());
    };
    let place = format!("{}, {name}", file.path.display());
    let mut header = archive.read(name).blame(&place)?;
    json::unpack_lists(&mut header).blame(&place)?;
    let header: Record = serde_json::from_value(header).blame(&place)?;

    let is_sample = |name: &&str| name.starts_with("samples/") && name.ends_with(".json");
    let mut names = Vec::from_iter(archive.zip.file_names().filter(is_sample).map(str::to_owned));
    names.sort();
    for (line, name) in (1..).zip(names) {
        visit(Found { line, record: archive.read(&name).blame(&name), envelope: &header })?;
    }
    Ok(header)
}
