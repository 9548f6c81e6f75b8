//! One file per stage. Each returns whether it found work to do.

mod admission;
mod advantage;
mod append;
mod batch;
mod diagnose;
mod draw;
mod eval;
mod fill;
mod fork;
mod inherit;
mod play;
mod prepare;
mod probe;
mod records;
mod retention;
mod rollout;
mod score;
mod serving;
mod sft;
mod task_rows;
mod train;
mod turns;
mod update;
mod update_metrics;

use std::collections::BTreeMap;

pub(crate) use turns::Turns;
pub(crate) use update::Mismatch;

/// Counts words for a person, as in `3 dead_group, 1 stale`.
fn tally<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let parts: Vec<_> = count(words).iter().map(|(word, count)| format!("{count} {word}")).collect();
    parts.join(", ")
}

fn count<'a>(words: impl IntoIterator<Item = &'a str>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    words.into_iter().for_each(|word| *counts.entry(word).or_default() += 1);
    counts
}
