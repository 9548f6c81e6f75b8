//! `rollout`: samples the groups of one RL step. `eval` samples its rounds the same way.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rollbook_core::{Rng, Sampling, Split, Task};
use rollbook_rollout::{Budgets, Harness};
use rollbook_store::rows::{RolloutRow, Source, TaskRow};
use rollbook_store::{Draft, EpisodeRows};

use crate::event::Event;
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
    /// Samples the first step that lacks rollouts, unless more than `max_ahead` earlier ones await training.
    pub(crate) fn rollout(&mut self, max_ahead: usize) -> Result<bool> {
        let (settings, ahead) = (self.settings(), self.ledger.sampled_steps().len());
        let step = self.ledger.trained_steps() + ahead + 1;
        if self.ledger.awaits_warm_up() || step > settings.train.steps || ahead > max_ahead {
            return Ok(false);
        }
        let (round, rollout, pool) = (Round::of_step(step), &settings.rollout, self.tasks_in(Split::Train)?);
        let groups = self.ledger.groups(round).1.unwrap_or(rollout.tasks_per_step);
        let order = Rng::epochs(settings.seed, "tasks", pool.len(), self.ledger.task_cursor(step));
        self.sample(&Plan {
            round,
            policy: self.ledger.latest_policy(),
            tasks: order.take(groups).map(|index| pool[index].clone()).collect(),
            group_size: rollout.group_size,
            sampling: Sampling { temperature: rollout.temperature, top_p: rollout.top_p, top_k: rollout.top_k },
        })?;
        Ok(true)
    }

    pub(super) fn tasks_in(&self, split: Split) -> Result<Vec<Task>> {
        Ok(self.tasks()?.iter().filter(|row| row.split == Some(split)).map(TaskRow::task).collect())
    }

    /// Samples and commits the groups that the store lacks, as many at once as `max_concurrency` allows.
    pub(super) fn sample(&mut self, plan: &Plan) -> Result<()> {
        let groups_at_once = (self.settings().rollout.max_concurrency / plan.group_size).max(1);
        loop {
            let (stored, _) = self.ledger.groups(plan.round);
            if plan.round.split != Split::Train {
                self.progress.advance(
                    &format!("{} on {} tasks", plan.policy, plan.round.split),
                    stored.len() as u64,
                    plan.tasks.len() as u64,
                );
            }
            let groups: Vec<_> =
                (0..plan.tasks.len()).filter(|group| !stored.contains(group)).take(groups_at_once).collect();
            if groups.is_empty() {
                return Ok(());
            }
            let draft = self.play(plan, groups)?;
            self.ledger.commit(&draft)?;
        }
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
            let group_id = format!("{run}/{round}/g{group:04}");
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
