//! Which processes are working on a run. Each keeps a small file fresh, and deletes it when it ends.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::attempt::new_id;
use crate::hints::now;
use crate::store::Store;

pub(crate) const PROCESSES: &str = "_processes";
const BEAT: Duration = Duration::from_secs(15);
/// A process on another machine counts as gone after this many seconds of silence.
const MAX_SILENCE: u64 = 60;

/// What a process last said of itself.
#[derive(Serialize, Deserialize)]
pub struct Heartbeat {
    pub command: String,
    pub pid: u32,
    /// Its clock, in seconds since 1970.
    pub at: u64,
    /// Process ids mean the same wherever this is the same.
    machine: Option<String>,
}

fn machine() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(rollbook_core::sha256(format!("{boot}{}", std::fs::read_link("/proc/self/ns/pid").ok()?.display()).as_bytes()))
}

impl Heartbeat {
    pub fn is_alive(&self) -> bool {
        let is_here = self.machine.is_some() && self.machine == machine();
        // A process that has ended, reaped or not, has no program.
        let has_ended = || std::fs::read(format!("/proc/{}/cmdline", self.pid)).map_or(true, |words| words.is_empty());
        now().saturating_sub(self.at) <= MAX_SILENCE && !(is_here && has_ended())
    }
}

/// While this lives, its process shows as working on a run.
pub struct Presence {
    end: Option<Sender<()>>,
    ended: mpsc::Receiver<()>,
}

impl Store {
    #[doc(hidden)]
    pub fn announce(&self, run: &str, command: &str) -> Presence {
        let store = self.clone();
        let run = run.to_owned();
        let mut beat = Heartbeat { command: command.to_owned(), pid: std::process::id(), at: 0, machine: machine() };
        let (end, is_over) = mpsc::channel();
        let (has_ended, ended) = mpsc::channel();
        std::thread::spawn(move || {
            for (path, _) in store.beats(&run).into_iter().flatten().filter(|(_, beat)| !beat.is_alive()) {
                store.delete(&path).ok();
            }
            let path = format!("{PROCESSES}/{run}/{}.json", new_id());
            loop {
                beat.at = now();
                serde_json::to_vec(&beat).map(|json| store.put(&path, json.into())).ok();
                if is_over.recv_timeout(BEAT) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
            store.delete(&path).ok();
            drop(has_ended);
        });
        Presence { end: Some(end), ended }
    }

    /// Lists the processes that are working on `run`, and those that were killed since the last one began.
    #[doc(hidden)]
    pub fn heartbeats(&self, run: &str) -> Result<Vec<Heartbeat>> {
        Ok(self.beats(run)?.into_iter().map(|(_, beat)| beat).collect())
    }

    fn beats(&self, run: &str) -> Result<Vec<(String, Heartbeat)>> {
        let mut beats = Vec::new();
        for object in self.list(&format!("{PROCESSES}/{run}"))? {
            let path = String::from(object.location);
            let beat = self.get(&path)?.and_then(|json| serde_json::from_slice(&json).ok());
            beats.extend(beat.map(|beat| (path, beat)));
        }
        Ok(beats)
    }
}

impl Drop for Presence {
    /// The store may be out of reach, which must not keep the process from ending.
    fn drop(&mut self) {
        self.end = None;
        self.ended.recv_timeout(Duration::from_secs(5)).ok();
    }
}
