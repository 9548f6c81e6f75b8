//! The experts that a server sent each token to, as it writes them.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rollbook_core::Route;

/// vLLM's: a NumPy file of `[tokens, layers, experts]`, in base64.
pub(super) fn from_npy(text: &str) -> Result<Vec<Route>> {
    let bytes = BASE64_STANDARD.decode(text)?;
    let rest = bytes.strip_prefix(b"\x93NUMPY\x01\x00").context("they are no NumPy file of version 1")?;
    let (length, rest) = rest.split_first_chunk().context("they are cut short")?;
    let (header, numbers) = rest.split_at_checked(u16::from_le_bytes(*length).into()).context("they are cut short")?;
    let header = str::from_utf8(header)?;
    let field = |start: &str, end: char| Some(header.split_once(start)?.1.split_once(end)?.0);
    let width = match field("'descr': '", '\'') {
        Some("|u1") => 1,
        Some("<u2" | "<i2") => 2,
        Some("<i4") => 4,
        _ => bail!("their header names no whole numbers: {}", header.trim()),
    };
    ensure!(field("'fortran_order': ", ',') == Some("False"), "they are not row by row: {}", header.trim());
    split(numbers, width, field("'shape': (", ',').context("their header has no shape")?.parse()?)
}

/// SGLang's: numbers of 32 bits for `tokens` tokens, in base64.
pub(super) fn from_words(text: &str, tokens: usize) -> Result<Vec<Route>> {
    split(&BASE64_STANDARD.decode(text)?, size_of::<i32>(), tokens)
}

/// Each number has `width` bytes. A token with a negative one has no route.
fn split(numbers: &[u8], width: usize, tokens: usize) -> Result<Vec<Route>> {
    if numbers.is_empty() {
        return Ok(Vec::new());
    }
    ensure!(
        numbers.len().is_multiple_of(tokens.saturating_mul(width)),
        "their {} bytes do not divide among {tokens} tokens",
        numbers.len()
    );
    let expert = |bytes: &[u8]| {
        let number = bytes.iter().rfold(0u32, |number, &byte| number << 8 | u32::from(byte));
        i16::try_from(number).ok().map(i16::unsigned_abs)
    };
    let route = |token: &[u8]| token.chunks(width).map(expert).collect::<Option<_>>().unwrap_or_default();
    Ok(numbers.chunks(numbers.len() / tokens).map(route).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// NumPy wrote these, of `[[[1, 2], [3, 0]], [[2, 1], [LAST, 3]]]`.
    const IN_BYTES: &str = "k05VTVBZAQB2AHsnZGVzY3InOiAnfHUxJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzogKDIsIDIsIDIp\
        LCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgIAoBAgMAAgH/Aw==";
    const IN_SHORTS: &str = "k05VTVBZAQB2AHsnZGVzY3InOiAnPHUyJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzogKDIsIDIsIDIp\
        LCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgIAoBAAIAAwAAAAIAAQAsAQMA";

    #[test]
    fn both_servers_forms_are_read_and_damage_is_named() {
        assert_eq!(from_npy(IN_BYTES).unwrap(), [[1, 2, 3, 0], [2, 1, 255, 3]]);
        assert_eq!(from_npy(IN_SHORTS).unwrap(), [[1, 2, 3, 0], [2, 1, 300, 3]]);
        let words = BASE64_STANDARD.encode([1i32, 300, -1, 2].map(i32::to_le_bytes).concat());
        assert_eq!(from_words(&words, 2).unwrap(), [vec![1, 300], vec![]]);
        for tokens in [0, 3] {
            assert!(from_words(&words, tokens).unwrap_err().to_string().contains("do not divide"));
        }
        assert!(from_npy(&IN_BYTES[..40]).unwrap_err().to_string().contains("cut short"));
    }
}
