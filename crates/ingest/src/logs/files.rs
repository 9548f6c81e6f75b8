//! Finds the files that paths, folders and globs name, and opens them.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::bufread::MultiGzDecoder;
use rollbook_core::{BlameInput, refuse};

const EXTENSIONS: [&str; 6] = [".json", ".jsonl", ".ndjson", ".traj", ".parquet", ".eval"];
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Ends the walk of a folder that links to itself.
const MAX_DEPTH: usize = 32;

/// Logs shrink by 5 to 50 times, and gzip can do no better than about 1,000.
const MAX_GROWTH: u64 = 500;
const ALWAYS_UNPACKED_BYTES: u64 = 512 << 20;

/// Fails once it has given more than some bytes.
pub(super) struct Unpacked<R>(pub io::Take<R>);

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.limit() {
            0 => Err(io::Error::other(format!(
                "it unpacks to over {MAX_GROWTH} times its size; if that is right, unpack it first"
            ))),
            _ => self.0.read(buffer),
        }
    }
}

/// What a file's first bytes say that it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Container {
    Json,
    Parquet,
    Zip,
}

/// A file to import.
#[derive(Clone, Debug)]
pub struct LogFile {
    /// The path as the user would write it.
    pub path: PathBuf,
    /// It was found in a folder or by a glob, and so may be something other than a log.
    pub is_found: bool,
}

impl LogFile {
    /// Each file once, in the order given, and by name within a folder or a glob.
    pub fn find(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let mut files = Vec::new();
        let mut seen = HashSet::new();
        for given in paths {
            let pattern = given.to_string_lossy();
            let is_glob = !given.exists() && pattern.contains(['*', '?', '[']);
            let matches = match is_glob {
                true => glob::glob(&pattern).blame(&pattern)?.collect::<Result<_, _>>().blame(&pattern)?,
                false => vec![given.clone()],
            };
            let mut found = Vec::new();
            for path in matches {
                if path.is_dir() { walk(&path, 0, &mut found)? } else { found.push(path) }
            }
            if found.is_empty() {
                refuse!(
                    "{pattern}: no file matches; in a folder, names must end in {}, or in those and .gz",
                    EXTENSIONS.join(", ")
                );
            }
            for path in found {
                if !std::fs::metadata(&path).blame(path.display())?.is_file() {
                    refuse!(
                        "{} is not a regular file; save the log first, since it is read more than once",
                        path.display()
                    );
                }
                if seen.insert(path.canonicalize().blame(path.display())?) {
                    files.push(Self { path, is_found: is_glob || given.is_dir() });
                }
            }
        }
        Ok(files)
    }

    /// Its name without folders or extensions.
    pub(super) fn stem(&self) -> String {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        [".gz"].iter().chain(&EXTENSIONS).fold(&*name, |name, end| name.strip_suffix(end).unwrap_or(name)).to_owned()
    }

    pub(super) fn container(&self) -> io::Result<Container> {
        let mut start = Vec::new();
        File::open(&self.path)?.take(4).read_to_end(&mut start)?;
        Ok(match &start[..] {
            b"PAR1" => Container::Parquet,
            b"PK\x03\x04" => Container::Zip,
            _ => Container::Json,
        })
    }

    /// Gives the most that it may unpack to.
    pub(super) fn max_unpacked_bytes(&self) -> io::Result<u64> {
        Ok(self.path.metadata()?.len().saturating_mul(MAX_GROWTH).max(ALWAYS_UNPACKED_BYTES))
    }

    pub(super) fn open(&self) -> io::Result<Box<dyn BufRead>> {
        let mut reader: Box<dyn BufRead> = Box::new(BufReader::new(File::open(&self.path)?));
        if reader.fill_buf()?.starts_with(GZIP_MAGIC) {
            let most = self.max_unpacked_bytes()?;
            reader = Box::new(BufReader::new(Unpacked(MultiGzDecoder::new(reader).take(most))));
        }
        if reader.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
            reader.consume(BYTE_ORDER_MARK.len());
        }
        Ok(reader)
    }
}

fn walk(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    if depth > MAX_DEPTH {
        refuse!("{}: folders can nest at most {MAX_DEPTH} deep", folder.display());
    }
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.blame(folder.display())?;
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // A store within the folder holds Parquet too.
        if name.starts_with('.') || path.join("_format.json").exists() {
            continue;
        } else if path.is_dir() {
            walk(&path, depth + 1, found)?;
        } else if EXTENSIONS.iter().any(|end| name.trim_end_matches(".gz").ends_with(end)) {
            found.push(path);
        }
    }
    Ok(())
}
