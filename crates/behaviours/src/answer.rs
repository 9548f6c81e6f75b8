//! Finds the answer in a reply, with no word from the user on its form.

use std::collections::{BTreeMap, BTreeSet};

use rollbook_core::Record;
use serde_json::Value;

use crate::Task;
use crate::words::mentions;

const MAX_WORDS_BETWEEN: usize = 4;
const UNMARKED_BYTES: usize = 120;
const MAX_TAGS: usize = 16;
const REASONING_TAGS: [&str; 6] = ["think", "thinking", "thought", "reasoning", "analysis", "scratchpad"];
/// A field with more values than this is no choice among labels.
const MAX_LABELS: usize = 30;
const MAX_LABEL_BYTES: usize = 40;

pub(crate) struct Answer<'a> {
    /// The tags that the reply closes.
    pub tags: Vec<&'a str>,
    /// What a marker sets off as the answer, or else the whole reply.
    pub text: &'a str,
    pub fields: Option<Record>,
    pub is_marked: bool,
    /// Whether markers set off different answers, other than a first try and then its correction.
    has_rivals: bool,
}

impl<'a> Answer<'a> {
    pub(crate) fn of(reply: &'a str) -> Self {
        let tagged = tagged(reply);
        let is_answer =
            |tag: &&str| ["answer", "final", "solution"].iter().any(|word| tag.to_lowercase().contains(word));
        let tags = Vec::from_iter(tagged.iter().map(|&(tag, _)| tag));
        let named = tags.iter().copied().rfind(is_answer);
        let last = tags.last().copied().filter(|tag| !REASONING_TAGS.contains(tag) && reply.trim_end().ends_with('>'));
        let mut marked = Vec::from_iter(tagged.iter().filter(|(tag, _)| Some(*tag) == named).map(|&(_, text)| text));
        if marked.is_empty() {
            marked.extend(reply.split("\\boxed{").skip(1).map(within_braces));
        }
        if marked.is_empty() {
            // A short line after the marks is GSM8K's answer, and a longer one a heading.
            let lines = reply.split("####").skip(1).filter_map(|rest| rest.lines().next()).map(str::trim);
            marked.extend(lines.filter(|line| !line.contains(char::is_alphabetic) && !line.is_empty()));
        }
        if marked.is_empty() {
            marked.extend(last.and(tagged.last()).map(|&(_, text)| text));
        }
        let stated = || {
            let last_line = reply.trim_end().lines().next_back()?.to_ascii_lowercase();
            let at = ["answer:", "answer is"]
                .iter()
                .filter_map(|words| Some(last_line.rfind(words)? + words.len()))
                .max()?;
            let line = reply.trim_end().lines().next_back()?;
            Some(line[at..].trim_matches([' ', ':', '*', '.'])).filter(|answer| !answer.is_empty())
        };
        let found = marked.last().copied().or_else(stated);
        let text = found.unwrap_or(reply).trim();
        // Both are parts of the reply, so their addresses give the text between them.
        let gap = |pair: &[&str]| {
            reply.get(
                pair[0].as_ptr().addr() + pair[0].len() - reply.as_ptr().addr()
                    ..pair[1].as_ptr().addr() - reply.as_ptr().addr(),
            )
        };
        let is_side_by_side = |pair: &[&str]| {
            pair[0] != pair[1]
                && gap(pair).is_some_and(|between| between.split_whitespace().count() <= MAX_WORDS_BETWEEN)
        };
        let has_rivals = marked.windows(2).any(is_side_by_side) || BTreeSet::from_iter(&marked).len() > 2;
        // Within other text, such as code, a pair of braces is no answer.
        let object = text.find('{').zip(text.rfind('}')).and_then(|(start, end)| text.get(start..=end));
        let fields = object.and_then(|object| {
            serde_json::from_str::<Record>(object).ok().filter(|fields| !fields.is_empty() || object == text)
        });
        Self { tags, text, fields, is_marked: found.is_some(), has_rivals }
    }

    /// Whether it hedges: with several marked answers, with several of one set of labels, or with "or" in a short answer.
    pub(crate) fn is_several(&self, label_sets: &[Vec<String>], options: &[String]) -> bool {
        // Where nothing marks the answer, reasoning may name any label, so only the end counts.
        let start = if self.is_marked {
            0
        } else {
            self.text.ceil_char_boundary(self.text.len().saturating_sub(UNMARKED_BYTES))
        };
        let text = &self.text[start..];
        let lower = text.to_lowercase();
        let has_several = |labels: &[String]| {
            let is_label = |letter: char| labels.iter().any(|label| label.chars().eq([letter]));
            if self.text.chars().all(is_label) && BTreeSet::from_iter(self.text.chars()).len() > 2 {
                return true;
            }
            let named = Vec::from_iter(labels.iter().filter(|label| mentions(text, &lower, label)));
            // "very good" names "good" too.
            named
                .iter()
                .filter(|label| !named.iter().any(|other| other != *label && mentions(other, other, label)))
                .count()
                > 1
        };
        let hedges = |text: &str| {
            text.len() <= 2 * MAX_LABEL_BYTES
                && text.contains(" or ")
                && text.split(" or ").all(|part| part.split([',', '/']).all(|one| one.split_whitespace().count() <= 2))
        };
        let values = self.fields.iter().flat_map(Record::values).filter_map(Value::as_str);
        self.has_rivals
            || values.chain([self.text]).any(hedges)
            || label_sets.iter().map(Vec::as_slice).chain([options]).any(has_several)
    }
}

