//! Extracting an agent's answer, and comparing it with the expected one.

use serde_json::Value;

/// The text inside the one `<tag>…</tag>`. Text with several is no answer, or giving every answer would pay.
pub(crate) fn tagged<'a>(text: &'a str, tag: &str) -> Option<&'a str> {
    let open = format!("<{tag}>");
    let (_, rest) = text.split_once(&open).filter(|(_, rest)| !rest.contains(&open))?;
    Some(rest.split_once(&format!("</{tag}>"))?.0.trim())
}

/// The share of the expected object's fields that `answer` has right. An expected value that is not an
/// object is a single field. `None` if `expected` is not JSON or asks for nothing.
pub(crate) fn field_match(answer: Option<&str>, expected: &str) -> Option<f64> {
    let expected: Value = serde_json::from_str(expected).ok()?;
    let parsed = answer.and_then(|text| serde_json::from_str::<Value>(text).ok());
    let Value::Object(fields) = &expected else {
        let is_bare_text = answer.is_some() && answer == expected.as_str();
        return Some((is_bare_text || parsed.is_some_and(|answer| equal(&answer, &expected))).into());
    };
    let given = |name: &String| parsed.as_ref()?.get(name);
    let right = fields.iter().filter(|(name, value)| given(name).is_some_and(|given| equal(given, value))).count();
    (!fields.is_empty()).then(|| right as f64 / fields.len() as f64)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_closed_tag_is_an_answer() {
        assert_eq!(tagged("So: <a> 1\n</a>.", "a"), Some("1"));
        for text in ["1", "<a>1", "<b>1</b>", "<A>1</A>", "<a>1</a><a>2</a>"] {
            assert_eq!(tagged(text, "a"), None, "{text}");
        }
    }

    #[test]
    fn fields_match_strictly() {
        for (answer, expected, share) in [
            (r#"{"b": 2.0, "a": "x", "more": 1}"#, r#"{"a": "x", "b": 2}"#, 1.0),
            (r#"{"a": "X", "b": 2}"#, r#"{"a": "x", "b": 2}"#, 0.5),
            (r#"{"a": ["x", "y"], "b": "2"}"#, r#"{"a": "x", "b": 2}"#, 0.0),
            (r#"{"a": 12.5, "b": 7}"#, r#"{"a": "12.50", "b": "007"}"#, 0.5),
            (r#"{"a": 9007199254740993}"#, r#"{"a": 9007199254740992}"#, 0.0),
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
