//! The nouns of rollbook: tasks, messages, rollouts, turns and policies, with no I/O.
//!
//! A [`Task`] is attempted in an [`Episode`] of [`Message`]s, [`Call`]s and [`Turn`]s. Turns hold the exact tokens, and become
//! the [`Sequence`]s that are trained on. A [`Score`] is a reward, or the reason why there is none.
//!
//! Errors are `anyhow`'s. Callers branch on three kinds within them: [`BadInput`], [`Gated`] and [`DeviceFailed`].

mod counts;
mod error;
mod hash;
mod imitation;
mod json;
mod message;
mod openai;
mod policy;
mod progress;
mod random;
mod rollout;
mod routes;
mod sampling;
mod score;
mod sections;
mod sequence;
mod tagged;
mod task;
mod text;
#[doc(hidden)]
pub mod toml_text;

#[doc(hidden)]
pub use counts::{count_each, list_counts};
pub use error::{BadInput, BlameInput, DeviceFailed, Gated, did_you_mean};
#[doc(hidden)]
pub use error::{Damaged, Interrupted};
pub use hash::{Sha256Writer, fingerprint, sha256};
pub use json::value_at;
pub use message::{Message, Role, ToolCall, ToolSpec};
pub use policy::{Phase, staleness};
pub use progress::Progress;
pub use random::Rng;
pub use rollout::{Call, CallStatus, Episode, Replay, StopReason, Turn};
#[doc(hidden)]
pub use routes::{Route, RoutedCompletion, RoutedEpisode};
#[doc(hidden)]
pub use sampling::{Answer, News, SeatedRequest};
pub use sampling::{Completion, Finish, Request, Sampler, Sampling};
pub use score::{Missing, Score};
pub use sequence::{Sequence, Target};
pub use tagged::tagged;
pub use task::{Split, Task, content_hash};
#[doc(hidden)]
pub use text::{one_line, read_text, shell_word};

/// One row of a user's file, by column name.
pub type Record = serde_json::Map<String, serde_json::Value>;

/// Shows an enum as the word that the store uses for it.
macro_rules! display_as_stored {
    ($($name:ty),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    )*};
}
display_as_stored!(CallStatus, Missing, Phase, Role, Split, StopReason);
