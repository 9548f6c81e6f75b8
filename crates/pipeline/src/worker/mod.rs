//! Samples the groups of a round and stores them as rows. `rollout` and `eval` both sample this way.

mod claims;
mod serving;
mod set;
mod trouble;
mod window;

use std::time::{Duration, Instant};

use anyhow::Result;
use rollbook_bench::Effort;
use rollbook_core::{RoutedEpisode, Sampling, Split, Task};
use rollbook_journal::{Journal, PolicyId, RolloutSet, Round};
use rollbook_reward::{EndedGroups, score_ahead};
use rollbook_rollout::{Arena, Harness, Manner, Policy, Served};
use rollbook_settings::Settings;
use rollbook_train::check_devices;

use self::claims::Claims;
use self::serving::Serving;
use self::set::{Member, Set};
use self::window::Window;
use crate::context::Context;
use crate::learner::LazyLearner;

/// Episodes are stalled if the sampler stands still for more than one part in this many of their time.
const STALL_PARTS: u32 = 20;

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
    /// Whether the reward is asked about training groups as they end. That helps only if `score` follows in this process.
    pub scores_ahead: bool,
    /// The built-in sampler needs no server.
    serving: Option<Serving>,
}

/// A worker's work on one round.
struct Shift<'a, 'c> {
    context: &'a Context<'c>,
    plan: &'a Plan,
    claims: &'a mut Claims,
    window: Window<'a>,
    ended_groups: Option<EndedGroups>,
    /// The built-in sampler stands still while the store is waited for. A longer wait than this is a stall.
    max_pause: Duration,
    has_worked: bool,
    /// It counts the tokens that are committed, and the time that this takes.
    effort: Effort,
}

impl Worker {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let serving = Serving::new(settings)?;
        Ok(Self { claims: Claims::default(), has_evaluated: false, scores_ahead: false, serving })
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
        let store = journal.store().clone();
        let files = journal.set_files(RolloutSet::Round(plan.round), |_| false);
        let reward = (self.scores_ahead && plan.round.split == Split::Train).then(|| &context.scripts().reward);
        let episode_time = context.settings().rollout.budgets().time;
        let max_pause = if self.serving.is_some() { Duration::MAX } else { episode_time / STALL_PARTS };
        score_ahead(reward, &store, &files, |ended_groups| {
            let window = Window::new(plan.group_size, groups_at_once(context, plan) * plan.group_size);
            let mut shift = Shift {
                context,
                plan,
                claims: &mut self.claims,
                window,
                ended_groups,
                max_pause,
                has_worked: false,
                effort: Effort::default(),
            };
            let outcome = shift.work(journal, learner, &mut self.serving);
            shift.give_up_sets(journal);
            learner.effort += shift.effort;
            outcome.map(|()| shift.has_worked)
        })
    }
}

fn groups_at_once(context: &Context<'_>, plan: &Plan) -> usize {
    (context.settings().rollout.max_concurrency / plan.group_size).max(1)
}

/// A set, with an episode for each member.
type Played<'a> = (Set<'a>, Vec<RoutedEpisode>);

