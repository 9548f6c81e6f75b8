//! The part of `train` that moves the weights.

use std::time::Instant;

use anyhow::{Context, Result};
use rollbook_journal::Point;
use rollbook_settings::Reference;
use rollbook_store::Draft;
use rollbook_train::{AdamWSettings, Learner, Objective, Schedule, Under, Update};

use super::batch::Batch;
use super::update_metrics::{self, Metrics, log_ratios, mean};
use crate::run::Run;

/// Sampler and trainer disagree on the same weights, which no further try can mend.
#[derive(Debug)]
pub(crate) struct Mismatch {
    step: usize,
    gap: f64,
    limit: f64,
}

impl std::fmt::Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { step, gap, limit } = self;
        write!(
            f,
            "step {step} was not trained: on the same weights, the sampler's and the trainer's log-probabilities differ by {gap:.1e} nats a token, \
             and train.max_mismatch is {limit:e}; check that both ran on the same kind of device, in the same model.precision, \
             and that vLLM has --logprobs-mode processed_logprobs. \
             Then leave these rollouts behind with `run --from RUN@{} --set from.rollouts=false`",
            step - 1
        )
    }
}

impl std::error::Error for Mismatch {}

impl Run<'_> {
    /// Updates the latest policy, and adds the new one to `draft`.
    pub(super) fn update(&self, step: usize, batch: &mut Batch, draft: &mut Draft) -> Result<Metrics> {
        let (started, mut learner) = (Instant::now(), self.learner(self.ledger.latest_policy(), true)?);
        let updating = Instant::now();
        self.anchor(&**learner, batch)?;
        let (update, adamw) = self.descend(&mut **learner, batch)?;
        let mut effort = self.resources.effort.borrow_mut();
        effort.seconds += updating.elapsed().as_secs_f64();
        effort.computed_tokens += update.computed_tokens;

        let mismatches = self.mismatches(step, &**learner, batch, &update)?;
        let mut metrics = update_metrics::of_update(&batch.examples, &update, adamw);
        metrics.extend(update_metrics::of_ratios(&batch.examples, &update, &mismatches));
        batch.record(&update);
        let saving = Instant::now();
        self.add_policy(draft, Point::rl(step), learner.as_ref())?;
        // Samplers read the checkpoint itself, so saving it is also what updates them.
        metrics.extend(
            ["save_checkpoint", "policy_update"]
                .map(|name| (format!("timing_s/{name}"), saving.elapsed().as_secs_f64())),
        );
        self.expire_optimizers(step, draft);
        metrics.push(("timing_s/training".to_owned(), started.elapsed().as_secs_f64()));
        Ok(metrics)
    }

    /// Gives the examples the log-probabilities of the policies that the loss holds the trainer to.
    fn anchor(&self, learner: &dyn Learner, batch: &mut Batch) -> Result<()> {
        let (train, budget) = (&self.settings().train, self.settings().optimizer.micro_batch_tokens);
        if train.kl_coefficient > 0.0 {
            let is_warmed_up = self.ledger.maker(Point::SFT).policies().contains(&Point::SFT);
            let reference = if is_warmed_up && train.kl_reference == Reference::Sft { Point::SFT } else { Point::BASE };
            let under = crate::resources::stored_adapter(&self.ledger, reference)?;
            let found = learner.logprobs(Under::Stored(under.as_ref()), &Vec::from_iter(&batch.examples), budget)?;
            batch.examples.iter_mut().zip(found).for_each(|(example, found)| example.reference = found);
        }
        if train.updates_per_step > 1 {
            let found = learner.logprobs(Under::Current, &Vec::from_iter(&batch.examples), budget)?;
            batch.examples.iter_mut().zip(found).for_each(|(example, found)| example.proximal = found);
        }
        Ok(())
    }

    /// One optimizer step for each part of the groups. Returns them as one, with the last's settings.
    fn descend(&self, learner: &mut dyn Learner, batch: &Batch) -> Result<(Update, AdamWSettings)> {
        let (settings, groups) = (self.settings(), batch.groups());
        let schedule =
            Schedule { peak: settings.train.learning_rate, warmup: settings.train.warmup_steps, total: None };
        let (parts, mut whole) = (settings.train.updates_per_step.min(groups.len()), Update::default());
        for part in 1..=parts {
            let end = groups[..part * groups.len() / parts].iter().map(|group| group.len()).sum();
            let (examples, adamw) =
                (&batch.examples[whole.measured.len()..end], self.adamw(schedule.rate(learner.updates() + 1)));
            let update = learner.update(
                examples,
                Objective::Rl(settings.loss()),
                settings.optimizer.micro_batch_tokens,
                adamw,
            )?;
            whole.grad_norm += update.grad_norm / parts as f64;
            whole.computed_tokens += update.computed_tokens;
            for (example, mut measured) in examples.iter().zip(update.measured) {
                measured.loss /= parts as f64;
                if !example.proximal.is_empty() {
                    measured.logprobs.clone_from(&example.proximal);
                }
                whole.measured.push(measured);
            }
        }
        Ok((whole, self.adamw(schedule.rate(learner.updates()))))
    }

    /// The gaps between sampler and trainer on the same weights, unless they are too wide. Stale rollouts would
    /// hide one as drift, so each step scores one of its stale groups under the adapter that sampled it.
    fn mismatches(&self, step: usize, learner: &dyn Learner, batch: &Batch, update: &Update) -> Result<Vec<f64>> {
        let fresh = batch.examples.iter().zip(&update.measured).filter(|(example, _)| batch.is_fresh(example));
        let fresh = Vec::from_iter(fresh.flat_map(|(example, own)| log_ratios(example, &own.logprobs)).map(f64::abs));
        let (mut stale, mut probed) = (batch.groups(), Vec::new());
        stale.retain(|group| !batch.is_fresh(&group[0]));
        if let Some(&group) = step.checked_rem(stale.len()).map(|index| &stale[index]) {
            let sampler = batch.sampler(&group[0]).and_then(|version| self.ledger.policy_named(version));
            let adapter = crate::resources::stored_adapter(
                &self.ledger,
                sampler.context("a rollout's policy is not in the store")?,
            )?;
            let budget = self.settings().optimizer.micro_batch_tokens;
            let found = learner.logprobs(Under::Stored(adapter.as_ref()), &Vec::from_iter(group), budget)?;
            probed.extend(group.iter().zip(&found).flat_map(|(example, own)| log_ratios(example, own)).map(f64::abs));
        }
        let (gap, limit) = (mean(&fresh).max(mean(&probed)), self.settings().train.max_mismatch);
        if gap > limit {
            return Err(Mismatch { step, gap, limit }.into());
        }
        Ok([fresh, probed].concat())
    }
}
