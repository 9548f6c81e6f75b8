//! The batch of one RL step: every rollout that is offered to it, and the examples among them.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use rollbook_core::{Episode, Replay, Sequence, Split, staleness};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{AdvantageRow, BatchRow, RewardRow, RolloutRow};
use rollbook_store::{EpisodeRows, File, Store};
use rollbook_train::{Example, Update};

use super::admission::Offer;
use super::update_metrics::{Metrics, max, mean, named, of_components, of_turns, value};
use super::{count, tally};
use crate::run::Run;

#[derive(Default)]
pub(super) struct Batch {
    pub rows: Vec<BatchRow>,
    /// One for each row.
    rollouts: Vec<RolloutRow>,
    /// `rollout` is the index of an example's row. Those of a group lie together.
    pub examples: Vec<Example>,
    /// The tool of each call that had no recording.
    misses: Vec<String>,
}

/// All that the store has for a step. None of it depends on the policy, so it can be read ahead.
pub(super) struct StoredStep {
    pub metrics: Metrics,
    episodes: Vec<(RolloutRow, Episode)>,
    rewards: HashMap<String, Option<f64>>,
    /// One row for a rollout, or one for each of its turns, in order.
    advantages: HashMap<String, Vec<AdvantageRow>>,
    snapshot: Snapshot,
}

impl StoredStep {
    /// `files` hold the step's rollouts, with one version of their rewards and advantages.
    pub(super) fn read(store: &Store, files: Vec<File>, metrics: &Script) -> Result<Self> {
        let mut episodes = Vec::new();
        let keep = |rollout, episode| {
            episodes.push((rollout, episode));
            Ok(())
        };
        EpisodeRows::visit(store, &files, |_| true, keep)?;
        let rewards = store.rows::<RewardRow>(&files)?.into_iter().map(|row| (row.rollout_id, row.reward)).collect();
        let mut advantages: HashMap<_, Vec<_>> = HashMap::new();
        for row in store.rows::<AdvantageRow>(&files)? {
            advantages.entry(row.rollout_id.clone()).or_default().push(row);
        }
        let snapshot = Snapshot::for_stage(store, files);
        let mut metrics = snapshot.metrics(metrics, &[])?;
        let more = of_turns(&snapshot)?
            .into_iter()
            .chain(of_components(&snapshot)?)
            .map(|(name, value)| (format!("rollout/{name}"), value));
        metrics.extend(Vec::from_iter(more.filter(|(name, _)| value(&metrics, name).is_none())));
        Ok(Self { metrics, episodes, rewards, advantages, snapshot })
    }
}

/// `None` unless every target has one.
fn token_advantages(sequence: &Sequence, rows: &[AdvantageRow]) -> Option<Vec<f32>> {
    let of_turn = |turn| rows.first().filter(|row| row.turn.is_none()).or(rows.get(turn))?.advantage;
    sequence.targets.iter().map(|target| Some(of_turn(target.turn)? as f32)).collect()
}

