//! What a run has done, read from its log. Every stage finds its pending work here.

mod draws;
mod gates;
mod pending;
mod sets;

pub use draws::{Drawn, new_draw_rows};

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use rollbook_core::{Split, did_you_mean, refuse};
use rollbook_store::{Committed, Draft, File, Log, Store};
use serde::Deserialize;

use crate::event::{EVALUATION_PIN, Event, Origin, Pins, Success};
use crate::ids::{Lot, Point, Round};
use crate::stage::Stage;

pub struct Ledger {
    store: Store,
    log: Log,
    /// One for each of the log's commits.
    events: Vec<Event>,
    /// The indices of the events that concern each lot, and under `None` of those whose files concern all.
    by_lot: HashMap<Option<Lot>, Vec<usize>>,
    /// The steps that may yet draw further tasks.
    unfilled_steps: BTreeSet<usize>,
    /// Of the run that this one is forked from.
    pub parent: Option<Box<Ledger>>,
}

impl Ledger {
    /// It is empty for a new run.
    pub fn open(store: &Store, run: &str) -> Result<Self> {
        Self::new(store, Log::open(store, run)?)
    }

    /// Of a run that must exist.
    pub fn find(store: &Store, run: &str) -> Result<Self> {
        let ledger = Self::open(store, run)?;
        if ledger.events.is_empty() {
            refuse!("the store has no run `{run}`{}", did_you_mean(run, store.logs()?.iter().map(Log::run)));
        }
        Ok(ledger)
    }

    pub fn all(store: &Store) -> Result<Vec<Self>> {
        store.logs()?.into_iter().filter(|log| !log.commits().is_empty()).map(|log| Self::new(store, log)).collect()
    }

    fn new(store: &Store, log: Log) -> Result<Self> {
        let mut ledger = Self {
            store: store.clone(),
            log,
            events: Vec::new(),
            by_lot: HashMap::new(),
            unfilled_steps: BTreeSet::new(),
            parent: None,
        };
        ledger.read_events()?;
        Ok(ledger)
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
        self.read_events().map(|()| outcome == Committed::Ours)
    }

    /// The same for several, of which all go in or none.
    pub fn commit_all(&mut self, drafts: &[Draft]) -> Result<bool> {
        let outcome = self.log.commit_all(drafts)?;
        self.read_events().map(|()| outcome == Committed::Ours)
    }

