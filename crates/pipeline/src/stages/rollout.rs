//! `rollout`: samples the groups of one RL step. `eval` samples its rounds the same way.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rollbook_core::{Rng, Sampling, Split, Task};
use rollbook_rollout::{Budgets, Harness};
use rollbook_store::rows::{RolloutRow, Source};
use rollbook_store::{Draft, EpisodeRows};

use super::turns::claim_name;
use crate::event::{Event, Limits};
use crate::round::{Point, Round};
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
            let (drawn, tasks) = (self.draw(step)?, self.tasks()?);
            let tasks: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
            let task =
                |id| tasks.get(id).map(|row| row.task()).with_context(|| format!("the task `{id}` is not stored"));
            let rollout = &self.settings().rollout;
            let plan = Plan {
                round: Round::of_step(step),
                policy: self.ledger.latest_policy(),
                tasks: drawn.iter().map(task).collect::<Result<_>>()?,
                group_size: rollout.group_size,
                sampling: Sampling { temperature: rollout.temperature, top_p: rollout.top_p, top_k: rollout.top_k },
            };
            if self.sample(&plan)? {
                return Ok(true);
            }
        }
        Ok(false)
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

    fn play(&self, plan: &Plan, groups: Vec<usize>) -> Result<Draft> {
        let (run, Plan { round, sampling, .. }, settings) = (&self.pipeline.name, plan, &self.settings().rollout);
        let budgets = Budgets {
            turns: settings.max_turns,
            tokens_per_turn: settings.max_tokens_per_turn,
            tokens_per_episode: settings.max_tokens_per_episode,
            invalid_calls: settings.max_invalid_calls,
            time: Duration::from_secs_f64(settings.max_seconds),
        };
        let harness = Harness { chat: self.chat()?, environment: self.environment()?, sampling: *sampling, budgets };

        // Every policy meets the same random numbers on a held-out task, which steadies comparisons.
        let stream = if round.split == Split::Train { round.to_string() } else { round.split.to_string() };
        let seed = |group, sample| Rng::new(self.settings().seed, format_args!("{stream}/{group}/{sample}")).bits();
        let members: Vec<_> =
            groups.iter().flat_map(|&group| (0..plan.group_size).map(move |sample| (group, sample))).collect();
        let starts: Vec<_> = members.iter().map(|&(group, sample)| (&plan.tasks[group], seed(group, sample))).collect();
        let learner = self.learner(plan.policy, false)?;
        let (started, mut sampler) = (Instant::now(), learner.sampler()?);
        let (episodes, mut effort) = (harness.play(sampler.as_mut(), &starts), self.resources.effort.borrow_mut());
        effort.seconds += started.elapsed().as_secs_f64();
        effort.computed_tokens += sampler.computed_tokens();
        for turn in episodes.iter().flat_map(|episode| &episode.turns) {
            effort.rollout_tokens += turn.context_ids.len() + turn.sampled_ids.len();
            effort.sampled_tokens += turn.sampled_ids.len();
        }
        if episodes.iter().all(|episode| episode.stop_reason.is_failure()) {
            let cause = episodes.iter().find_map(|episode| episode.error.as_deref()).unwrap_or_default();
            bail!(
                "all {} episodes failed while sampling {round}, and none was stored; the first: {cause}",
                episodes.len()
            );
        }

        let mut rows = EpisodeRows::default();
        for (((group, sample), (task, seed)), episode) in members.into_iter().zip(starts).zip(episodes) {
            let group_id = round.group_id(run, group);
            let ids = [task.task_id.clone(), group_id.clone(), format!("{group_id}/{sample}")];
            let rollout = RolloutRow {
                split: Some(round.split),
                phase: Some(round.point.phase),
                step: Some(round.point.step),
                policy_version: Some(self.ledger.version(plan.policy)),
                temperature: Some(sampling.temperature),
                top_p: Some(sampling.top_p),
                top_k: Some(sampling.top_k),
                seed: Some(format!("{seed:016x}")),
                environment_fingerprint: Some(harness.environment.fingerprint().to_owned()),
                ..RolloutRow::new(run, ids, Source::Sampled, &episode)
            };
            rows.push(rollout, episode);
        }
        let mut draft =
            Event::Rollout { round: *round, policy: plan.policy, groups, of: plan.tasks.len() }.draft(None)?;
        rows.write(&mut draft)?;
        Ok(draft)
    }
}
