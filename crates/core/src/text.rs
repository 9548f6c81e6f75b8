//! Text that comes from a user's file, and text that goes into a line or a command.

use std::path::Path;

use anyhow::Result;

use crate::refuse;

/// Reads UTF-8 with no byte-order mark. The caller names the file.
pub fn read_text(path: &Path) -> Result<String> {
    match String::from_utf8(std::fs::read(path)?) {
        Ok(text) => Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text)),
        Err(error) => {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            refuse!("line {} is not UTF-8; save the file as UTF-8", valid.split(|&byte| byte == b'\n').count())
        }
    }
}

/// Spells out whatever would end a line, move the cursor or reorder the line, so that an id cannot forge output.
pub fn one_line(text: &str) -> String {
    let is_obeyed =
        |c: char| c.is_control() && c != '\t' || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_obeyed(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Makes one word of a POSIX shell command.
pub fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-=@:,".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
