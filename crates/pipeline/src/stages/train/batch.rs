//! The batch of one RL step: every rollout that is offered to it, and the examples among them.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use rollbook_core::{BadInput, DeviceFailed, Episode, Replay, Route, Sequence, Split, staleness};
use rollbook_journal::Journal;
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{AdvantageRow, BatchRow, RewardRow, RolloutRow, RouteRow, TaskRow};
use rollbook_store::{EpisodeRows, File, Store};
use rollbook_train::{Example, SampledRoutes, Update};

use super::admission::Offer;
use crate::file::Pipeline;
use crate::metrics::{self, Metrics};

const HUGE_ADVANTAGE: f32 = 1e9;

/// All that the store has for a step. None of it depends on the policy, so it can be read ahead.
pub(super) struct StoredStep {
    pub metrics: Metrics,
    episodes: Vec<(RolloutRow, Episode)>,
    /// A rollout has those of each of its turns that has any.
    routes: HashMap<String, Vec<(usize, Vec<Route>)>>,
    rewards: HashMap<String, Option<f64>>,
    /// A rollout has one row, or one for each of its turns, in order.
    advantages: HashMap<String, Vec<AdvantageRow>>,
    snapshot: Snapshot,
}

impl StoredStep {
    /// `files` hold the step's rollouts, with one version of their rewards and advantages. `parent` is set if a fork reuses its rollouts.
    pub(super) fn read(store: &Store, files: Vec<File>, step_metrics: &Script, parent: Option<String>) -> Result<Self> {
        let episodes = EpisodeRows::read_all(store, &files)?;
        let rewards = store.rows::<RewardRow>(&files)?.into_iter().map(|row| (row.rollout_id, row.reward)).collect();
        let mut advantages: HashMap<_, Vec<_>> = HashMap::new();
        for row in store.rows::<AdvantageRow>(&files)? {
            advantages.entry(row.rollout_id.clone()).or_default().push(row);
        }
        let mut routes: HashMap<_, Vec<_>> = HashMap::new();
        for row in store.rows::<RouteRow>(&files)? {
            routes.entry(row.rollout_id).or_default().push((row.turn, row.experts));
        }
        let mut snapshot = Snapshot::for_stage(store, files);
        // SQL may join on `run_id`, so what the fork has computed is shown as its parent's, as the rollouts are.
        if let Some(run_id) = parent {
            let mut rewards: Vec<RewardRow> = store.rows(snapshot.files())?;
            let mut advantages: Vec<AdvantageRow> = store.rows(snapshot.files())?;
            rewards.iter_mut().for_each(|row| row.run_id.clone_from(&run_id));
            advantages.iter_mut().for_each(|row| row.run_id.clone_from(&run_id));
            snapshot = snapshot.with_rewards(&rewards)?.with_rows(&advantages)?;
        }
        let mut metrics = snapshot.metrics(step_metrics, &[])?;
        let shipped = metrics::of_rollouts(&snapshot)?.into_iter();
        metrics::add_missing(&mut metrics, shipped.map(|(name, value)| (format!("rollout/{name}"), value)));
        Ok(Self { metrics, episodes, routes, rewards, advantages, snapshot })
    }
}

#[derive(Default)]
pub(super) struct Batch {
    pub rows: Vec<BatchRow>,
    /// Each row has its rollout here.
    pub rollouts: Vec<RolloutRow>,
    /// An example's `rollout` is the index of its row. Those of a group lie together.
    pub examples: Vec<Example>,
    pub routes: SampledRoutes,
    /// This names the tool of each call that had no recording.
    pub replay_misses: Vec<String>,
}

