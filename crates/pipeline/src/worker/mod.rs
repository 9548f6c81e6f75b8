//! Samples the groups of a round and stores them as rows. `rollout` and `eval` both sample this way.

mod claims;
mod serving;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use rollbook_core::{Episode, Progress, Replay, Rng, RoutedEpisode, Sampling, Split, StopReason, Task, list_counts};
use rollbook_journal::{Event, Journal, PolicyId, Round};
use rollbook_rollout::{Harness, Policy, SamplerKind, Start};
use rollbook_settings::Settings;
use rollbook_store::rows::{RolloutRow, RouteRow, Source};
use rollbook_store::{Draft, EpisodeRows};
use rollbook_train::check_devices;

use self::claims::Claims;
use self::serving::Serving;
use crate::context::Context;
use crate::learner::LazyLearner;

/// A round, and all that decides its rollouts.
pub(crate) struct Plan {
    pub round: Round,
    /// This policy samples.
    pub policy: PolicyId,
    /// Each group has one task.
    pub tasks: Vec<Task>,
    pub group_size: usize,
    pub sampling: Sampling,
}

/// One of the processes or threads that sample a run.
pub(crate) struct Worker {
    pub claims: Claims,
    /// Whether `eval` has been called on it.
    pub has_evaluated: bool,
    /// The built-in sampler needs no server.
    serving: Option<Serving>,
}

impl Worker {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { claims: Claims::default(), has_evaluated: false, serving: Serving::new(settings)? })
    }

    /// Samples and commits the groups that the store lacks, as many at once as `max_concurrency` allows. It leaves
    /// some only when told to stop, or to other workers. Returns whether it sampled any.
    pub(crate) fn sample(
        &mut self,
        context: &Context<'_>,
        journal: &mut Journal,
        learner: &mut LazyLearner,
        plan: &Plan,
    ) -> Result<bool> {
        let round = plan.round;
        let groups_at_once = (context.settings().rollout.max_concurrency / plan.group_size).max(1);
        let mut has_worked = false;
        while !context.stop.is_due() {
            let stored = journal.stored_groups(round);
            if round.split != Split::Train {
                let activity = format!("{} on {} tasks", plan.policy, round.split);
                context.progress.advance(&activity, stored.len() as u64, plan.tasks.len() as u64);
            }
            let missing = Vec::from_iter((0..plan.tasks.len()).filter(|group| !stored.contains(group)));
            let Some(groups) = self.claims.take(journal.log(), round, missing.chunks(groups_at_once)) else { break };
            let outcome = self.sample_claimed(context, journal, learner, plan, groups);
            claims::release(journal.log(), round, groups);
            has_worked |= outcome?;
        }
        Ok(has_worked)
    }

    fn sample_claimed(
        &mut self,
        context: &Context<'_>,
        journal: &mut Journal,
        learner: &mut LazyLearner,
        plan: &Plan,
        groups: &[usize],
    ) -> Result<bool> {
        // The claim may have been free because its work is done.
        journal.refresh()?;
        let stored = journal.stored_groups(plan.round);
        if groups.iter().any(|group| stored.contains(group)) {
            return Ok(false);
        }
        let started = Instant::now();
        let members = members(context.settings().seed, journal.run(), plan, groups);
        let starts = Vec::from_iter(members.iter().map(|member| Start {
            id: &member.rollout_id,
            task: member.task,
            seed: member.seed,
        }));
        let episodes =
            unless_all_fail(journal.run(), plan, &starts, |starts| self.play(context, journal, learner, plan, starts))?;
        tracing::debug!(round = %plan.round, episodes = episodes.len(), seconds = started.elapsed().as_secs_f64(), "sampled");
        note_trouble(plan.round, episodes.iter().map(|routed| &routed.episode), context.progress);
        for note in context.agent()?.iter().flat_map(|agent| agent.take_notes()) {
            context.progress.note(&format!("{}: {note}", plan.round));
        }

        let mut draft =
            Event::Rollout { round: plan.round, policy: plan.policy, groups: groups.to_vec(), of: plan.tasks.len() }
                .draft()?;
        add_rows(context, journal, plan, members.into_iter().zip(episodes), &mut draft)?;
        if journal.commit(&draft)? && self.claims.is_patient && plan.round.split == Split::Train {
            let step = plan.round.policy.step;
            context.progress.note(&format!("rollout: {} groups of step {step} from {}", groups.len(), plan.policy));
        }
        self.claims.pace = Some(started.elapsed());
        Ok(true)
    }

    /// Plays one episode for each start, on the server or on the built-in sampler.
    fn play(
        &mut self,
        context: &Context<'_>,
        journal: &Journal,
        learner: &mut LazyLearner,
        plan: &Plan,
        starts: &[Start<'_>],
    ) -> Result<Vec<RoutedEpisode>> {
        let chat = context.chat(journal)?;
        let environment = context.environment(journal)?;
        let agent = context.agent()?;
        if let Some(agent) = &agent {
            agent.wake()?;
        }
        let budgets = context.settings().rollout.budgets();
        let harness = Harness { chat, environment, agent: agent.as_deref(), sampling: plan.sampling, budgets };
        let is_trained_on = plan.round.split == Split::Train && context.settings().fixed_model().is_none();
        let wants_routes = is_trained_on && context.model_files(journal)?.config.has_experts();
        if let Some(serving) = &mut self.serving {
            let play = |served: rollbook_rollout::Served<'_>| {
                harness.play_routed(Policy::Served(served), starts, wants_routes)
            };
            return serving.with_policy(context, journal, learner, plan, play);
        }

        let model = learner.for_sampling(context, journal, plan.policy)?;
        let started = Instant::now();
        let mut sampler = model.sampler()?;
        let episodes = harness.play_routed(Policy::Local(sampler.as_mut()), starts, wants_routes);
        check_devices()?;
        learner.effort.add_sampling(
            started.elapsed(),
            sampler.computed_tokens(),
            episodes.iter().map(|routed| &routed.episode),
        );
        Ok(episodes)
    }
}

