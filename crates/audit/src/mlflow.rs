//! Copies a run from the store to MLflow, commit by commit.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::{Phase, Record, fingerprint};
use rollbook_journal::{Event, Ledger, Lot, Point, Selection, Status};
use rollbook_report::{Metric, Mlflow, Trace};
use rollbook_store::rows::{MetricRow, PolicyRow, RewardRow, RolloutRow};
use rollbook_store::{EpisodeRows, Store};
use serde_json::{Value, json};

/// Where runs are sent.
pub struct Tracking<'a> {
    /// The tracking server.
    pub url: &'a str,
    /// The variable that holds its bearer token.
    pub api_key_env: Option<&'a str>,
    /// It is created if need be.
    pub experiment: &'a str,
    /// Rollouts to send as traces, of each step, evaluation and import.
    pub traces: usize,
}

impl Tracking<'_> {
    /// Sends what MLflow lacks of `runs`, or with none, of all. Gives each run's name, and how many commits that was.
    pub fn send(&self, store: &Store, runs: Vec<String>) -> Result<Vec<(String, usize)>> {
        let ledgers = Selection { runs, ..Selection::default() }.ledgers(store)?;
        ledgers.iter().map(|ledger| Ok((ledger.run().to_owned(), self.send_run(ledger)?))).collect()
    }

    #[doc(hidden)]
    pub fn send_run(&self, ledger: &Ledger) -> Result<usize> {
        let (mlflow, commits) = (Mlflow::open(self.url, self.api_key_env, self.experiment)?, ledger.log().commits());
        let Some((first, last)) = commits.first().zip(commits.last()) else { return Ok(0) };
        let mut run = mlflow.run(ledger.run(), &fingerprint(json!(first)), first.at)?;
        let (sent, first_update) = (
            run.cursor,
            ledger.events().iter().position(|event| matches!(event, Event::Train { made_policy: true, .. })),
        );
        for (index, (event, commit)) in ledger.events().iter().zip(commits).enumerate().skip(sent) {
            for row in ledger.store().rows::<PolicyRow>(&commit.files)? {
                let mut settings: Value = serde_json::from_str(&row.settings)?;
                // A fork has no base policy of its own.
                if row.phase == Phase::Base || Some(index) == first_update {
                    run.log_params(&json!({"base_model": row.base_model, "base_revision": row.base_revision}))?;
                }
                // Settings can change between steps and parameters cannot, so they are those of the first.
                match row.phase {
                    Phase::Sft => run.log_params(&json!({"sft": settings["sft"].take()}))?,
                    Phase::Rl if Some(index) == first_update => {
                        settings["reward"] =
                            if let Event::Train { reward, .. } = event { json!(reward) } else { Value::Null };
                        run.log_params(&settings)?;
                    }
                    Phase::Base | Phase::Rl => {}
                }
            }
            let metrics = Vec::from_iter(
                ledger.store().rows::<MetricRow>(&commit.files)?.into_iter().map(|row| metric(row, commit.at)),
            );
            let (owner, lots) = match *event {
                Event::Train { step, .. } => (ledger.owner(step), ledger.lots_of(step)),
                Event::Eval { round, .. } => (ledger, vec![Lot::Round(round)]),
                Event::Import { number, .. } => (ledger, vec![Lot::Import(number)]),
                _ => (ledger, Vec::new()),
            };
            run.log_metrics(&metrics)?;
            lots.iter().try_for_each(|&lot| run.log_traces(&self.traces_of(owner, lot, commit.at)?))?;
            if !metrics.is_empty() || !lots.is_empty() || index + 1 == commits.len() {
                run.advance(index + 1)?;
            }
        }
        run.set_finished(Status::new(ledger, None)?.is_finished.then_some(last.at))?;
        Ok(commits.len().saturating_sub(sent))
    }

    fn traces_of(&self, ledger: &Ledger, lot: Lot, at: u64) -> Result<Vec<Trace>> {
        let (files, mut scores, mut traces, mut seen) =
            (ledger.lot_files(lot, |_| true), HashMap::<_, Record>::new(), Vec::new(), 0);
        for row in ledger.store().rows::<RewardRow>(&files)? {
            scores.entry(row.rollout_id).or_default().insert(format!("reward.{}", row.reward_name), json!(row.reward));
        }
        let is_among_first = |_: &RolloutRow| (seen += 1, seen <= self.traces).1;
        EpisodeRows::visit(ledger.store(), &files, is_among_first, |row, episode| {
            let mut attributes = scores.remove(&row.rollout_id).unwrap_or_default();
            let about = [
                ("task_id", json!(row.task_id)),
                ("step", json!(row.step)),
                ("split", json!(row.split)),
                ("stop_reason", json!(row.stop_reason)),
            ];
            attributes.extend(about.map(|(name, value)| (name.to_owned(), value)));
            traces.push(Trace { rollout_id: row.rollout_id, episode, attributes, at });
            Ok(())
        })?;
        Ok(traces)
    }
}

/// MLflow has one axis. The warmed-up policy is step 0 of RL's, and what came before has its phase in its name.
fn metric(MetricRow { phase, step, name, value, .. }: MetricRow, at: u64) -> Metric {
    let is_on_axis = phase == Phase::Rl || (Point { phase, step }) == Point::SFT;
    Metric { name: if is_on_axis { name } else { format!("{phase}/{name}") }, step, value, at }
}
