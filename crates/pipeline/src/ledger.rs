//! What a run has done, read from its log. Every stage finds its pending work here.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use rollbook_core::Split;
use rollbook_store::{Committed, Draft, File, Log};
use serde::{Deserialize, Serialize};

use crate::round::{Point, Round};

/// What must stay the same for the life of a run, by the words that an error uses for it.
pub(crate) type Pins = BTreeMap<String, String>;

/// The evaluation's verdict on one policy and split.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Success {
    /// The mean over tasks.
    pub rate: f64,
    /// The lower end of its 95% interval.
    pub low: f64,
    /// The upper end.
    pub high: f64,
    /// The tasks that were scored.
    pub tasks: usize,
}

impl std::fmt::Display for Success {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [rate, low, high] = [self.rate, self.low, self.high].map(|share| 100.0 * share);
        write!(f, "{rate:.1}% ({low:.1} to {high:.1})")
    }
}

/// What one commit did. It is kept in the marker, and so is part of the store's format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "stage", rename_all = "snake_case")]
pub(crate) enum Event {
    Prepare { pins: Pins, has_warm_up: bool },
    Sft { settings: String },
    Rollout { round: Round, groups: Vec<usize>, of: usize },
    Score { round: Round, key: String },
    Advantage { round: Round, key: String },
    Train { step: usize, made_policy: bool },
    Eval { round: Round, success: Success },
}

impl Event {
    /// A draft that completes this event's work, so that of two racing stages only one commits it.
    pub(crate) fn draft(&self, more_work: Option<String>) -> Result<Draft> {
        let mut work = self.work().into_iter().chain(more_work);
        Draft::new(work.next().context("a commit must complete some work")?, work, self)
    }

    fn work(&self) -> Vec<String> {
        match self {
            Self::Prepare { .. } => vec!["prepare".into()],
            Self::Sft { .. } => vec!["sft".into()],
            Self::Rollout { round, groups, .. } => groups.iter().map(|group| format!("{round}-g{group:04}")).collect(),
            Self::Score { round, key } => vec![format!("{round}-score-{key}")],
            Self::Advantage { round, key } => vec![format!("{round}-advantage-{key}")],
            Self::Train { step, .. } => vec![Point::rl(*step).to_string()],
            Self::Eval { round, .. } => vec![format!("{round}-eval")],
        }
    }

    fn policy(&self) -> Option<Point> {
        match *self {
            Self::Prepare { .. } => Some(Point::BASE),
            Self::Sft { .. } => Some(Point::SFT),
            Self::Train { step, made_policy: true } => Some(Point::rl(step)),
            _ => None,
        }
    }
}

pub(crate) struct Ledger {
    log: Log,
    /// One for each of the log's commits.
    events: Vec<Event>,
}

impl Ledger {
    pub(crate) fn new(log: Log) -> Result<Self> {
        let mut ledger = Self { log, events: Vec::new() };
        ledger.read_events()?;
        Ok(ledger)
    }

