//! Reads reasoning, text and tool calls out of what a model wrote.

use rollbook_core::{Message, Role, ToolCall, ToolSpec};
use serde_json::Value;

use crate::parts::{Calls, Malformed, NOT_AN_OBJECT, Parts};
use crate::tools::{CALL_CLOSE, CALL_OPEN, Syntax};
use crate::{function_tags, granite_list, harmony};

/// One turn of the policy, parsed.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// The turn as a message. Malformed calls stay in its text.
    pub message: Message,
    /// Every attempt at a call, in order.
    pub calls: Vec<Result<ToolCall, Malformed>>,
}

fn after_reasoning(text: &str, read: impl FnOnce(&str) -> (String, Calls)) -> Parts {
    let (reasoning, text) = split_reasoning(text);
    let (content, calls) = read(text);
    Parts { reasoning, content, calls }
}

impl Reply {
    /// With no `tools`, nothing is taken for a call.
    pub(crate) fn parse(text: &str, syntax: Syntax, tools: &[ToolSpec]) -> Self {
        let Parts { reasoning, content, calls } = match syntax {
            Syntax::Harmony => harmony::read(text, !tools.is_empty()),
            _ if tools.is_empty() => after_reasoning(text, |text| (text.to_owned(), Vec::new())),
            Syntax::Hermes | Syntax::Prompted => after_reasoning(text, hermes),
            Syntax::Granite => after_reasoning(text, granite),
            Syntax::LlamaJson => after_reasoning(text, llama_json),
            Syntax::GraniteList => granite_list::read(text, tools),
            Syntax::FunctionTags => function_tags::read(text, tools),
        };
        let tool_calls = calls.iter().flatten().cloned().collect();
        let message = Message { reasoning, tool_calls, ..Message::new(Role::Assistant, content.trim()) };
        Self { message, calls }
    }
}

/// Only a block that opens the turn is reasoning, and it may never be closed. Anywhere else the tags are text.
fn split_reasoning(text: &str) -> (Option<String>, &str) {
    let Some(opened) = text.trim_start().strip_prefix("<think>") else { return (None, text) };
    let (reasoning, rest) = opened.split_once("</think>").unwrap_or((opened, ""));
    (Some(reasoning.trim().to_owned()), rest)
}

fn hermes(mut text: &str) -> (String, Calls) {
    let mut content = String::new();
    let mut calls = Vec::new();
    while let Some(start) = text.find(CALL_OPEN) {
        let body = &text[start + CALL_OPEN.len()..];
        // The closing tag is looked for after the JSON, whose strings may quote it.
        let mut values = serde_json::Deserializer::from_str(body).into_iter::<Value>();
        let json_end = values.next().and_then(Result::ok).map_or(0, |_| values.byte_offset());
        let (call, rest) = match body[json_end..].find(CALL_CLOSE).map(|offset| body.split_at(json_end + offset)) {
            Some((json, rest)) => (read_call(json), &rest[CALL_CLOSE.len()..]),
            None => (Err(Malformed { text: body.to_owned(), cause: format!("{CALL_CLOSE} is missing") }), ""),
        };
        content += &text[..if call.is_ok() { start } else { text.len() - rest.len() }];
        calls.push(call);
        text = rest;
    }
    (content + text, calls)
}

/// Unlike [`hermes`], this takes arguments that are JSON text, lets no string quote a tag, and makes no call at all
/// in a turn that has a broken one.
fn granite(text: &str) -> (String, Calls) {
    let broken = |call: &str, cause: String| (text.to_owned(), vec![Err(Malformed { text: call.to_owned(), cause })]);
    let mut pieces = text.split(CALL_OPEN);
    let mut content = pieces.next().unwrap_or_default().to_owned();
    let mut calls = Vec::new();
    for piece in pieces {
        let Some((json, after)) = piece.split_once(CALL_CLOSE) else {
            return broken(piece, format!("{CALL_CLOSE} is missing"));
        };
        let call: Value = match serde_json::from_str(json) {
            Ok(call) => call,
            Err(error) => return broken(json, format!("invalid JSON: {error}")),
        };
        let Some((name, arguments)) = call["name"].as_str().zip(call.get("arguments")) else {
            return broken(json, "it must have a `name` and `arguments`".into());
        };
        let decoded = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        // The server passes any arguments on, so bad ones spoil only their own call.
        match decoded.unwrap_or_else(|| arguments.clone()) {
            Value::Object(arguments) => calls.push(Ok(ToolCall { name: name.to_owned(), arguments })),
            _ => {
                calls.push(Err(Malformed { text: json.to_owned(), cause: NOT_AN_OBJECT.into() }));
                content += &format!("{CALL_OPEN}{json}{CALL_CLOSE}");
            }
        }
        if after.contains(CALL_CLOSE) {
            return broken(piece, format!("a {CALL_CLOSE} closes nothing"));
        }
        content += after;
    }
    let has_stray_tag = text.split(CALL_OPEN).next().is_some_and(|start| start.contains(CALL_CLOSE));
    if has_stray_tag && !calls.is_empty() {
        return broken(text, format!("a {CALL_CLOSE} closes nothing"));
    }
    (content, calls)
}

