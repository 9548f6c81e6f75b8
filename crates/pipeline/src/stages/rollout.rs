//! `rollout`: samples the groups of one RL step. `eval` samples its rounds the same way.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use rollbook_core::{Sampling, Split, Task};
use rollbook_journal::{Limits, Point, Round};

use super::turns::claim_name;
use crate::run::Run;

/// A round, and all that decides its rollouts.
pub(super) struct Plan {
    pub round: Round,
    pub policy: Point,
    /// One for each group.
    pub tasks: Vec<Task>,
    pub group_size: usize,
    pub sampling: Sampling,
}

impl Run<'_> {
    /// Works on the first step that lacks rollouts and is at most `max_ahead` steps ahead of the trainer.
    pub(crate) fn rollout(&mut self, max_ahead: usize) -> Result<bool> {
        for step in self.ledger.open_steps(Limits { max_steps_off_policy: max_ahead, ..self.settings().limits() }) {
            let mut has_worked = false;
            loop {
                let plan = self.plan_of(step)?;
                has_worked |= self.sample(&plan)?;
                let has_grown = self.ledger.drawn(step)?.len() > plan.tasks.len();
                if self.stop.is_due() || !(has_grown || self.fill(step)?) {
                    break;
                }
                has_worked = true;
            }
            if has_worked {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// With every group that the step has drawn so far.
    fn plan_of(&mut self, step: usize) -> Result<Plan> {
        let drawn = self.draw(step)?;
        let tasks = self.tasks()?;
        let tasks: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
        let task = |id| tasks.get(id).map(|row| row.task()).with_context(|| format!("the task `{id}` is not stored"));
        let rollout = &self.settings().rollout;
        Ok(Plan {
            round: Round::of_step(step),
            policy: self.ledger.latest_policy(),
            tasks: drawn.iter().map(task).collect::<Result<_>>()?,
            group_size: rollout.group_size,
            sampling: rollout.sampling(),
        })
    }

    /// Samples and commits groups that the store lacks, as many at once as `max_concurrency` allows. It leaves
    /// some only when told to stop, or to other workers. Returns whether it sampled any.
    pub(super) fn sample(&mut self, plan: &Plan) -> Result<bool> {
        let (round, mut has_worked) = (plan.round, false);
        let groups_at_once = (self.settings().rollout.max_concurrency / plan.group_size).max(1);
        while !self.stop.is_due() {
            let (stored, _) = self.ledger.groups(round);
            if round.split != Split::Train {
                let activity = format!("{} on {} tasks", plan.policy, round.split);
                self.progress.advance(&activity, stored.len() as u64, plan.tasks.len() as u64);
            }
            let missing = Vec::from_iter((0..plan.tasks.len()).filter(|group| !stored.contains(group)));
            let sets = missing.chunks(groups_at_once).map(<[_]>::to_vec).collect();
            let Some(groups) = self.turns.take(self.ledger.log(), round, sets, round.split == Split::Train) else {
                break;
            };
            let (claim, outcome) = (claim_name(round, &groups), self.sample_claimed(plan, groups));
            self.ledger.log().release(&claim);
            has_worked |= outcome?;
        }
        Ok(has_worked)
    }

    fn sample_claimed(&mut self, plan: &Plan, groups: Vec<usize>) -> Result<bool> {
        // The claim may have been free because its work is done.
        self.ledger.refresh()?;
        let (stored, _) = self.ledger.groups(plan.round);
        if groups.iter().any(|group| stored.contains(group)) {
            return Ok(false);
        }
        let (started, count, draft) = (Instant::now(), groups.len(), self.play(plan, groups)?);
        if self.ledger.commit(&draft)? && self.turns.is_patient && plan.round.split == Split::Train {
            self.progress
                .note(&format!("rollout: {count} groups of step {} from {}", plan.round.point.step, plan.policy));
        }
        self.turns.pace = Some(started.elapsed());
        Ok(true)
    }
}
