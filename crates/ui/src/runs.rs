//! The store's runs, each with a view that is made again when the run has committed more.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_audit::viewer::RunView;
use rollbook_core::refuse;
use rollbook_journal::{Event, Journal, Status};
use rollbook_query::Snapshot;
use rollbook_store::Store;
use serde_json::{Value, json};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// A view rests this many times as long as it took to make, so that watching a large run does not slow its training.
const REST_PER_WORK: u32 = 4;
/// A larger run is not diagnosed just to be looked at.
const MAX_AUDITED_ROLLOUTS: usize = 50_000;

pub(crate) struct Runs {
    pub store: Store,
    shown: Mutex<Shown>,
}

#[derive(Default)]
struct Shown {
    runs: BTreeMap<String, Entry>,
    /// It grows with each change, so that a page knows when to ask again.
    version: u64,
    /// Why the store could not be looked at last time.
    outage: Option<String>,
}

#[derive(Clone)]
struct Entry {
    /// The cause stands here if the run cannot be read.
    view: Result<Arc<RunView>, String>,
    basis: Option<Basis>,
    rests_until: Instant,
}

/// What a view was made from.
#[derive(Clone, PartialEq)]
struct Basis {
    /// Marks apart.
    commits: usize,
    /// A run that was deleted and begun again has another first commit.
    begun_at: u64,
    /// A stage that fails changes this, and commits nothing.
    state: Option<String>,
}

impl Basis {
    fn of(journal: &Journal) -> Option<Self> {
        Some(Self {
            commits: journal.events().iter().filter(|event| !matches!(event, Event::Mark { .. })).count(),
            begun_at: journal.log().commits().first()?.at,
            state: Status::new(journal, None).ok().map(|status| status.reason),
        })
    }
}

impl Runs {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, shown: Mutex::default() }
    }

    fn shown(&self) -> MutexGuard<'_, Shown> {
        self.shown.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn follow(&self) -> ! {
        loop {
            let started = Instant::now();
            let outage = self.refresh().err().map(|cause| format!("{cause:#}"));
            self.shown().outage = outage;
            std::thread::sleep(BETWEEN_LOOKS.max(started.elapsed()));
        }
    }

    pub(crate) fn refresh(&self) -> Result<()> {
        let names = self.store.runs()?;
        let gone = Vec::from_iter(self.shown().runs.keys().filter(|name| !names.contains(*name)).cloned());
        gone.into_iter().for_each(|name| self.replace(name, None));
        for name in names {
            let known = self.shown().runs.get(&name).cloned();
            if known.as_ref().is_none_or(|known| known.rests_until <= Instant::now())
                && let Some(entry) = self.read_if_changed(&name, known.as_ref())
            {
                self.replace(name, Some(entry));
            }
        }
        Ok(())
    }

    fn read_if_changed(&self, name: &str, known: Option<&Entry>) -> Option<Entry> {
        let started = Instant::now();
        let journal = Journal::open(&self.store, name);
        let basis = journal.as_ref().ok().and_then(Basis::of);
        if journal.is_ok() && (basis.is_none() || known.is_some_and(|known| known.basis == basis && known.view.is_ok()))
        {
            return None;
        }
        let view = journal
            .and_then(|mut journal| journal.despite_losses(|journal| RunView::of(journal, MAX_AUDITED_ROLLOUTS)));
        let view = view.map(Arc::new).map_err(|cause| format!("{cause:#}"));
        Some(Entry { view, basis, rests_until: Instant::now() + started.elapsed() * REST_PER_WORK })
    }

    /// Makes a run's view again without its damaged files. Making one does not read them all, so it may have missed some.
    pub(crate) fn leave_out_losses(&self, name: &str) -> Result<()> {
        let mut journal = Journal::find(&self.store, name)?;
        if journal.find_lost()? {
            let view = Ok(Arc::new(RunView::of(&journal, MAX_AUDITED_ROLLOUTS)?));
            self.replace(
                name.to_owned(),
                Some(Entry { view, basis: Basis::of(&journal), rests_until: Instant::now() }),
            );
        }
        Ok(())
    }

    fn replace(&self, name: String, entry: Option<Entry>) {
        let mut shown = self.shown();
        let cause = |entry: Option<&Entry>| entry.and_then(|entry| entry.view.clone().err());
        let is_same_failure = cause(entry.as_ref()).is_some_and(|new| Some(new) == cause(shown.runs.get(&name)));
        shown.version += u64::from(!is_same_failure);
        match entry {
            Some(entry) => shown.runs.insert(name, entry),
            None => shown.runs.remove(&name),
        };
    }

    pub(crate) fn version(&self) -> Value {
        let shown = self.shown();
        json!({"version": shown.version, "outage": shown.outage})
    }

    pub(crate) fn overview(&self) -> Value {
        let summary = |(name, entry): (&String, &Entry)| match &entry.view {
            Ok(view) => view.summary.clone(),
            Err(cause) => json!({"name": name, "damage": cause}),
        };
        self.shown().runs.iter().map(summary).collect()
    }

    pub(crate) fn view(&self, name: &str) -> Result<Arc<RunView>> {
        match self.shown().runs.get(name).map(|entry| entry.view.clone()) {
            Some(Ok(view)) => Ok(view),
            Some(Err(cause)) => refuse!("the run `{name}` cannot be read: {cause}"),
            None => refuse!("the store has no run `{name}`"),
        }
    }

    pub(crate) fn views(&self) -> Vec<Arc<RunView>> {
        self.shown().runs.values().filter_map(|entry| entry.view.clone().ok()).collect()
    }

    /// Gives every file of `views` as of now. A view is not made again for a mark, so its own files lack the latest.
    pub(crate) fn files_of(&self, views: &[Arc<RunView>]) -> Result<Snapshot> {
        let mut files = Vec::new();
        for view in views {
            let journal = Journal::find(&self.store, view.name())?;
            files.extend(view.files.iter().filter(|file| file.table() != Some("marks")).cloned());
            let marks = journal.files(|event| matches!(event, Event::Mark { .. }));
            files.extend(marks.into_iter().filter(|file| view.lost.iter().all(|lost| lost.path != file.path)));
        }
        Ok(Snapshot::of_files(&self.store, files))
    }
}
