//! How often a policy succeeds.

use serde::{Deserialize, Serialize};

/// The evaluation's verdict on one policy and split.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Success {
    /// The mean over tasks.
    pub rate: f64,
    /// The lower end of its 95% interval.
    pub low: f64,
    /// The upper end.
    pub high: f64,
    /// The tasks that were scored.
    pub tasks: usize,
}

impl std::fmt::Display for Success {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.1}% ({:.1} to {:.1})", 100.0 * self.rate, 100.0 * self.low, 100.0 * self.high)
    }
}