/// One rollout of a group, before it is played.
struct Member<'a> {
    task: &'a Task,
    group_id: String,
    rollout_id: String,
    seed: u64,
}

fn members<'a>(seed: u64, run: &str, plan: &'a Plan, groups: &[usize]) -> Vec<Member<'a>> {
    // Every policy meets the same random numbers on a held-out task, which steadies comparisons.
    let stream = if plan.round.split == Split::Train { plan.round.to_string() } else { plan.round.split.to_string() };
    let mut members = Vec::new();
    for &group in groups {
        let group_id = plan.round.group_id(run, group);
        members.extend((0..plan.group_size).map(|sample| Member {
            task: &plan.tasks[group],
            group_id: group_id.clone(),
            rollout_id: format!("{group_id}/{sample}"),
            seed: Rng::new(seed, format_args!("{stream}/{group}/{sample}")).bits(),
        }));
    }
    members
}

fn add_rows<'a>(
    context: &Context<'_>,
    journal: &Journal,
    plan: &Plan,
    played: impl Iterator<Item = (Member<'a>, RoutedEpisode)>,
    draft: &mut Draft,
) -> Result<()> {
    let mut rows = EpisodeRows::default();
    let mut route_rows = Vec::new();
    let is_served = context.settings().sampler.kind != SamplerKind::BuiltIn;
    for (member, RoutedEpisode { episode, routes }) in played {
        // A route that does not fit would otherwise be found only once it is stored, and stop its step for good.
        for route in routes.iter().flat_map(|(_, of_turn)| of_turn).filter(|_| is_served) {
            context.model_files(journal)?.config.check_route(route)?;
        }
        route_rows.extend(routes.into_iter().map(|(turn, experts)| RouteRow {
            run_id: journal.run().to_owned(),
            rollout_id: member.rollout_id.clone(),
            turn,
            experts,
        }));
        let ids = [member.task.task_id.clone(), member.group_id, member.rollout_id];
        let mut rollout = RolloutRow {
            split: Some(plan.round.split),
            phase: Some(plan.round.policy.phase),
            step: Some(plan.round.policy.step),
            policy_version: Some(journal.version(plan.policy)),
            temperature: Some(plan.sampling.temperature),
            top_p: Some(plan.sampling.top_p),
            top_k: Some(plan.sampling.top_k),
            seed: Some(format!("{:016x}", member.seed)),
            environment_fingerprint: Some(context.environment_pin(journal)?.to_owned()),
            ..RolloutRow::new(journal.run(), ids, Source::Sampled, &episode)
        };
        if context.settings().sampler.kind == SamplerKind::Chat {
            rollout.sampled_tokens = None;
            rollout.context_tokens = None;
        }
        rows.push(rollout, episode);
    }
    // Arrow counts a column's list items in 31 bits.
    let routed = route_rows.iter().flat_map(|row| &row.experts).map(Vec::len).sum::<usize>();
    ensure!(
        i32::try_from(routed).is_ok(),
        "the routes of {} hold {routed} experts, more than one commit takes; lower rollout.max_concurrency",
        plan.round
    );
    draft.add_rows(&route_rows)?;
    rows.write(draft)
}

/// A replay miss would only happen again, so it does not count.
fn is_broken(episode: &Episode) -> bool {
    episode.stop_reason.is_failure() && episode.stop_reason != StopReason::ReplayMiss
}

/// If all fail, they stay pending, unless other tasks work: then the fault is in these, which must not block the step.
fn unless_all_fail(
    run: &str,
    plan: &Plan,
    starts: &[Start<'_>],
    mut play: impl FnMut(&[Start<'_>]) -> Result<Vec<RoutedEpisode>>,
) -> Result<Vec<RoutedEpisode>> {
    let episodes = play(starts)?;
    let are_all_broken = |played: &[RoutedEpisode]| played.iter().all(|routed| is_broken(&routed.episode));
    if !are_all_broken(&episodes) {
        return Ok(episodes);
    }
    let others = plan.tasks.iter().filter(|task| starts.iter().all(|start| start.task.task_id != task.task_id));
    let id = format!("{run}/trial");
    let trials = Vec::from_iter(others.take(3).map(|task| Start { id: &id, task, seed: 0 }));
    if trials.is_empty() || are_all_broken(&play(&trials)?) {
        let cause = episodes.first().and_then(|first| first.episode.error.as_deref()).unwrap_or_default();
        bail!(
            "all {} episodes failed while sampling {}, and none was stored; the first: {cause}",
            starts.len(),
            plan.round
        );
    }
    play(starts)
}

fn note_trouble<'a>(
    round: Round,
    episodes: impl ExactSizeIterator<Item = &'a Episode> + Clone,
    progress: &dyn Progress,
) {
    let broken = Vec::from_iter(episodes.clone().filter(|episode| is_broken(episode)));
    if let Some(first) = broken.first() {
        let cause = first.error.as_deref().unwrap_or_default();
        let share = format!("{} of {}", broken.len(), episodes.len());
        progress.note(&format!("{round}: {share} episodes failed, and get no reward; the first: {cause}"));
    }
    let misses = episodes.flat_map(|episode| &episode.calls).filter(|call| call.replay == Some(Replay::Miss));
    let misses = list_counts(misses.filter_map(|call| call.name.as_deref()));
    if !misses.is_empty() {
        progress.note(&format!("{round}: calls with no recording: {misses}"));
    }
}
