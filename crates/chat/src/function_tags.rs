//! Calls that are written `<function=f><parameter=p>value</parameter></function>`, read as vLLM's `qwen3_xml` parser reads them.
//!
//! Every value is text, so only the tool's schema says whether `10` is a number.

use rollbook_core::{Record, ToolCall, ToolSpec};
use serde_json::Value;

use crate::reply::{Calls, Malformed};
use crate::tools::{CALL_CLOSE, CALL_OPEN};

const FUNCTION_OPEN: &str = "<function=";
const FUNCTION_CLOSE: &str = "</function>";

/// Splits `text` at the first of `marks`: what precedes it, the mark, and what follows. With none, the last two are empty.
fn split_at_first<'a>(text: &'a str, marks: &[&'static str]) -> (&'a str, &'static str, &'a str) {
    let found = text
        .match_indices(['<', '>'])
        .find_map(|(at, _)| Some((at, *marks.iter().find(|mark| text[at..].starts_with(**mark))?)));
    found.map_or((text, "", ""), |(at, mark)| (&text[..at], mark, &text[at + mark.len()..]))
}

/// The text outside the calls, with the malformed ones, and every attempt at a call.
pub(crate) fn read(text: &str, tools: &[ToolSpec]) -> (String, Calls) {
    let mut content = String::new();
    let mut calls = Vec::new();
    let (before, mut mark, mut rest) = split_at_first(text, &[CALL_OPEN, FUNCTION_OPEN]);
    content += before;
    while !mark.is_empty() {
        let attempt = &text[text.len() - rest.len() - mark.len()..];
        let call;
        (call, mark, rest) = read_call(mark, rest, tools);
        let written = &attempt[..attempt.len() - rest.len() - if mark == CALL_CLOSE { 0 } else { mark.len() }];
        if call.is_err() {
            content += written;
        }
        calls.push(call.map_err(|cause| Malformed { text: written.to_owned(), cause: cause.to_owned() }));
        if mark == CALL_CLOSE {
            let between;
            (between, mark, rest) = split_at_first(rest, &[CALL_OPEN, FUNCTION_OPEN]);
            content += between;
        }
    }
    (content, calls)
}

/// Reads the call that `opener` has begun. It gives the mark that ends it too, and what follows that.
fn read_call<'a>(
    opener: &str,
    mut text: &'a str,
    tools: &[ToolSpec],
) -> (Result<ToolCall, &'static str>, &'static str, &'a str) {
    if opener == CALL_OPEN {
        let (_, mark, rest) = split_at_first(text, &[FUNCTION_OPEN, CALL_CLOSE]);
        if mark != FUNCTION_OPEN {
            return (Err("it must hold <function=NAME>"), mark, rest);
        }
        text = rest;
    }
    let (name, mark, rest) = split_at_first(text, &[">", FUNCTION_CLOSE, CALL_CLOSE, CALL_OPEN, FUNCTION_OPEN]);
    let name = name.trim();
    let (body, mut mark, mut rest) =
        if mark == ">" { split_at_first(rest, &[FUNCTION_CLOSE, FUNCTION_OPEN]) } else { ("", mark, rest) };
    if mark == FUNCTION_CLOSE {
        (_, mark, rest) = split_at_first(rest, &[CALL_CLOSE, CALL_OPEN, FUNCTION_OPEN]);
    }
    if name.is_empty() {
        return (Err("the function has no name"), mark, rest);
    }
    let schema = tools.iter().find(|tool| tool.name == name).map_or(&Value::Null, |tool| &tool.parameters);
    (Ok(ToolCall { name: name.to_owned(), arguments: arguments(body, schema) }), mark, rest)
}

enum Tag<'a> {
    Open(&'a str),
    Close,
}

/// The parameter's tag that `text` starts with, and its length. There may be spaces inside it.
fn tag(text: &str) -> Option<(Tag<'_>, usize)> {
    let inside = text.strip_prefix('<')?.trim_start();
    let (tag, rest) = match inside.strip_prefix('/') {
        Some(closing) => (Tag::Close, closing.trim_start().strip_prefix("parameter")?.trim_start().strip_prefix('>')?),
        None => {
            let named = inside.strip_prefix("parameter")?.trim_start().strip_prefix('=')?.trim_start();
            let (name, rest) = named.split_once('>')?;
            (Tag::Open(name), rest)
        }
    };
    Some((tag, text.len() - rest.len()))
}

