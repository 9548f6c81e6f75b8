//! Extracting an agent's answer, and comparing it with the expected one.

use std::borrow::Cow;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// A JSON object's fields as they are written. Building a map of each would be most of a reward's time.
struct Fields<'a>(Vec<(Name<'a>, Value)>);

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        // Of fields with one name, the last counts.
        self.0.reverse();
        self.0.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0));
        self.0.dedup_by(|(a, _), (b, _)| a.0 == b.0);
        Ok(self)
    }
}

/// For each answer and its expected JSON, what [`field_match`] gives. A group's rollouts share their expected answer, and often
/// their own, so each is parsed once.
pub(crate) fn field_matches<'a>(
    pairs: impl Iterator<Item = (Option<&'a str>, Option<&'a str>)>,
) -> impl Iterator<Item = Option<f64>> {
    let mut task = ("", None);
    let mut shares = Vec::new();
    pairs.map(move |(answer, expected)| {
        if task.0 != expected? {
            task = (expected?, serde_json::from_str(expected?).ok());
            shares.clear();
        }
        if let Some(&(_, share)) = shares.iter().rev().take(8).find(|(known, _)| *known == answer) {
            return share;
        }
        let share = field_match(answer, task.1.as_ref()?);
        shares.push((answer, share));
        share
    })
}

/// The share of the expected object's fields that `answer` has right. An expected value that is not an
/// object is a single field. `None` if `expected` asks for nothing.
fn field_match(answer: Option<&str>, expected: &Value) -> Option<f64> {
    let Value::Object(fields) = expected else {
        let parsed = answer.and_then(|text| serde_json::from_str::<Value>(text).ok());
        let is_bare_text = answer.is_some() && answer == expected.as_str();
        return Some((is_bare_text || parsed.is_some_and(|answer| equal(&answer, expected))).into());
    };
    let Fields(given) = answer.and_then(|text| serde_json::from_str(text).ok()).unwrap_or(Fields(Vec::new()));
    let is_right = |(name, value): &(&String, &Value)| {
        given.binary_search_by(|(own, _)| (*own.0).cmp(name)).is_ok_and(|at| equal(&given[at].1, value))
    };
    (!fields.is_empty()).then(|| fields.iter().filter(is_right).count() as f64 / fields.len() as f64)
}

fn equal(given: &Value, expected: &Value) -> bool {
    match (given, expected) {
        // Whole numbers are compared as such, since a float cannot tell long ids apart.
        (Value::Number(a), Value::Number(b)) => a == b || (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64(),
        // CSV has only text, so there `5` and `true` stand for the number and the boolean too.
        (Value::Number(_) | Value::Bool(_), Value::String(text)) => {
            serde_json::from_str::<Value>(text).is_ok_and(|typed| !typed.is_string() && equal(given, &typed))
        }
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && b.iter().all(|(name, b)| a.get(name).is_some_and(|a| equal(a, b)))
        }
        _ => given == expected,
    }
}

/// The last whole JSON object in `text` that is not inside another.
pub(crate) fn last_json(mut text: &str) -> Option<&str> {
    let mut last = None;
    while let Some(start) = text.find('{') {
        let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
        let length = values.next().and_then(Result::ok).map(|_| values.byte_offset());
        last = length.map(|length| &text[start..start + length]).or(last);
        text = &text[start + length.unwrap_or(1)..];
    }
    last
}

/// Whether `calls` reach each of `required` in turn, and none of them before its turn.
pub(crate) fn called_in_order<'a>(calls: impl IntoIterator<Item = &'a str>, required: &[&str]) -> bool {
    let mut reached = 0;
    for call in calls {
        if required.get(reached) == Some(&call) {
            reached += 1;
        } else if required[reached..].contains(&call) && !required[..reached].contains(&call) {
            return false;
        }
    }
    reached == required.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_whole_object_is_found_among_words() {
        assert_eq!(last_json(r#"{"a": 1} then {oops {"b": {"c": "}"}} {"d":"#), Some(r#"{"b": {"c": "}"}}"#));
        assert_eq!(last_json("none { at all"), None);
    }

    #[test]
    fn a_tool_may_be_repeated_but_not_called_early() {
        let check = |calls: &str, required: &str| {
            called_in_order(calls.split_whitespace(), &required.split_whitespace().collect::<Vec<_>>())
        };
        assert!(check("look look think pay look", "look pay") && check("", "") && check("a b a", "a b a"));
        assert!(!check("pay look pay", "look pay") && !check("look", "look pay") && !check("a b", "a b a"));
    }

    #[test]
    fn fields_match_strictly() {
        let field_match = |answer, expected: &str| field_match(answer, &expected.parse().unwrap());
        for (answer, expected, share) in [
            (r#"{"b": 2.0, "a": "x", "more": 1}"#, r#"{"a": "x", "b": 2}"#, 1.0),
            (r#"{"a": "X", "b": 2}"#, r#"{"a": "x", "b": 2}"#, 0.5),
            (r#"{"a": ["x", "y"], "b": "2"}"#, r#"{"a": "x", "b": 2}"#, 0.0),
            (r#"{"a": 12.5, "b": 7}"#, r#"{"a": "12.50", "b": "007"}"#, 0.5),
            (r#"{"a": 9007199254740993}"#, r#"{"a": 9007199254740992}"#, 0.0),
            (r#"{"a": 1, "\u0062": 2, "a": 3}"#, r#"{"a": 1, "b": 2}"#, 0.5),
            (r#"{"a": 1, "a": 3}"#, r#"{"a": 3}"#, 1.0),
            (r#"{}"#, r#"{"a": null}"#, 0.0),
            (r#"{"a": "x"} or so"#, r#"{"a": "x"}"#, 0.0),
            ("Paris", r#""Paris""#, 1.0),
            ("42", "42", 1.0),
        ] {
            assert_eq!(field_match(Some(answer), expected), Some(share), "{answer}");
        }
        assert_eq!(field_match(None, "42"), Some(0.0));
        assert_eq!(field_match(Some("{}"), "{}"), None);
    }
}
