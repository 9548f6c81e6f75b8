//! Asks a program or a model about each input that it has not seen, and stores what it says as it comes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_core::{BadInput, Missing, Score, fingerprint};
use rollbook_journal::Derived;
use rollbook_store::rows::{RolloutRow, VerdictRow};
use rollbook_store::{EpisodeRows, to_batch};
use serde_json::Value;

use super::asked::{Asked, is_blank, lock, subject_hashes};
use super::{Access, Reward, Scoring};

/// Inputs are held in memory, so they are asked about in batches of at most this size.
const BATCH: usize = 1024;
const GROUPS_IN_BATCH: usize = 64;
const BATCH_BYTES: usize = 16 << 20;
/// Bounds what a killed process has paid for and not stored.
const STORE_EVERY: Duration = Duration::from_secs(5);
/// After so many failures in a row, the fault is taken to be the scorer's and not the inputs'.
const MAX_FAILURES: usize = 3;
const MAX_FAILURES_WHEN_SKIPPING: usize = 20;

/// A program or a model has failed on some rollouts. Their scores stay pending, and a later try may give them.
#[derive(Debug)]
pub struct ScorerFailed(String);

impl std::fmt::Display for ScorerFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ScorerFailed {}

/// Estimates the memory that an input takes.
fn weight(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(weight).sum(),
            Value::Object(fields) => fields.values().map(weight).sum(),
            _ => 0,
        }
}

/// One input, which is a rollout or a group of them.
struct Question {
    input: Value,
    /// One for each verdict that it gets.
    subjects: Vec<Subject>,
}

/// What a verdict is about.
struct Subject {
    /// This hash covers all that decides the verdict.
    hash: String,
    /// The rollouts that wait for it.
    rollouts: Vec<String>,
}

#[derive(Default)]
struct OpenGroup {
    /// This many of its rollouts are still to come.
    lacking: usize,
    /// This has the input of each rollout so far, by its id.
    members: BTreeMap<String, Value>,
}

/// The work on one set.
struct Inquiry<'a> {
    reward: &'a Reward,
    asked: &'a Asked,
    /// Each question is kept by the hash of its input.
    pending: BTreeMap<String, Question>,
    pending_bytes: usize,
    /// These groups are still being read.
    open_groups: HashMap<String, OpenGroup>,
    rows: Vec<VerdictRow>,
    /// These count for this set, and are not stored.
    blank_rows: Vec<VerdictRow>,
    started: Instant,
    /// How many of `rows` are in the store.
    stored: usize,
    stored_at: Instant,
    /// The first failure.
    failure: Option<anyhow::Error>,
    failures_in_a_row: usize,
    total: usize,
}

