//! Hashes that are stored, and so must never change between releases.

use std::io;

use serde_json::Value;
use sha2::{Digest, Sha256};

/// The SHA-256 of `bytes`, in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Sixteen hexadecimal digits that identify a JSON value, whatever the order of its keys.
pub fn fingerprint(mut value: Value) -> String {
    value.sort_all_objects();
    let mut hash = sha256(value.to_string().as_bytes());
    hash.truncate(16);
    hash
}

/// Hashes what is written to it, for files too large to hold in memory.
#[derive(Default)]
pub struct Sha256Writer(Sha256);

impl Sha256Writer {
    /// The hash of all that was written, in hexadecimal.
    pub fn finish(self) -> String {
        hex::encode(self.0.finalize())
    }
}

impl io::Write for Sha256Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_fingerprint_ignores_key_order_but_not_values() {
        let first = fingerprint(json!({"a": 1, "b": {"c": 2, "d": 3}}));
        assert_eq!(first, fingerprint(json!({"b": {"d": 3, "c": 2}, "a": 1})));
        assert_ne!(first, fingerprint(json!({"a": 1, "b": {"c": 2, "d": 4}})));
    }
}
