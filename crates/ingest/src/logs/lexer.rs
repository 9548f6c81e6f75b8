//! Finds where each JSON value in a stream ends, by its brackets and quotes alone, so that a bad one can be stepped over.

use std::io::{self, BufRead};

pub(super) const MAX_RECORD_BYTES: usize = 256 << 20;

pub(super) struct Lexer<'a> {
    reader: &'a mut dyn BufRead,
    pub line: usize,
}

/// How far into a value the reading is.
#[derive(Default)]
struct Nesting {
    /// The bracket that would close each open one.
    open: Vec<u8>,
    /// Whether a bracket was closed by one of the other kind.
    is_crossed: bool,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Gives how many bytes of `chunk` are the value's, if it ends within them.
    fn end_within(&mut self, chunk: &[u8]) -> Option<usize> {
        for (index, &byte) in chunk.iter().enumerate() {
            let has_closed = match byte {
                _ if self.is_escaped => {
                    self.is_escaped = false;
                    false
                }
                b'"' => {
                    self.is_in_string ^= true;
                    !self.is_in_string
                }
                _ if self.is_in_string => {
                    self.is_escaped = byte == b'\\';
                    false
                }
                b'{' | b'[' => {
                    self.open.push(if byte == b'{' { b'}' } else { b']' });
                    false
                }
                b'}' | b']' | b',' | b' ' | b'\n' | b'\r' | b'\t' if self.open.is_empty() => return Some(index),
                b'}' | b']' => {
                    self.is_crossed |= self.open.pop() != Some(byte);
                    true
                }
                _ => false,
            };
            if has_closed && self.open.is_empty() {
                return Some(index + 1);
            }
        }
        None
    }
}

/// Whether the flaw in a bad value may have hidden its real end, so that `text` holds later records too.
///
/// That takes a stray bracket, or a stray quote that has turned the gap between two values into text.
pub(super) fn may_have_overrun(text: &[u8]) -> bool {
    let mut nesting = Nesting::default();
    let mut has_stray_quote = false;
    let mut has_quoted_gap = false;
    let mut has_just_closed = false;
    let mut latest = [0; 2];
    for &byte in text {
        let was_in_string = nesting.is_in_string;
        nesting.end_within(&[byte]);
        if byte.is_ascii_whitespace() {
            continue;
        }
        has_stray_quote |= has_just_closed && !b",:}]".contains(&byte);
        has_quoted_gap |= was_in_string && matches!(&latest, b"}," | b"],");
        has_just_closed = was_in_string && !nesting.is_in_string;
        latest = [latest[1], byte];
    }
    nesting.is_crossed || has_stray_quote && has_quoted_gap
}

pub(super) fn too_large() -> io::Error {
    io::Error::other(format!(
        "a record can have at most {} MiB; if this one holds many, name their list with --records-at",
        MAX_RECORD_BYTES >> 20
    ))
}

impl<'a> Lexer<'a> {
    pub(super) fn new(reader: &'a mut dyn BufRead, line: usize) -> Self {
        Self { reader, line }
    }

    /// An archive that was cut short ends like any other file, so that the record which it cuts is the bad one.
    fn chunk(&mut self) -> io::Result<&[u8]> {
        match self.reader.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(&[]),
            chunk => chunk,
        }
    }

    /// Moves the next `count` bytes, which have been peeked at, into `text`.
    pub(super) fn take(&mut self, count: usize, text: &mut Vec<u8>) -> io::Result<()> {
        let start = text.len();
        text.extend_from_slice(&self.chunk()?[..count]);
        self.line += text[start..].iter().filter(|&&byte| byte == b'\n').count();
        self.reader.consume(count);
        if text.len() > MAX_RECORD_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// Moves white space into `text`, and gives the byte after it.
    pub(super) fn peek(&mut self, text: &mut Vec<u8>) -> io::Result<Option<u8>> {
        loop {
            let chunk = self.chunk()?;
            match chunk.iter().take_while(|byte| byte.is_ascii_whitespace()).count() {
                0 => return Ok(chunk.first().copied()),
                count => self.take(count, text)?,
            }
        }
    }

    /// Moves one value into `text`, or with a `depth`, the rest of that many open braces. Gives false if the stream ends first.
    pub(super) fn value(&mut self, depth: usize, text: &mut Vec<u8>) -> io::Result<bool> {
        let mut nesting = Nesting { open: vec![b'}'; depth], ..Nesting::default() };
        loop {
            let chunk = self.chunk()?;
            let end = nesting.end_within(chunk);
            let count = end.unwrap_or(chunk.len());
            self.take(count, text)?;
            if end.is_some() || count == 0 {
                return Ok(end.is_some());
            }
        }
    }

    /// Moves all that is left into `text`.
    pub(super) fn rest(&mut self, text: &mut Vec<u8>) -> io::Result<()> {
        while let count @ 1.. = self.chunk()?.len() {
            self.take(count, text)?;
        }
        Ok(())
    }
}
