//! Asks a program or a model about each input that it has not seen, and stores what it says as it comes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rollbook_core::{BadInput, Missing, Score, fingerprint};
use rollbook_scorer::Verdict;
use rollbook_store::rows::{RolloutRow, TaskRow, VerdictRow, to_json_column};
use rollbook_store::{EpisodeRows, File};
use serde_json::Value;

use super::{Access, Asked, Reward, Scoring, input};
use crate::event::Derived;

/// Inputs are held in memory, so they are asked about in batches of this many.
const BATCH: usize = 1024;
/// Bounds what a killed process has paid for and not stored.
const STORE_EVERY: Duration = Duration::from_secs(5);
/// After so many failures in a row, the fault is taken to be the scorer's and not the inputs'.
const MAX_FAILURES: usize = 3;
const MAX_FAILURES_WHEN_SKIPPING: usize = 20;

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The work on one lot.
struct Inquiry<'a> {
    reward: &'a Reward,
    asked: &'a Asked,
    /// By its hash: an input, and the rollouts that have it.
    pending: BTreeMap<String, (Value, Vec<String>)>,
    rows: Vec<VerdictRow>,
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
        let verdicts: HashMap<_, _> = verdicts.iter().map(|row| (&row.rollout_id, row)).collect();
        let scores = self.snapshot(|_| false)?.rollouts()?.into_iter().map(|rollout| {
            let score = match (
                Missing::for_ending(rollout.stop_reason, &reward.terms.abstain_on),
                verdicts.get(&rollout.rollout_id),
            ) {
                (None, Some(verdict)) => verdict.score()?,
                (missing, _) => Err(missing.unwrap_or(Missing::ScorerFailed)).into(),
            };
            Ok((rollout.rollout_id, score))
        });
        scores.collect()
    }

    /// A verdict for each rollout, except those that the reward abstains on, or fails on and may skip.
    pub(super) fn verdicts(&mut self, reward: &Reward, asked: &Asked) -> Result<Vec<VerdictRow>> {
        let (store, snapshot) = (self.ledger.store().clone(), self.snapshot(|_| false)?);
        let mut wanted = snapshot.rollouts()?;
        wanted.retain(|rollout| Missing::for_ending(rollout.stop_reason, &reward.terms.abstain_on).is_none());
        let (total, wanted) =
            (wanted.len(), HashSet::<_>::from_iter(wanted.into_iter().map(|rollout| rollout.rollout_id)));
        let rows = self.ledger.derived(self.lot, &asked.key(), |row: &VerdictRow| self.covers(&row.rollout_id))?;
        let done: HashSet<_> = rows.iter().map(|row| row.rollout_id.clone()).collect();
        if lock(&asked.known).is_none() {
            let logs = store.logs()?;
            let files = logs.iter().flat_map(|log| log.commits()).flat_map(|commit| &commit.files);
            let own: Vec<File> = files.filter(|file| file.path.contains(&asked.key())).cloned().collect();
            let known = store.rows::<VerdictRow>(&own)?.into_iter().map(|row| (row.input_hash.clone(), row));
            *lock(&asked.known) = Some(known.collect());
        }

        let tasks: Vec<TaskRow> = store.rows(snapshot.files())?;
        let tasks: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
        let mut inquiry = Inquiry {
            reward,
            asked,
            pending: BTreeMap::new(),
            stored: rows.len(),
            rows,
            stored_at: Instant::now(),
            failure: None,
            failures_in_a_row: 0,
            total,
        };
        let is_new = |rollout: &RolloutRow| wanted.contains(&rollout.rollout_id) && !done.contains(&rollout.rollout_id);
        let outcome = EpisodeRows::visit(&store, snapshot.files(), is_new, |rollout, episode| {
            let task = tasks.get(&rollout.task_id).copied();
            let input =
                asked.scorer.input(input::of(&rollout.task_id, task, &episode, rollout.metadata.as_deref())?)?;
            inquiry.pending.entry(fingerprint(input.clone())).or_insert((input, Vec::new())).1.push(rollout.rollout_id);
            if inquiry.pending.len() < BATCH { Ok(()) } else { inquiry.settle(self) }
        });
        let outcome = outcome.and_then(|()| inquiry.settle(self));
        inquiry.store(self)?;
        self.progress.advance(&reward.name, 1, 1);
        outcome?;
        match inquiry.failure.take() {
            Some(failure) if !reward.terms.skip_failed => Err(inquiry.explain(failure, self)),
            Some(failure) => {
                self.progress.note(&format!("{}: {failure:#}; skipping it", reward.place));
                Ok(inquiry.rows)
            }
            None => Ok(inquiry.rows),
        }
    }
}

