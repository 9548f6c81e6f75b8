//! `eval`: success on held-out tasks. The validation split chooses the best policy; the test split only reports.

use std::time::Instant;

use anyhow::Result;
use rollbook_core::{Sampling, Split, refuse};
use rollbook_journal::{Event, Journal, PolicyChoice, RolloutSet, Round, Success};
use rollbook_query::Snapshot;
use rollbook_store::rows::{RolloutRow, TaskRow};

use super::score::score_set;
use crate::context::Context;
use crate::learner::LazyLearner;
use crate::metrics;
use crate::scripts::SUCCESS_METRICS;
use crate::worker::{Plan, Worker};

pub(crate) fn eval(
    context: &Context<'_>,
    journal: &mut Journal,
    learner: &mut LazyLearner,
    worker: &mut Worker,
) -> Result<bool> {
    let mut has_worked = false;
    while let Some(&round) = journal.due_rounds(context.settings().limits()).first()
        && !context.stop.is_due()
    {
        evaluate(context, journal, learner, worker, round)?;
        has_worked = true;
    }
    Ok(has_worked)
}

/// Evaluates the policy at `place` on each held-out split that lacks it.
pub(crate) fn eval_policy(
    context: &Context<'_>,
    journal: &mut Journal,
    learner: &mut LazyLearner,
    worker: &mut Worker,
    place: &str,
) -> Result<bool> {
    let run = journal.run();
    let place = place.strip_prefix(run).and_then(|rest| rest.strip_prefix(['@', '/'])).unwrap_or(place);
    let policy = PolicyChoice { run, place }.find(journal.store())?.policy;
    let mut splits = vec![Split::Val, Split::Test];
    splits.retain(|&split| journal.success(policy, split).is_none());
    for &split in &splits {
        evaluate(context, journal, learner, worker, Round { policy, split })?;
    }
    Ok(!splits.is_empty())
}

fn evaluate(
    context: &Context<'_>,
    journal: &mut Journal,
    learner: &mut LazyLearner,
    worker: &mut Worker,
    round: Round,
) -> Result<()> {
    let Round { policy, split } = round;
    // Appended tasks are left out, or a later policy could be the best only because its tasks were easier.
    let tasks = journal.first_tasks()?;
    let plan = Plan {
        round,
        policy,
        tasks: tasks.iter().filter(|task| task.split == Some(split)).map(TaskRow::task).collect(),
        group_size: context.settings().eval.group_size,
        sampling: context.settings().eval_sampling(),
    };
    check_comparable(journal, plan.sampling)?;
    let started = Instant::now();
    worker.sample(context, journal, learner, &plan)?;
    if !journal.is_sampled(round) {
        return Ok(());
    }

    let scripts = context.scripts();
    let set = RolloutSet::Round(round);
    score_set(&scripts.evaluation, journal, set, context.progress)?;
    score_set(&scripts.reward, journal, set, context.progress)?;
    let keys = [scripts.evaluation.key(), scripts.reward.key()];
    let snapshot =
        Snapshot::for_stage(journal.store(), journal.set_files(set, |key| keys.iter().any(|wanted| wanted == key)));
    let mut measured = snapshot.metrics(&scripts.held_out_metrics, &SUCCESS_METRICS)?;
    let details = metrics::breakdown(&snapshot)?.into_iter().map(|detail| (detail.name, detail.value));
    metrics::add_missing(&mut measured, metrics::of_rollouts(&snapshot)?.into_iter().chain(details));
    let [Some(rate), Some(low), Some(high)] = SUCCESS_METRICS.map(|name| metrics::value(&measured, name)) else {
        refuse!("{round} has no success rate: {} scored none of its rollouts", scripts.evaluation.place);
    };
    let tasks = metrics::value(&measured, "num_tasks").map_or(plan.tasks.len(), |count| count as usize);
    let success = Success { rate, low, high, tasks };

    let mut measured = Vec::from_iter(measured.into_iter().map(|(name, value)| (format!("{split}/{name}"), value)));
    if split == Split::Val {
        measured.push(("timing_s/eval".to_owned(), started.elapsed().as_secs_f64()));
    }
    let mut draft = Event::Eval { round, success }.draft()?;
    draft.add_rows(&metrics::rows(&context.pipeline, policy.phase, policy.step, measured))?;
    if journal.commit(&draft)? {
        context.progress.note(&format!("eval: {policy} succeeds on {success} of {tasks} {split} tasks"));
    }
    Ok(())
}

/// Every policy is sampled as the first was, or a lower temperature would pass for learning.
fn check_comparable(journal: &Journal, now: Sampling) -> Result<()> {
    let Some(&policy) = journal.policies().first() else { return Ok(()) };
    let first = journal.set_files(RolloutSet::Round(Round { policy, split: Split::Val }), |_| false);
    let Some(RolloutRow { temperature: Some(temperature), top_p: Some(top_p), top_k: Some(top_k), .. }) =
        journal.store().rows(&first)?.pop()
    else {
        return Ok(());
    };
    if now != (Sampling { temperature, top_p, top_k }) {
        refuse!(
            "the run's policies have been evaluated with eval.temperature = {temperature}, eval.top_p = {top_p} and eval.top_k = {top_k}; set those, so that they stay comparable"
        );
    }
    Ok(())
}
