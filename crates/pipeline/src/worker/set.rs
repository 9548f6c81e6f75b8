//! The groups that are claimed and committed together, from their ids and seeds to their rows.

use std::time::Instant;

use anyhow::{Result, ensure};
use rollbook_core::{Episode, Rng, RoutedEpisode, Split, Task};
use rollbook_journal::{Event, Journal};
use rollbook_rollout::{SamplerKind, Start};
use rollbook_store::rows::{RolloutRow, RouteRow, Source};
use rollbook_store::{Draft, EpisodeRows};

use super::Plan;
use crate::context::Context;

/// One rollout of a group, before it is played.
pub(super) struct Member<'a> {
    task: &'a Task,
    group_id: String,
    rollout_id: String,
    seed: u64,
}

pub(super) struct Set<'a> {
    pub groups: Vec<usize>,
    /// Those of each group in turn.
    pub members: Vec<Member<'a>>,
    pub claimed_at: Instant,
}

impl Member<'_> {
    pub(super) fn start(&self) -> Start<'_> {
        Start { id: &self.rollout_id, task: self.task, seed: self.seed }
    }

    pub(super) fn row(
        &self,
        context: &Context<'_>,
        journal: &Journal,
        plan: &Plan,
        episode: &Episode,
    ) -> Result<RolloutRow> {
        let ids = [self.task.task_id.clone(), self.group_id.clone(), self.rollout_id.clone()];
        let mut rollout = RolloutRow {
            split: Some(plan.round.split),
            phase: Some(plan.round.policy.phase),
            step: Some(plan.round.policy.step),
            policy_version: Some(journal.version(plan.policy)),
            temperature: Some(plan.sampling.temperature),
            top_p: Some(plan.sampling.top_p),
            top_k: Some(plan.sampling.top_k),
            seed: Some(format!("{:016x}", self.seed)),
            environment_fingerprint: Some(context.environment_pin(journal)?.to_owned()),
            ..RolloutRow::new(journal.run(), ids, Source::Sampled, episode)
        };
        if context.settings().sampler.kind == SamplerKind::Chat {
            rollout.sampled_tokens = None;
            rollout.context_tokens = None;
        }
        Ok(rollout)
    }
}

impl<'a> Set<'a> {
    pub(super) fn new(seed: u64, run: &str, plan: &'a Plan, groups: &[usize]) -> Self {
        // Every policy meets the same random numbers on a held-out task, which steadies comparisons.
        let stream =
            if plan.round.split == Split::Train { plan.round.to_string() } else { plan.round.split.to_string() };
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
        Self { groups: groups.to_vec(), members, claimed_at: Instant::now() }
    }

    /// `episodes` has one for each member.
    pub(super) fn draft(
        &self,
        context: &Context<'_>,
        journal: &Journal,
        plan: &Plan,
        episodes: Vec<RoutedEpisode>,
    ) -> Result<Draft> {
        let mut rows = EpisodeRows::default();
        let mut route_rows = Vec::new();
        for (member, RoutedEpisode { episode, routes }) in self.members.iter().zip(episodes) {
            route_rows.extend(routes.into_iter().map(|(turn, experts)| RouteRow {
                run_id: journal.run().to_owned(),
                rollout_id: member.rollout_id.clone(),
                turn,
                experts,
            }));
            rows.push(member.row(context, journal, plan, &episode)?, episode);
        }
        check_routes(context, journal, plan, &route_rows)?;
        let groups = self.groups.clone();
        let mut draft =
            Event::Rollout { round: plan.round, policy: plan.policy, groups, of: plan.tasks.len() }.draft()?;
        draft.add_rows(&route_rows)?;
        rows.write(&mut draft)?;
        Ok(draft)
    }
}

fn check_routes(context: &Context<'_>, journal: &Journal, plan: &Plan, rows: &[RouteRow]) -> Result<()> {
    let routes = || rows.iter().flat_map(|row| &row.experts);
    // A route that does not fit would otherwise be found only once it is stored, and stop its step for good.
    if context.settings().sampler.kind != SamplerKind::BuiltIn {
        routes().try_for_each(|route| context.model_files(journal)?.config.check_route(route))?;
    }
    // Arrow counts a column's list items in 31 bits.
    let routed = routes().map(Vec::len).sum::<usize>();
    ensure!(
        i32::try_from(routed).is_ok(),
        "the routes of {} hold {routed} experts, more than one commit takes; lower rollout.max_concurrency",
        plan.round
    );
    Ok(())
}
