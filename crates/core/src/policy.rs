//! Policies and their line of descent.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// The part of a run that made a policy or a metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The model as downloaded.
    Base,
    /// The warm-up on demonstrations.
    Sft,
    /// Reinforcement learning.
    Rl,
}

/// The number of parent links from the trainer's policy back to the sampler's, or `None` if the
/// sampler's is no ancestor. `parents` maps each policy version to its parent.
pub fn staleness(parents: &HashMap<String, String>, trainer: &str, sampler: &str) -> Option<usize> {
    std::iter::successors(Some(trainer), |&version| parents.get(version).map(String::as_str))
        .take(parents.len() + 1)
        .position(|version| version == sampler)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn staleness_counts_links_and_is_undefined_off_the_line() {
        let links = [("b", "a"), ("c", "b"), ("fork", "a")];
        let parents = links.iter().map(|(child, parent)| (child.to_string(), parent.to_string())).collect();
        assert_eq!(staleness(&parents, "c", "c"), Some(0));
        assert_eq!(staleness(&parents, "c", "a"), Some(2));
        assert_eq!(staleness(&parents, "c", "fork"), None);
        assert_eq!(staleness(&parents, "b", "c"), None);
    }
}
