//! Granite 3's calls, `<tool_call>[{"name": …, "arguments": …}]`, read as vLLM's `granite` parser reads them.

use rollbook_core::{Record, ToolCall, ToolSpec};
use serde_json::Value;

use crate::parts::{Malformed, NOT_AN_OBJECT, Parts};
use crate::tools::CALL_OPEN;
use crate::typing::typed;

const TOKEN: &str = "<|tool_call|>";
/// Either starts a list, and no tag closes it.
const TAGS: [&str; 2] = [TOKEN, CALL_OPEN];

/// The start of the first tag, and what follows that.
fn first_tag(text: &str) -> Option<(usize, &str)> {
    text.match_indices('<').find_map(|(at, _)| Some((at, TAGS.iter().find_map(|tag| text[at..].strip_prefix(tag))?)))
}

/// The list's commas and its closing bracket may be missing.
pub(crate) fn read(mut text: &str, tools: &[ToolSpec]) -> Parts {
    let mut content = String::new();
    let mut calls = Vec::new();
    while let Some((start, after_tag)) = first_tag(text) {
        let Some(mut rest) = after_tag.trim_start().strip_prefix('[') else {
            // Prose may mention the plain tag, but after the token nothing else is looked for.
            let next_tag = first_tag(after_tag).filter(|_| !text[start..].starts_with(TOKEN));
            let (attempt, later) = after_tag.split_at(next_tag.map_or(after_tag.len(), |(next, _)| next));
            calls.push(Err(Malformed {
                text: attempt.to_owned(),
                cause: "a JSON list of calls must follow the tag".into(),
            }));
            content += &text[..text.len() - later.len()];
            text = later;
            continue;
        };
        content += &text[..start];
        text = loop {
            rest = rest.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
            if !rest.starts_with('{') {
                break rest.strip_prefix(']').unwrap_or(rest);
            }
            let (call, length) = read_call(rest);
            let (written, later) = rest.split_at(length);
            if call.is_err() {
                content += &format!("{CALL_OPEN}[{written}]");
            }
            calls.push(
                call.map(|call| typed(call, tools)).map_err(|cause| Malformed { text: written.to_owned(), cause }),
            );
            rest = later;
        };
    }
    Parts { reasoning: None, content: content + text, calls }
}

/// Reads the call that `text` starts with, and gives its length. One that is no JSON takes all of the text.
fn read_call(text: &str) -> (Result<ToolCall, String>, usize) {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let call = match values.next().transpose() {
        Ok(call) => call.unwrap_or_default(),
        Err(error) => return (Err(format!("invalid JSON: {error}")), text.len()),
    };
    let arguments = match call.get("arguments") {
        None => Ok(Record::new()),
        Some(Value::String(json)) => serde_json::from_str(json),
        Some(other) => serde_json::from_value(other.clone()),
    };
    let call = match (call["name"].as_str(), arguments) {
        (Some(name), Ok(arguments)) => Ok(ToolCall { name: name.to_owned(), arguments }),
        (None, _) => Err("`name` must be a string".to_owned()),
        (_, Err(_)) => Err(NOT_AN_OBJECT.to_owned()),
    };
    (call, values.byte_offset())
}
