//! Lays what each reward says of the same rollouts side by side, for the queries in `sql/rescore`.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, RecordBatch};
use arrow::compute::{filter_record_batch, take};
use rollbook_core::{Missing, Split};
use rollbook_journal::RolloutSet;
use rollbook_query::{Rows, Script, Snapshot};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::choice::Choices;
use super::pairs::{TIE, agreement};
use super::report::{Comparison, HeldOut, Summary};
use super::totals::{MOVES_SHOWN, Sum, Totals};
use crate::reward::{Advantages, Scores, Scoring, indices, is_success};

/// What one reward says of a piece.
pub(super) struct Side<'r> {
    pub scores: Scores<'r>,
    pub advantages: Option<Advantages>,
}

pub(super) struct Judged<'r> {
    pub new: Side<'r>,
    pub old: Option<Side<'r>>,
    pub evaluation: Option<Side<'r>>,
}

/// A row of `summary.sql`.
#[derive(Deserialize)]
struct Reason {
    groups: usize,
    dead_groups: usize,
    missing_reason: Option<Missing>,
    rollouts: usize,
    new: usize,
    total: f64,
}

/// A row of `comparison.sql`.
#[derive(Deserialize)]
struct Changes {
    set_index: usize,
    rollouts: usize,
    raised: usize,
    lowered: usize,
    sign_flips: usize,
    is_changed: bool,
    single_groups: usize,
    groups: usize,
    best_changed: usize,
    revived: usize,
    killed: usize,
}

impl Changes {
    fn counts(&self) -> Comparison {
        Comparison {
            rollouts: self.rollouts,
            raised: self.raised,
            lowered: self.lowered,
            sign_flips: self.sign_flips,
            single_groups: self.single_groups,
            groups: self.groups,
            best_changed: self.best_changed,
            revived: self.revived,
            killed: self.killed,
            ..Comparison::default()
        }
    }
}

fn ask<T: DeserializeOwned>(
    scoring: &Scoring<'_>,
    sql: &str,
    params: Value,
    table: &'static str,
    rows: &RecordBatch,
) -> Result<Vec<T>> {
    let script = Script { params: serde_json::from_value(params)?, ..Script::new("rescore", sql) };
    let rows = Rows::of_batch(rows.clone());
    Snapshot::for_stage(scoring.journal.store(), Vec::new()).with_table(table, rows).query(&script)?.read()
}

/// Every column may be null, so that one plan serves all pieces.
fn table<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, column)| (name, column, true)))?)
}

fn flags(flags: impl Iterator<Item = bool>) -> ArrayRef {
    Arc::new(BooleanArray::from(Vec::from_iter(flags)))
}

impl Side<'_> {
    /// For each of `count` members, its row among the scores.
    fn rows(&self, count: usize) -> Vec<Option<usize>> {
        let mut rows = vec![None; count];
        self.scores.places.iter().enumerate().for_each(|(row, &place)| rows[place] = Some(row));
        rows
    }

    fn rewards(&self, count: usize) -> Result<Float64Array> {
        Ok(take(self.scores.values(), &indices(self.rows(count)), None)?.as_primitive().clone())
    }

    /// A rollout with an advantage for each turn is compared by their mean.
    fn mean_advantages(&self, count: usize) -> Float64Array {
        let mut sums = vec![(0.0, 0.0); count];
        for Advantages { columns, .. } in self.advantages.iter() {
            for (&place, value) in
                columns.places.iter().zip(&columns.values).filter_map(|(place, value)| Some((place, (*value)?)))
            {
                sums[place] = (sums[place].0 + value, sums[place].1 + 1.0);
            }
        }
        sums.into_iter().map(|(sum, turns)| (turns > 0.0).then(|| sum / turns)).collect()
    }

    fn sum(&self, scoring: &Scoring<'_>, rollouts: &RecordBatch) -> Result<Sum> {
        let scores = &self.scores;
        let places = indices(scores.places.iter().copied().map(Some));
        let rows = table([
            ("group_id", take(&rollouts["group_id"], &places, None)?),
            ("has_advantages", flags(std::iter::repeat_n(self.advantages.is_some(), places.len()))),
            ("is_new", flags((0..places.len()).map(|row| row >= scores.stored))),
            ("reward", scores.batch["reward"].clone()),
            ("missing_reason", scores.batch["missing_reason"].clone()),
            ("advantage", take(&self.mean_advantages(rollouts.num_rows()), &places, None)?),
        ])?;
        let reasons: Vec<Reason> =
            ask(scoring, include_str!("../../../../sql/rescore/summary.sql"), json!({"tie": TIE}), "scores", &rows)?;
        let summary = Summary {
            rollouts: reasons.iter().map(|reason| reason.rollouts).sum(),
            new: reasons.iter().map(|reason| reason.new).sum(),
            missing: reasons.iter().filter_map(|reason| Some((reason.missing_reason?, reason.rollouts))).collect(),
            groups: reasons.first().map_or(0, |reason| reason.groups),
            dead_groups: reasons.first().map_or(0, |reason| reason.dead_groups),
            ..Summary::default()
        };
        Ok(Sum { summary, total_score: reasons.iter().map(|reason| reason.total).sum() })
    }
}