/// A message that is JSON with a `name` and `parameters` is a call; any other JSON is an answer.
fn llama_json(text: &str) -> (String, Calls) {
    let tagged = text.trim().strip_prefix("<|python_tag|>");
    let json = tagged.unwrap_or(text).trim();
    let has_key = |key| json.contains(&format!("\"{key}\""));
    let is_cut_off = || serde_json::from_str::<Value>(json).is_err();
    let is_attempt =
        json.starts_with('{') && has_key("name") && (has_key("parameters") || has_key("arguments") || is_cut_off());
    match (tagged.is_some() || is_attempt).then(|| read_call(json)) {
        Some(Ok(call)) => (String::new(), vec![Ok(call)]),
        attempt => (text.to_owned(), attempt.into_iter().collect()),
    }
}

fn read_call(json: &str) -> Result<ToolCall, Malformed> {
    let malformed = |cause: String| Malformed { text: json.to_owned(), cause };
    let call: Value = serde_json::from_str(json).map_err(|error| malformed(format!("invalid JSON: {error}")))?;
    let name = call["name"].as_str().ok_or_else(|| malformed("`name` must be a string".into()))?;
    match call.get("arguments").or(call.get("parameters")) {
        Some(Value::Object(arguments)) => Ok(ToolCall { name: name.to_owned(), arguments: arguments.clone() }),
        _ => Err(malformed(NOT_AN_OBJECT.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(text: &str, syntax: Syntax) -> Reply {
        Reply::parse(
            text,
            syntax,
            &[ToolSpec { name: "a".into(), description: String::new(), parameters: Value::Null }],
        )
    }

    /// The message's text, and each call's name or the cause of its fault.
    fn parse(text: &str, syntax: Syntax) -> (String, Vec<String>) {
        let Reply { message, calls } = reply(text, syntax);
        (
            message.content,
            calls.into_iter().map(|call| call.map_or_else(|fault| fault.cause, |call| call.name)).collect(),
        )
    }

    #[test]
    fn hermes_calls_may_be_parallel_and_may_quote_the_closing_tag() {
        let text = "Two.\n<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": \"</tool_call>\"}}\n</tool_call>\n\
                    <tool_call>{\"name\": \"b\", \"arguments\": {}}</tool_call>";
        assert_eq!(parse(text, Syntax::Hermes), ("Two.".into(), vec!["a".into(), "b".into()]));
    }

    #[test]
    fn malformed_calls_keep_their_text_and_name_their_cause() {
        for (text, cause) in [
            (r#"<tool_call>{"name": "a", "argu</tool_call>"#, "invalid JSON"),
            (r#"<tool_call>{"name": "a", "arguments": [1]}</tool_call>"#, "must be a JSON object"),
            (r#"<tool_call>{"name": "a", "arguments": {}} and more</tool_call>"#, "invalid JSON"),
            (r#"<tool_call>[]</tool_call>"#, "`name` must be"),
            (r#"<tool_call>{"name": "a", "arguments": {}}"#, "is missing"),
        ] {
            let (content, calls) = parse(text, Syntax::Hermes);
            assert_eq!(content, text);
            assert!(calls.len() == 1 && calls[0].contains(cause), "{calls:?}");
        }
    }

    #[test]
    fn only_granite_takes_arguments_as_json_text() {
        let text = r#"<tool_call>{"name": "a", "arguments": "{\"x\": 1}"}</tool_call>"#;
        let call = reply(text, Syntax::Granite).calls.remove(0).unwrap();
        assert_eq!(Value::from(call.arguments), serde_json::json!({"x": 1}));
        assert_eq!(parse(text, Syntax::Hermes).1, [NOT_AN_OBJECT]);
    }

    #[test]
    fn granite_makes_no_call_in_a_turn_that_its_server_could_not_read() {
        let good = r#"<tool_call>{"name": "a", "arguments": {}}</tool_call>"#;
        assert_eq!(parse(&format!("So {good}{good}."), Syntax::Granite), ("So .".into(), vec!["a".into(); 2]));
        for (rest, cause) in [
            (r#"<tool_call>{"name": "b", "arguments": {}}"#, "is missing"),
            (r#"<tool_call>{"name": "b", "parameters": {}}</tool_call>"#, "must have"),
            (r#"<tool_call>{"name": "b", "arguments": {"x": "</tool_call>"}}</tool_call>"#, "invalid JSON"),
            ("</tool_call>", "closes nothing"),
        ] {
            let (content, calls) = parse(&format!("{good}{rest}"), Syntax::Granite);
            assert!(content.starts_with(good) && calls.len() == 1 && calls[0].contains(cause), "{calls:?}");
        }
        let bad_arguments = r#"<tool_call>{"name": "b", "arguments": "x = 1"}</tool_call>"#;
        assert_eq!(parse(&format!("{good}{bad_arguments}"), Syntax::Granite).1, ["a", NOT_AN_OBJECT]);
    }

    #[test]
    fn a_closing_tag_of_reasoning_that_was_never_opened_is_text() {
        let call = r#"<tool_call>{"name": "a", "arguments": {"x": "strip the </think> tag"}}</tool_call>"#;
        for text in [call, &format!("<think>Hm.</think>{call}")] {
            assert_eq!(parse(text, Syntax::Hermes), (String::new(), vec!["a".into()]));
        }
        assert_eq!(parse("Done. I removed </think>.", Syntax::Hermes).0, "Done. I removed </think>.");
    }

    #[test]
    fn granite_3_lists_its_calls_after_either_tag() {
        let list = r#" [{"name": "a", "arguments": {"x": "]"}}, {"name": "b"}]"#;
        for tag in ["<|tool_call|>", CALL_OPEN] {
            assert_eq!(
                parse(&format!("So{tag}{list}."), Syntax::GraniteList),
                ("So.".into(), vec!["a".into(), "b".into()])
            );
        }
        let (content, calls) = parse(r#"<|tool_call|>{"name": "a"}"#, Syntax::GraniteList);
        assert!(content.ends_with('}') && calls[0].contains("a JSON list"), "{calls:?}");
        assert!(parse(list, Syntax::GraniteList).1.is_empty());
    }

    #[test]
    fn a_call_in_function_tags_ends_the_reasoning() {
        let Reply { message, calls } =
            reply("<think>Hm.\n<tool_call><function=a></function></tool_call>", Syntax::FunctionTags);
        assert_eq!((message.reasoning.as_deref(), &*message.content, calls.len()), (Some("Hm."), "", 1));
    }

    /// Where the server makes a call that the model did not write, or misses a brace, rollbook does not follow it.
    const SERVERS_OWN_WAY: [&str; 3] = [
        r#"[{"arguments": {"name": "tea"}, "name": "search"}]"#,
        r#"[{"type": "function", "function": {"#,
        r#"[{"name": "search", "arguments": {"query": "tea"}]"#,
    ];

    #[test]
    fn the_calls_are_those_that_vllms_parsers_make() {
        /// The server writes `1e16` as a whole number.
        fn with_floats(value: &Value) -> Value {
            match value {
                Value::Number(number) => number.as_f64().into(),
                Value::Array(items) => items.iter().map(with_floats).collect(),
                Value::Object(fields) => {
                    fields.iter().map(|(name, field)| (name.clone(), with_floats(field))).collect()
                }
                _ => value.clone(),
            }
        }
        let recorded: Value = serde_json::from_str(include_str!("../../../tests/calls/vllm.json")).unwrap();
        let tools: Vec<ToolSpec> = serde_json::from_value(recorded["tools"].clone()).unwrap();
        let mut differing = Vec::new();
        for case in recorded["cases"].as_array().unwrap() {
            let text = case["text"].as_str().unwrap();
            let Reply { message, .. } = match case["parser"].as_str().unwrap() {
                "qwen3_xml" => Reply::parse(&format!("<think>{text}"), Syntax::FunctionTags, &tools),
                "granite" => Reply::parse(text, Syntax::GraniteList, &tools),
                _ => Reply::parse(text, Syntax::Harmony, &tools),
            };
            // The server passes on arguments that are no object, which no tool could run.
            let theirs = Value::from_iter(
                case["calls"].as_array().unwrap().iter().filter(|call| call["arguments"].is_object()).cloned(),
            );
            let ours = serde_json::json!(message.tool_calls);
            if (with_floats(&ours) == with_floats(&theirs)) == SERVERS_OWN_WAY.iter().any(|odd| text.contains(odd)) {
                differing.push(format!("{text:?} gives {ours}, and in vLLM {theirs}"));
            }
        }
        assert!(differing.is_empty(), "{}", differing.join("\n"));
    }

    #[test]
    fn llama_json_tells_calls_from_answers() {
        assert_eq!(parse(r#"{"name": "a", "parameters": {}}"#, Syntax::LlamaJson).1, ["a"]);
        assert_eq!(parse(r#"<|python_tag|>{"name": "a", "parameters": {}}"#, Syntax::LlamaJson).1, ["a"]);
        assert!(parse(r#"{"name": "a", "par"#, Syntax::LlamaJson).1[0].contains("invalid JSON"));
        assert!(parse(r#"{"name": "kettle", "price": 36}"#, Syntax::LlamaJson).1.is_empty());
    }

    #[test]
    fn calls_inside_reasoning_are_not_made() {
        let thought = r#"<think>Maybe <tool_call>{"name": "a", "arguments": {}}</tool_call>"#;
        assert_eq!(parse(&format!("{thought}</think>\n\nNo."), Syntax::Hermes), ("No.".into(), vec![]));
        assert_eq!(parse(thought, Syntax::Hermes), (String::new(), vec![]));
    }
}