    /// Reads what others have committed, and publishes what they left unpublished.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        self.log.refresh()?;
        self.read_events()?;
        self.log.finish_publishing()
    }

    /// Returns whether the draft went in. If not, another process did the same work first.
    pub(crate) fn commit(&mut self, draft: &Draft) -> Result<bool> {
        let outcome = self.log.commit(draft)?;
        self.read_events()?;
        Ok(outcome == Committed::Ours)
    }

    fn read_events(&mut self) -> Result<()> {
        for commit in &self.log.commits()[self.events.len()..] {
            let place = || format!("commit {} of the run {} is damaged", self.events.len() + 1, self.log.run());
            self.events.push(Event::deserialize(&commit.event).with_context(place)?);
        }
        Ok(())
    }

    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    pub(crate) fn events(&self) -> &[Event] {
        &self.events
    }

    /// Whether the work of `event` is done.
    pub(crate) fn has(&self, event: &Event) -> bool {
        event.work().iter().all(|work| self.log.has_completed(work))
    }

    /// The outputs of the commits that `select` picks.
    pub(crate) fn files(&self, select: impl Fn(&Event) -> bool) -> Vec<File> {
        let picked = self.events.iter().zip(self.log.commits()).filter(|(event, _)| select(event));
        picked.flat_map(|(_, commit)| commit.files.clone()).collect()
    }

    pub(crate) fn prepared_files(&self) -> Vec<File> {
        self.files(|event| matches!(event, Event::Prepare { .. }))
    }

    /// The run's tasks, the round's rollouts, and those of its scores and advantages whose key `select` picks.
    pub(crate) fn round_files(&self, of: Round, select: impl Fn(&str) -> bool) -> Vec<File> {
        let mut files = self.prepared_files();
        files.retain(|file| file.table() == Some("tasks"));
        files.extend(self.files(|event| match event {
            Event::Rollout { round, .. } => *round == of,
            Event::Score { round, key } | Event::Advantage { round, key } => *round == of && select(key),
            _ => false,
        }));
        // A version's definition came with its first scores, which may be another round's.
        let definitions = self.files(|event| matches!(event, Event::Score { key, .. } if select(key)));
        files.extend(definitions.into_iter().filter(|file| file.table() == Some("reward_versions")));
        // In the order of their names, which unlike that of their commits does not depend on timing.
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup_by(|a, b| a.path == b.path);
        files
    }

    pub(crate) fn policy_files(&self, policy: Point) -> Vec<File> {
        self.files(|event| event.policy() == Some(policy))
    }

    pub(crate) fn pins(&self) -> Option<&Pins> {
        self.events.iter().find_map(|event| if let Event::Prepare { pins, .. } = event { Some(pins) } else { None })
    }

    pub(crate) fn awaits_warm_up(&self) -> bool {
        let has_warm_up = self.events.iter().any(|event| matches!(event, Event::Prepare { has_warm_up: true, .. }));
        has_warm_up && !self.policies().contains(&Point::SFT)
    }

    /// Each is the parent of the next.
    pub(crate) fn policies(&self) -> Vec<Point> {
        self.events.iter().filter_map(Event::policy).collect()
    }

    pub(crate) fn latest_policy(&self) -> Point {
        self.events.iter().rev().find_map(Event::policy).unwrap_or(Point::BASE)
    }

    /// The RL steps that have consumed their batch, whether or not they made a policy.
    pub(crate) fn trained_steps(&self) -> usize {
        self.events.iter().filter(|event| matches!(event, Event::Train { .. })).count()
    }

    /// The groups of a round that are stored, and how many it has in all, which its first commit fixes.
    pub(crate) fn groups(&self, wanted: Round) -> (BTreeSet<usize>, Option<usize>) {
        let (mut stored, mut total) = (BTreeSet::new(), None);
        for event in &self.events {
            if let Event::Rollout { round, groups, of } = event
                && *round == wanted
            {
                stored.extend(groups);
                total.get_or_insert(*of);
            }
        }
        (stored, total)
    }

    pub(crate) fn is_sampled(&self, round: Round) -> bool {
        let (stored, total) = self.groups(round);
        total.is_some_and(|total| stored.len() >= total)
    }

    /// The steps that have all their rollouts and are not trained yet, in order.
    pub(crate) fn sampled_steps(&self) -> Vec<usize> {
        (self.trained_steps() + 1..).take_while(|&step| self.is_sampled(Round::of_step(step))).collect()
    }

    /// The number of tasks drawn for the RL steps before `step`.
    pub(crate) fn task_cursor(&self, step: usize) -> usize {
        let drawn = |event: &Event| match event {
            Event::Rollout { round, groups, .. } if round.split == Split::Train && round.point.step < step => {
                groups.len()
            }
            _ => 0,
        };
        self.events.iter().map(drawn).sum()
    }

    pub(crate) fn success(&self, point: Point, split: Split) -> Option<Success> {
        self.events.iter().find_map(|event| match event {
            Event::Eval { round, success } if *round == (Round { point, split }) => Some(*success),
            _ => None,
        })
    }

    /// The policy with the highest validation success, and the latest of several.
    pub(crate) fn best_policy(&self) -> Option<Point> {
        let validated = self.events.iter().filter_map(|event| match event {
            Event::Eval { round, success } if round.split == Split::Val => Some((success.rate, round.point)),
            _ => None,
        });
        validated.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(_, point)| point)
    }
}
