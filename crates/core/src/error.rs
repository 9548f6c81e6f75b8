//! The kinds of error that callers branch on.

use std::fmt::{self, Display};

/// The user's file, flag or setting is at fault, so trying again unchanged cannot help.
#[derive(Debug)]
pub struct BadInput(pub String);

impl Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

/// A finding stands in the way, until a person has dealt with it.
#[derive(Debug)]
pub struct Gated(pub String);

impl Display for Gated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Gated {}

/// A GPU has failed, for this cause. What it computed cannot be trusted, and only a new process can use it again.
#[derive(Clone, Debug)]
pub struct DeviceFailed(pub String);

impl Display for DeviceFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the GPU failed, and its work was not stored: {}", self.0)
    }
}

impl std::error::Error for DeviceFailed {}

/// Something that was committed to a store is missing, or is not as it was written. An outage is no damage.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Damaged(pub String);

impl Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Damaged {}

/// Long work was given up because it is time to stop. Nothing of it was stored.
#[doc(hidden)]
#[derive(Debug)]
pub struct Interrupted;

impl Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it was still running when it was time to stop, and was given up")
    }
}

impl std::error::Error for Interrupted {}

/// Returns early with a [`BadInput`] error.
#[macro_export]
macro_rules! refuse {
    ($($format:tt)*) => {
        return Err($crate::BadInput(format!($($format)*)).into())
    };
}

/// Marks an error as the input's fault.
pub trait BlameInput<T> {
    /// Puts `place` (a file, a line, a key) in front of the cause.
    fn blame(self, place: impl Display) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> BlameInput<T> for Result<T, E> {
    fn blame(self, place: impl Display) -> anyhow::Result<T> {
        self.map_err(|cause| cause.into().context(BadInput(place.to_string())))
    }
}

/// A suffix for an error message that names the candidate nearest to `word`, or nothing if none is near.
pub fn did_you_mean<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, nearest)| format!("; did you mean `{nearest}`?"))
        .unwrap_or_default()
}
