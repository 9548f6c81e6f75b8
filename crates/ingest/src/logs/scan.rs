//! Finds the records in a JSON or JSONL file, each with its line, holding one in memory at a time.
//!
//! A bad record costs only itself. Where damage hides how many records follow, the whole file is refused.

use std::fmt;
use std::io::{self, BufRead, Read};

use anyhow::{Result, anyhow};
use rollbook_core::{BadInput, BlameInput, Record};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::LogFile;
use super::lexer::{Lexer, MAX_RECORD_BYTES, may_have_overrun, too_large};
use crate::json;

/// Where tau2-bench lists its records.
const SIMULATIONS: &str = "simulations";

/// A record, or why the text at its place is none. Its long lists of numbers are packed.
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
    let path = Vec::from_iter(records_at.unwrap_or(SIMULATIONS).split('.'));
    let mut scan = Scan {
        visit,
        file,
        path: &path,
        envelope: Record::new(),
        is_required: records_at.is_some(),
        is_skimming: false,
        is_stopped: false,
    };
    match is_one_per_line(file).blame(file.path.display())? {
        true => scan.lines()?,
        false => scan.document(1, &|| file.open())?,
    }
    Ok(scan.envelope)
}

/// Whether one of the first two lines is a whole value, and does not stand alone.
fn is_one_per_line(file: &LogFile) -> io::Result<bool> {
    let mut lines = file.open()?.take(MAX_RECORD_BYTES as u64).split(b'\n');
    let mut next = || lines.by_ref().map_while(Result::ok).find(|line| !line.trim_ascii().is_empty());
    let (Some(first), Some(second)) = (next(), next()) else { return Ok(false) };
    let is_whole = |line: &[u8]| json::flaw(line).is_none();
    // In a list, a comma would stand between the next two.
    let opens_list = (first.trim_ascii().ends_with(b"[") || first.trim_ascii().starts_with(b"["))
        && !next().is_some_and(|third| third.starts_with(b"{") && !second.trim_ascii().ends_with(b","));
    Ok(is_whole(&first) || (!opens_list && second.starts_with(b"{") && second.trim_ascii().ends_with(b"}")))
}

fn is_cut_short(text: &[u8]) -> bool {
    json::flaw(text).is_some_and(|error| error.is_eof())
}

struct Scan<'a, 'v> {
    visit: &'a mut Visit<'v>,
    file: &'a LogFile,
    /// The keys that lead to the list of records.
    path: &'a [&'a str],
    envelope: Record,
    /// The user named the list of records, so a file without it is an error.
    is_required: bool,
    /// Only the envelope is wanted.
    is_skimming: bool,
    /// `visit` has failed, so the error is no fault of the file.
    is_stopped: bool,
}

/// What was found in an object.
#[derive(Clone, Copy, PartialEq)]
enum Within {
    Records,
    /// The stream ended within the list, which has been reported.
    RecordsCutShort,
    NoRecords,
}

