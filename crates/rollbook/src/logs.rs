//! Logs on standard error, for `-v` and `RUST_LOG`.

use std::io;

use indicatif::MultiProgress;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::prelude::*;

use crate::progress::print_line;

/// `verbosity` counts the `-v` flags, which win over `RUST_LOG`. Lines go above `bars`.
pub(crate) fn start(verbosity: u8, bars: MultiProgress) {
    let wanted = match (verbosity, std::env::var("RUST_LOG")) {
        (0, Err(_)) => return,
        (0, Ok(text)) => match text.parse() {
            Ok(targets) => targets,
            // It may be meant for another program.
            Err(cause) => return print_line(&bars, &format!("RUST_LOG is ignored: {cause}")),
        },
        (1, _) => Targets::new().with_default(LevelFilter::DEBUG),
        _ => Targets::new().with_default(LevelFilter::TRACE),
    };
    // Libraries log headers and bodies, which may hold keys.
    let ours = filter_fn(|metadata| metadata.target().starts_with("rollbook"));
    let lines = tracing_subscriber::fmt::layer().with_writer(move || Line(bars.clone()));
    tracing_subscriber::registry().with(wanted).with(ours).with(lines).init();
}

/// Each write is one whole line.
struct Line(MultiProgress);

impl io::Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        print_line(&self.0, String::from_utf8_lossy(bytes).trim_end());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