impl Batch {
    /// Makes token sequences of the rollouts, gives each sampled token its advantage, and leaves out what may not be trained on.
    pub(super) fn new(
        pipeline: &Pipeline,
        journal: &Journal,
        tasks: &[TaskRow],
        step: usize,
        stored: StoredStep,
    ) -> Result<Self> {
        let StoredStep { episodes, mut routes, rewards, advantages, snapshot, .. } = stored;
        let parents = journal.descent(journal.latest_policy());
        let trainer = journal.version(journal.latest_policy());
        let trainable: HashSet<_> =
            tasks.iter().filter(|task| task.split == Some(Split::Train)).map(|task| &task.task_id).collect();
        let withdrawn = journal.withdrawn_tasks(step);

        let mut batch = Self::default();
        for (rollout, episode) in episodes {
            let id = &rollout.rollout_id;
            let misses = episode.calls.iter().filter(|call| call.replay == Some(Replay::Miss));
            batch.replay_misses.extend(misses.filter_map(|call| call.name.clone()));
            let sequences =
                Sequence::from_turns(&episode.turns).with_context(|| format!("the rollout {id} is damaged"))?;
            let advantage_rows =
                advantages.get(id).with_context(|| format!("the rollout {id} has no row in advantages"))?;
            let by_token: Option<Vec<_>> =
                sequences.iter().map(|sequence| token_advantages(sequence, advantage_rows)).collect();
            let offer = Offer {
                is_held_out: rollout.split != Some(Split::Train) || !trainable.contains(&rollout.task_id),
                is_withdrawn: withdrawn.contains(&rollout.task_id),
                is_fixed: pipeline.settings.fixed_model().is_some(),
                staleness: rollout.policy_version.as_ref().and_then(|sampler| staleness(&parents, &trainer, sampler)),
                reward: rewards.get(id).copied().flatten(),
                has_advantage: by_token.is_some(),
                has_tokens: !sequences.is_empty(),
            };
            let temperature = rollout.temperature.with_context(|| format!("the rollout {id} has no temperature"))?;
            let row = batch.rows.len();
            let own_routes = routes.remove(id).unwrap_or_default();
            for (sequence, advantages) in sequences.into_iter().zip(by_token.into_iter().flatten()) {
                batch
                    .routes
                    .add(row, &sequence, &episode.turns, &own_routes)
                    .with_context(|| format!("the rollout {id} is damaged"))?;
                batch.examples.push(Example { advantages, ..Example::new(sequence, temperature, row, 0.0) });
            }
            let AdvantageRow { reward_name, reward_version, method, method_version, .. } = advantage_rows[0].clone();
            batch.rows.push(BatchRow {
                reward_name: Some(reward_name),
                reward_version: Some(reward_version),
                method: Some(method),
                method_version: Some(method_version),
                excluded_reason: offer.objection(pipeline.settings.train.max_steps_off_policy).map(str::to_owned),
                staleness: offer.staleness,
                ..BatchRow::undecided(journal.run(), step, id)
            });
            batch.rollouts.push(rollout);
        }
        let filtered = snapshot.with_rows(&batch.rows)?.exclusions(&pipeline.scripts.filter)?;
        batch.exclude(filtered);
        Ok(batch)
    }

    /// `filtered` has the filter's reason for each rollout that it leaves out.
    fn exclude(&mut self, mut filtered: HashMap<String, String>) {
        let Self { rows, examples, .. } = self;
        for row in rows.iter_mut().filter(|row| row.excluded_reason.is_none()) {
            row.excluded_reason = filtered.remove(&row.rollout_id);
        }
        examples.retain(|example| rows[example.rollout].excluded_reason.is_none());
        // With no gradient, momentum alone would still move the weights.
        if examples.iter().flat_map(|example| &example.advantages).all(|&advantage| advantage == 0.0) {
            for example in examples.drain(..) {
                rows[example.rollout].excluded_reason = Some("dead_group".to_owned());
            }
        }
    }

    /// An update overflows under a huge advantage, and no learning rate helps then.
    pub(super) fn blame_reward(&self, error: anyhow::Error) -> anyhow::Error {
        let all = self
            .examples
            .iter()
            .flat_map(|example| example.advantages.iter().map(|&advantage| (advantage, example.rollout)));
        match all.max_by(|a, b| a.0.abs().total_cmp(&b.0.abs()).then(a.0.total_cmp(&b.0))) {
            Some((advantage, row)) if advantage.abs() > HUGE_ADVANTAGE && !error.is::<DeviceFailed>() => BadInput(format!(
                "the update overflowed: the rollout {} has an advantage of {advantage:e} under the reward `{}`; bound the reward, or use a method that scales it, such as grpo",
                self.rows[row].rollout_id,
                self.rows[row].reward_name.as_deref().unwrap_or_default()
            ))
            .into(),
            _ => error,
        }
    }

    /// Gives the examples of each group that is trained on.
    pub(super) fn groups(&self) -> Vec<&[Example]> {
        let group = |example: &Example| &self.rollouts[example.rollout].group_id;
        self.examples.chunk_by(|a, b| group(a) == group(b)).collect()
    }

    /// Notes in each row what the trainer saw of it.
    pub(super) fn record(&mut self, update: &Update) {
        for (example, measured) in self.examples.iter().zip(&update.measured) {
            let row = &mut self.rows[example.rollout];
            row.trainer_logprobs.get_or_insert_default().extend(&measured.logprobs);
            *row.clipped_tokens.get_or_insert(0) += measured.clipped;
        }
    }
}

/// Gives `None` unless every target has an advantage.
fn token_advantages(sequence: &Sequence, rows: &[AdvantageRow]) -> Option<Vec<f32>> {
    let of_turn = |turn| rows.first().filter(|row| row.turn.is_none()).or(rows.get(turn))?.advantage;
    sequence.targets.iter().map(|target| Some(of_turn(target.turn)? as f32)).collect()
}
