//! From a pipeline file and the overrides of the command line to settings.

use std::path::Path;

use anyhow::Result;
use rollbook_core::toml_text::{assign, explain, locate};
use rollbook_core::{BadInput, BlameInput};
use toml::Table;

use crate::settings::Settings;

/// Each of `overrides` is `key=value`, and means what that line would mean in the file.
pub fn parse(path: &Path, overrides: &[String]) -> Result<Settings> {
    let text = std::fs::read_to_string(path).blame(path.display())?;
    let mut table: Table = text.parse().blame(path.display())?;
    for assignment in overrides {
        assign(&mut table, assignment).blame(format!("--set {assignment}"))?;
    }
    table.try_into().map_err(|error: toml::de::Error| {
        // Only the file's own text can say on which line a mistake is.
        let in_file = toml::from_str::<Settings>(&text).err().filter(|found| found.message() == error.message());
        let with_set = || format!("{} with --set: {}", path.display(), explain(&error));
        BadInput(in_file.map_or_else(with_set, |found| locate(&found, &text, &path.display().to_string()))).into()
    })
}
