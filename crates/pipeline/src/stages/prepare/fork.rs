//! Starts a run from another's policy.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result};
use rollbook_core::{BlameInput, Phase, Progress, Split, refuse, staleness};
use rollbook_journal::{Event, Journal, OPTIMIZER, Origin, Pin, Pins, PolicyChoice, PolicyId, Round};
use rollbook_query::Snapshot;
use rollbook_settings::Settings;
use rollbook_store::Draft;
use rollbook_store::rows::TaskRow;

use super::tasks::first_change;
use crate::imitation::inherited_splits;

/// An adapter means something only under these.
const ADAPTER_PINS: [Pin; 4] = [Pin::ModelFiles, Pin::LoraRank, Pin::LoraAlpha, Pin::LoraExperts];
/// A rollout means something only under these.
const ROLLOUT_PINS: [Pin; 3] = [Pin::Environment, Pin::TemplateOptions, Pin::Quantize];

/// The last step that a fork shares with its parent, and the policy in force after it.
#[derive(Clone, Copy)]
pub(super) struct ForkPoint {
    pub step: usize,
    pub policy: PolicyId,
}

/// Opens the run that `from.policy` names, and makes it the journal's parent.
pub(super) fn find_parent(settings: &Settings, journal: &mut Journal) -> Result<Option<ForkPoint>> {
    let Some(text) = &settings.from.policy else { return Ok(None) };
    let found = PolicyChoice::parse(text).find(journal.store()).blame(format!("cannot fork from {text}"))?;
    let steps = settings.train.steps;
    if steps <= found.step {
        refuse!(
            "a fork from {text} begins with step {0}, and train.steps is {steps}; raise it, as with --set train.steps={0}",
            found.step + 1
        );
    }
    // On a second try, the parent that is there knows which of its files are lost.
    if journal.parent().is_none() {
        journal.set_parent(found.journal);
    }
    Ok(Some(ForkPoint { step: found.step, policy: found.policy }))
}

/// Checks that the fork fits its parent, and decides which of the parent's rollouts it reuses.
pub(super) fn origin(
    settings: &Settings,
    journal: &Journal,
    ForkPoint { step, policy }: ForkPoint,
    pins: &Pins,
    tasks: &[TaskRow],
    progress: &dyn Progress,
) -> Result<Origin> {
    let parent = journal.parent().context("a fork has no parent")?;
    let parent_pins = parent.pins().context("the parent is not prepared")?;
    let differs = |pin: &Pin| pin.among(parent_pins) != pin.among(pins);
    if let Some(pin) = ADAPTER_PINS.into_iter().find(differs) {
        let value = pin.among(parent_pins).unwrap_or("none");
        refuse!("a fork keeps {pin} of the run `{}`, which has {value}", parent.run());
    }
    let parent_tasks = parent.store().tasks(&parent.without_lost(parent.prepared_files()))?;
    if policy >= PolicyId::SFT && !parent_tasks.is_empty() {
        check_not_imitated(parent.maker(PolicyId::SFT), tasks)?;
    }

    let dropped = parent.dropped_tasks();
    let changed = match first_change(parent_tasks.iter().filter(|task| !dropped.contains(&task.task_id)), tasks) {
        Some(_) => Some("the tasks or their prompts".to_owned()),
        None if parent_tasks.is_empty() => Some("the stored tasks".to_owned()),
        None => ROLLOUT_PINS.into_iter().find(differs).map(|pin| pin.to_string()),
    };
    let may_reuse = settings.from.rollouts && changed.is_none();
    let reused_steps =
        if may_reuse { fresh_steps(parent, policy, settings.train.max_steps_off_policy) } else { Vec::new() };
    let reuse = match (changed, reused_steps.first().zip(reused_steps.last())) {
        _ if !settings.from.rollouts => "no rollouts are reused".to_owned(),
        (Some(what), _) => format!("no rollouts are reused, since {what} changed"),
        (None, Some((first, last))) => format!("step {} reuses the rollouts of its steps {first} to {last}", step + 1),
        (None, None) => "it has no rollouts within the staleness bound".to_owned(),
    };
    let version = parent.version(policy);
    progress.note(&format!("prepare: `{}` forks from {version}, with no warm-up of its own; {reuse}", journal.run()));
    Ok(Origin { run: parent.run().to_owned(), step, policy, reused_steps })
}

/// Gives the sampled steps of `parent` that `policy` could train on, in order.
fn fresh_steps(parent: &Journal, policy: PolicyId, max_staleness: usize) -> Vec<usize> {
    let descent = parent.descent(policy);
    let trainer = parent.version(policy);
    let is_fresh =
        |sampler| staleness(&descent, &trainer, &parent.version(sampler)).is_some_and(|age| age <= max_staleness);
    let steps = parent.events().iter().filter_map(|event| match *event {
        Event::Rollout { round, policy, .. } if round.split == Split::Train && is_fresh(policy) => {
            Some(round.policy.step)
        }
        _ => None,
    });
    BTreeSet::from_iter(steps)
        .into_iter()
        .filter(|&step| parent.is_sampled(Round::of_step(step)) && parent.is_drawn_from_present_tasks(step))
        .collect()
}

/// A warm-up kept clear only of the tasks that were held out when its run began.
fn check_not_imitated(warmed_up: &Journal, tasks: &[TaskRow]) -> Result<()> {
    let first = warmed_up.first_tasks()?;
    let first: HashSet<_> = first.iter().map(|task| &task.content_hash).collect();
    let is_new = |task: &&TaskRow| task.split > Some(Split::Train) && !first.contains(&task.content_hash);
    let new = Vec::from_iter(tasks.iter().filter(is_new).cloned());
    let run = warmed_up.run();
    let imitated = format!(
        "rollouts.rollout_id in (select rollout_id from batches where run_id = '{run}' and step = 0 and excluded_reason is null)"
    );
    if !new.is_empty()
        && let Some(row) =
            inherited_splits(&Snapshot::of_readable(warmed_up.store(), |_| {})?, &new, &imitated)?.first()
    {
        refuse!(
            "the task `{}` is held out here, but the warm-up of `{run}` trained on it, in {}; leave it out",
            row.task_id,
            row.rollout_id
        );
    }
    Ok(())
}

/// A fork gets its own copy of the optimizer's state, since its parent may delete that.
pub(super) fn inherit_optimizer(journal: &Journal, policy: PolicyId, draft: &mut Draft) -> Result<()> {
    let Some(parent) = journal.parent().filter(|_| policy.phase == Phase::Rl) else { return Ok(()) };
    let Some(state) = parent.optimizer(policy)? else {
        refuse!(
            "the run `{}` has kept no optimizer state for {policy}; pass --fresh-optimizer, or fork from another step",
            parent.run()
        );
    };
    draft.add_policy_file(format!("start/{OPTIMIZER}"), state);
    Ok(())
}