impl Scan<'_, '_> {
    fn lines(&mut self) -> Result<()> {
        let mut reader = self.file.open().blame(self.file.path.display())?;
        let mut text = Vec::new();
        for line in 1.. {
            text.clear();
            match reader.by_ref().take(MAX_RECORD_BYTES as u64 + 1).read_until(b'\n', &mut text) {
                Ok(0) => break,
                Ok(count) if count > MAX_RECORD_BYTES && !text.ends_with(b"\n") => {
                    self.emit(line, Err(too_large().into()))?;
                    reader.skip_until(b'\n').map_err(|error| self.unreadable(line, error.into()))?;
                }
                Ok(_) => self.line(line, &text)?,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return self.emit(line, Err(anyhow!(error).context("the file is cut short here")));
                }
                Err(error) => return Err(self.unreadable(line, error.into())),
            }
        }
        Ok(())
    }

    fn line(&mut self, line: usize, text: &[u8]) -> Result<()> {
        // Files that were joined end to end have a byte-order mark at each seam.
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii_end();
        // Most lines are one record, which needs no second look.
        match json::record(text, line) {
            Ok(record) if record.is_object() && record.get(self.path[0]).is_none() && !self.is_required => {
                self.emit(line, Ok(record))
            }
            Ok(_) => self.document(line, &|| Ok(Box::new(text))),
            // However badly a line is damaged, the next begins where it ends.
            Err(cause) if text.starts_with(b"{") && !self.may_hold_several(text) => self.emit(line, Err(cause)),
            Err(cause) => match self.document(line, &|| Ok(Box::new(text))) {
                Err(_) if !self.is_stopped => {
                    self.is_skimming = false;
                    self.emit(line, Err(cause))
                }
                outcome => outcome,
            },
        }
    }

    /// Whether a bad line names the list of records, or goes on after a whole value.
    fn may_hold_several(&self, text: &[u8]) -> bool {
        let key = format!("\"{}\"", self.path[0]);
        let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
        let has_key = text.windows(key.len()).any(|window| window[0] == b'"' && window == key.as_bytes());
        has_key || values.next().is_some_and(|first| first.is_ok()) && values.byte_offset() < text.len()
    }

    /// Reads one JSON value, or several in a row.
    fn document<'t>(&mut self, line: usize, open: &dyn Fn() -> io::Result<Box<dyn BufRead + 't>>) -> Result<()> {
        // A record may need a part of the envelope that comes after it, so an object is skimmed first.
        for is_skimming in [true, false] {
            self.is_skimming = is_skimming;
            let mut reader = open().blame(self.file.path.display())?;
            let mut lexer = Lexer::new(&mut reader, line);
            match self.values(&mut lexer) {
                Err(error) if error.is::<io::Error>() && !self.is_stopped => {
                    return Err(self.unreadable(lexer.line, error));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn values(&mut self, lexer: &mut Lexer<'_>) -> Result<()> {
        let mut is_first = true;
        while let Some(first) = lexer.peek(&mut Vec::new())? {
            match first {
                b'{' => self.top_object(lexer)?,
                _ if self.is_skimming => {}
                b'[' => _ = self.list(lexer)?,
                _ => {
                    let line = lexer.line;
                    let mut text = Vec::new();
                    lexer.rest(&mut text)?;
                    if !is_first && text.contains(&b'{') {
                        return Err(
                            self.unreadable(line, anyhow!("a stray quote or bracket has ended a value too early"))
                        );
                    }
                    self.bad_record(line, &text)?;
                }
            }
            is_first = false;
            if self.is_skimming {
                break;
            }
        }
        Ok(())
    }

    /// It is a record, unless it holds the list of them.
    fn top_object(&mut self, lexer: &mut Lexer<'_>) -> Result<()> {
        let line = lexer.line;
        let mut text = Vec::new();
        match self.object(lexer, self.path, &mut text)? {
            Within::RecordsCutShort => Ok(()),
            Within::Records => {
                match json::record(&text, line).and_then(|mut rest| json::unpack_lists(&mut rest).map(|()| rest)) {
                    Ok(envelope) => {
                        serde_json::from_value(envelope).map(|envelope| self.envelope = envelope).map_err(Into::into)
                    }
                    Err(cause) => self.emit(line, Err(cause.context("around the list of records"))),
                }
            }
            Within::NoRecords if self.is_skimming => Ok(()),
            Within::NoRecords => match json::record(&text, line) {
                Ok(_) if self.is_required => self.emit(line, Err(anyhow!(NoRecords(self.path.join("."))))),
                Err(_) => self.bad_record(line, &text),
                record => self.emit(line, record),
            },
        }
    }

    /// Reports `text` as one bad record, unless others seem to begin in it.
    fn bad_record(&mut self, line: usize, text: &[u8]) -> Result<()> {
        let cause = json::record(text, line).err().unwrap_or_else(|| anyhow!("it is not a JSON object or list"));
        if text.windows(2).any(|pair| pair == b"\n{") {
            return Err(self.unreadable(line, cause));
        }
        self.emit(line, Err(cause))
    }

    /// Moves an object into `text`, with null in place of the list of records that lies at `path` within it.
    fn object(&mut self, lexer: &mut Lexer<'_>, path: &[&str], text: &mut Vec<u8>) -> Result<Within> {
        let mut within = Within::NoRecords;
        loop {
            // This is the opening brace, or a comma.
            lexer.take(1, text)?;
            if lexer.peek(text)? != Some(b'"') {
                break;
            }
            let key_start = text.len();
            lexer.value(0, text)?;
            let is_on_path = serde_json::from_slice::<String>(&text[key_start..]).is_ok_and(|key| key == path[0]);
            if lexer.peek(text)? != Some(b':') {
                break;
            }
            lexer.take(1, text)?;
            match (lexer.peek(text)?, &path[1..]) {
                (Some(b'{'), inner @ [_, ..]) if is_on_path => within = self.object(lexer, inner, text)?,
                (Some(b'[' | b'{'), _) if is_on_path => {
                    within = self.list(lexer)?;
                    text.extend_from_slice(b"null");
                }
                _ => _ = lexer.value(0, text)?,
            }
            if lexer.peek(text)? != Some(b',') {
                break;
            }
        }
        lexer.value(1, text)?;
        Ok(within)
    }

    /// Reads a list of records, or an object whose values are records. A bare list of messages is one conversation.
    fn list(&mut self, lexer: &mut Lexer<'_>) -> Result<Within> {
        let first_line = lexer.line;
        // These wait until one that can be read shows whether they are records or messages.
        let mut held = Vec::new();
        let mut is_conversation = None;
        let within = self.items(lexer, &mut |scan, line, item| {
            let item = item.map(|item| if item.is_array() { json!({"messages": item}) } else { item });
            if let Ok(item) = &item {
                is_conversation.get_or_insert(item.get("role").is_some() && item.get("messages").is_none());
            }
            held.push((line, item));
            let ready = if is_conversation == Some(false) { held.len() } else { 0 };
            held.drain(..ready).try_for_each(|(line, record)| scan.emit(line, record))
        })?;
        if is_conversation == Some(true) {
            let messages: Result<Value> = held.into_iter().map(|(_, message)| message).collect();
            self.emit(first_line, messages.map(|messages| json!({"messages": messages})))?;
        } else {
            held.into_iter().try_for_each(|(line, record)| self.emit(line, record))?;
        }
        Ok(within)
    }

    fn items(
        &mut self,
        lexer: &mut Lexer<'_>,
        take: &mut impl FnMut(&mut Self, usize, Result<Value>) -> Result<()>,
    ) -> Result<Within> {
        let mut text = Vec::new();
        let has_keys = lexer.peek(&mut text)? == Some(b'{');
        let close = if has_keys { b'}' } else { b']' };
        loop {
            // This is the opening bracket, or a comma.
            lexer.take(1, &mut text)?;
            if has_keys && lexer.peek(&mut text)?.is_some_and(|next| next != close) {
                let is_key = lexer.peek(&mut text)? == Some(b'"') && lexer.value(0, &mut text)?;
                match lexer.peek(&mut text)? {
                    Some(b':') if is_key => lexer.take(1, &mut text)?,
                    None => {}
                    Some(_) => return Err(self.unreadable(lexer.line, anyhow!("a key is missing here"))),
                }
            }
            if lexer.peek(&mut text)? == Some(close) {
                break;
            }
            let line = lexer.line;
            text.clear();
            let is_whole = lexer.value(0, &mut text)?;
            let next = lexer.peek(&mut Vec::new())?;
            let is_followed = next == Some(b',') || next == Some(close);
            // A stray opening bracket takes in all the later records, and the list's own closing one.
            let is_last_before_cut = is_whole && !text.starts_with(b"[");
            if !(is_followed || next.is_none() && (is_last_before_cut || is_cut_short(&text))) {
                let cause = json::record(&text, line).err().unwrap_or_else(|| anyhow!("no comma follows this record"));
                return Err(self.unreadable(line, cause));
            }
            if !self.is_skimming {
                match json::record(&text, line) {
                    Err(cause) if may_have_overrun(&text) => return Err(self.unreadable(line, cause)),
                    record => take(self, line, record)?,
                }
            }
            if next.is_none() {
                if is_whole && !self.is_skimming {
                    take(self, lexer.line, Err(anyhow!("the file is cut short here, within its list of records")))?;
                }
                return Ok(Within::RecordsCutShort);
            } else if next == Some(close) {
                break;
            }
        }
        lexer.take(1, &mut text)?;
        Ok(Within::Records)
    }

    fn emit(&mut self, line: usize, record: Result<Value>) -> Result<()> {
        if self.is_skimming {
            return Ok(());
        }
        (self.visit)(Found { line, record, envelope: &self.envelope }).inspect_err(|_| self.is_stopped = true)
    }

    fn unreadable(&self, line: usize, cause: anyhow::Error) -> anyhow::Error {
        let path = self.file.path.display();
        BadInput(format!(
            "{path}, line {line}: {cause:#}. The file cannot be read from here on, so not even --skip-bad can save the records after it. \
             Nothing was imported"
        ))
        .into()
    }
}
