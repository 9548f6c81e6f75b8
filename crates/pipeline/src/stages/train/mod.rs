//! `train`: a new policy for each step whose advantages are in.

mod admission;
mod batch;
mod batch_metrics;
mod mismatch;
mod retention;

use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Result, anyhow};
use rollbook_core::{Phase, refuse};
use rollbook_journal::{Event, Journal, PolicyId};
use rollbook_reward::Reward;
use rollbook_reward::in_force::replaced_reward;
use rollbook_settings::{Reference, Settings};
use rollbook_store::Draft;
use rollbook_train::{Learner, Objective, RouteCounts, Under, Update};

use self::batch::{Batch, StoredStep};
pub(crate) use self::mismatch::Mismatch;
use crate::context::Context;
use crate::curriculum::Curriculum;
use crate::file::Pipeline;
use crate::learner::{LazyLearner, stored_adapter};
use crate::metrics::{self, Metrics};
use crate::new_policy;
use crate::pins::new_settings;

/// Where several steps are waiting, each is read while the one before it is trained.
pub(crate) fn train(context: &Context<'_>, journal: &mut Journal, learner: &mut LazyLearner) -> Result<bool> {
    let mut has_worked = false;
    let mut ahead: Option<Reading> = None;
    loop {
        let step = journal.trained_steps() + 1;
        if context.stop.is_due() || journal.is_trained(context.settings().limits()) {
            journal.pass_gates()?;
            return Ok(has_worked);
        }
        check_may_train(&context.scripts().reward, journal)?;
        let reading = ahead.take().filter(|reading| reading.step == step);
        let Some(reading) = reading.or_else(|| Reading::start(&context.pipeline, journal, step)) else {
            return Ok(has_worked);
        };
        let stored = reading.thread.join().map_err(|_| anyhow!("reading step {step} failed"))??;
        ahead = Reading::start(&context.pipeline, journal, step + 1);
        if let Err(error) = train_step(context, journal, learner, step, stored) {
            // Another trainer may be so far ahead that it has deleted the state that this one wanted.
            let is_overtaken = journal.catch_up().is_ok() && journal.trained_steps() >= step;
            if !is_overtaken {
                return Err(error);
            }
        }
        has_worked = true;
    }
}

/// Turns a step's rollouts into a batch, updates the policy on it, and commits all of that at once.
fn train_step(
    context: &Context<'_>,
    journal: &mut Journal,
    learner: &mut LazyLearner,
    step: usize,
    mut stored: StoredStep,
) -> Result<()> {
    let pipeline = &context.pipeline;
    let tasks = context.tasks(journal)?;
    let of_rollouts = std::mem::take(&mut stored.metrics);
    let mut batch = Batch::new(pipeline, journal, &tasks, step, stored)?;
    let mut of_trainer = batch_metrics::of_batch(&batch);

    // A step with nothing to train on is still consumed, so that the run moves on to other tasks.
    let made_policy = !batch.examples.is_empty();
    let reward = pipeline.scripts.reward.label();
    let settings = new_settings(pipeline, journal);
    let limits = pipeline.settings.limits();
    let revisions = journal.revisions();
    let mut draft = Event::Train { step, made_policy, reward, limits, revisions, settings }.draft()?;
    if made_policy {
        of_trainer.extend(update_policy(context, journal, learner, step, &mut batch, &mut draft)?);
    }

    let seconds =
        ["timing_s/rollout", "timing_s/training"].iter().filter_map(|name| metrics::value(&of_trainer, name)).sum();
    let epoch = Curriculum::new(pipeline, journal, &tasks)?.epoch(step)?;
    of_trainer.extend(metrics::named([
        ("training/global_step", step as f64),
        ("training/epoch", epoch),
        ("timing_s/step", seconds),
    ]));
    if let Some((name, _)) = of_rollouts.iter().find(|(name, _)| metrics::value(&of_trainer, name).is_some()) {
        refuse!(
            "{}: the trainer writes the metric `{name}` itself; use another name",
            pipeline.scripts.step_metrics.place
        );
    }
    let mean_reward =
        metrics::value(&of_rollouts, "rollout/reward/mean").map_or(String::new(), |mean| format!("reward {mean:.2}, "));
    draft.add_rows(&batch.rows)?;
    draft.add_rows(&metrics::rows(pipeline, Phase::Rl, step, [of_rollouts, of_trainer].concat()))?;
    if journal.commit(&draft)? {
        if made_policy {
            learner.committed(PolicyId::rl(step));
        }
        context.progress.note(&format!("step {step}: {mean_reward}{}", batch_metrics::summary(&batch)));
    }
    Ok(())
}

