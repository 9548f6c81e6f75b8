//! Finds the records in a JSON or JSONL file, each with its line, holding one in memory at a time.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, Read};

use anyhow::{Result, anyhow};
use rollbook_core::{BlameInput, Record, refuse};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};

use super::LogFile;

const MAX_RECORD_BYTES: u64 = 256 << 20;
/// Where tau2-bench lists its records.
const SIMULATIONS: &str = "simulations";

/// A record, or why the text at its place is none.
pub(super) struct Found<'a> {
    pub line: usize,
    pub record: Result<Value>,
    pub envelope: &'a Record,
}

/// The path at which a file lacks the list that the user named.
#[derive(Debug)]
pub(super) struct NoRecords(String);

impl fmt::Display for NoRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "there is no list of records at `{}`", self.0)
    }
}

type Visit<'a> = dyn FnMut(Found<'_>) -> Result<()> + 'a;

/// Returns the envelope: the fields that surround the list of records, if it is within an object.
pub(super) fn records(file: &LogFile, records_at: Option<&str>, visit: &mut Visit<'_>) -> Result<Record> {
    let place = file.path.display();
    let position = Position::default();
    let path: Vec<&str> = records_at.unwrap_or(SIMULATIONS).split('.').collect();
    let mut scan = Scan {
        visit,
        position: &position,
        envelope: Record::new(),
        stop: None,
        is_required: records_at.is_some(),
        is_skimming: false,
        is_found: false,
    };
    if is_one_per_line(file).blame(&place)? {
        scan.lines(file, &path)?;
    } else {
        // A record may need a part of the envelope that comes after it.
        scan.is_skimming = true;
        scan.document(file, &path).ok();
        scan.is_skimming = false;
        if let Err(error) = scan.document(file, &path) {
            let line = position.line.get();
            match scan.stop.take() {
                Some(stop) => return Err(stop),
                None => scan.emit(line, Err(error.context("the file cannot be read from here on")))?,
            }
        }
    }
    Ok(scan.envelope)
}

/// Whether one of the first two lines is a whole value, and does not stand alone.
fn is_one_per_line(file: &LogFile) -> io::Result<bool> {
    let mut lines = file.open()?.take(MAX_RECORD_BYTES).split(b'\n');
    let mut next = || lines.by_ref().map_while(Result::ok).find(|line| !line.trim_ascii().is_empty());
    let (Some(first), Some(second)) = (next(), next()) else { return Ok(false) };
    let is_whole = |line: &[u8]| serde_json::from_slice::<IgnoredAny>(line).is_ok();
    // In a list, a comma would stand between the next two.
    let opens_list = (first.trim_ascii().ends_with(b"[") || first.trim_ascii().starts_with(b"["))
        && !next().is_some_and(|third| third.starts_with(b"{"));
    Ok(is_whole(&first) || (!opens_list && second.starts_with(b"{") && second.trim_ascii().ends_with(b"}")))
}

#[derive(Default)]
struct Position {
    line: Cell<usize>,
    /// Since the start of the present record.
    bytes: Cell<u64>,
}

/// serde_json reads a byte at a time, so this knows where it stands.
struct Counted<'a>(io::BufReader<Box<dyn BufRead>>, &'a Position);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.line.update(|line| line + buffer[..count].iter().filter(|&&byte| byte == b'\n').count());
        self.1.bytes.update(|bytes| bytes + count as u64);
        if self.1.bytes.get() > MAX_RECORD_BYTES { Err(too_large()) } else { Ok(count) }
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!(
        "a record can have at most {} MiB; if this one holds many, name their list with --records-at",
        MAX_RECORD_BYTES >> 20
    ))
}

struct Scan<'a, 'v> {
    visit: &'a mut Visit<'v>,
    position: &'a Position,
    envelope: Record,
    /// The error with which `visit` ended the reading, which cannot pass through serde.
    stop: Option<anyhow::Error>,
    /// The user named the list of records, so a file without it is an error.
    is_required: bool,
    /// Only the envelope is wanted.
    is_skimming: bool,
    /// The present value has the list of records.
    is_found: bool,
}

impl Scan<'_, '_> {
    fn lines(&mut self, file: &LogFile, path: &[&str]) -> Result<()> {
        let mut reader = file.open().blame(file.path.display())?;
        let mut text = Vec::new();
        for line in 1.. {
            text.clear();
            let read = reader.by_ref().take(MAX_RECORD_BYTES).read_until(b'\n', &mut text);
            match read.and_then(|count| if count as u64 == MAX_RECORD_BYTES { Err(too_large()) } else { Ok(count) }) {
                Ok(0) => break,
                Ok(_) => self.position.line.set(line),
                Err(error) => {
                    return self.emit(line, Err(anyhow!(error).context("the file cannot be read from here on")));
                }
            }
            // Files that were joined end to end have a byte-order mark at each seam.
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii_end();
            if !text.is_empty() {
                let walked = parse_line(text).and_then(|value| Ok(self.top(path).deserialize(value)?));
                if let Err(error) = walked {
                    self.stop.take().map_or(Ok(()), Err)?;
                    self.emit(line, Err(error))?;
                }
            }
        }
        Ok(())
    }

