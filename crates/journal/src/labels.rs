//! How the log names rewards and evaluations.

use rollbook_core::fingerprint;
use rollbook_store::rows::RewardVersionRow;

/// The name of an imported file's own score.
pub const IMPORTED: &str = "imported";

/// The one version that an imported score has.
pub fn imported_version() -> String {
    fingerprint(IMPORTED.into())
}

/// The [`score_key`] of an imported score.
pub fn imported_key() -> String {
    score_key(&format!("{IMPORTED}@{}", imported_version()))
}

/// A label is `name@version`, as flags take it.
pub fn label_of(stored: &RewardVersionRow) -> String {
    format!("{}@{}", stored.reward_name, stored.reward_version)
}

/// A key stands for a label in the log and in file names, where a user's file name cannot.
pub fn score_key(label: &str) -> String {
    format!("score-{}", fingerprint(label.into()))
}

/// Gives the version in a label, which is `name@version`.
pub fn version_of(label: &str) -> &str {
    label.rsplit('@').next().unwrap_or(label)
}
