//! Reads reasoning, text and tool calls out of what a model wrote.

use rollbook_core::{Message, Role, ToolCall};
use serde_json::Value;

use crate::tools::{CALL_CLOSE, CALL_OPEN, Syntax};

const NOT_AN_OBJECT: &str = "the arguments must be a JSON object";

/// One turn of the policy, parsed.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// The turn as a message. Malformed calls stay in its text.
    pub message: Message,
    /// Every attempt at a call, in order.
    pub calls: Vec<Result<ToolCall, Malformed>>,
}

/// Text that was meant as a tool call and is not one.
#[derive(Clone, Debug, PartialEq)]
pub struct Malformed {
    /// What the model wrote.
    pub text: String,
    /// What is wrong with it, in words for the model.
    pub cause: String,
}

impl Reply {
    /// With no `syntax` there are no tools, and nothing is taken for a call.
    pub(crate) fn parse(text: &str, syntax: Option<Syntax>) -> Self {
        let (reasoning, text) = split_reasoning(text);
        let (content, calls) = match syntax {
            Some(Syntax::Hermes | Syntax::Prompted) => hermes(text),
            Some(Syntax::Granite) => granite(text),
            Some(Syntax::LlamaJson) => llama_json(text),
            None => (text.to_owned(), Vec::new()),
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

type Calls = Vec<Result<ToolCall, Malformed>>;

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

    /// The message's text, and each call's name or the cause of its fault.
    fn parse(text: &str, syntax: Syntax) -> (String, Vec<String>) {
        let Reply { message, calls } = Reply::parse(text, Some(syntax));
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
        let call = Reply::parse(text, Some(Syntax::Granite)).calls.remove(0).unwrap();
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
