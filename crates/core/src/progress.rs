//! How stages tell a person what they are doing.

/// Receives news of a run. Nothing that is stored depends on it.
pub trait Progress: Sync {
    /// `done` of `total` parts of `activity` are finished. Activities can nest.
    fn advance(&self, activity: &str, done: u64, total: u64);

    /// Something worth a line of its own.
    fn note(&self, line: &str);
}
