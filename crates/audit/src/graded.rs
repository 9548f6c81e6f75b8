//! A run's rollouts with one reward and one evaluation each, as diagnoses and reports see them.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::Split;
use rollbook_journal::{Derived, Event, Journal, PolicyId, RolloutSet, Round, imported_key, label_of, score_key};
use rollbook_query::Snapshot;
use rollbook_store::rows::{MetricRow, RewardKind};

/// The sets that `select` picks, among those that have been trained on, evaluated or imported. A step has the reward
/// that it trained on. Otherwise the run's own reward and evaluation come first, and then the newest.
pub fn graded(journal: &Journal, select: impl Fn(RolloutSet) -> bool) -> Result<Snapshot> {
    graded_among(journal, Vec::new(), select, 0)
}

/// The same for the steps from `first_step` on, with no row of any table from before they began, except the tasks.
pub(crate) fn graded_since(journal: &Journal, first_step: usize) -> Result<Snapshot> {
    let begins = |event: &Event| matches!(event, Event::Draw { step, .. } if *step >= first_step);
    let is_recent = |set| matches!(set, RolloutSet::Round(round) if round.policy >= PolicyId::rl(first_step));
    graded_among(journal, Vec::new(), is_recent, journal.events().iter().position(begins).unwrap_or(0))
}

/// The same for every set that has been sampled, also those that wait to be trained on or evaluated.
pub(crate) fn graded_with_pending(journal: &Journal) -> Result<Snapshot> {
    graded_among(journal, journal.sets(), |set| set != RolloutSet::Demonstrations, 0)
}

/// The sets in `done` count, whatever has become of them. Commits before `first_commit` give only what all steps share.
fn graded_among(
    journal: &Journal,
    mut done: Vec<RolloutSet>,
    select: impl Fn(RolloutSet) -> bool,
    first_commit: usize,
) -> Result<Snapshot> {
    let versions = journal.reward_versions()?.into_iter();
    let mut kinds: HashMap<_, _> = versions.map(|row| (score_key(&label_of(&row)), row.kind)).collect();
    let in_force = [journal.reward_in_force(), journal.own_evaluation()].map(|label| label.map(score_key));
    // The rows of these versions may have been lost.
    for (key, kind) in in_force.iter().zip([RewardKind::Training, RewardKind::Evaluation]) {
        key.iter().for_each(|key| _ = kinds.entry(key.clone()).or_insert(kind));
    }
    let is_replaced = journal.replaced_evaluations() > 0;
    let mut trained_on = HashMap::new();
    let mut scored = HashMap::<RolloutSet, Vec<String>>::new();
    for event in journal.events() {
        match event {
            Event::Train { step, reward, .. } => {
                trained_on.insert(RolloutSet::Round(Round::of_step(*step)), score_key(reward));
            }
            Event::Eval { round, .. } if round.split != Split::Train => done.push(RolloutSet::Round(*round)),
            Event::Import { number, .. } => {
                done.push(RolloutSet::Import(*number));
                scored.entry(RolloutSet::Import(*number)).or_default().push(imported_key());
            }
            Event::Derive { what: Derived::Scores, set, key, .. } => scored.entry(*set).or_default().push(key.clone()),
            _ => {}
        }
    }
    let sets = done.into_iter().chain(trained_on.keys().copied()).filter(|&set| select(set));
    let chosen: HashMap<_, _> = (sets.map(|set| {
        let of_kind = |kind| {
            let keys = scored.get(&set).into_iter().flatten().filter(|key| kinds.get(*key) == Some(&kind));
            // Scores of an evaluation that has been replaced must not be mixed with those of the present one.
            let keys =
                keys.filter(|&key| !is_replaced || kind == RewardKind::Training || in_force[1].as_ref() == Some(key));
            keys.max_by_key(|&key| {
                (trained_on.get(&set) == Some(key), in_force.iter().flatten().any(|in_force| in_force == key))
            })
        };
        (set, [RewardKind::Training, RewardKind::Evaluation].map(of_kind))
    }))
    .collect();

    let mut files = Vec::new();
    let imported = imported_key();
    for (index, (event, commit)) in journal.events().iter().zip(journal.log().commits()).enumerate() {
        let has = |set: Option<RolloutSet>, key| {
            set.and_then(|set| chosen.get(&set)).is_some_and(|keys| keys.contains(&Some(key)))
        };
        let is_wanted = |file: &&rollbook_store::File| match (event, file.table()) {
            (_, Some("tasks" | "answers" | "corrections" | "reward_versions")) => true,
            (_, Some(_)) if index < first_commit => false,
            (Event::Derive { set, key, .. }, Some("rewards")) => has(Some(*set), key),
            (_, Some("rewards")) => has(event.set(), &imported),
            (_, Some("rollouts" | "messages" | "tool_calls" | "turns")) => {
                event.set().is_some_and(|set| chosen.contains_key(&set))
            }
            // Rules see only the behaviours that have just been mined.
            (_, Some("behaviours")) => false,
            (_, table) => table.is_some() || file.tokenizer_of().is_some(),
        };
        files.extend(commit.files.iter().filter(is_wanted).cloned());
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    let snapshot = Snapshot::for_stage(journal.store(), journal.without_lost(files));
    if !is_replaced {
        return Ok(snapshot);
    }
    let metrics = present_metrics(journal, journal.store().rows(snapshot.files())?);
    snapshot.with_rows(&metrics)
}

/// Gives the present evaluation's metrics the names that rules know, and leaves out those of earlier ones.
fn present_metrics(journal: &Journal, mut metrics: Vec<MetricRow>) -> Vec<MetricRow> {
    for split in [Split::Val, Split::Test] {
        let usual = format!("{split}/");
        let present = journal.metric_prefix(split);
        metrics.retain(|row| !row.name.starts_with(&usual));
        metrics
            .iter_mut()
            .filter(|row| row.name.starts_with(&present))
            .for_each(|row| row.name.replace_range(..present.len(), &usual));
    }
    metrics
}
