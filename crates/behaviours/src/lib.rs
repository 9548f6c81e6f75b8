//! What a policy does, mined from its transcripts with no model, and how the reward and the evaluation push each of those things.
//!
//! [`mine`] reads a run twice. A sample of its groups decides which behaviours are looked for. Then every rollout is
//! searched for those, and each group adds to some sums for each behaviour. So memory does not grow with the text.
//!
//! It does no I/O, and fails only if reading an episode does. Only rollbook's other crates use it.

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
use rayon::prelude::*;
use rollbook_core::Episode;
use rollbook_store::rows::BehaviourRow;

use catalogue::Catalogue;
use sums::{Subject, Sums};
use transcript::Transcript;

pub use behaviour::hash_of;

/// The most behaviours that a user can add.
pub const MAX_OWN: usize = u64::BITS as usize;
/// Each is held whole while it is read.
const PARTS_AT_ONCE: usize = 4;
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

/// A run's episodes, in parts that can be read side by side.
pub trait Episodes: Sync {
    fn parts(&self) -> usize;

    /// Calls `visit` with the id and the episode of each rollout of one part that `select` picks.
    fn read(&self, part: usize, select: &dyn Fn(&str) -> bool, visit: &mut dyn FnMut(&str, &Episode)) -> Result<()>;
}

impl Episodes for Vec<(String, Episode)> {
    fn parts(&self) -> usize {
        1
    }

    fn read(&self, _: usize, select: &dyn Fn(&str) -> bool, visit: &mut dyn FnMut(&str, &Episode)) -> Result<()> {
        self.iter().filter(|(id, _)| select(id)).for_each(|(id, episode)| visit(id, episode));
        Ok(())
    }
}

/// Gives `take` what `digest` makes of each rollout that `place_of` knows, in the order of the parts.
fn read<T: Send>(
    episodes: &dyn Episodes,
    place_of: impl Fn(&str) -> Option<usize> + Sync,
    digest: impl Fn(usize, Transcript) -> T + Sync,
    mut take: impl FnMut(T),
) -> Result<()> {
    let of_part = |&part: &usize| {
        let mut digested = Vec::new();
        episodes.read(part, &|id| place_of(id).is_some(), &mut |id, episode| {
            digested.extend(place_of(id).map(|place| digest(place, Transcript::of(episode))));
        })?;
        Ok(digested)
    };
    for parts in Vec::from_iter(0..episodes.parts()).chunks(PARTS_AT_ONCE) {
        let digested: Vec<_> = parts.par_iter().map(of_part).collect::<Result<_>>()?;
        digested.into_iter().flatten().for_each(&mut take);
    }
    Ok(())
}

/// Gives the most notable behaviours, in order. The caller fills in the run and the diagnosis that they belong to.
pub fn mine(run: &Run, episodes: &dyn Episodes) -> Result<Vec<BehaviourRow>> {
    Ok(search(run, episodes)?.1.into_iter().map(|(_, row)| row).collect())
}

/// Mines the run again, and gives the id of each rollout that has the behaviour which `wanted` picks.
pub fn rollouts_with(
    run: &Run,
    episodes: &dyn Episodes,
    wanted: impl Fn(&BehaviourRow) -> bool,
) -> Result<Option<Vec<String>>> {
    let (catalogue, rows) = search(run, episodes)?;
    let Some(&(subject, _)) = rows.iter().find(|(_, row)| wanted(row)) else { return Ok(None) };
    let indices = indices(run);
    let mut ids = Vec::new();
    let id_if_found = |index, transcript| {
        let found = catalogue.find(run, index, &transcript);
        ranking::has(run, subject, &found).then(|| run.rollouts[found.rollout].id.clone())
    };
    read(episodes, |id| indices.get(id).copied(), id_if_found, |id| ids.extend(id))?;
    Ok(Some(ids))
}

fn indices(run: &Run) -> HashMap<&str, usize> {
    run.rollouts.iter().enumerate().map(|(index, rollout)| (&*rollout.id, index)).collect()
}

fn search(run: &Run, episodes: &dyn Episodes) -> Result<(Catalogue, Vec<(Subject, BehaviourRow)>)> {
    let indices = indices(run);
    let is_sampled = sample(&run.rollouts);
    let place_of = |id: &str, in_sample: bool| indices.get(id).copied().filter(|&index| is_sampled[index] == in_sample);
    let mut sample = Vec::new();
    read(episodes, |id| place_of(id, true), |index, transcript| (index, transcript), |sampled| sample.push(sampled))?;
    sample.sort_by_key(|&(index, _)| (run.rollouts[index].task, &run.rollouts[index].id));

    let catalogue = Catalogue::of(run, &sample);
    let found = Vec::from_iter(sample.iter().map(|(index, transcript)| catalogue.find(run, *index, transcript)));
    drop(sample);
    let mut sums = Sums::new(run, &catalogue);
    found.iter().for_each(|found| sums.add(found.clone()));
    if is_sampled.contains(&false) {
        let find = |index, transcript| catalogue.find(run, index, &transcript);
        read(episodes, |id| place_of(id, false), find, |found| sums.add(found))?;
    }
    let rows = ranking::rows(run, &catalogue, &sums.finish(), &found);
    Ok((catalogue, rows))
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
