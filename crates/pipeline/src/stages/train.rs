//! `train`: a new policy for each step whose advantages are in.

use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
use rollbook_core::refuse;
use rollbook_journal::{Event, Point};

use super::batch::StoredStep;
use super::update_metrics::{named, value};
use crate::run::Run;

impl Run<'_> {
    /// Where several steps are waiting, each is read while the one before it is trained.
    pub(crate) fn train(&mut self) -> Result<bool> {
        let (mut has_worked, mut ahead) = (false, None::<(usize, JoinHandle<_>)>);
        loop {
            let step = self.ledger.trained_steps() + 1;
            if self.stop.is_due() || self.ledger.is_trained(self.settings().limits()) {
                return self.pass_gates().map(|()| has_worked);
            }
            self.check_reward().and_then(|()| self.pass_gates())?;
            let Some((_, reading)) = ahead.take().filter(|(own, _)| *own == step).or_else(|| self.start_reading(step))
            else {
                return Ok(has_worked);
            };
            let stored = reading.join().map_err(|_| anyhow!("reading step {step} failed"))??;
            ahead = self.start_reading(step + 1);
            let outcome = self.train_step(step, stored);
            // Another trainer may be so far ahead that it has deleted the state that this one wanted.
            if outcome.is_err() && (self.ledger.catch_up().is_err() || self.ledger.trained_steps() < step) {
                outcome?;
            }
            has_worked = true;
        }
    }

    /// `None` if the step is not ready to be trained.
    fn start_reading(&self, step: usize) -> Option<(usize, JoinHandle<Result<StoredStep>>)> {
        let scripts = &self.pipeline.scripts;
        if step > self.settings().train.steps || !self.ledger.has_derived(step, &scripts.advantage_key()) {
            return None;
        }
        let keys = [scripts.reward.key(), scripts.advantage_key()];
        let of_lot = |lot| self.ledger.owner(step).lot_files(lot, |key| keys.iter().any(|own| own == key));
        let mut files: Vec<_> = self.ledger.lots_of(step).into_iter().flat_map(of_lot).collect();
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup_by(|a, b| a.path == b.path);
        let (store, metrics) = (self.store.clone(), scripts.step_metrics.clone());
        Some((step, std::thread::spawn(move || StoredStep::read(&store, files, &metrics))))
    }

    /// What the old reward taught is still in the policy, and only the user knows whether that is wanted.
    pub(crate) fn check_reward(&self) -> Result<()> {
        let (run, now) = (self.ledger.run(), &self.pipeline.scripts.reward);
        match self.ledger.reward_in_force() {
            Some(then) if !then.ends_with(&now.version) => refuse!(
                "the reward changed: the run `{run}` has trained on {then} up to step {}, and the pipeline now has {}. \
                 Pass --accept-reward to continue under it, or fork with `run --from {run}@STEP`; \
                 `rollbook rescore --run {run} --reward {} --against {then}` suggests the step",
                self.ledger.trained_steps(),
                now.label(),
                now.as_flag(),
            ),
            _ => Ok(()),
        }
    }

    /// Lets training continue under the pipeline's reward, if that has changed.
    pub fn accept_reward(&mut self) -> Result<()> {
        self.ledger.catch_up()?;
        while self.check_reward().is_err() {
            let (number, reward) = (self.ledger.events().len(), self.pipeline.scripts.reward.label());
            self.ledger.commit(&Event::AcceptReward { number, reward }.draft(None)?)?;
        }
        Ok(())
    }

    /// A step with nothing to train on is still consumed, so that the run moves on to other tasks.
    fn train_step(&mut self, step: usize, mut stored: StoredStep) -> Result<()> {
        let (scripts, of_rollouts) = (&self.pipeline.scripts, std::mem::take(&mut stored.metrics));
        let mut batch = self.batch(step, stored)?;

        let made_policy = !batch.examples.is_empty();
        let (reward, limits) = (scripts.reward.label(), self.settings().limits());
        let mut draft = Event::Train { step, made_policy, reward, limits }.draft(None)?;
        let mut metrics = batch.metrics();
        if made_policy {
            metrics.extend(self.update(step, &mut batch, &mut draft)?);
        }
        let seconds = ["timing_s/rollout", "timing_s/training"].iter().filter_map(|name| value(&metrics, name)).sum();
        metrics.extend(named([
            ("training/global_step", step as f64),
            ("training/epoch", self.epoch(step)?),
            ("timing_s/step", seconds),
        ]));
        if let Some((name, _)) = of_rollouts.iter().find(|(name, _)| value(&metrics, name).is_some()) {
            refuse!("{}: the trainer writes the metric `{name}` itself; use another name", scripts.step_metrics.place);
        }
        let reward =
            value(&of_rollouts, "rollout/reward/mean").map_or(String::new(), |mean| format!("reward {mean:.2}, "));
        draft.add_rows(&batch.rows)?;
        draft.add_rows(&self.metric_rows(Point::rl(step), of_rollouts.into_iter().chain(metrics)))?;
        if self.ledger.commit(&draft)? {
            if made_policy {
                self.resources.held.set(Some((Point::rl(step), true)));
            }
            self.progress.note(&format!("step {step}: {reward}{}", batch.summary()));
        }
        Ok(())
    }
}