impl Scoring<'_> {
    /// The score of every rollout, by its id.
    pub(super) fn ask(&mut self, reward: &Reward, asked: &Asked) -> Result<Vec<(String, Score)>> {
        let verdicts = self.verdicts(reward, asked)?;
        let withdrawn = self.withdrawn()?;
        let verdicts: HashMap<_, _> = verdicts.iter().map(|row| (&row.rollout_id, row)).collect();
        let scores = self.snapshot.rollouts()?.into_iter().map(|rollout| {
            let score = match (
                Missing::for_ending(rollout.stop_reason, &reward.terms.abstain_on),
                verdicts.get(&rollout.rollout_id),
            ) {
                (None, Some(verdict)) => verdict.score()?,
                (None, None) if withdrawn.contains(&rollout.rollout_id) => Err(Missing::Omitted).into(),
                (missing, _) => Err(missing.unwrap_or(Missing::ScorerFailed)).into(),
            };
            Ok((rollout.rollout_id, score))
        });
        scores.collect()
    }

    /// Lists the rollouts whose tasks were changed before they could be trained on. Such a task may be what broke the scorer.
    fn withdrawn(&self) -> Result<HashSet<String>> {
        let tasks = self.set().training_step().map(|step| self.journal.withdrawn_tasks(step)).unwrap_or_default();
        let files = if tasks.is_empty() { Vec::new() } else { self.journal.set_files(self.set(), |_| false) };
        let rows = self.journal.store().rows_where(&files, |row: &RolloutRow| tasks.contains(&row.task_id))?;
        Ok(rows.into_iter().map(|row| row.rollout_id).collect())
    }

    /// A verdict for each rollout, except those that the reward abstains on, or fails on and may skip.
    pub(super) fn verdicts(&mut self, reward: &Reward, asked: &Asked) -> Result<Vec<VerdictRow>> {
        let store = self.journal.store().clone();
        let snapshot = self.snapshot.clone();
        let mut wanted = snapshot.rollouts()?;
        wanted.retain(|rollout| Missing::for_ending(rollout.stop_reason, &reward.terms.abstain_on).is_none());
        let withdrawn = self.withdrawn()?;
        wanted.retain(|rollout| !withdrawn.contains(&rollout.rollout_id));
        let total = wanted.len();
        let wanted = HashSet::<_>::from_iter(wanted.into_iter().map(|rollout| rollout.rollout_id));
        let rows = self.journal.derived(self.set(), &asked.key(), |row: &VerdictRow| self.covers(&row.rollout_id))?;
        let done: HashSet<_> = rows.iter().map(|row| row.rollout_id.clone()).collect();
        asked.recall(&store)?;
        let inputs = asked.inputs(&store, snapshot.files())?;
        let form = inputs.form;
        let mut open_groups: HashMap<_, OpenGroup> = HashMap::new();
        if form.takes_groups() {
            let members = store.rows_where(snapshot.files(), |row: &RolloutRow| wanted.contains(&row.rollout_id))?;
            let unfinished: HashSet<_> =
                members.iter().filter(|row| !done.contains(&row.rollout_id)).map(|row| &row.group_id).collect();
            for member in members.iter().filter(|row| unfinished.contains(&row.group_id)) {
                open_groups.entry(member.group_id.clone()).or_default().lacking += 1;
            }
        }
        let unfinished: HashSet<_> = open_groups.keys().cloned().collect();
        let mut inquiry = Inquiry {
            reward,
            asked,
            pending: BTreeMap::new(),
            pending_bytes: 0,
            blank_rows: Vec::new(),
            started: Instant::now(),
            open_groups,
            stored: rows.len(),
            rows,
            stored_at: Instant::now(),
            failure: None,
            failures_in_a_row: 0,
            total,
        };
        let is_new = |rollout: &RolloutRow| {
            wanted.contains(&rollout.rollout_id)
                && (!done.contains(&rollout.rollout_id) || unfinished.contains(&rollout.group_id))
        };
        let outcome = EpisodeRows::visit(&store, snapshot.files(), is_new, |rollout, episode| {
            let input = inputs.of(&rollout, &episode)?;
            inquiry.offer(rollout, input, &done);
            let most = if form.takes_groups() { GROUPS_IN_BATCH } else { BATCH };
            if inquiry.pending.len() < most && inquiry.pending_bytes < BATCH_BYTES {
                Ok(())
            } else {
                inquiry.settle(self)
            }
        });
        let outcome = outcome.and_then(|()| inquiry.settle(self));
        inquiry.store(self)?;
        self.progress.advance(&reward.name, 1, 1);
        outcome?;
        match inquiry.failure.take() {
            Some(failure) if !reward.terms.skip_failed => Err(inquiry.explain(failure, self)),
            failure => {
                failure
                    .into_iter()
                    .for_each(|failure| self.progress.note(&format!("{}: {failure:#}; skipping it", reward.place)));
                Ok([inquiry.rows, inquiry.blank_rows].concat())
            }
        }
    }
}