impl Run<'_> {
    pub(super) fn batch(&self, step: usize, stored: StoredStep) -> Result<Batch> {
        let StoredStep { episodes, rewards, advantages, snapshot, .. } = stored;
        let (latest, tasks) = (self.ledger.latest_policy(), self.tasks()?);
        let (parents, trainer) = (self.ledger.descent(latest), self.ledger.version(latest));
        let trainable: HashSet<_> =
            tasks.iter().filter(|task| task.split == Some(Split::Train)).map(|task| &task.task_id).collect();

        let mut batch = Batch::default();
        for (rollout, episode) in episodes {
            let id = &rollout.rollout_id;
            let misses = episode.calls.iter().filter(|call| call.replay == Some(Replay::Miss));
            batch.misses.extend(misses.filter_map(|call| call.name.clone()));
            let sequences =
                Sequence::from_turns(&episode.turns).with_context(|| format!("the rollout {id} is damaged"))?;
            let compared = advantages.get(id).with_context(|| format!("the rollout {id} has no row in advantages"))?;
            let by_token: Option<Vec<_>> = sequences.iter().map(|own| token_advantages(own, compared)).collect();
            let offer = Offer {
                is_held_out: rollout.split != Some(Split::Train) || !trainable.contains(&rollout.task_id),
                is_fixed: self.fixed_model().is_some(),
                staleness: rollout.policy_version.as_ref().and_then(|sampler| staleness(&parents, &trainer, sampler)),
                reward: rewards.get(id).copied().flatten(),
                has_advantage: by_token.is_some(),
                has_tokens: !sequences.is_empty(),
            };
            let temperature = rollout.temperature.with_context(|| format!("the rollout {id} has no temperature"))?;
            for (sequence, advantages) in sequences.into_iter().zip(by_token.into_iter().flatten()) {
                batch
                    .examples
                    .push(Example { advantages, ..Example::new(sequence, temperature, batch.rows.len(), 0.0) });
            }
            let AdvantageRow { reward_name, reward_version, method, method_version, .. } = compared[0].clone();
            batch.rows.push(BatchRow {
                reward_name: Some(reward_name),
                reward_version: Some(reward_version),
                method: Some(method),
                method_version: Some(method_version),
                excluded_reason: offer.objection(self.settings().train.max_steps_off_policy).map(str::to_owned),
                staleness: offer.staleness,
                ..self.batch_row(step, id)
            });
            batch.rollouts.push(rollout);
        }

        let Batch { rows, examples, .. } = &mut batch;
        let mut filtered = snapshot.with_rows(rows)?.exclusions(&self.pipeline.scripts.filter)?;
        for row in rows.iter_mut().filter(|row| row.excluded_reason.is_none()) {
            row.excluded_reason = filtered.remove(&row.rollout_id);
        }
        examples.retain(|example| rows[example.rollout].excluded_reason.is_none());
        // With no gradient, momentum alone would still move the weights.
        if examples.iter().flat_map(|example| &example.advantages).all(|&advantage| advantage == 0.0) {
            examples
                .drain(..)
                .for_each(|example| rows[example.rollout].excluded_reason = Some("dead_group".to_owned()));
        }
        Ok(batch)
    }
}

impl Batch {
    /// Whether an example was sampled from the very weights that are being trained.
    pub(super) fn is_fresh(&self, example: &Example) -> bool {
        self.rows[example.rollout].staleness == Some(0)
    }

    /// The version of the policy that sampled an example.
    pub(super) fn sampler(&self, example: &Example) -> Option<&str> {
        self.rollouts[example.rollout].policy_version.as_deref()
    }

    /// The examples of each group that is trained on.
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

    fn reasons(&self) -> impl Iterator<Item = &str> {
        self.rows.iter().filter_map(|row| row.excluded_reason.as_deref())
    }

    /// How many groups were trained on, and how many offered.
    fn group_counts(&self) -> [usize; 2] {
        [self.groups().len(), HashSet::<_>::from_iter(self.rollouts.iter().map(|row| &row.group_id)).len()]
    }

    pub(super) fn metrics(&self) -> Metrics {
        let trained = self.rows.iter().filter(|row| row.excluded_reason.is_none());
        let staleness: Vec<f64> = trained.filter_map(|row| Some(row.staleness? as f64)).collect();
        let [trained_groups, groups] = self.group_counts();
        let mut metrics = named([
            ("timing_s/rollout", max(&Vec::from_iter(self.rollouts.iter().filter_map(|row| row.seconds)))),
            ("training/num_groups", groups as f64),
            ("training/trained_groups", trained_groups as f64),
            ("training/num_trajectories", self.rows.len() as f64),
            ("training/datums_per_trajectory", self.examples.len() as f64 / staleness.len() as f64),
            ("training/staleness/mean", mean(&staleness)),
            ("training/staleness/max", max(&staleness)),
        ]);
        metrics.extend(
            count(self.reasons())
                .into_iter()
                .map(|(reason, count)| (format!("training/excluded/{reason}"), count as f64)),
        );
        let misses = count(self.misses.iter().map(String::as_str)).into_iter();
        metrics.extend(misses.map(|(tool, count)| (format!("rollout/replay_misses/{tool}"), count as f64)));
        metrics
    }

    pub(super) fn summary(&self) -> String {
        let ([trained, offered], excluded) = (self.group_counts(), tally(self.reasons()));
        match (trained, excluded.as_str()) {
            (0, _) => format!("skipped: none of {offered} groups can be trained on (rollouts: {excluded})"),
            (_, "") => format!("trained on all {offered} groups"),
            _ => format!("trained on {trained} of {offered} groups (rollouts left out: {excluded})"),
        }
    }
}
