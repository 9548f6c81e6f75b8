//! From some groups of a plan to their rows.

use std::time::Instant;

use anyhow::{Result, bail};
use rollbook_core::{Episode, Replay, Rng, Split, StopReason};
use rollbook_journal::Event;
use rollbook_rollout::{Harness, Policy, SamplerKind, Start};
use rollbook_store::rows::{RolloutRow, Source};
use rollbook_store::{Draft, EpisodeRows};
use rollbook_train::check_devices;

use super::rollout::Plan;
use super::tally;
use crate::run::Run;

/// A miss would only happen again, so it does not count.
fn is_broken(episode: &Episode) -> bool {
    episode.stop_reason.is_failure() && episode.stop_reason != StopReason::ReplayMiss
}

impl Run<'_> {
    pub(super) fn play(&self, plan: &Plan, groups: Vec<usize>) -> Result<Draft> {
        let (run, Plan { round, sampling, .. }) = (&self.pipeline.name, plan);
        // Every policy meets the same random numbers on a held-out task, which steadies comparisons.
        let stream = if round.split == Split::Train { round.to_string() } else { round.split.to_string() };
        let members = groups.iter().flat_map(|&group| (0..plan.group_size).map(move |sample| (group, sample)));
        let members = Vec::from_iter(
            members.map(|(group, sample)| (group, sample, format!("{}/{sample}", round.group_id(run, group)))),
        );
        let starts = Vec::from_iter(members.iter().map(|(group, sample, id)| Start {
            id,
            task: &plan.tasks[*group],
            seed: Rng::new(self.settings().seed, format_args!("{stream}/{group}/{sample}")).bits(),
        }));
        let episodes = self.episodes_unless_all_fail(plan, &starts)?;
        self.report_trouble(plan, &episodes);

        let mut rows = EpisodeRows::default();
        for (((group, ..), start), episode) in members.iter().zip(&starts).zip(episodes) {
            let ids = [start.task.task_id.clone(), round.group_id(run, *group), start.id.to_owned()];
            let mut rollout = RolloutRow {
                split: Some(round.split),
                phase: Some(round.point.phase),
                step: Some(round.point.step),
                policy_version: Some(self.ledger.version(plan.policy)),
                temperature: Some(sampling.temperature),
                top_p: Some(sampling.top_p),
                top_k: Some(sampling.top_k),
                seed: Some(format!("{:016x}", start.seed)),
                environment_fingerprint: Some(self.environment()?.fingerprint().to_owned()),
                ..RolloutRow::new(run, ids, Source::Sampled, &episode)
            };
            if self.settings().sampler.kind == SamplerKind::Chat {
                (rollout.sampled_tokens, rollout.context_tokens) = (None, None);
            }
            rows.push(rollout, episode);
        }
        let mut draft =
            Event::Rollout { round: *round, policy: plan.policy, groups, of: plan.tasks.len() }.draft(None)?;
        rows.write(&mut draft)?;
        Ok(draft)
    }

    fn episodes(&self, plan: &Plan, starts: &[Start<'_>]) -> Result<Vec<Episode>> {
        let (chat, environment, agent, budgets) =
            (self.chat()?, self.environment()?, self.agent()?, self.settings().rollout.budgets());
        agent.iter().try_for_each(|agent| agent.wake())?;
        let harness = Harness { chat, environment, agent: agent.as_deref(), sampling: plan.sampling, budgets };
        if let Some(server) = self.server()? {
            return self.on_server(server, plan, |served| harness.play(Policy::Served(served), starts));
        }
        let learner = self.learner(plan.policy, false)?;
        let (started, mut sampler) = (Instant::now(), learner.sampler()?);
        let (episodes, mut effort) =
            (harness.play(Policy::Local(sampler.as_mut()), starts), self.resources.effort.borrow_mut());
        check_devices()?;
        effort.seconds += started.elapsed().as_secs_f64();
        effort.computed_tokens += sampler.computed_tokens();
        for turn in episodes.iter().flat_map(|episode| &episode.turns) {
            effort.rollout_tokens += turn.context_ids.len() + turn.sampled_ids.len();
            effort.sampled_tokens += turn.sampled_ids.len();
        }
        Ok(episodes)
    }

    /// If all fail, they stay pending, unless other tasks work: then the fault is in these, which must not block the step.
    fn episodes_unless_all_fail(&self, plan: &Plan, starts: &[Start<'_>]) -> Result<Vec<Episode>> {
        let episodes = self.episodes(plan, starts)?;
        if !episodes.iter().all(is_broken) {
            return Ok(episodes);
        }
        let others = plan.tasks.iter().filter(|task| starts.iter().all(|start| start.task.task_id != task.task_id));
        let id = format!("{}/trial", self.pipeline.name);
        let trials = Vec::from_iter(others.take(3).map(|task| Start { id: &id, task, seed: 0 }));
        if trials.is_empty() || self.episodes(plan, &trials)?.iter().all(is_broken) {
            let cause = episodes.first().and_then(|first| first.error.as_deref()).unwrap_or_default();
            bail!(
                "all {} episodes failed while sampling {}, and none was stored; the first: {cause}",
                starts.len(),
                plan.round
            );
        }
        self.episodes(plan, starts)
    }

    fn report_trouble(&self, plan: &Plan, episodes: &[Episode]) {
        let (broken, all, round) =
            (Vec::from_iter(episodes.iter().filter(|episode| is_broken(episode))), episodes.len(), plan.round);
        if let Some(cause) = broken.first().map(|first| first.error.as_deref().unwrap_or_default()) {
            self.progress.note(&format!(
                "{round}: {} of {all} episodes failed, and get no reward; the first: {cause}",
                broken.len()
            ));
        }
        let misses =
            episodes.iter().flat_map(|episode| &episode.calls).filter(|call| call.replay == Some(Replay::Miss));
        let misses = tally(misses.filter_map(|call| call.name.as_deref()));
        if !misses.is_empty() {
            self.progress.note(&format!("{round}: calls with no recording: {misses}"));
        }
    }
}