    fn read_events(&mut self) -> Result<()> {
        for commit in &self.log.commits()[self.events.len()..] {
            let place = || format!("commit {} of the run {} is damaged", self.events.len() + 1, self.log.run());
            let event = Event::deserialize(&commit.event).with_context(place)?;
            let lot = if let Event::Derive { lot, .. } = event { Some(lot) } else { event.lot() };
            let is_shared = |file: &File| {
                matches!(file.table(), Some("tasks" | "reward_versions")) || file.tokenizer_of().is_some()
            };
            for key in lot.map(Some).into_iter().chain(commit.files.iter().any(is_shared).then_some(None)) {
                self.by_lot.entry(key).or_default().push(self.events.len());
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
            self.parent = Some(Box::new(Self::find(&self.store, &origin.run)?));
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

    /// The outputs of the commits that `select` picks.
    pub fn files(&self, select: impl Fn(&Event) -> bool) -> Vec<File> {
        let picked = self.events.iter().zip(self.log.commits()).filter(|(event, _)| select(event));
        picked.flat_map(|(_, commit)| &commit.files).filter(|file| !self.log.has_removed(file)).cloned().collect()
    }

    pub fn prepared_files(&self) -> Vec<File> {
        self.files(|event| event.stage() == Some(Stage::Prepare))
    }

    /// Itself, and then each run that it descends from.
    pub fn line(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |ledger| ledger.parent.as_deref())
    }

    pub fn origin(&self) -> Option<&Origin> {
        if let Event::Prepare { origin, .. } = self.events.first()? { origin.as_ref() } else { None }
    }

    /// The steps that a fork shares with its parent.
    pub fn inherited_steps(&self) -> usize {
        self.origin().map_or(0, |origin| origin.step)
    }

    /// The ledger of the run that made `policy`.
    pub fn maker(&self, policy: Point) -> &Self {
        let is_inherited = self.origin().is_some_and(|origin| policy <= origin.policy);
        self.parent.as_ref().filter(|_| is_inherited).map_or(self, |parent| parent.maker(policy))
    }

    /// A policy's version, which is also its folder under `policies/`.
    pub fn version(&self, policy: Point) -> String {
        format!("{}/{policy}", self.maker(policy).run())
    }

    pub fn policy_files(&self, policy: Point) -> Vec<File> {
        self.maker(policy).files(|event| event.policy() == Some(policy))
    }

    /// The parent of each policy in the line that leads to `policy`, by their versions.
    pub fn descent(&self, policy: Point) -> HashMap<String, String> {
        let mut line = self.policies();
        line.retain(|&point| point <= policy);
        let inherited = self.parent.as_ref().zip(self.origin()).map(|(parent, origin)| parent.descent(origin.policy));
        let own = line.windows(2).map(|pair| (self.version(pair[1]), self.version(pair[0])));
        own.chain(inherited.into_iter().flatten()).collect()
    }

    /// The policy in force after `step`. A skipped step made none of its own.
    pub fn policy_after(&self, step: usize) -> Option<Point> {
        self.policies().into_iter().rfind(|&point| point <= Point::rl(step))
    }

    /// The name and version of the reward that the run last trained on, or that the user has accepted since.
    pub fn reward_in_force(&self) -> Option<&str> {
        self.events.iter().rev().find_map(|event| match event {
            Event::Train { reward, .. } | Event::AcceptReward { reward, .. } => Some(reward.as_str()),
            _ => None,
        })
    }

    /// The name and version of the reward that a step trained on.
    pub fn reward_of(&self, wanted: usize) -> Option<&str> {
        self.events.iter().find_map(|event| match event {
            Event::Train { step, reward, .. } if *step == wanted => Some(reward.as_str()),
            _ => None,
        })
    }

    /// How many rollouts were imported, and how many of them have log-probabilities. `None` for a pipeline's run.
    pub fn imported(&self) -> Option<[usize; 2]> {
        let counts = self.events.iter().filter_map(|event| match *event {
            Event::Import { rollouts, with_logprobs, .. } => Some([rollouts, with_logprobs]),
            _ => None,
        });
        counts.reduce(|a, b| [a[0] + b[0], a[1] + b[1]])
    }

    pub fn pins(&self) -> Option<&Pins> {
        self.events.iter().find_map(|event| if let Event::Prepare { pins, .. } = event { Some(pins) } else { None })
    }

    /// The name and version of its pipeline's evaluation.
    pub fn own_evaluation(&self) -> Option<&str> {
        self.pins()?.get(EVALUATION_PIN).map(String::as_str)
    }

    pub fn awaits_warm_up(&self) -> bool {
        let has_warm_up = self.events.iter().any(|event| matches!(event, Event::Prepare { has_warm_up: true, .. }));
        has_warm_up && !self.policies().contains(&Point::SFT)
    }

    /// Each is the parent of the next.
    pub fn policies(&self) -> Vec<Point> {
        self.events.iter().filter_map(Event::policy).collect()
    }

    pub fn latest_policy(&self) -> Point {
        self.events.iter().rev().find_map(Event::policy).unwrap_or(Point::BASE)
    }

    /// The RL steps that have consumed their batch, whether or not they made a policy.
    pub fn trained_steps(&self) -> usize {
        let own = self.events.iter().filter(|event| matches!(event, Event::Train { .. })).count();
        self.inherited_steps() + own
    }

    /// The groups of a round that are stored, and how many its first commit knew of. A step that is filled has more.
    pub fn groups(&self, wanted: Round) -> (BTreeSet<usize>, Option<usize>) {
        let (mut stored, mut total) = (BTreeSet::new(), None);
        for index in self.indices(Some(Lot::Round(wanted))) {
            if let Event::Rollout { groups, of, .. } = &self.events[index] {
                stored.extend(groups);
                total.get_or_insert(*of);
            }
        }
        (stored, total)
    }

    pub fn is_sampled(&self, round: Round) -> bool {
        let (stored, total) = self.groups(round);
        let may_grow = round.split == Split::Train && self.is_unfilled(round.point.step);
        !may_grow && total.is_some_and(|total| stored.len() >= total)
    }

    pub fn is_unfilled(&self, step: usize) -> bool {
        self.unfilled_steps.contains(&step)
    }

    /// The steps that have all their rollouts and are not trained yet, in order.
    pub fn sampled_steps(&self) -> Vec<usize> {
        let is_ready = |&step: &usize| !self.reused_steps(step).is_empty() || self.is_sampled(Round::of_step(step));
        (self.trained_steps() + 1..).take_while(is_ready).collect()
    }

    fn reused_steps(&self, step: usize) -> &[usize] {
        self.origin().filter(|origin| step == origin.step + 1).map_or(&[], |origin| &origin.reused_steps)
    }

    /// The lots that make up the batch of `step`. They belong to [`Self::owner`].
    pub fn lots_of(&self, step: usize) -> Vec<Lot> {
        let steps = Some(self.reused_steps(step)).filter(|steps| !steps.is_empty()).map_or(vec![step], <[_]>::to_vec);
        steps.into_iter().map(|step| Lot::Round(Round::of_step(step))).collect()
    }

    /// The ledger of the run that sampled the batch of `step`.
    pub fn owner(&self, step: usize) -> &Self {
        self.parent.as_deref().filter(|_| !self.reused_steps(step).is_empty()).unwrap_or(self)
    }

    pub fn owner_mut(&mut self, step: usize) -> Result<&mut Self> {
        match self.reused_steps(step) {
            [] => Ok(self),
            _ => self.parent.as_deref_mut().context("a fork has no parent"),
        }
    }

    /// Whether the whole batch of `step` has what `key` computes.
    pub fn has_derived(&self, step: usize, key: &str) -> bool {
        self.lots_of(step).into_iter().all(|lot| self.owner(step).parts(lot, key) > 0)
    }

    pub fn success(&self, point: Point, split: Split) -> Option<Success> {
        self.events.iter().find_map(|event| match event {
            Event::Eval { round, success } if *round == (Round { point, split }) => Some(*success),
            _ => None,
        })
    }

    /// The validation success of each policy that has one, in the order of training.
    fn validations(&self) -> Vec<(Point, f64)> {
        let mut validated = Vec::from_iter(self.events.iter().filter_map(|event| match event {
            Event::Eval { round, success } if round.split == Split::Val => Some((round.point, success.rate)),
            _ => None,
        }));
        validated.sort_by_key(|(point, _)| *point);
        validated
    }

    /// The policy with the highest validation success, and the latest of several.
    pub fn best_policy(&self) -> Option<Point> {
        self.validations().into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(point, _)| point)
    }
}