/// Updates the latest policy on `batch`, and adds the new one to `draft`.
fn update_policy(
    context: &Context<'_>,
    journal: &Journal,
    lazy: &mut LazyLearner,
    step: usize,
    batch: &mut Batch,
    draft: &mut Draft,
) -> Result<Metrics> {
    let settings = context.settings();
    let token_budget = settings.optimizer.micro_batch_tokens;
    let started = Instant::now();
    let learner = lazy.for_update(context, journal, journal.latest_policy())?;
    let loaded = Instant::now();

    // A KL penalty holds the trainer to a frozen reference policy.
    if settings.train.kl_coefficient > 0.0 {
        let reference = stored_adapter(journal, reference_policy(settings, journal))?;
        let logprobs = learner.logprobs_routed(
            Under::Stored(reference.as_ref()),
            &Vec::from_iter(&batch.examples),
            &batch.routes,
            token_budget,
        )?;
        batch.examples.iter_mut().zip(logprobs).for_each(|(example, logprobs)| example.reference = logprobs);
    }
    // The weights move between updates, so later ones must be told where the step began.
    if settings.train.updates_per_step > 1 {
        let logprobs =
            learner.logprobs_routed(Under::Current, &Vec::from_iter(&batch.examples), &batch.routes, token_budget)?;
        batch.examples.iter_mut().zip(logprobs).for_each(|(example, logprobs)| example.proximal = logprobs);
    }
    let (update, route_counts) = optimize(settings, learner, batch).map_err(|error| batch.blame_reward(error))?;
    let updating = loaded.elapsed();
    tracing::debug!(step, examples = batch.examples.len(), update.computed_tokens, update.grad_norm, "updated");

    let mismatches = mismatch::check(settings, journal, learner, step, batch, &update)?;
    let mut measured = metrics::of_update(&batch.examples, &update, settings.rl_schedule().rate(learner.updates()));
    measured.extend(batch_metrics::of_ratios(&batch.examples, &update, &mismatches));
    measured.extend(batch_metrics::of_routes(route_counts));
    batch.record(&update);

    let saving = Instant::now();
    new_policy::add(context, journal, learner, PolicyId::rl(step), draft)?;
    let saved_in = saving.elapsed().as_secs_f64();
    retention::expire_optimizers(settings, journal, step, draft);
    // Samplers read the checkpoint itself, so saving it is also what updates them.
    measured.extend(metrics::named([
        ("timing_s/save_checkpoint", saved_in),
        ("timing_s/policy_update", saved_in),
        ("timing_s/training", started.elapsed().as_secs_f64()),
    ]));
    lazy.effort.seconds += updating.as_secs_f64();
    lazy.effort.computed_tokens += update.computed_tokens;
    Ok(measured)
}

/// Makes one optimizer step on each minibatch of whole groups, and reports them as one update.
fn optimize(settings: &Settings, learner: &mut dyn Learner, batch: &Batch) -> Result<(Update, RouteCounts)> {
    let groups = batch.groups();
    let minibatches = settings.train.updates_per_step.min(groups.len());
    let objective = Objective::Rl(settings.loss());
    let mut total = Update::default();
    let mut route_counts = RouteCounts::default();
    for minibatch in 1..=minibatches {
        let end = groups[..minibatch * groups.len() / minibatches].iter().map(|group| group.len()).sum();
        let examples = &batch.examples[total.measured.len()..end];
        let adamw = settings.adamw(settings.rl_schedule().rate(learner.updates() + 1));
        let (update, counts) =
            learner.update_routed(examples, &batch.routes, objective, settings.optimizer.micro_batch_tokens, adamw)?;
        route_counts += counts;
        total.grad_norm += update.grad_norm / minibatches as f64;
        total.computed_tokens += update.computed_tokens;
        for (example, mut measured) in examples.iter().zip(update.measured) {
            measured.loss /= minibatches as f64;
            if !example.proximal.is_empty() {
                measured.logprobs.clone_from(&example.proximal);
            }
            total.measured.push(measured);
        }
    }
    Ok((total, route_counts))
}

fn reference_policy(settings: &Settings, journal: &Journal) -> PolicyId {
    let is_warmed_up = journal.maker(PolicyId::SFT).policies().contains(&PolicyId::SFT);
    if is_warmed_up && settings.train.kl_reference == Reference::Sft { PolicyId::SFT } else { PolicyId::BASE }
}

/// A step that is being read from the store, beside the trainer.
struct Reading {
    step: usize,
    thread: JoinHandle<Result<StoredStep>>,
}

impl Reading {
    /// Gives `None` if the step is not ready to be trained.
    fn start(pipeline: &Pipeline, journal: &Journal, step: usize) -> Option<Self> {
        let scripts = &pipeline.scripts;
        if step > pipeline.settings.train.steps || !journal.has_derived(step, &scripts.advantage_key()) {
            return None;
        }
        let files = journal.batch_files(step, &[scripts.reward.key(), scripts.advantage_key()]);
        let store = journal.store().clone();
        let metrics = scripts.step_metrics.clone();
        let parent = Some(journal.sampler_of(journal.sets_of(step)[0]).to_owned()).filter(|run| run != journal.run());
        Some(Self { step, thread: std::thread::spawn(move || StoredStep::read(&store, files, &metrics, parent)) })
    }
}

/// Refuses to train under a changed reward, or past an open gate.
pub(crate) fn check_may_train(reward: &Reward, journal: &Journal) -> Result<()> {
    // What the old reward taught is still in the policy, and only the user knows whether that is wanted.
    if let Some(old) = replaced_reward(reward, journal) {
        let run = journal.run();
        refuse!(
            "the reward changed: the run `{run}` has trained on {old} up to step {}, and the pipeline now has {}. \
             Pass --accept-reward to continue under it, or fork with `run --from {run}@STEP`; \
             `rollbook rescore --run {run} --reward {} --against {old}` suggests the step",
            journal.trained_steps(),
            reward.label(),
            reward.as_flag(),
        );
    }
    journal.pass_gates()
}