/// A value ends at the next tag of either kind, and one that never ends is left out.
fn arguments(body: &str, schema: &Value) -> Record {
    let mut arguments = Record::new();
    let mut open: Option<(&str, usize)> = None;
    for (at, _) in body.match_indices('<') {
        let is_in_name = open.is_some_and(|(_, start)| at < start);
        let Some((tag, length)) = tag(&body[at..]).filter(|_| !is_in_name) else { continue };
        if let Some((name, start)) = open.take() {
            // The template puts a value on a line of its own.
            let value = &body[start..at];
            let value = value.strip_prefix('\n').unwrap_or(value);
            arguments
                .insert(name.to_owned(), typed(value.strip_suffix('\n').unwrap_or(value), &schema["properties"][name]));
        }
        if let Tag::Open(name) = tag {
            open = Some((name, at + length));
        }
    }
    arguments
}

/// Adds the types that `schema` allows.
fn add_types<'a>(schema: &'a Value, types: &mut Vec<&'a str>) {
    let count = types.len();
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    types.extend(listed("type").chain([&schema["type"]]).filter_map(Value::as_str));
    types.extend(listed("enum").map(|member| match member {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) | Value::Object(_) => "object",
    }));
    ["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed).for_each(|choice| add_types(choice, types));
    if types.len() == count {
        types.push("string");
    }
}

/// The first reading that the schema allows, from the narrowest. A value that fits none is left for validation to refuse.
fn typed(text: &str, schema: &Value) -> Value {
    let mut types = Vec::new();
    add_types(schema, &mut types);
    let allows = |names: &[&str]| names.iter().any(|name| types.contains(name));
    let word = text.trim().to_lowercase();
    let json = || serde_json::from_str::<Value>(text).ok();
    let whole = || word.parse::<i64>().ok().map(Value::from);
    let real = || {
        let real = word.parse::<f64>().ok().filter(|real| real.is_finite())?;
        Some(if real.fract() == 0.0 && real.abs() < 9e15 { Value::from(real as i64) } else { Value::from(real) })
    };
    let truth =
        || ["false", "0", "true", "1"].iter().position(|known| *known == word).map(|place| Value::from(place >= 2));
    (allows(&["null"]) && text.eq_ignore_ascii_case("null"))
        .then_some(Value::Null)
        .or_else(|| whole().filter(|_| allows(&["integer", "number"])))
        .or_else(|| real().filter(|_| allows(&["number"])))
        .or_else(|| truth().filter(|_| allows(&["boolean"])))
        .or_else(|| json().filter(|_| allows(&["object", "array"]) || !allows(&["string"])))
        .unwrap_or_else(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_value_has_the_type_that_its_schema_gives() {
        for (text, schema, value) in [
            ("007", json!({"type": "string"}), json!("007")),
            ("007", json!({"type": "integer"}), json!(7)),
            ("007", json!(null), json!("007")),
            ("2.0", json!({"type": "number"}), json!(2)),
            ("2.5", json!({"type": "integer"}), json!(2.5)),
            ("True", json!({"type": "boolean"}), json!(true)),
            ("null", json!({"type": "string"}), json!("null")),
            ("null", json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), json!(null)),
            ("3", json!({"enum": [1, 3]}), json!(3)),
            (r#"["a", 1]"#, json!({"type": "array"}), json!(["a", 1])),
            (r#"{"a": 1}"#, json!({"type": "string"}), json!(r#"{"a": 1}"#)),
            ("many", json!({"type": ["integer", "null"]}), json!("many")),
        ] {
            assert_eq!(typed(text, &schema), value, "{text} as {schema}");
        }
    }

    /// The text, and each call's name and arguments or the cause of its fault.
    fn parse(text: &str) -> (String, Value) {
        let (content, calls) = read(text, &[]);
        let calls = calls
            .into_iter()
            .map(|call| call.map_or_else(|fault| json!(fault.cause), |call| json!([call.name, call.arguments])));
        (content, calls.collect())
    }

    #[test]
    fn calls_may_be_parallel_and_keep_all_but_one_newline_around_a_value() {
        let call = "<tool_call>\n<function=a>\n<parameter=x>\n\n 1 < 2\n</parameter>\n</function>\n</tool_call>";
        assert_eq!(
            parse(&format!("So {call}{call}.")),
            ("So .".into(), json!([["a", {"x": "\n 1 < 2"}], ["a", {"x": "\n 1 < 2"}]]))
        );
    }

    #[test]
    fn missing_tags_are_forgiven_as_the_server_forgives_them() {
        assert_eq!(
            parse("<function=a><parameter=x>1<parameter=y>2</parameter></function>").1,
            json!([["a", {"x": "1", "y": "2"}]])
        );
        assert_eq!(parse("<tool_call><function=a></function><function=b>").1, json!([["a", {}], ["b", {}]]));
    }

    #[test]
    fn a_call_with_no_function_keeps_its_text() {
        let text = r#"<tool_call>{"name": "a", "arguments": {}}</tool_call> Done."#;
        assert_eq!(parse(text), (text.into(), json!(["it must hold <function=NAME>"])));
    }
}
