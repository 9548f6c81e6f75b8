//! Asks a reward's programs and models about groups as they end, while others are still being sampled.
//!
//! It only fills their memory of verdicts. `score` then finds those, stores them, and asks about whatever is left, so it is
//! also the one to report a failure.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use anyhow::{Result, ensure};
use rollbook_core::{Episode, Missing, fingerprint};
use rollbook_store::rows::RolloutRow;
use rollbook_store::{File, Store};
use serde_json::Value;

use super::asked::{Asked, Inputs, is_blank, lock, subject_hashes};
use super::{How, Reward};

type Group = Vec<(RolloutRow, Episode)>;

/// Fails if work that began at the given time should end.
type MayGoOn<'a> = dyn Fn(Instant) -> Result<()> + 'a;

/// Takes each group once all its episodes have ended.
pub type EndedGroups = Sender<Group>;

/// Does `sample`, and waits for the verdicts on what that sends. `files` hold the run's tasks and tokenizer.
/// If `sample` fails, nothing more is asked, since no `score` would follow to store the answers.
pub fn score_ahead<T>(
    reward: Option<&Reward>,
    store: &Store,
    files: &[File],
    sample: impl FnOnce(Option<EndedGroups>) -> Result<T>,
) -> Result<T> {
    let Some(reward) = reward.filter(|reward| !reward.is_cheap()) else { return sample(None) };
    let (sender, groups) = mpsc::channel();
    let has_failed = AtomicBool::new(false);
    let may_go_on = |started| {
        ensure!(!has_failed.load(Relaxed), "sampling has failed");
        Ok(store.check_stop(started)?)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| ask_until_failure(reward, store, files, groups, &may_go_on).ok());
        sample(Some(sender)).inspect_err(|_| has_failed.store(true, Relaxed))
    })
}

fn scorers(reward: &Reward) -> Vec<(&Reward, &Asked)> {
    match &reward.how {
        How::Scorer(asked) => vec![(reward, asked)],
        _ => reward.uses.iter().flat_map(scorers).collect(),
    }
}

fn ask_until_failure(
    reward: &Reward,
    store: &Store,
    files: &[File],
    groups: Receiver<Group>,
    may_go_on: &MayGoOn<'_>,
) -> Result<()> {
    let mut prepared = Vec::new();
    for (reward, asked) in scorers(reward) {
        asked.recall(store)?;
        prepared.push((reward, asked, asked.inputs(store, files)?));
    }
    while let Ok(first) = groups.recv() {
        let ended = Vec::from_iter([first].into_iter().chain(groups.try_iter()));
        for (reward, asked, inputs) in &prepared {
            ask(asked, questions(reward, inputs, &ended)?, may_go_on)?;
        }
    }
    Ok(())
}

/// Gives each input after the hashes of its verdicts.
fn questions(reward: &Reward, inputs: &Inputs<'_>, groups: &[Group]) -> Result<BTreeMap<Vec<String>, Value>> {
    let mut questions = BTreeMap::new();
    let mut add =
        |input: Value, count| questions.insert(subject_hashes(&fingerprint(input.clone()), count).collect(), input);
    for group in groups {
        let mut members = BTreeMap::new();
        for (rollout, episode) in group {
            if Missing::for_ending(rollout.stop_reason, &reward.terms.abstain_on).is_none() {
                members.insert(&rollout.rollout_id, inputs.of(rollout, episode)?);
            }
        }
        match members.len() {
            count @ 1.. if inputs.form.takes_groups() => _ = add(members.into_values().collect(), count),
            _ => members.into_values().for_each(|input| _ = add(input, 1)),
        }
    }
    Ok(questions)
}

fn ask(asked: &Asked, questions: BTreeMap<Vec<String>, Value>, may_go_on: &MayGoOn<'_>) -> Result<()> {
    let mut known = lock(&asked.known);
    let known = known.get_or_insert_default();
    let is_unknown = |(hashes, _): &(&Vec<String>, _)| hashes.iter().any(|hash| !known.contains_key(hash));
    let (hashes, inputs): (Vec<_>, Vec<_>) = questions.iter().filter(is_unknown).unzip();
    let started = Instant::now();
    may_go_on(started)?;
    let mut failure = None;
    lock(&asked.pool).score_each(&inputs, |outcome| {
        match outcome {
            Some((index, Ok(verdicts))) => {
                let rows = hashes[index].iter().zip(verdicts).map(|(hash, verdict)| asked.row(hash, verdict));
                known.extend(rows.filter(|row| !is_blank(row)).map(|row| (row.input_hash.clone(), row)));
            }
            Some((_, Err(error))) => failure = Some(error),
            None => {}
        }
        failure.is_none() && may_go_on(started).is_ok()
    });
    failure.map_or_else(|| may_go_on(started), Err)
}
