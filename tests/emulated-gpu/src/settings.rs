//! The switches. Each is an environment variable whose name starts with `EMULATED_GPU_`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

pub(crate) struct Settings {
    /// `COUNT`: how many GPUs there are.
    pub count: i32,
    /// `MEMORY`: the bytes of each. Only those that are touched are real.
    pub memory: usize,
    /// `CAPABILITY`: 80 for an A100, 90 for an H100.
    pub capability: i32,
    /// `FAIL_ALLOCATION`: this allocation, counted from 1, finds no memory.
    pub fail_allocation: Option<usize>,
    /// `FAIL_LAUNCH`: this launch, counted from 1, is refused.
    pub fail_launch: Option<usize>,
    /// `SKIP`: kernels with this in their name silently do nothing.
    pub skip: Option<String>,
    /// `BLOCKS`: for counting at real shapes. Once a real model's weights arrive, only this many blocks of each launch run,
    /// evenly spread, and all that is read back is zero.
    blocks: Option<usize>,
    /// `PTX`: a folder that gets each kernel's PTX.
    pub ptx: Option<PathBuf>,
    /// `LOG`: a file that gets a line for each launch, allocation, copy and wait.
    log: Option<File>,
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(format!("EMULATED_GPU_{name}")).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("EMULATED_GPU_{name} cannot be `{text}`")))
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    count: variable("COUNT").unwrap_or(2),
    memory: variable("MEMORY").unwrap_or(80 << 30),
    capability: variable("CAPABILITY").unwrap_or(80),
    fail_allocation: variable("FAIL_ALLOCATION"),
    fail_launch: variable("FAIL_LAUNCH"),
    skip: variable("SKIP"),
    blocks: variable("BLOCKS"),
    ptx: variable("PTX"),
    log: variable("LOG").map(|path: PathBuf| File::options().append(true).create(true).open(path).expect("the log")),
});

/// No upload is this large in the check of a small model that comes first, and which must run whole.
pub(crate) const REAL_WEIGHTS: usize = 4 << 20;

pub(crate) static LARGEST_UPLOAD: AtomicUsize = AtomicUsize::new(0);

/// `BLOCKS`, if it is in force.
pub(crate) fn block_limit() -> Option<usize> {
    SETTINGS.blocks.filter(|_| LARGEST_UPLOAD.load(SeqCst) >= REAL_WEIGHTS)
}

/// A line is the device's number, the kind of event, and its details.
pub(crate) fn log(device: usize, event: std::fmt::Arguments<'_>) {
    if let Some(mut file) = SETTINGS.log.as_ref() {
        file.write_all(format!("{device} {event}\n").as_bytes()).expect("the log");
    }
}
