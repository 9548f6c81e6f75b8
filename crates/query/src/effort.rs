//! The ways to run a query within the limit on memory, in the order in which they are tried.

/// These hold all of a group's values, so that one row can be as large as an episode.
const GATHERING: [&str; 2] = ["string_agg", "array_agg"];
/// To spill such rows, DataFusion copies them about this often, and counts none of the copies.
pub(crate) const SPILL_COPIES: usize = 4;

/// How a query is planned and run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Effort {
    Quick,
    /// Nothing spills.
    InMemory,
    /// On one thread, spilling early enough to leave room for the copies.
    Piecemeal,
    /// With joins that can spill to disk, which hash joins cannot.
    Frugal,
}

impl Effort {
    /// `text` is the query in lower case.
    pub(crate) fn first(text: &str) -> Self {
        if GATHERING.iter().any(|name| text.contains(name)) { Self::InMemory } else { Self::Quick }
    }

    /// Gives what to try once this has run out of memory with the error `cause`.
    pub(crate) fn next(self, cause: &str) -> Option<Self> {
        match self {
            Self::Quick => Some(Self::Frugal),
            Self::InMemory => Some(Self::Piecemeal),
            Self::Piecemeal => cause.contains("HashJoin").then_some(Self::Frugal),
            Self::Frugal => None,
        }
    }
}
