//! Copies a run from the store to MLflow, commit by commit.

use std::collections::HashMap;

use anyhow::{Context, Result};
use rollbook_core::{Phase, Progress, Record, fingerprint, refuse};
use rollbook_journal::{Event, Journal, PolicyId, RolloutSet, Selection, Status};
use rollbook_report::{Metric, Mlflow, MlflowRun, Trace};
use rollbook_store::rows::{MetricRow, PolicyRow, RewardRow, RolloutRow};
use rollbook_store::{EpisodeRows, Store};
use serde_json::{Value, json};

use crate::mlflow_login;
use crate::settings::MlflowSettings;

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
        self.send_noting(store, runs, &|line| tracing::warn!("{line}"))
    }

    /// `note` is told of traces that the server cannot take.
    #[doc(hidden)]
    pub fn send_noting(&self, store: &Store, runs: Vec<String>, note: &dyn Fn(&str)) -> Result<Vec<(String, usize)>> {
        let journals = Selection { runs, ..Selection::default() }.journals(store)?;
        journals.iter().map(|journal| Ok((journal.run().to_owned(), self.send_run(journal, note)?))).collect()
    }

    fn send_run(&self, journal: &Journal, note: &dyn Fn(&str)) -> Result<usize> {
        if self.url.starts_with("arn:") {
            refuse!(
                "rollbook cannot reach SageMaker's managed MLflow by its ARN; it needs an http:// or https:// address"
            );
        }
        let signer = if self.api_key_env.is_none() { mlflow_login::signer()? } else { None };
        let mlflow = Mlflow::open_signed(self.url, self.api_key_env, signer, self.experiment)?;
        let commits = journal.log().commits();
        let Some((first, last)) = commits.first().zip(commits.last()) else { return Ok(0) };
        let mut run = mlflow.run(journal.run(), &fingerprint(json!(first)), first.at)?;
        let sent = run.cursor;
        let first_update =
            journal.events().iter().position(|event| matches!(event, Event::Train { made_policy: true, .. }));
        for (index, (event, commit)) in journal.events().iter().zip(commits).enumerate().skip(sent) {
            for row in journal.store().rows::<PolicyRow>(&commit.files)? {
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
                journal.store().rows::<MetricRow>(&commit.files)?.into_iter().map(|row| metric(row, commit.at)),
            );
            run.log_metrics(&metrics)?;
            if !metrics.is_empty() || index + 1 == commits.len() {
                run.advance(index + 1)?;
            }
        }
        run.set_finished(Status::new(journal, None)?.is_finished.then_some(last.at))?;
        match self.send_traces(journal, &mut run) {
            Err(error) if ["answered 501", "answered 404"].iter().any(|words| format!("{error:#}").contains(words)) => {
                note(
                    "mlflow: the metrics were sent. The server takes no traces, which need MLflow 3 on a database; set `traces` to 0 to stop trying",
                )
            }
            outcome => outcome.context("the metrics were sent, and the traces were not")?,
        }
        Ok(commits.len().saturating_sub(sent))
    }

    fn send_traces(&self, journal: &Journal, run: &mut MlflowRun<'_>) -> Result<()> {
        for (index, (event, commit)) in
            journal.events().iter().zip(journal.log().commits()).enumerate().skip(run.trace_cursor)
        {
            let sets = match *event {
                Event::Train { step, .. } => journal.sets_of(step),
                Event::Eval { round, .. } => vec![RolloutSet::Round(round)],
                Event::Import { number, .. } => vec![RolloutSet::Import(number)],
                _ => continue,
            };
            sets.into_iter().try_for_each(|set| run.log_traces(&self.traces_of(journal, set, commit.at)?))?;
            run.trace_cursor = index + 1;
            run.advance(run.cursor)?;
        }
        Ok(())
    }

    fn traces_of(&self, journal: &Journal, set: RolloutSet, at: u64) -> Result<Vec<Trace>> {
        let files = journal.set_files(set, |_| true);
        let mut scores = HashMap::<_, Record>::new();
        let mut traces = Vec::new();
        let mut seen = 0;
        for row in journal.store().rows::<RewardRow>(&files)? {
            scores.entry(row.rollout_id).or_default().insert(format!("reward.{}", row.reward_name), json!(row.reward));
        }
        let is_among_first = |_: &RolloutRow| {
            seen += 1;
            seen <= self.traces
        };
        EpisodeRows::visit(journal.store(), &files, is_among_first, |row, episode| {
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

/// MLflow and TensorBoard have one axis. The warmed-up policy is step 0 of RL's, and what came before has its phase in its name.
pub(crate) fn metric(MetricRow { phase, step, name, value, .. }: MetricRow, at: u64) -> Metric {
    let is_on_axis = phase == Phase::Rl || (PolicyId { phase, step }) == PolicyId::SFT;
    Metric { name: if is_on_axis { name } else { format!("{phase}/{name}") }, step, value, at }
}

/// Sends a pipeline's run, if its settings name a server. An outage only delays what is sent.
#[doc(hidden)]
pub fn send_to_mlflow(settings: &MlflowSettings, journal: &Journal, progress: &dyn Progress) {
    let MlflowSettings { url: Some(url), api_key_env, experiment, traces } = settings else { return };
    let tracking = Tracking { url, api_key_env: api_key_env.as_deref(), experiment, traces: *traces };
    if let Err(error) = tracking.send_run(journal, &|line| progress.note(line)) {
        progress.note(&format!("mlflow: not sent, and training goes on: {error:#}"));
    }
}
