//! Counting the words that say why something happened.

use std::collections::BTreeMap;

/// Says how often each word comes.
pub fn count_each<'a>(words: impl IntoIterator<Item = &'a str>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    words.into_iter().for_each(|word| *counts.entry(word).or_default() += 1);
    counts
}

/// Counts words for a person, as in `3 dead_group, 1 stale`.
pub fn list_counts<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(count_each(words).iter().map(|(word, count)| format!("{count} {word}"))).join(", ")
}