fn tagged(reply: &str) -> Vec<(&str, &str)> {
    let closings = reply.match_indices("</").filter_map(|(at, _)| {
        let rest = &reply[at + 2..];
        let length = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-')?;
        (rest[length..].starts_with('>') && (1..=MAX_LABEL_BYTES).contains(&length)).then(|| (at, &rest[..length]))
    });
    let with_text = |(at, tag)| Some((tag, reply[..at].rsplit_once(&format!("<{tag}>"))?.1.trim()));
    let closings = Vec::from_iter(closings);
    closings[closings.len().saturating_sub(MAX_TAGS)..].iter().copied().filter_map(with_text).collect()
}

/// Gives the text up to the brace that closes an open one.
fn within_braces(text: &str) -> &str {
    let mut depth = 1;
    let end = text.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    });
    &text[..end.unwrap_or(text.len())]
}

fn as_label(text: &str) -> String {
    if text.chars().nth(1).is_none() { text.to_owned() } else { text.to_lowercase() }
}

/// Finds the last list of the form "a, b or c" in a prompt.
pub(crate) fn options(prompt: &str) -> Option<Vec<String>> {
    let bare = |word: &str| as_label(word.trim_matches(|c: char| !c.is_alphanumeric()));
    prompt.rmatch_indices(" or ").take(MAX_TAGS).find_map(|(at, or)| {
        let mut before = prompt[..at].rsplit(' ');
        let mut options = vec![bare(prompt[at + or.len()..].split_whitespace().next()?), bare(before.next()?)];
        options.extend(before.take(MAX_LABELS).take_while(|word| word.ends_with(',')).map(bare));
        options.retain(|option| !option.is_empty());
        options.sort();
        options.dedup();
        (options.len() > 2 || options == ["no", "yes"] || options == ["false", "true"]).then_some(options)
    })
}

/// Gives the values of each field of the expected answers that is a choice among a few words.
pub(crate) fn label_sets<'t>(tasks: impl Iterator<Item = &'t Task>) -> Vec<Vec<String>> {
    let mut by_field = BTreeMap::<String, BTreeMap<String, usize>>::new();
    for expected in tasks.filter_map(|task| task.expected.as_ref()?.parse().ok()) {
        let fields = match expected {
            Value::Object(fields) => fields,
            whole => Record::from_iter([(String::new(), whole)]),
        };
        for (field, value) in fields {
            if let Some(label) =
                value.as_str().filter(|text| text.len() <= MAX_LABEL_BYTES && text.contains(char::is_alphabetic))
            {
                *by_field.entry(field).or_default().entry(as_label(label.trim())).or_default() += 1;
            }
        }
    }
    let is_choice = |counts: &BTreeMap<String, usize>| {
        (2..=MAX_LABELS).contains(&counts.len()) && counts.values().sum::<usize>() >= 2 * counts.len()
    };
    by_field.into_values().filter(is_choice).map(|counts| counts.into_keys().collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_what_a_marker_sets_off() {
        for (reply, answer) in [
            ("<think>a</think> So <final_answer> 7 </final_answer>, <b>ok</b>.", "7"),
            ("So \\boxed{\\frac{1}{2}}.", "\\frac{1}{2}"),
            ("#### Steps\nAdd.\n#### 12", "12"),
            ("B is too far.\n**Answer:** A.", "A"),
            ("It is <b>bold</b> text.", "It is <b>bold</b> text."),
        ] {
            assert_eq!(Answer::of(reply).text, answer);
        }
    }

    #[test]
    fn several_answers_are_told_from_one() {
        let offered = options("Is one or more late? Name a team: billing, shipping, or sales.").unwrap();
        assert_eq!(offered, ["billing", "sales", "shipping"]);
        let yes_or_no = options("Answer yes or no.").unwrap();
        assert!(!Answer::of("Yes. There is no other divisor.").is_several(&[], &yes_or_no));
        assert!(
            Answer::of("Maybe yes, maybe no.").is_several(&[], &yes_or_no) && Answer::of("seen = {}").fields.is_none()
        );
        let labels = [vec!["good".to_owned(), "very good".to_owned()], vec!["A".to_owned(), "B".to_owned()]];
        let is_several = |reply| Answer::of(reply).is_several(&labels, &offered);
        let several =
            ["Billing and sales.", "\\boxed{1} \\boxed{2}", r#"{"a": "x or y"}"#, "A, B", "<answer>3 or 4</answer>"];
        let single = [
            "Not billing. <answer>sales</answer>",
            "\\boxed{1}. No, that is off by one, so \\boxed{2}",
            "Very good",
            "B is a guess",
            "Call us now or write to us later",
        ];
        assert_eq!((several.map(is_several), single.map(is_several)), ([true; 5], [false; 5]));
    }
}
