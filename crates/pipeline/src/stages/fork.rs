//! The part of `prepare` that starts a run from another's policy.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};
use rollbook_core::{BlameInput, Phase, Split, refuse, staleness};
use rollbook_journal::{Event, Ledger, OPTIMIZER, Origin, Pins, Point, PolicyChoice, Round};
use rollbook_store::Draft;
use rollbook_store::rows::TaskRow;

use super::append::first_change;
use super::inherit::inherited_splits;
use crate::resources::{ENVIRONMENT_PIN, MODEL_PIN};
use crate::run::Run;

/// What an adapter is only meaningful with.
const SHARED_PINS: [&str; 3] = [MODEL_PIN, "model.lora_rank", "model.lora_alpha"];
/// What a rollout is only meaningful with.
const ROLLOUT_PINS: [&str; 2] = [ENVIRONMENT_PIN, "model.template_options"];

impl Run<'_> {
    /// Opens the run that `from.policy` names, and gives the step and the policy to start from.
    pub(super) fn find_parent(&mut self) -> Result<Option<(usize, Point)>> {
        let Some(text) = &self.settings().from.policy else { return Ok(None) };
        let (parent, step, policy) =
            PolicyChoice::parse(text).find(&self.store).blame(format!("cannot fork from {text}"))?;
        let steps = self.settings().train.steps;
        if steps <= step {
            refuse!(
                "a fork from {text} begins with step {}, and train.steps is {steps}; raise it, or pass --steps",
                step + 1
            );
        }
        self.ledger.parent = Some(Box::new(parent));
        Ok(Some((step, policy)))
    }

    /// What any ancestor held out stays held out, and what one trained on cannot be.
    pub(super) fn keep_ancestors_splits(&self, tasks: &mut [TaskRow]) -> Result<()> {
        for ancestor in self.ledger.line().skip(1) {
            let theirs = self.store.rows::<TaskRow>(&ancestor.prepared_files())?;
            let theirs: HashMap<_, _> = theirs.iter().map(|task| (&task.content_hash, task.split)).collect();
            for task in &mut *tasks {
                match theirs.get(&task.content_hash) {
                    Some(Some(Split::Train)) if task.split != Some(Split::Train) => refuse!(
                        "the task `{}` is held out here, but the run `{}` could train on it; keep that run's seed and splits",
                        task.task_id,
                        ancestor.run()
                    ),
                    Some(split) => task.split = *split,
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// A warm-up kept clear only of the tasks that were held out when its run began.
    fn check_not_imitated(&self, maker: &Ledger, tasks: &[TaskRow]) -> Result<()> {
        let first = self.store.rows::<TaskRow>(&maker.files(|event| matches!(event, Event::Prepare { .. })))?;
        let first: HashSet<_> = first.iter().map(|task| &task.content_hash).collect();
        let is_new = |task: &&TaskRow| task.split > Some(Split::Train) && !first.contains(&task.content_hash);
        let (new, run) = (Vec::from_iter(tasks.iter().filter(is_new).cloned()), maker.run());
        let imitated = format!(
            "rollouts.rollout_id in (select rollout_id from batches where run_id = '{run}' and step = 0 and excluded_reason is null)"
        );
        if !new.is_empty()
            && let Some(row) = inherited_splits(&self.store, &new, &imitated)?.first()
        {
            refuse!(
                "the task `{}` is held out here, but the warm-up of `{run}` trained on it, in {}; leave it out",
                row.task_id,
                row.rollout_id
            );
        }
        Ok(())
    }

    pub(super) fn origin(&self, step: usize, policy: Point, pins: &Pins, tasks: &[TaskRow]) -> Result<Origin> {
        let parent = self.ledger.parent.as_ref().context("a fork has no parent")?;
        let (run, theirs) = (parent.run(), parent.pins().context("the parent is not prepared")?);
        let differs = |name: &&str| theirs.get(*name) != pins.get(*name);
        if let Some(name) = SHARED_PINS.into_iter().find(differs) {
            refuse!(
                "a fork keeps {name} of the run `{run}`, which has {}",
                theirs.get(name).map_or("none", String::as_str)
            );
        }

        if policy >= Point::SFT {
            self.check_not_imitated(parent.maker(Point::SFT), tasks)?;
        }

        let (descent, trainer, bound) =
            (parent.descent(policy), parent.version(policy), self.settings().train.max_steps_off_policy);
        let is_fresh =
            |sampler| staleness(&descent, &trainer, &parent.version(sampler)).is_some_and(|age| age <= bound);
        let steps = parent.events().iter().filter_map(|event| match *event {
            Event::Rollout { round, policy, .. } if round.split == Split::Train && is_fresh(policy) => {
                Some(round.point.step)
            }
            _ => None,
        });
        let mut reused: BTreeSet<usize> = steps.filter(|&step| parent.is_sampled(Round::of_step(step))).collect();
        let changed =
            first_change(&self.store.rows(&parent.prepared_files())?, tasks).map(|_| "the tasks or their prompts");
        let reuse = match (changed.or(ROLLOUT_PINS.into_iter().find(differs)), reused.first().zip(reused.last())) {
            _ if !self.settings().from.rollouts => {
                reused.clear();
                "no rollouts are reused".to_owned()
            }
            (Some(name), _) => {
                reused.clear();
                format!("no rollouts are reused, since {name} changed")
            }
            (None, Some((first, last))) => {
                format!("step {} reuses the rollouts of its steps {first} to {last}", step + 1)
            }
            (None, None) => "it has no rollouts within the staleness bound".to_owned(),
        };
        self.progress.note(&format!(
            "prepare: `{}` forks from {trainer}, with no warm-up of its own; {reuse}",
            self.pipeline.name
        ));
        Ok(Origin { run: run.to_owned(), step, policy, reused_steps: reused.into_iter().collect() })
    }

    pub(super) fn inherit_optimizer(&self, policy: Point, draft: &mut Draft) -> Result<()> {
        let is_wanted = self.settings().from.optimizer && policy.phase == Phase::Rl;
        let Some(parent) = self.ledger.parent.as_ref().filter(|_| is_wanted) else { return Ok(()) };
        let Some(state) = parent.optimizer(policy)? else {
            refuse!(
                "the run `{}` has kept no optimizer state for {policy}; pass --fresh-optimizer, or fork from another step",
                parent.run()
            );
        };
        draft.add_policy_file(format!("start/{OPTIMIZER}"), state);
        Ok(())
    }
}