impl<'a> Shift<'a, '_> {
    fn work(&mut self, journal: &mut Journal, learner: &mut LazyLearner, serving: &mut Option<Serving>) -> Result<()> {
        let context = self.context;
        let plan = self.plan;
        while !self.window.is_empty() || self.claim_set(journal)? {
            let play = |arena: &mut dyn Arena, journal: &mut Journal, manner| self.play_sets(arena, journal, manner);
            let Some((set, broken)) = in_arena(context, journal, learner, serving, plan, play)? else { continue };
            // The later sets may have met the same fault, and the sampler still has their requests.
            self.give_up_sets(journal);
            learner.drop_sampler();
            let starts = Vec::from_iter(set.members.iter().map(Member::start));
            let run = journal.run().to_owned();
            let episodes = trouble::play_again(&run, plan, &starts, &broken, |starts| {
                in_arena(context, journal, learner, serving, plan, |arena, _, _| Ok(arena.play_all(starts)))
            });
            self.finish_set(journal, &set, episodes)?;
        }
        Ok(())
    }

    /// Plays and commits the claimed set, and in a continuous manner, all that follow. It ends early with a set that failed whole.
    /// After any failure it begins no more groups, since the next arena starts a dead agent again, and reloads the adapter.
    fn play_sets(
        &mut self,
        arena: &mut dyn Arena,
        journal: &mut Journal,
        manner: Manner,
    ) -> Result<Option<Played<'a>>> {
        let mut may_claim = manner.is_continuous;
        let mut has_failed = false;
        loop {
            while !has_failed && self.window.begin_groups(arena) && may_claim {
                may_claim = self.pausing(|shift| shift.claim_set(journal))?;
            }
            let Some((number, episode)) = arena.next_ended() else { return Ok(None) };
            if self.window.begin_again(arena, number, episode.episode.stop_reason) {
                continue;
            }
            has_failed |= trouble::is_broken(&episode.episode);
            if let Some((group, ended_groups)) = self.window.end(number, episode).zip(self.ended_groups.as_ref()) {
                let rows = group.into_iter().map(|(member, RoutedEpisode { episode, .. })| {
                    Ok((member.row(self.context, journal, self.plan, episode)?, episode.clone()))
                });
                ended_groups.send(rows.collect::<Result<_>>()?).ok();
            }
            while let Some((set, episodes)) = self.window.take_played() {
                let is_sound = check_devices();
                if is_sound.is_ok() && trouble::are_all_broken(&episodes) {
                    return Ok(Some((set, episodes)));
                }
                self.pausing(|shift| shift.finish_set(journal, &set, is_sound.map(|()| episodes)))?;
            }
        }
    }

    /// Does `work` on the store while episodes are under way.
    fn pausing<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let started = Instant::now();
        let outcome = work(self);
        if started.elapsed() > self.max_pause {
            self.window.note_stall();
        }
        outcome
    }

    /// Adds a set that the store lacks to the window. Returns false if there is none to be had, or it is time to stop.
    fn claim_set(&mut self, journal: &mut Journal) -> Result<bool> {
        let Self { context, plan, .. } = *self;
        while !context.stop.is_due() {
            self.show_progress(journal);
            let mut taken = journal.stored_groups(plan.round);
            taken.extend(self.window.sets().flat_map(|set| &set.groups));
            let missing = Vec::from_iter((0..plan.tasks.len()).filter(|group| !taken.contains(group)));
            let choices = missing.chunks(groups_at_once(context, plan));
            let is_idle = self.window.is_empty();
            let Some(groups) = self.claims.take(journal.log(), plan.round, choices, is_idle) else { break };
            // The claim may have been free because its work is done.
            let is_done = journal.refresh().map(|()| {
                let stored = journal.stored_groups(plan.round);
                groups.iter().any(|group| stored.contains(group))
            });
            if let Ok(false) = is_done {
                self.window.add(Set::new(context.settings().seed, journal.run(), plan, groups));
                return Ok(true);
            }
            claims::release(journal.log(), plan.round, groups);
            is_done?;
        }
        Ok(false)
    }

    fn give_up_sets(&mut self, journal: &Journal) {
        self.window.clear().for_each(|set| claims::release(journal.log(), self.plan.round, &set.groups));
    }

    fn show_progress(&self, journal: &Journal) {
        let Plan { round, policy, tasks, .. } = self.plan;
        if round.split != Split::Train {
            let activity = format!("{policy} on {} tasks", round.split);
            self.context.progress.advance(&activity, journal.stored_groups(*round).len() as u64, tasks.len() as u64);
        }
    }

    /// Commits the episodes, unless playing them has failed. Either way the set's claim is released.
    fn finish_set(&mut self, journal: &mut Journal, set: &Set<'_>, played: Result<Vec<RoutedEpisode>>) -> Result<()> {
        let committed = played.and_then(|episodes| self.commit(journal, set, episodes));
        claims::release(journal.log(), self.plan.round, &set.groups);
        committed
    }

    fn commit(&mut self, journal: &mut Journal, set: &Set<'_>, episodes: Vec<RoutedEpisode>) -> Result<()> {
        let Self { context, plan, .. } = *self;
        let seconds = set.claimed_at.elapsed().as_secs_f64();
        tracing::debug!(round = %plan.round, episodes = episodes.len(), seconds, "sampled");
        trouble::note_trouble(plan.round, episodes.iter().map(|routed| &routed.episode), context.progress);
        for note in context.agent()?.iter().flat_map(|agent| agent.take_notes()) {
            context.progress.note(&format!("{}: {note}", plan.round));
        }
        self.effort.add_episodes(episodes.iter().map(|routed| &routed.episode));
        let draft = set.draft(context, journal, plan, episodes)?;
        if journal.commit(&draft)? && self.claims.is_patient && plan.round.split == Split::Train {
            let step = plan.round.policy.step;
            context.progress.note(&format!("rollout: {} groups of step {step} from {}", set.groups.len(), plan.policy));
        }
        self.effort.commit_seconds += set.claimed_at.elapsed().as_secs_f64() - seconds;
        self.claims.pace = Some(set.claimed_at.elapsed());
        self.has_worked = true;
        self.show_progress(journal);
        Ok(())
    }
}

/// Lets `direct` play episodes of the plan's policy, on the server or on the built-in sampler.
fn in_arena<T>(
    context: &Context<'_>,
    journal: &mut Journal,
    learner: &mut LazyLearner,
    serving: &mut Option<Serving>,
    plan: &Plan,
    direct: impl FnOnce(&mut dyn Arena, &mut Journal, Manner) -> Result<T>,
) -> Result<T> {
    let chat = context.chat(journal)?;
    let environment = context.environment(journal)?;
    let agent = context.agent()?;
    if let Some(agent) = &agent {
        agent.wake()?;
    }
    let settings = &context.settings().rollout;
    let harness =
        Harness { chat, environment, agent: agent.as_deref(), sampling: plan.sampling, budgets: settings.budgets() };
    let is_trained_on = plan.round.split == Split::Train && context.settings().fixed_model().is_none();
    let wants_routes = is_trained_on && context.model_files(journal)?.config.has_experts();
    if let Some(serving) = serving {
        let manner = Manner { wants_routes, is_continuous: settings.continuous_batching.unwrap_or(true) };
        let play = |served: Served<'_>, journal: &mut Journal| {
            harness.with_arena(Policy::Served(served), manner, |arena| direct(arena, journal, manner))
        };
        return serving.with_policy(context, journal, learner, plan, play)?;
    }

    let mut sampler = learner.take_sampler(context, journal, plan.policy)?;
    let started = Instant::now();
    let computed_before = sampler.computed_tokens();
    let is_continuous = settings.continuous_batching.unwrap_or(sampler.is_batch_invariant());
    let manner = Manner { wants_routes, is_continuous };
    let outcome =
        harness.with_arena(Policy::Local(sampler.as_mut()), manner, |arena| direct(arena, journal, manner))?;
    check_devices()?;
    learner.effort.seconds += started.elapsed().as_secs_f64();
    learner.effort.computed_tokens += sampler.computed_tokens() - computed_before;
    // Turn by turn, a set must not depend on those before it, or a resumed run would differ from an unbroken one.
    if is_continuous {
        learner.keep_sampler(sampler);
    }
    Ok(outcome)
}
