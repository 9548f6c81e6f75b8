//! Tasks and the splits that they belong to.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Message, Record, Role, fingerprint};

/// The use to which a task is put.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    /// Trained on.
    Train,
    /// Held out, to choose the best policy.
    Val,
    /// Held out, to report on the chosen policy.
    Test,
}

/// What an agent is given of a task. The expected answer is absent, so that neither the agent loop
/// nor an environment can leak it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Task {
    /// Unique in its run.
    pub task_id: String,
    /// The system message, if any.
    pub system: Option<String>,
    /// The user message that the agent answers.
    pub prompt: String,
    /// Its columns.
    pub input: Record,
}

impl Task {
    /// The key of `input` that lists the messages between the system message and the prompt, if there are any.
    pub const HISTORY: &str = "rollbook_history";

    /// The messages that start an episode.
    pub fn opening(&self) -> Vec<Message> {
        let system = self.system.iter().map(|text| Message::new(Role::System, text));
        let history = self.input.get(Self::HISTORY).and_then(Value::as_array).into_iter().flatten();
        let history = history.filter_map(|saved| {
            Some(Message::new(Role::deserialize(&saved["role"]).ok()?, saved["content"].as_str()?).into_example())
        });
        system.chain(history).chain([Message::new(Role::User, &self.prompt)]).collect()
    }
}

/// Identifies a task by its prompt. Letter case, spacing and the encoding of accents are ignored, since a copy that
/// differs only in those still leaks a held-out task.
pub fn content_hash(prompt: &str) -> String {
    let prompt = icu_normalizer::ComposingNormalizerBorrowed::new_nfc().normalize(prompt);
    let words: Vec<_> = prompt.split_whitespace().collect();
    fingerprint(words.join(" ").to_lowercase().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_of_a_prompt_have_one_hash() {
        assert_eq!(content_hash("Un  caf\u{e9}"), content_hash("un cafe\u{301}\n"));
        assert_ne!(content_hash("un caf\u{e9}"), content_hash("un cafe"));
    }
}
