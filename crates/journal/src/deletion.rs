//! Whether a run can be deleted.

use anyhow::Result;
use rollbook_core::{Damaged, did_you_mean, refuse};
use rollbook_store::{Holdings, Log, Store};
use serde::Deserialize;

use crate::event::Event;

/// Lists what deleting `run` would remove, and refuses while a fork or a process needs it. The run's log may be damaged.
pub fn deletable(store: &Store, run: &str) -> Result<Holdings> {
    let holdings = Holdings::of(store, run)?;
    let runs = store.runs()?;
    if holdings.files() == 0 {
        refuse!("the store has no run `{run}`{}", did_you_mean(run, runs.iter().map(String::as_str)));
    }
    let mut forks = Vec::new();
    for other in runs.iter().filter(|other| *other != run) {
        let first = Log::first_commit(store, other).or_else(|error| error.downcast::<Damaged>().map(|_| None))?;
        if let Some(Event::Prepare { origin: Some(origin), .. }) =
            first.and_then(|commit| Event::deserialize(commit.event).ok())
            && origin.run == run
        {
            forks.push(format!("`{other}`"));
        }
    }
    if !forks.is_empty() {
        refuse!(
            "the run `{run}` has forks, which read its policies and rollouts; delete {} first",
            forks.join(" and ")
        );
    }
    if let Some(beat) = store.heartbeats(run)?.into_iter().find(|beat| beat.is_alive()) {
        refuse!("`{}` is working on the run `{run}`, as process {}; stop it first", beat.command, beat.pid);
    }
    Ok(holdings)
}