impl Judged<'_> {
    pub(super) fn totals(&self, choices: &Choices, scoring: &Scoring<'_>) -> Result<Totals> {
        let rollouts = scoring.snapshot.columns("rollouts", &["rollout_id", "group_id"])?;
        let named = self.evaluation.as_ref().filter(|_| choices.evaluation.is_some());
        let sum = |side: Option<&Side<'_>>| side.map_or(Ok(Sum::default()), |side| side.sum(scoring, &rollouts));
        let mut totals = Totals {
            rollouts: rollouts.num_rows(),
            new: sum(Some(&self.new))?,
            old: sum(self.old.as_ref())?,
            evaluation: sum(named)?,
            ..Totals::default()
        };
        if let Some(old) = &self.old {
            self.compare(old, scoring, &mut totals)?;
        }
        if let Some(evaluation) = if choices.is_training() { named } else { Some(&self.new) } {
            add_held_out(evaluation, scoring, &mut totals)?;
        }
        Ok(totals)
    }

    /// Gives a row for each rollout that the old reward and the new both have one for.
    fn side_by_side(&self, old: &Side<'_>, scoring: &Scoring<'_>) -> Result<RecordBatch> {
        let rollouts = scoring.snapshot.columns("rollouts", &["rollout_id", "task_id", "group_id"])?;
        let count = rollouts.num_rows();
        let sets = scoring.places_by_set()?.into_iter().enumerate();
        let evaluation =
            self.evaluation.as_ref().map_or(Ok(Float64Array::new_null(count)), |side| side.rewards(count))?;
        let all = table([
            ("place", Arc::new(indices((0..count).map(Some)))),
            ("set_index", Arc::new(indices(sets.flat_map(|(index, (_, places))| places.map(move |_| Some(index)))))),
            ("rollout_id", rollouts["rollout_id"].clone()),
            ("task_id", rollouts["task_id"].clone()),
            ("group_id", rollouts["group_id"].clone()),
            ("has_advantages", flags(std::iter::repeat_n(self.new.advantages.is_some(), count))),
            ("old_reward", Arc::new(old.rewards(count)?)),
            ("new_reward", Arc::new(self.new.rewards(count)?)),
            ("old_advantage", Arc::new(old.mean_advantages(count))),
            ("new_advantage", Arc::new(self.new.mean_advantages(count))),
            ("evaluation", Arc::new(evaluation)),
        ])?;
        let has_both = old.rows(count).into_iter().zip(self.new.rows(count)).map(|(old, new)| old.and(new).is_some());
        Ok(filter_record_batch(&all, flags(has_both).as_boolean())?)
    }

    fn compare(&self, old: &Side<'_>, scoring: &Scoring<'_>, totals: &mut Totals) -> Result<()> {
        let both = self.side_by_side(old, scoring)?;
        let journal = &scoring.journal;
        let sql = include_str!("../../../../sql/rescore/comparison.sql");
        for changes in ask::<Changes>(scoring, sql, json!({"tie": TIE}), "compared", &both)? {
            totals.comparison.add(changes.counts());
            let step = scoring.sets[changes.set_index].training_step().filter(|_| changes.is_changed);
            if let Some(step) = step.filter(|&step| journal.reward_of(step) == Some(&old.scores.reward.label())) {
                totals.changed.entry(journal.run().to_owned()).or_default().insert(step);
            }
        }
        let sql = include_str!("../../../../sql/rescore/moves.sql");
        totals.moves = ask(scoring, sql, json!({"tie": TIE, "count": MOVES_SHOWN}), "compared", &both)?;
        add_agreement(&both, totals);
        Ok(())
    }
}

/// Counts how each reward orders the pairs of a group. SQL would have to visit each pair, and a group can be huge.
fn add_agreement(both: &RecordBatch, totals: &mut Totals) {
    let evaluation: &Float64Array = both["evaluation"].as_primitive();
    let group_ids = both["group_id"].as_string::<i32>();
    let mut evaluated = Vec::from_iter((0..both.num_rows()).filter(|&row| evaluation.is_valid(row)));
    evaluated.sort_by_key(|&row| group_ids.value(row));
    totals.has_evaluation = !evaluated.is_empty();
    for group in evaluated.chunk_by(|&a, &b| group_ids.value(a) == group_ids.value(b)) {
        let [old, new] = ["old_reward", "new_reward"].map(|name| {
            let rewards: &Float64Array = both[name].as_primitive();
            let scored = group.iter().filter(|&&row| rewards.is_valid(row));
            Vec::from_iter(scored.map(|&row| (evaluation.value(row), rewards.value(row))))
        });
        totals.comparison.old_agreement.add(agreement(&old));
        totals.comparison.new_agreement.add(agreement(&new));
        totals.old_beside_evaluation.extend(old);
        totals.new_beside_evaluation.extend(new);
    }
}

fn add_held_out(evaluation: &Side<'_>, scoring: &Scoring<'_>, totals: &mut Totals) -> Result<()> {
    if !matches!(scoring.set(), RolloutSet::Round(round) if round.split != Split::Train) {
        return Ok(());
    }
    let rollouts = scoring.snapshot.columns("rollouts", &["rollout_id", "policy_version"])?;
    let rewards = evaluation.rewards(rollouts.num_rows())?;
    for (set, places) in scoring.places_by_set()? {
        let scores = Vec::from_iter(rewards.slice(places.start, places.len()).iter().flatten());
        if let (RolloutSet::Round(round), false) = (set, scores.is_empty()) {
            let held_out = HeldOut {
                policy_version: rollouts["policy_version"].as_string::<i32>().value(places.start).to_owned(),
                split: round.split,
                successes: scores.iter().filter(|&&score| is_success(score)).count(),
                rollouts: scores.len(),
            };
            totals.held_out.insert((scoring.journal.run().to_owned(), round.policy, round.split), held_out);
        }
    }
    Ok(())
}
