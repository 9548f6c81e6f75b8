//! JSON that `serde_json` alone would read inexactly, or into too much memory.
//!
//! A whole number beyond 64 bits would become a float, so it is put in quotes first. A number in a `Value` takes 72
//! bytes, and a log that gives each turn its whole context has millions. So a long list of numbers is kept *packed*, as
//! its text, until its message is read.
//!
//! Python also writes what is not JSON. In a log, `NaN` becomes null, an infinity becomes text, and half of a surrogate
//! pair becomes the replacement character.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};
use std::ops::Range;

use anyhow::Result;
use rollbook_core::{Sha256Writer, refuse};
use serde::de::IgnoredAny;
use serde_json::{Number, Value};

/// A packed list is an object with only this key.
const PACKED: &str = "\0numbers";
const LEAST_PACKED_BYTES: usize = 256;
/// This bounds a record outside its packed lists, and what is unpacked at once.
const MAX_VALUES: usize = 16_000_000;

/// A text with some ranges replaced, in order. It is copied only if there are any.
struct Rewrite<'a> {
    text: &'a [u8],
    done: usize,
    new: Vec<u8>,
}

impl<'a> Rewrite<'a> {
    fn replace(&mut self, range: Range<usize>, parts: &[&[u8]]) {
        self.new.extend_from_slice(&self.text[self.done..range.start]);
        parts.iter().for_each(|part| self.new.extend_from_slice(part));
        self.done = range.end;
    }

    fn finish(mut self) -> Cow<'a, [u8]> {
        if self.done == 0 {
            return self.text.into();
        }
        self.new.extend_from_slice(&self.text[self.done..]);
        self.new.into()
    }
}

fn is_in_number(byte: u8) -> bool {
    byte.is_ascii_digit() || matches!(byte, b'-' | b'+' | b'.' | b'e' | b'E')
}

fn is_long_integer(number: &[u8]) -> bool {
    let digits = number.strip_prefix(b"-").unwrap_or(number);
    let fits = |text: &str| text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok();
    digits.len() > 18
        && digits[0] != b'0'
        && digits.iter().all(u8::is_ascii_digit)
        && !str::from_utf8(number).is_ok_and(fits)
}

/// Gives the index after the string that opens at `start`.
fn string_end(text: &[u8], start: usize) -> usize {
    let mut at = start + 1;
    while at < text.len() && text[at] != b'"' {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    text.len().min(at + 1)
}

/// Replaces the halves of surrogate pairs that stand alone in the string at `range`.
fn mend_surrogates(rewrite: &mut Rewrite<'_>, range: Range<usize>) {
    let text = &rewrite.text[..range.end];
    let unit = |at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = range.start;
    while let Some(offset) = text.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += offset;
        match (unit(at), unit(at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 12,
            (Some(0xd800..=0xdfff), _) => {
                rewrite.replace(at..at + 6, &[b"\\ufffd"]);
                at += 6;
            }
            _ => at += 2,
        }
    }
}

/// Gives the number of Python's that `text` starts with, and what stands for it.
fn python_number(text: &[u8]) -> Option<(&'static str, &'static str)> {
    [("NaN", "null"), ("Infinity", "\"Infinity\""), ("-Infinity", "\"-Infinity\"")]
        .into_iter()
        .find(|(written, _)| text.starts_with(written.as_bytes()))
}

/// Gives the first flaw in a record's syntax, at its place in `text`.
pub(crate) fn flaw(text: &[u8]) -> Option<serde_json::Error> {
    serde_json::from_slice::<IgnoredAny>(text).err()?;
    let mut blanked = text.to_vec();
    for at in 0..blanked.len() {
        if let Some((written, _)) = python_number(&blanked[at..]) {
            blanked[at..at + written.len()].fill(b' ');
            blanked[at] = b'0';
        }
    }
    serde_json::from_slice::<IgnoredAny>(&blanked).err()
}

fn too_many() -> anyhow::Error {
    rollbook_core::BadInput(format!("a record can have at most {} million values", MAX_VALUES / 1_000_000)).into()
}

/// Gives the length of the long list of numbers that `text` starts with, and that list in its usual spelling.
fn long_list(text: &[u8]) -> Result<Option<(usize, String)>> {
    let is_inside = |byte: u8| is_in_number(byte) || byte == b',' || byte.is_ascii_whitespace();
    let end = 1 + text[1..].iter().take_while(|&&byte| is_inside(byte)).count();
    if end < LEAST_PACKED_BYTES || text.get(end) != Some(&b']') {
        return Ok(None);
    }
    for (count, number) in text[1..end].split(|&byte| byte == b',').enumerate() {
        if count >= MAX_VALUES {
            return Err(too_many());
        } else if is_long_integer(number.trim_ascii()) {
            return Ok(None);
        }
    }
    let Ok(numbers) = serde_json::from_slice::<Vec<Number>>(&text[..=end]) else { return Ok(None) };
    Ok(Some((end + 1, serde_json::to_string(&numbers)?)))
}

fn rewrite(text: &[u8], is_record: bool) -> Result<Cow<'_, [u8]>> {
    let mut rewrite = Rewrite { text, done: 0, new: Vec::new() };
    let mut values = 0;
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        let start = at;
        at += 1;
        if byte == b'"' {
            at = string_end(text, start);
            if is_record {
                mend_surrogates(&mut rewrite, start..at);
            }
        } else if is_record
            && matches!(byte, b'N' | b'I' | b'-')
            && let Some((written, meant)) = python_number(&text[start..])
        {
            at = start + written.len();
            rewrite.replace(start..at, &[meant.as_bytes()]);
        } else if byte == b'-' || byte.is_ascii_digit() {
            at += text[at..].iter().take_while(|&&byte| is_in_number(byte)).count();
            if is_long_integer(&text[start..at]) {
                rewrite.replace(start..at, &[b"\"", &text[start..at], b"\""]);
            }
        } else if is_record
            && byte == b'['
            && let Some((length, list)) = long_list(&text[start..])?
        {
            at = start + length;
            rewrite.replace(start..at, &[br#"{"\u0000numbers":""#, list.as_bytes(), br#""}"#]);
        } else if is_record && matches!(byte, b',' | b'[' | b'{') {
            values += 1;
            if values > MAX_VALUES {
                return Err(too_many());
            }
        }
    }
    Ok(rewrite.finish())
}

/// Puts whole numbers beyond 64 bits in quotes, so that they are read digit for digit.
pub(crate) fn exact(text: &str) -> Cow<'_, str> {
    match rewrite(text.as_bytes(), false) {
        Ok(Cow::Owned(bytes)) => String::from_utf8(bytes).map_or(text.into(), Cow::Owned),
        _ => text.into(),
    }
}

