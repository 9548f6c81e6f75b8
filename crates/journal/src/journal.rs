//! What a run has done, read from its log. Every stage finds its pending work here.

mod draws;
mod evaluations;
mod gates;
mod lineage;
mod lost;
mod marks;
mod pending;
mod pinned;
mod policy_files;
mod revisions;
mod sets;
mod steps;

pub use draws::DrawnTasks;
pub use pinned::NeedsFork;
pub use policy_files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, OPTIMIZER, StoredAdapter};

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use rollbook_core::{Damaged, did_you_mean, refuse};
use rollbook_store::rows::TaskRow;
use rollbook_store::{Committed, Draft, File, Log, Store};
use serde::Deserialize;

use crate::event::Event;
use crate::ids::RolloutSet;
use crate::stage::Stage;

/// A run's log, read as events.
pub struct Journal {
    store: Store,
    log: Log,
    /// Each of the log's commits has one event.
    events: Vec<Event>,
    /// The indices of the events that concern each set, and under `None` of those whose files concern all.
    by_set: HashMap<Option<RolloutSet>, Vec<usize>>,
    /// The steps that may yet draw further tasks.
    unfilled_steps: BTreeSet<usize>,
    /// A fork has the journal of the run that it comes from.
    parent: Option<Box<Journal>>,
    lost: lost::Lost,
}

#[derive(Clone, Copy, Default)]
pub struct Imported {
    pub rollouts: usize,
    pub with_logprobs: usize,
}

impl Journal {
    /// Reads the journal of a run. It is empty for a new one.
    pub fn open(store: &Store, run: &str) -> Result<Self> {
        Self::new(store, Log::open(store, run)?)
    }

    /// Reads the journal of a run that must exist.
    pub fn find(store: &Store, run: &str) -> Result<Self> {
        let journal = Self::open(store, run)?;
        if journal.events.is_empty() {
            refuse!("the store has no run `{run}`{}", did_you_mean(run, store.runs()?.iter().map(String::as_str)));
        }
        Ok(journal)
    }

    pub fn all(store: &Store) -> Result<Vec<Self>> {
        store.logs()?.into_iter().filter(|log| !log.commits().is_empty()).map(|log| Self::new(store, log)).collect()
    }

    fn new(store: &Store, log: Log) -> Result<Self> {
        let mut journal = Self {
            store: store.clone(),
            log,
            events: Vec::new(),
            by_set: HashMap::new(),
            unfilled_steps: BTreeSet::new(),
            parent: None,
            lost: lost::Lost::default(),
        };
        journal.read_events()?;
        Ok(journal)
    }

    /// Reads what others have committed.
    pub fn refresh(&mut self) -> Result<()> {
        self.log.refresh()?;
        self.read_events()
    }

    /// Reads what others have committed, and publishes what they left unpublished.
    pub fn catch_up(&mut self) -> Result<()> {
        self.refresh()?;
        self.parent.as_mut().map_or(Ok(()), |parent| parent.catch_up())?;
        self.log.finish_publishing()
    }

    /// Returns whether the draft went in. If not, another process did the same work first.
    pub fn commit(&mut self, draft: &Draft) -> Result<bool> {
        let outcome = self.log.commit(draft)?;
        self.settle(outcome)
    }

    /// Commits several drafts, of which all go in or none.
    pub fn commit_all(&mut self, drafts: &[Draft]) -> Result<bool> {
        let outcome = self.log.commit_all(drafts)?;
        self.settle(outcome)
    }

    fn settle(&mut self, outcome: Committed) -> Result<bool> {
        self.read_events()?;
        let is_ours = outcome == Committed::Ours;
        let work = self.events.last().filter(|_| is_ours).and_then(|event| event.work().pop());
        tracing::debug!(run = self.run(), commits = self.events.len(), is_ours, work, "committed");
        Ok(is_ours)
    }

    fn read_events(&mut self) -> Result<()> {
        for commit in &self.log.commits()[self.events.len()..] {
            let damaged = |cause| {
                let number = self.events.len() + 1;
                Damaged(format!(
                    "commit {number} of the run {} is damaged, or is from a later release: {cause}",
                    self.log.run()
                ))
            };
            let event = Event::deserialize(&commit.event).map_err(damaged)?;
            let set = if let Event::Derive { set, .. } = event { Some(set) } else { event.set() };
            let is_shared = |file: &File| {
                matches!(file.table(), Some("tasks" | "corrections" | "reward_versions"))
                    || file.tokenizer_of().is_some()
            };
            for key in set.map(Some).into_iter().chain(commit.files.iter().any(is_shared).then_some(None)) {
                self.by_set.entry(key).or_default().push(self.events.len());
            }
            match event {
                Event::Draw { step, is_open: true, .. } => _ = self.unfilled_steps.insert(step),
                Event::Fill { step, is_open: false, .. } => _ = self.unfilled_steps.remove(&step),
                _ => {}
            }
            self.events.push(event);
        }
        if let Some(origin) =
            self.origin().filter(|origin| self.parent.as_ref().is_none_or(|parent| parent.run() != origin.run))
        {
            let parent = Self::open(&self.store, &origin.run)?;
            if parent.events.is_empty() {
                return Err(
                    Damaged(format!("the run `{}` is a fork of `{}`, which is gone", self.run(), origin.run)).into()
                );
            }
            self.parent = Some(Box::new(parent));
        }
        Ok(())
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn run(&self) -> &str {
        self.log.run()
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// Gives the outputs of the commits that `select` picks.
    pub fn files(&self, select: impl Fn(&Event) -> bool) -> Vec<File> {
        let picked = self.events.iter().zip(self.log.commits()).filter(|(event, _)| select(event));
        picked.flat_map(|(_, commit)| &commit.files).filter(|file| !self.log.has_removed(file)).cloned().collect()
    }

    pub fn prepared_files(&self) -> Vec<File> {
        self.files(|event| event.stage() == Some(Stage::Prepare))
    }

    /// Reads the tasks that the run began with, and none that were appended.
    pub fn first_tasks(&self) -> Result<Vec<TaskRow>> {
        self.store.rows(&self.files(|event| matches!(event, Event::Prepare { .. })))
    }

    /// Counts the rollouts that were imported. A pipeline's run gives `None`.
    pub fn imported(&self) -> Option<Imported> {
        let mut total = None;
        for event in &self.events {
            if let Event::Import { rollouts, with_logprobs, .. } = event {
                let total: &mut Imported = total.get_or_insert_default();
                total.rollouts += rollouts;
                total.with_logprobs += with_logprobs;
            }
        }
        total
    }

    /// RL weighs each token by how likely the sampler found it, so it needs to know the sampler.
    pub fn refuse_if_imported(&self) -> Result<()> {
        let Some(Imported { rollouts: count, with_logprobs }) = self.imported() else { return Ok(()) };
        let run = self.run();
        let lack = match count - with_logprobs {
            0 => "no policy in this store sampled them".to_owned(),
            without => format!("{without} of them have no log-probabilities"),
        };
        refuse!(
            "the run `{run}` holds {count} imported rollouts and no policy. RL cannot train on them, since {lack}. \
             In a run of another name, imitate them with sft.query = \"select rollout_id from rollouts where run_id = '{run}'\", \
             or sample new rollouts of their tasks with tasks.query = \"select * from tasks where run_id = '{run}'\""
        )
    }
}
