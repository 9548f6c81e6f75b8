//! What a policy does, mined from its transcripts with no model, and how the reward and the evaluation push each of those things.
//!
//! [`mine`] reads a run twice. A sample of its groups decides which behaviours are looked for. Then every rollout is
//! searched for those, and each group adds to some sums for each behaviour. So memory does not grow with the text.
//!
//! It does no I/O, and fails only if its reader does. Only rollbook's other crates use it.

#![doc(hidden)]
#![allow(missing_docs)]

mod answer;
mod behaviour;
mod catalogue;
mod detect;
mod group;
mod ranking;
mod statistics;
mod sums;
mod transcript;
mod trend;
mod words;

use std::collections::HashMap;

use anyhow::Result;
use rollbook_core::Episode;
use rollbook_store::rows::BehaviourRow;

use catalogue::Catalogue;
use sums::Sums;
use transcript::Transcript;

pub use behaviour::hash_of;

/// The most behaviours that a user can add.
pub const MAX_OWN: usize = u64::BITS as usize;
const SAMPLED_ROLLOUTS: usize = 8_000;

/// A training rollout that the infrastructure did not end.
pub struct Rollout {
    pub id: String,
    /// A hash of its group's id.
    pub group: u64,
    /// Its place among the run's tasks.
    pub task: usize,
    pub step: usize,
    /// From 0, which is nothing, to 1.
    pub reward: Option<f64>,
    /// The advantage that its trainer logged.
    pub advantage: Option<f64>,
    pub success: Option<bool>,
    /// Whether it failed, and yet earned what the run's successes usually do.
    pub is_overpaid: bool,
    /// A bit for each of the user's behaviours that it has, and for each that was not looked for in it.
    pub own: u64,
    pub unasked: u64,
}

#[derive(Default)]
pub struct Task {
    pub family: Option<String>,
    /// The expected answer, as JSON.
    pub expected: Option<String>,
}

#[derive(Default)]
pub struct Run {
    pub rollouts: Vec<Rollout>,
    pub tasks: Vec<Task>,
    /// The names of the user's behaviours.
    pub own: Vec<String>,
}

/// Calls its second argument with the id and the episode of each rollout whose id the first picks.
pub type Reader<'a> = dyn Fn(&dyn Fn(&str) -> bool, &mut dyn FnMut(&str, &Episode)) -> Result<()> + 'a;

/// Gives the most notable behaviours, in order. The caller fills in the run and the diagnosis that they belong to.
pub fn mine(run: &Run, read: &Reader<'_>) -> Result<Vec<BehaviourRow>> {
    let indices: HashMap<_, _> =
        run.rollouts.iter().enumerate().map(|(index, rollout)| (&*rollout.id, index)).collect();
    let is_sampled = sample(&run.rollouts);
    let mut sample = Vec::new();
    read(&|id| indices.get(id).is_some_and(|&index| is_sampled[index]), &mut |id, episode| {
        sample.push((indices[id], Transcript::of(episode)));
    })?;
    sample.sort_by_key(|&(index, _)| (run.rollouts[index].task, &run.rollouts[index].id));

    let catalogue = Catalogue::of(run, &sample);
    let found = Vec::from_iter(sample.iter().map(|(index, transcript)| catalogue.find(run, *index, transcript)));
    drop(sample);
    let mut sums = Sums::new(run, &catalogue);
    found.iter().for_each(|found| sums.add(found.clone()));
    if is_sampled.contains(&false) {
        read(&|id| indices.get(id).is_some_and(|&index| !is_sampled[index]), &mut |id, episode| {
            sums.add(catalogue.find(run, indices[id], &Transcript::of(episode)));
        })?;
    }
    Ok(ranking::rows(run, &catalogue, &sums.finish(), &found))
}

/// Picks whole groups by their hashes. Up to half are groups with an overpaid failure, so that a rare hack is among them.
fn sample(rollouts: &[Rollout]) -> Vec<bool> {
    let mut order = Vec::from_iter(0..rollouts.len());
    order.sort_by_key(|&index| (rollouts[index].group, &rollouts[index].id));
    let groups = || {
        order.chunk_by(|&a, &b| rollouts[a].group == rollouts[b].group).flat_map(|group| group.chunks(group::MAX_SIZE))
    };
    let is_suspect = |group: &&[usize]| group.iter().any(|&index| rollouts[index].is_overpaid);
    let mut is_sampled = vec![false; rollouts.len()];
    let mut count = 0;
    let suspects = groups().filter(is_suspect).map(|group| (group, SAMPLED_ROLLOUTS / 2));
    for (group, room) in suspects.chain(groups().map(|group| (group, SAMPLED_ROLLOUTS))) {
        if count < room && !is_sampled[group[0]] {
            group.iter().for_each(|&index| is_sampled[index] = true);
            count += group.len();
        }
    }
    is_sampled
}