/// Reads a record of a log, which starts on `line`, and leaves its long lists of numbers packed.
pub(crate) fn record(text: &[u8], line: usize) -> Result<Value> {
    serde_json::from_slice(&rewrite(text, true)?).or_else(|rewritten| {
        // Only the text as it was can give the place.
        let error = flaw(text).unwrap_or(rewritten);
        let place = if error.line() > 1 { format!("line {} ", line + error.line() - 1) } else { String::new() };
        refuse!("it is not JSON: {}", error.to_string().replace(&format!("line {} ", error.line()), &place))
    })
}

fn packed(value: &Value) -> Option<&str> {
    value.as_object().filter(|fields| fields.len() == 1)?.get(PACKED)?.as_str()
}

/// Turns every packed list within `value` into a list again.
pub(crate) fn unpack_lists(value: &mut Value) -> Result<()> {
    fn unpack(value: &mut Value, room: &mut usize) -> Result<()> {
        if let Some(list) = packed(value) {
            *room = room.checked_sub(list.split(',').count()).ok_or_else(too_many)?;
            *value = serde_json::from_str(list)?;
            return Ok(());
        }
        match value {
            Value::Array(items) => items.iter_mut().try_for_each(|item| unpack(item, room)),
            Value::Object(fields) => fields.values_mut().try_for_each(|field| unpack(field, room)),
            _ => Ok(()),
        }
    }
    unpack(value, &mut { MAX_VALUES })
}

/// Gives what [`rollbook_core::fingerprint`] gives for the unpacked value, without making a copy.
pub(crate) fn fingerprint(value: &Value) -> Result<String> {
    let mut hash = Sha256Writer::default();
    let mut buffered = BufWriter::new(&mut hash);
    write_sorted(value, &mut buffered)?;
    buffered.into_inner().map_err(|error| error.into_error())?;
    Ok(hash.finish()[..16].to_owned())
}

fn write_sorted(value: &Value, out: &mut impl Write) -> io::Result<()> {
    if let Some(list) = packed(value) {
        return out.write_all(list.as_bytes());
    }
    match value {
        Value::Array(items) => {
            out.write_all(b"[")?;
            for (index, item) in items.iter().enumerate() {
                out.write_all(if index > 0 { b"," } else { b"" })?;
                write_sorted(item, out)?;
            }
            out.write_all(b"]")
        }
        Value::Object(fields) => {
            let mut fields = Vec::from_iter(fields);
            fields.sort_unstable_by_key(|(key, _)| *key);
            out.write_all(b"{")?;
            for (index, (key, field)) in fields.into_iter().enumerate() {
                out.write_all(if index > 0 { b"," } else { b"" })?;
                serde_json::to_writer(&mut *out, key)?;
                out.write_all(b":")?;
                write_sorted(field, out)?;
            }
            out.write_all(b"}")
        }
        scalar => Ok(serde_json::to_writer(out, scalar)?),
    }
}

/// Refuses an id that is a float too large to have kept its last digits.
pub(crate) fn check_id(id: &Value) -> Result<()> {
    if id.is_f64() && id.as_f64().is_some_and(|number| number.abs() >= 2f64.powi(53)) {
        refuse!("the id {id} has been saved as a float, which has lost its last digits; save ids as text");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn packing_changes_neither_a_record_nor_its_fingerprint() {
        let ids = Vec::from_iter(0..300);
        let plain =
            json!({"z": [ids, "[1]\\", [-0.5, 1e-7]], "a": {"ids": ids, "logprobs": vec![-0.25; 99], "none": []}});
        let mut read = record(format!("{plain:#}").replace("-0.25", "-2.50e-1").as_bytes(), 1).unwrap();
        assert!(packed(&read["a"]["ids"]).is_some() && packed(&read["a"]["logprobs"]).is_some());
        assert_eq!(fingerprint(&read).unwrap(), rollbook_core::fingerprint(plain.clone()));
        unpack_lists(&mut read).unwrap();
        assert_eq!(read, plain);
    }

    #[test]
    fn only_whole_numbers_beyond_64_bits_become_text() {
        let kept =
            r#"[18446744073709551615, -9223372036854775808, 0.12345678901234567890123, "x\" 12345678901234567890123"]"#;
        assert_eq!(exact(kept), kept);
        assert_eq!(
            exact("[18446744073709551616,-9223372036854775809]"),
            r#"["18446744073709551616","-9223372036854775809"]"#
        );
    }
}
