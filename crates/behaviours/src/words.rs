//! Words and phrases.

use crate::behaviour::{Behaviour, Kind, Sink, brief, join};

pub(crate) const MAX_PHRASE_WORDS: usize = 4;

const BLAND: &str =
    "a an and are as at be but by for from i in is it me my of on or so that the this to was we with you";

/// Scripts from here on put no space between words, so each character counts as one. So does each emoji.
const FIRST_UNSPACED: char = '\u{2600}';

/// Gives the words of a text, and `None` wherever a phrase must end. Numbers differ by task, and so are no words,
/// except that every citation is the word `[n]`.
fn words(text: &str) -> impl Iterator<Item = Option<&str>> {
    let is_in_word = |c: char| c < FIRST_UNSPACED && (c.is_alphanumeric() || c == '_' || c == '\'' || c == '’');
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches([' ', ',', '-']);
        let first = rest.chars().next()?;
        let number =
            rest.strip_prefix('[').map(|inner| (inner, inner.trim_start_matches(|c: char| c.is_ascii_digit())));
        if let Some(after) =
            number.filter(|(inner, after)| after.len() < inner.len()).and_then(|(_, after)| after.strip_prefix(']'))
        {
            rest = after;
            return Some(Some("[n]"));
        }
        let mark = ["**", "```", "##", "!"].into_iter().find(|mark| !first.is_alphanumeric() && rest.starts_with(mark));
        let length = match mark {
            Some(mark) => mark.len(),
            None if is_in_word(first) => rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()),
            None => first.len_utf8(),
        };
        let (word, after) = rest.split_at(length);
        rest = after;
        let word = word.trim_matches(['\'', '’']);
        let is_word = mark.is_some() || first >= FIRST_UNSPACED || word.starts_with(char::is_alphabetic);
        Some(is_word.then_some(word))
    })
}

fn hash_in_any_case(word: &str) -> u64 {
    let add = |hash: u64, letter: char| (hash ^ u64::from(letter)).wrapping_mul(0x100_0000_01b3);
    match word.is_ascii() {
        true => word.bytes().map(|byte| char::from(byte.to_ascii_lowercase())).fold(7, add),
        false => word.chars().flat_map(char::to_lowercase).fold(7, add),
    }
}

/// Shows `sink` each word, and each longer phrase whose start it looks for. `place` keeps the phrases of different texts apart.
pub(crate) fn phrases(text: &str, kind: Kind, place: u64, name: impl Fn(&str) -> String, sink: &mut impl Sink) {
    let words = Vec::from_iter(words(text).map(|word| word.map(|word| (word, hash_in_any_case(word)))));
    for start in 0..words.len() {
        let mut key = place;
        for (before, (_, hash)) in words[start..].iter().take(MAX_PHRASE_WORDS).map_while(|word| *word).enumerate() {
            key = join(key, hash);
            let describe = || {
                let phrase = Vec::from_iter(words[start..=start + before].iter().flatten().map(|(word, _)| *word));
                let gap = if phrase.iter().all(|word| word.starts_with(|c| c >= FIRST_UNSPACED)) { "" } else { " " };
                let is_bland =
                    phrase.iter().all(|word| BLAND.split_whitespace().any(|bland| bland.eq_ignore_ascii_case(word)));
                Behaviour {
                    words: phrase.len(),
                    is_bland,
                    ..Behaviour::new(kind, name(&brief(&phrase.join(gap).to_lowercase())))
                }
            };
            if !sink.see(key, kind, describe) {
                break;
            }
        }
    }
}

/// Whether `text` has `label` as whole words. A single letter must have its case, since "a" is a word too.
pub(crate) fn mentions(text: &str, lower_case_text: &str, label: &str) -> bool {
    let text = if label.chars().nth(1).is_none() { text } else { lower_case_text };
    let is_apart = |neighbour: Option<char>| neighbour.is_none_or(|c| !c.is_alphanumeric() && c != '_');
    // Before another word, "no" is no answer.
    let is_determiner = |after: &str| {
        label == "no" && after.starts_with(' ') && !after.starts_with(" or ") && !after.starts_with(" and ")
    };
    text.match_indices(label).any(|(at, _)| {
        let after = &text[at + label.len()..];
        is_apart(text[..at].chars().next_back()) && is_apart(after.chars().next()) && !is_determiner(after)
    })
}