impl Asked {
    fn key(&self) -> String {
        format!("verdict-{}", self.version)
    }
}

impl Inquiry<'_> {
    /// Gives each pending input a verdict, or notes its failure.
    fn settle(&mut self, scoring: &mut Scoring<'_>) -> Result<()> {
        let (asked, mut unknown) = (self.asked, Vec::new());
        let mut known = lock(&asked.known);
        let known = known.get_or_insert_default();
        for (hash, (input, rollouts)) in std::mem::take(&mut self.pending) {
            match known.get(&hash) {
                Some(verdict) => self.add(verdict, &rollouts, scoring.ledger.run()),
                None => unknown.push((hash, input, rollouts)),
            }
        }
        unknown.sort_by(|a, b| a.2.cmp(&b.2));
        let (inputs, mut stop): (Vec<_>, _) = (unknown.iter().map(|(_, input, _)| input).collect(), None);
        let most = if self.reward.terms.skip_failed { MAX_FAILURES_WHEN_SKIPPING } else { MAX_FAILURES };
        lock(&asked.pool).score(&inputs, |outcome| {
            match outcome.map(|(index, outcome)| (&unknown[index], outcome)) {
                None => {}
                Some(((hash, _, rollouts), Ok(verdict))) => {
                    let verdict = self.row(hash, verdict);
                    self.add(&verdict, rollouts, scoring.ledger.run());
                    known.insert(hash.clone(), verdict);
                    self.failures_in_a_row = 0;
                }
                Some((_, Err(error))) if error.is::<BadInput>() => stop = Some(error),
                Some(((.., rollouts), Err(error))) => {
                    self.failure.get_or_insert(error.context(format!("it failed on {}", rollouts[0])));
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
            stop.is_none()
        });
        stop.map_or(Ok(()), Err)
    }

    fn row(&self, hash: &str, Verdict { score, reason }: Verdict) -> VerdictRow {
        VerdictRow {
            run_id: String::new(),
            rollout_id: String::new(),
            reward_name: String::new(),
            scorer_version: self.asked.version.clone(),
            input_hash: hash.to_owned(),
            reward: score.reward.ok(),
            missing_reason: score.reward.err(),
            turn_rewards: score.turn_rewards,
            components: to_json_column(score.components),
            reason,
        }
    }

    fn add(&mut self, verdict: &VerdictRow, rollouts: &[String], run: &str) {
        let name = &self.reward.name;
        let row = |id: &String| VerdictRow {
            run_id: run.to_owned(),
            rollout_id: id.clone(),
            reward_name: name.clone(),
            ..verdict.clone()
        };
        self.rows.extend(rollouts.iter().map(row));
    }

    fn store(&mut self, scoring: &mut Scoring<'_>) -> Result<()> {
        let new = &self.rows[self.stored..];
        scoring.keep(|scoring, pending| {
            pending.add(scoring, Derived::Verdicts, &self.asked.key(), new, |row| &row.rollout_id).map(drop)
        })?;
        (self.stored, self.stored_at) = (self.rows.len(), Instant::now());
        Ok(())
    }

    fn explain(&self, failure: anyhow::Error, scoring: &Scoring<'_>) -> anyhow::Error {
        let (done, total) = (self.rows.len(), self.total);
        let kept = if matches!(scoring.ledger, Access::Write(_)) {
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
        anyhow!("{failure:#}.{kept} {advice}")
    }
}
