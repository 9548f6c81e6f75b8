//! `eval`: success on held-out tasks. The validation split chooses the best policy; the test split only reports.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use anyhow::Result;
use rollbook_core::{Split, Task, list_counts};
use rollbook_journal::{Event, Journal, Pin, PolicyChoice, RolloutSet, Round, Success};
use rollbook_query::Snapshot;
use rollbook_reward::{ScorerFailed, is_success, score_set, score_unless_down};
use rollbook_store::rows::{RewardRow, RolloutRow, TaskRow};

use crate::context::Context;
use crate::learner::LazyLearner;
use crate::metrics::{self, Metrics};
use crate::scripts::{SUCCESS_METRICS, Scripts};
use crate::worker::{Plan, Worker};

/// A round that cannot be scored is postponed. It is tried again by each new process, and beside each later round.
pub(crate) fn eval(
    context: &Context<'_>,
    journal: &mut Journal,
    learner: &mut LazyLearner,
    worker: &mut Worker,
) -> Result<bool> {
    let is_first_call = !std::mem::replace(&mut worker.has_evaluated, true);
    let mut tried = HashSet::new();
    let mut failure = None;
    while !context.stop.is_due() {
        let may_retry = failure.is_none() && (is_first_call || !tried.is_empty());
        let mut postponed = journal.postponed_rounds().into_iter().map(|(round, _)| round);
        let retry = postponed.find(|round| may_retry && !tried.contains(round));
        let Some(round) = journal.due_rounds(context.settings().limits()).first().copied().or(retry) else { break };
        tried.insert(round);
        match evaluate(context, journal, learner, worker, round) {
            Err(error) if error.is::<ScorerFailed>() => failure = Some(error),
            outcome => outcome?,
        }
    }
    failure.filter(|_| !context.settings().eval.skip_failed).map_or(Ok(!tried.is_empty()), Err)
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
    journal.check_comparable(plan.sampling)?;
    let started = Instant::now();
    worker.sample(context, journal, learner, &plan)?;
    if !journal.is_sampled(round) {
        return Ok(());
    }

    // Another process may have replaced the evaluation while this one sampled.
    journal.check_pin(Pin::Evaluation, &context.scripts().evaluation.label())?;
    let replaced = journal.replaced_evaluations();
    let prefix = journal.metric_prefix(split);
    let (cause, outcome) = match measure(context, journal, &plan) {
        Ok(Ok(Measured { success, by_task, metrics })) => {
            let mut named = Vec::from_iter(metrics.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)));
            if split == Split::Val && replaced == 0 {
                named.push(("timing_s/eval".to_owned(), started.elapsed().as_secs_f64()));
            }
            let mut draft =
                Event::Eval { round, success, replaced, by_task: Some(serde_json::to_string(&by_task)?) }.draft()?;
            draft.add_rows(&metrics::rows(&context.pipeline, policy.phase, policy.step, named))?;
            if journal.commit(&draft)? {
                let unscored = match plan.tasks.len().saturating_sub(success.tasks) {
                    0 => String::new(),
                    count => format!("; {count} more could not be scored"),
                };
                context.progress.note(&format!(
                    "eval: {policy} succeeds on {success} of {} {split} tasks{unscored}",
                    success.tasks
                ));
            }
            return Ok(());
        }
        Ok(Err(cause)) => (cause, Ok(())),
        Err(error) if error.is::<ScorerFailed>() => (format!("{error:#}"), Err(error)),
        Err(error) => return Err(error),
    };
    context.progress.note(&format!("eval: {policy} on {split} stays pending, and the run goes on: {cause}"));
    if journal.postponed_rounds().iter().all(|(postponed, _)| *postponed != round) {
        journal.commit(&Event::Postpone { round, replaced, cause }.draft()?)?;
    }
    outcome
}

struct Measured {
    success: Success,
    /// These are in the order of the plan's tasks.
    by_task: Vec<Option<f64>>,
    metrics: Metrics,
}

/// Scores a round that has been sampled, or says why it has no success rate.
fn measure(context: &Context<'_>, journal: &mut Journal, plan: &Plan) -> Result<Result<Measured, String>> {
    let Scripts { evaluation, reward, held_out_metrics, .. } = context.scripts();
    let set = RolloutSet::Round(plan.round);
    if journal.is_lost(set) {
        return Ok(Err(
            "a file of its rollouts cannot be read; restore the one that `rollbook verify` names, or go on in a fork"
                .to_owned(),
        ));
    }
    if !score_unless_down(evaluation, journal, set, context.progress)? {
        return Ok(Err(format!(
            "{} failed on most of its rollouts, or gave no score that could be read",
            evaluation.place
        )));
    }
    score_set(reward, journal, set, context.progress)?;
    let keys = [evaluation.key(), reward.key()];
    let snapshot =
        Snapshot::for_stage(journal.store(), journal.set_files(set, |key| keys.iter().any(|wanted| wanted == key)));
    let scores: Vec<RewardRow> = journal.derived(set, &evaluation.key(), |_| true)?;
    let mut metrics = snapshot.metrics(held_out_metrics, &SUCCESS_METRICS)?;
    let by_task = success_by_task(&plan.tasks, &journal.store().rows(snapshot.files())?, &scores);
    let tasks = by_task.iter().flatten().count();
    let ([Some(rate), Some(low), Some(high)], 1..) =
        (SUCCESS_METRICS.map(|name| metrics::value(&metrics, name)), tasks)
    else {
        let reasons = Vec::from_iter(scores.iter().filter_map(|row| Some(row.missing_reason?.to_string())));
        let reasons = list_counts(reasons.iter().map(String::as_str));
        return Ok(Err(format!(
            "it has no success rate: {} scored {tasks} of its tasks (rollouts with no score: {reasons}). Its rollouts are not \
             sampled again, so mend the evaluation and pass --accept-evaluation, or mend the episodes in a fork",
            evaluation.place
        )));
    };
    let details = metrics::breakdown(&snapshot)?.into_iter().map(|detail| (detail.name, detail.value));
    metrics::add_missing(&mut metrics, metrics::of_rollouts(&snapshot)?.into_iter().chain(details));
    Ok(Ok(Measured { success: Success { rate, low, high, tasks }, by_task, metrics }))
}

fn success_by_task(tasks: &[Task], rollouts: &[RolloutRow], scores: &[RewardRow]) -> Vec<Option<f64>> {
    let scores: HashMap<_, _> = scores.iter().filter_map(|row| Some((&row.rollout_id, row.reward?))).collect();
    let mut outcomes = HashMap::<_, Vec<f64>>::new();
    for (rollout, &score) in rollouts.iter().filter_map(|rollout| Some((rollout, scores.get(&rollout.rollout_id)?))) {
        outcomes.entry(&rollout.task_id).or_default().push(is_success(score).into());
    }
    tasks.iter().map(|task| outcomes.get(&task.task_id).map(|outcomes| metrics::mean(outcomes))).collect()
}
