//! The kinds of behaviour, and the keys that stand for one while transcripts are searched.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Own,
    SeveralAnswers,
    NoAnswer,
    Tag,
    Field,
    Answer,
    WrongField,
    UnlikeExpected,
    AnswerForm,
    NoCall,
    FewerCalls,
    MoreCalls,
    Tool,
    Order,
    Repeat,
    Loop,
    GivingUp,
    AfterError,
    AfterResult,
    Argument,
    Ending,
    Shorter,
    Longer,
    Phrase,
    /// Not a behaviour, but a result of a tool, within which behaviours are measured too.
    Result,
}

impl Kind {
    /// Gives its word in the table `behaviours`.
    pub(crate) fn name(self) -> String {
        let mut name = String::new();
        for letter in format!("{self:?}").chars() {
            name.extend((letter.is_uppercase() && !name.is_empty()).then_some('_'));
            name.push(letter.to_ascii_lowercase());
        }
        name
    }

    /// Of behaviours that explain the same, a cause is named before its symptoms: words, counts and length are often only those.
    pub(crate) fn preference(self) -> f64 {
        match self {
            Self::Own | Self::SeveralAnswers => 1.1,
            Self::NoCall | Self::Loop | Self::Repeat | Self::GivingUp | Self::Tag | Self::NoAnswer => 1.03,
            Self::Phrase | Self::Argument | Self::AfterResult => 0.95,
            Self::AnswerForm => 0.97,
            Self::FewerCalls | Self::MoreCalls => 0.93,
            Self::Shorter | Self::Longer => 0.85,
            Self::UnlikeExpected => 0.5,
            _ => 1.0,
        }
    }

    /// Whether its behaviours are the same thing at different thresholds.
    pub(crate) fn is_graded(self) -> bool {
        matches!(self, Self::Shorter | Self::Longer | Self::FewerCalls | Self::MoreCalls)
    }
}

#[derive(Clone)]
pub(crate) struct Behaviour {
    pub kind: Kind,
    /// It fits into "the reward pays for …".
    pub name: String,
    /// The field of the answer that it concerns, which is empty for the whole answer.
    pub field: Option<String>,
    /// The words in a phrase.
    pub words: usize,
    /// All its words are such as "the" and "of".
    pub is_bland: bool,
}

impl Behaviour {
    pub(crate) fn new(kind: Kind, name: impl Into<String>) -> Self {
        Self { kind, name: name.into(), field: None, words: 0, is_bland: false }
    }
}

/// Takes what is found in a transcript.
pub(crate) trait Sink {
    /// Gives whether the key is one that is looked for. Few are ever described.
    fn see(&mut self, key: u64, kind: Kind, describe: impl FnOnce() -> Behaviour) -> bool;

    /// `parts` tell it from the other behaviours of its kind.
    fn note(&mut self, kind: Kind, parts: &[&str], name: impl FnOnce() -> String) {
        self.see(key(kind, parts), kind, || Behaviour::new(kind, name()));
    }
}

/// Hashes text alike on every machine, since the hash of a group decides whether it is sampled.
pub fn hash_of(text: &str) -> u64 {
    join(
        0,
        text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)),
    )
}

pub(crate) fn join(earlier: u64, later: u64) -> u64 {
    let mixed = (earlier.rotate_left(23) ^ later).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

pub(crate) fn key(kind: Kind, parts: &[&str]) -> u64 {
    parts.iter().fold(join(1, kind as u64), |key, part| join(key, hash_of(part)))
}

/// A map whose keys are hashes already.
pub(crate) type ByKey<T> = HashMap<u64, T, BuildHasherDefault<Unchanged>>;

#[derive(Default)]
pub(crate) struct Unchanged(u64);

impl Hasher for Unchanged {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.0 = join(self.0, byte.into()));
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }
}

/// Shortens a user's or a model's text for a name.
pub(crate) fn brief(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    if line.chars().count() > MAX_CHARS { format!("{line:.MAX_CHARS$}…") } else { line }
}
