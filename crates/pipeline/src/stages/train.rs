//! `train`: one PPO update for each step whose advantages are in.

use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use rollbook_core::refuse;
use rollbook_store::Draft;
use rollbook_train::{Clip, Objective, Schedule};

use super::batch::{Batch, StoredStep};
use super::update_metrics::{self, MISMATCH, Metrics, value};
use crate::event::Event;
use crate::reward::is_file;
use crate::round::Point;
use crate::run::Run;

impl Run<'_> {
    /// Where several steps are waiting, each is read while the one before it is trained.
    pub(crate) fn train(&mut self) -> Result<bool> {
        let (mut has_worked, mut ahead) = (false, None::<(usize, JoinHandle<_>)>);
        loop {
            let step = self.ledger.trained_steps() + 1;
            if step <= self.settings().train.steps {
                self.check_reward()?;
            }
            let Some((_, reading)) = ahead.take().filter(|(own, _)| *own == step).or_else(|| self.start_reading(step))
            else {
                return Ok(has_worked);
            };
            let stored = reading.join().map_err(|_| anyhow!("reading step {step} failed"))??;
            ahead = self.start_reading(step + 1);
            self.train_step(step, stored)?;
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
        let (store, metrics, filter) = (self.store.clone(), scripts.step_metrics.clone(), scripts.filter.clone());
        Some((step, std::thread::spawn(move || StoredStep::read(&store, files, &metrics, &filter))))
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
                if is_file(&self.settings().score.reward) { &now.place } else { &now.name },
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
        let mut draft = Event::Train { step, made_policy, reward: scripts.reward.label() }.draft(None)?;
        let mut metrics = batch.metrics();
        if made_policy {
            metrics.extend(self.update(step, &mut batch, &mut draft)?);
        }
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

    /// Updates the latest policy, and adds the new one to `draft`.
    fn update(&self, step: usize, batch: &mut Batch, draft: &mut Draft) -> Result<Metrics> {
        let (train, started) = (&self.settings().train, Instant::now());
        let mut learner = self.learner(self.ledger.latest_policy(), true)?;
        let schedule = Schedule { peak: train.learning_rate, warmup: train.warmup_steps, total: None };
        let adamw = self.adamw(schedule.rate(learner.updates() + 1));
        let objective = Objective::Ppo(Clip { low: train.clip_low, high: train.clip_high });
        let updating = Instant::now();
        let update = learner.update(&batch.examples, objective, self.settings().optimizer.micro_batch_tokens, adamw)?;
        let mut effort = self.resources.effort.borrow_mut();
        effort.seconds += updating.elapsed().as_secs_f64();
        effort.computed_tokens += update.computed_tokens;

        let mut metrics = update_metrics::of_update(&batch.examples, &update, adamw);
        metrics.extend(update_metrics::of_ratios(&batch.examples, &update, |example| batch.is_fresh(example)));
        if let Some(mismatch) = value(&metrics, MISMATCH).filter(|&mismatch| mismatch > train.max_mismatch) {
            bail!(
                "step {step} was not trained: on the same weights, the sampler's and the trainer's log-probabilities differ by {mismatch:.1e} nats a token, \
                 and train.max_mismatch is {:e}; check that both ran on the same kind of device, in the same model.precision",
                train.max_mismatch
            );
        }
        batch.record(&update);
        self.add_policy(draft, Point::rl(step), learner.as_ref())?;
        metrics.push(("timing_s/training".to_owned(), started.elapsed().as_secs_f64()));
        Ok(metrics)
    }
}