impl Inquiry<'_> {
    /// A rollout of an open group waits for the others. One that is `done` is only shown beside them.
    fn offer(&mut self, rollout: RolloutRow, input: Value, done: &HashSet<String>) {
        let (input, ids) = match self.open_groups.get_mut(&rollout.group_id) {
            None => (input, vec![rollout.rollout_id]),
            Some(OpenGroup { lacking, members }) => {
                members.insert(rollout.rollout_id, input);
                *lacking -= 1;
                if *lacking > 0 {
                    return;
                }
                let (ids, inputs): (Vec<_>, Vec<_>) = std::mem::take(members).into_iter().unzip();
                (inputs.into(), ids)
            }
        };
        let hash = fingerprint(input.clone());
        let question = self.pending.entry(hash.clone()).or_insert_with(|| {
            self.pending_bytes += weight(&input);
            let subjects =
                subject_hashes(&hash, ids.len()).map(|hash| Subject { hash, rollouts: Vec::new() }).collect();
            Question { subjects, input }
        });
        for (subject, id) in question.subjects.iter_mut().zip(ids).filter(|(_, id)| !done.contains(id)) {
            subject.rollouts.push(id);
        }
    }

    /// Gives each pending input a verdict, or notes its failure.
    fn settle(&mut self, scoring: &mut Scoring<'_>) -> Result<()> {
        let asked = self.asked;
        let mut unknown = Vec::new();
        self.pending_bytes = 0;
        let mut known = lock(&asked.known);
        let known = known.get_or_insert_default();
        for question in std::mem::take(&mut self.pending).into_values() {
            if question.subjects.iter().all(|subject| known.contains_key(&subject.hash)) {
                question
                    .subjects
                    .iter()
                    .for_each(|subject| self.add(&known[&subject.hash], &subject.rollouts, scoring.journal.run()));
            } else {
                unknown.push(question);
            }
        }
        let first_rollout =
            |question: &Question| question.subjects.iter().find_map(|subject| subject.rollouts.first().cloned());
        unknown.sort_by_cached_key(first_rollout);
        let inputs = Vec::from_iter(unknown.iter().map(|question| &question.input));
        let mut stop = None;
        let most = if self.reward.terms.skip_failed { MAX_FAILURES_WHEN_SKIPPING } else { MAX_FAILURES };
        lock(&asked.pool).score_each(&inputs, |outcome| {
            match outcome.map(|(index, outcome)| (&unknown[index], outcome)) {
                None => {}
                Some((question, Ok(verdicts))) => {
                    for (Subject { hash, rollouts }, verdict) in question.subjects.iter().zip(verdicts) {
                        let verdict = asked.row(hash, verdict);
                        self.add(&verdict, rollouts, scoring.journal.run());
                        known.extend((!is_blank(&verdict)).then(|| (hash.clone(), verdict)));
                    }
                    self.failures_in_a_row = 0;
                }
                Some((_, Err(error))) if error.is::<BadInput>() => stop = Some(error),
                Some((question, Err(error))) => {
                    let rollout = first_rollout(question).unwrap_or_default();
                    self.failure.get_or_insert(error.context(format!("it failed on {rollout}")));
                    self.failures_in_a_row += 1;
                }
            }
            scoring.progress.advance(&self.reward.name, self.rows.len() as u64, self.total as u64);
            if stop.is_none() && self.failures_in_a_row >= most {
                stop = self.failure.take().map(|failure| self.explain(failure, scoring));
            }
            if stop.is_none() && self.stored_at.elapsed() >= STORE_EVERY {
                stop = self.store(scoring).err();
            }
            if stop.is_none() && self.rows.len() < self.total {
                stop = scoring.journal.store().check_stop(self.started).err().map(Into::into);
            }
            stop.is_none()
        });
        stop.map_or(Ok(()), Err)
    }

    fn add(&mut self, verdict: &VerdictRow, rollouts: &[String], run: &str) {
        let name = &self.reward.name;
        let row = |id: &String| VerdictRow {
            run_id: run.to_owned(),
            rollout_id: id.clone(),
            reward_name: name.clone(),
            ..verdict.clone()
        };
        let rows = if is_blank(verdict) { &mut self.blank_rows } else { &mut self.rows };
        rows.extend(rollouts.iter().map(row));
    }

    fn store(&mut self, scoring: &mut Scoring<'_>) -> Result<()> {
        let new = to_batch(&self.rows[self.stored..])?;
        scoring.keep(|scoring, pending| {
            pending.add(scoring, scoring.set(), Derived::Verdicts, &self.asked.key(), &new, None)
        })?;
        self.stored = self.rows.len();
        self.stored_at = Instant::now();
        Ok(())
    }

    fn explain(&self, failure: anyhow::Error, scoring: &Scoring<'_>) -> anyhow::Error {
        let done = self.rows.len();
        let total = self.total;
        let kept = if matches!(scoring.journal, Access::Write(_)) {
            format!(" {done} of {total} verdicts are stored, and the rest stay pending.")
        } else {
            String::new()
        };
        let advice = match self.reward.terms.skip_failed {
            true => "Too many failed in a row to skip them",
            false => {
                "Run it again, or pass --skip-failed (in a pipeline, `skip_failed = true`) to leave such rollouts unscored"
            }
        };
        ScorerFailed(format!("{failure:#}.{kept} {advice}")).into()
    }
}
