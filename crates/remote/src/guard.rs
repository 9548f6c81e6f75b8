//! A small process that cleans up after a child. It acts once its input closes, which the kernel sees to even if
//! rollbook is killed.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

const SCRIPT: &str = r#"read group; read end; [ -z "$group" ] || kill -s KILL -- "-$group"; [ -z "$1" ] || rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;

/// Dropping it kills the group that it watches, and deletes its folder.
pub(crate) struct Guard(Child);

impl Guard {
    pub(crate) fn new(folder: Option<&Path>) -> io::Result<Self> {
        let mut guard = Command::new("sh");
        guard.args(["-c", SCRIPT, "rollbook-guard"]).args(folder).process_group(0);
        guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }

    /// `child` must lead a process group of its own.
    pub(crate) fn watch(&mut self, child: &Child) -> io::Result<()> {
        self.0.stdin.as_mut().map_or(Ok(()), |input| writeln!(input, "{}", child.id()))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.wait().ok();
    }
}