    /// One JSON value, or several that each span lines.
    fn document(&mut self, file: &LogFile, path: &[&str]) -> Result<()> {
        self.position.line.set(1);
        let mut json = serde_json::Deserializer::from_reader(Counted(io::BufReader::new(file.open()?), self.position));
        loop {
            self.position.bytes.set(0);
            match json.end() {
                Err(more) if more.is_syntax() => self.top(path).deserialize(&mut json)?,
                end => return Ok(end?),
            };
            if self.is_skimming {
                return Ok(());
            }
        }
    }

    fn emit(&mut self, line: usize, record: Result<Value>) -> Result<()> {
        if self.is_skimming { Ok(()) } else { (self.visit)(Found { line, record, envelope: &self.envelope }) }
    }

    fn emit_within<E: de::Error>(&mut self, line: usize, record: Result<Value>) -> Result<(), E> {
        self.emit(line, record).map_err(|stop| {
            self.stop = Some(stop);
            E::custom("stopped")
        })
    }
}

fn parse_line(text: &[u8]) -> Result<Value> {
    serde_json::from_slice(text).or_else(|error| {
        let rest = &text[error.column().saturating_sub(1).min(text.len())..];
        let is_python = rest.starts_with(b"NaN") || rest.starts_with(b"Infinity");
        let hint = if is_python { "; JSON has no NaN or Infinity, so write null" } else { "" };
        refuse!("it is not JSON: {}{hint}", error.to_string().replace("line 1 ", ""))
    })
}

impl<'a, 'v> Scan<'a, 'v> {
    fn top<'s>(&'s mut self, path: &'s [&'s str]) -> Level<'s, 'a, 'v> {
        self.is_found = false;
        Level { line: self.position.line.get(), scan: self, path, is_top: true }
    }
}

/// A value on the way to the list of records, which lies at `path` within it. Gives what is not a record.
struct Level<'s, 'a, 'v> {
    scan: &'s mut Scan<'a, 'v>,
    path: &'s [&'s str],
    is_top: bool,
    line: usize,
}

impl<'de> DeserializeSeed<'de> for Level<'_, '_, '_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level<'_, '_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object or list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let Self { scan, path, is_top, line } = self;
        // Records can also be listed as the values of an object.
        if path.is_empty() {
            scan.is_found = true;
            while map.next_key::<IgnoredAny>()?.is_some() {
                let (line, record) = map.next_value_seed(Item(scan.position, scan.is_skimming))?;
                scan.emit_within(line, Ok(record))?;
            }
            return Ok(Value::Null);
        }
        let mut fields = Record::new();
        while let Some(key) = map.next_key::<String>()? {
            let value = match key == path[0] {
                true => map.next_value_seed(Level { scan: &mut *scan, path: &path[1..], is_top: false, line })?,
                false => map.next_value()?,
            };
            fields.insert(key, value);
        }
        match (is_top, scan.is_found) {
            (false, _) => return Ok(fields.into()),
            (true, true) => scan.envelope = fields,
            (true, false) if scan.is_required => scan.emit_within(line, Err(anyhow!(NoRecords(path.join(".")))))?,
            (true, false) => scan.emit_within(line, Ok(fields.into()))?,
        }
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let Self { scan, line: first_line, is_top, .. } = self;
        if scan.is_skimming && is_top {
            return Err(de::Error::custom("a list has no envelope"));
        }
        scan.is_found = true;
        let mut is_first = true;
        while let Some((line, record)) = items.next_element_seed(Item(scan.position, scan.is_skimming))? {
            // A bare list of messages is one conversation.
            if std::mem::take(&mut is_first) && record.get("role").is_some() && record.get("messages").is_none() {
                let mut messages = vec![record];
                while let Some(message) = items.next_element()? {
                    messages.push(message);
                }
                scan.emit_within(first_line, Ok(json!({"messages": messages})))?;
                break;
            }
            scan.emit_within(line, Ok(if record.is_array() { json!({"messages": record}) } else { record }))?;
        }
        Ok(Value::Null)
    }
}

/// A record and its line. When skimming, null stands for the record.
struct Item<'a>(&'a Position, bool);

impl<'de> DeserializeSeed<'de> for Item<'_> {
    type Value = (usize, Value);

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        let Self(position, is_skimming) = self;
        let line = position.line.get();
        position.bytes.set(0);
        let record = if is_skimming {
            IgnoredAny::deserialize(deserializer).map(|_| Value::Null)
        } else {
            Value::deserialize(deserializer)
        };
        Ok((line, record?))
    }
}
