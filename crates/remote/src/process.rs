//! A child process that cannot outlive its owner, and neither can what it starts or writes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::Result;
use rollbook_core::{BlameInput, refuse, sha256};

use crate::guard::Guard;

const LAST_WORDS: usize = 600;

/// A running program, in a process group of its own.
pub struct Process {
    /// Its pipes and its exit status.
    pub child: Child,
    guard: Option<Guard>,
    errors: File,
}

impl Process {
    /// A command that runs in `folder`, from its words in a pipeline file.
    pub fn command(words: &[String], folder: &Path) -> Result<Command> {
        let Some((program, arguments)) = words.split_first() else { refuse!("`command` is empty") };
        let folder = std::path::absolute(folder.join("."))?;
        let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
        command.args(arguments).current_dir(folder);
        Ok(command)
    }

    /// Starts `command` with a `TMPDIR` of its own. What it writes to standard error is kept for [`Self::last_words`].
    pub fn start(command: &mut Command) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("rollbook-").tempdir()?;
        let mut guard = Guard::new(Some(scratch.path()))?;
        let errors = tempfile::tempfile()?;
        command.env("TMPDIR", scratch.keep()).stderr(errors.try_clone()?).process_group(0);
        let child = command.spawn().blame(format_args!("cannot start {}", command.get_program().display()))?;
        guard.watch(&child)?;
        Ok(Self { child, guard: Some(guard), errors })
    }

    /// The end of its standard error.
    pub fn last_words(&self) -> String {
        // More is read than is shown, so that a secret is not missed for being cut in two.
        let mut bytes = vec![0; 16 * LAST_WORDS];
        let length = self.errors.metadata().map_or(0, |file| file.len());
        let start = length.saturating_sub(bytes.len() as u64);
        let count = self.errors.read_at(&mut bytes, start).unwrap_or(0);
        bytes.truncate(count);
        let text = without_secrets(String::from_utf8_lossy(&bytes).trim());
        text[text.ceil_char_boundary(text.len().saturating_sub(LAST_WORDS))..].to_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.guard = None;
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

/// Removes the values of environment variables that look like secrets, which a child inherits and may print.
pub fn without_secrets(text: &str) -> String {
    std::env::vars_os().fold(text.to_owned(), |text, (name, value)| {
        let name = name.to_string_lossy().to_uppercase();
        let is_secret =
            ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|word| name.contains(word)) && value.len() >= 8;
        if is_secret { text.replace(&*value.to_string_lossy(), "[redacted]") } else { text }
    })
}

/// A hash of each script that a command names, so that an edit shows.
pub fn files_named(words: &[String], folder: &Path) -> Vec<String> {
    let scripts = words.iter().map(|word| folder.join(word));
    let is_script = |path: &PathBuf| {
        path.extension().is_some_and(|end| ["py", "js", "mjs", "ts", "sh", "rb"].iter().any(|known| end == *known))
    };
    scripts.filter(is_script).filter_map(|path| std::fs::read(path).ok()).map(|bytes| sha256(&bytes)).collect()
}
