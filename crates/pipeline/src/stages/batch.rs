//! The batch of one RL step: every rollout that is offered to it, and the examples among them.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use rollbook_core::{Episode, Sequence, Split, staleness};
use rollbook_query::{Script, Snapshot};
use rollbook_store::rows::{AdvantageRow, BatchRow, RewardRow, RolloutRow};
use rollbook_store::{EpisodeRows, File, Store};
use rollbook_train::{Example, Update};

use super::admission::Offer;
use super::update_metrics::{Metrics, max, mean, named};
use super::{count, tally};
use crate::run::Run;

#[derive(Default)]
pub(super) struct Batch {
    pub rows: Vec<BatchRow>,
    /// The group of each row.
    groups: Vec<String>,
    pub examples: Vec<Example>,
    /// The row of each example. A rollout has several examples if its template rewrote its history.
    owners: Vec<usize>,
}

/// All that the store has for a step. None of it depends on the policy, so it can be read ahead.
pub(super) struct StoredStep {
    pub metrics: Metrics,
    episodes: Vec<(RolloutRow, Episode)>,
    rewards: HashMap<String, Option<f64>>,
    advantages: HashMap<String, AdvantageRow>,
    /// The filter's reason for each rollout that it leaves out.
    filtered: HashMap<String, String>,
}

impl StoredStep {
    /// `files` hold the step's rollouts, with one version of their rewards and advantages.
    pub(super) fn read(store: &Store, files: Vec<File>, metrics: &Script, filter: &Script) -> Result<Self> {
        let mut episodes = Vec::new();
        let keep = |rollout, episode| {
            episodes.push((rollout, episode));
            Ok(())
        };
        EpisodeRows::visit(store, &files, |_| true, keep)?;
        let rewards = store.rows::<RewardRow>(&files)?.into_iter().map(|row| (row.rollout_id, row.reward)).collect();
        let advantages =
            store.rows::<AdvantageRow>(&files)?.into_iter().map(|row| (row.rollout_id.clone(), row)).collect();
        let snapshot = Snapshot::for_stage(store, files);
        Ok(Self {
            metrics: snapshot.metrics(metrics, &[])?,
            filtered: snapshot.exclusions(filter)?,
            episodes,
            rewards,
            advantages,
        })
    }
}

impl Run<'_> {
    pub(super) fn batch(&self, step: usize, stored: StoredStep) -> Result<Batch> {
        let StoredStep { episodes, rewards, advantages, filtered, .. } = stored;
        let latest = self.ledger.latest_policy();
        let (parents, trainer) = (self.ledger.descent(latest), self.ledger.version(latest));
        let trainable: HashSet<_> =
            self.tasks()?.iter().filter(|task| task.split == Some(Split::Train)).map(|task| &task.task_id).collect();

        let mut batch = Batch::default();
        for (rollout, episode) in episodes {
            let id = &rollout.rollout_id;
            let sequences =
                Sequence::from_turns(&episode.turns).with_context(|| format!("the rollout {id} is damaged"))?;
            let compared = advantages.get(id).with_context(|| format!("the rollout {id} has no row in advantages"))?;
            let offer = Offer {
                is_held_out: rollout.split != Some(Split::Train) || !trainable.contains(&rollout.task_id),
                staleness: rollout.policy_version.as_ref().and_then(|sampler| staleness(&parents, &trainer, sampler)),
                reward: rewards.get(id).copied().flatten(),
                advantage: compared.advantage,
                has_tokens: !sequences.is_empty(),
                filtered: filtered.get(id).map(String::as_str),
            };
            let verdict = offer.admit(self.settings().train.max_steps_off_policy);
            if let Ok(advantage) = verdict {
                let temperature =
                    rollout.temperature.with_context(|| format!("the rollout {id} has no temperature"))?;
                batch.examples.extend(sequences.into_iter().map(|sequence| Example {
                    sequence,
                    temperature,
                    advantage,
                }));
                batch.owners.resize(batch.examples.len(), batch.rows.len());
            }
            batch.rows.push(BatchRow {
                reward_name: Some(compared.reward_name.clone()),
                reward_version: Some(compared.reward_version.clone()),
                method: Some(compared.method.clone()),
                method_version: Some(compared.method_version.clone()),
                excluded_reason: verdict.err().map(str::to_owned),
                staleness: offer.staleness,
                ..self.batch_row(step, id)
            });
            batch.groups.push(rollout.group_id);
        }
        // With no gradient, momentum alone would still move the weights.
        if batch.examples.iter().all(|example| example.advantage == 0.0) {
            batch.examples.clear();
            batch.owners.drain(..).for_each(|row| batch.rows[row].excluded_reason = Some("dead_group".to_owned()));
        }
        Ok(batch)
    }
}

impl Batch {
    /// Whether an example was sampled from the very weights that are being trained.
    pub(super) fn is_fresh(&self, example: usize) -> bool {
        self.rows[self.owners[example]].staleness == Some(0)
    }

    /// Notes in each row what the trainer saw of it.
    pub(super) fn record(&mut self, update: &Update) {
        for (&owner, measured) in self.owners.iter().zip(&update.measured) {
            let row = &mut self.rows[owner];
            row.trainer_logprobs.get_or_insert_default().extend(&measured.logprobs);
            *row.clipped_tokens.get_or_insert(0) += measured.clipped;
        }
    }

    fn reasons(&self) -> impl Iterator<Item = &str> {
        self.rows.iter().filter_map(|row| row.excluded_reason.as_deref())
    }

    /// How many groups were trained on, and how many offered.
    fn group_counts(&self) -> [usize; 2] {
        let trained: HashSet<_> = self.owners.iter().map(|&row| &self.groups[row]).collect();
        [trained.len(), self.groups.iter().collect::<HashSet<_>>().len()]
    }

    pub(super) fn metrics(&self) -> Metrics {
        let trained = self.rows.iter().filter(|row| row.excluded_reason.is_none());
        let staleness: Vec<f64> = trained.filter_map(|row| Some(row.staleness? as f64)).collect();
        let [trained_groups, groups] = self.group_counts();
        let mut metrics = named([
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
