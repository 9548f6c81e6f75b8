//! Calls that are written `<function=f><parameter=p>value</parameter></function>`, read as vLLM's `qwen3_xml` parser reads them.
//!
//! Every value is text, so only the tool's schema says whether `10` is a number.

use rollbook_core::{Record, ToolCall, ToolSpec};

use crate::parts::{Calls, Malformed, Parts};
use crate::tools::{CALL_CLOSE, CALL_OPEN};
use crate::typing::typed;

const THINK_CLOSE: &str = "</think>";
const FUNCTION_OPEN: &str = "<function=";
const FUNCTION_CLOSE: &str = "</function>";

/// Splits `text` at the first of `marks`: what precedes it, the mark, and what follows. With none, the last two are empty.
fn split_at_first<'a>(text: &'a str, marks: &[&'static str]) -> (&'a str, &'static str, &'a str) {
    let found = text
        .match_indices(['<', '>'])
        .find_map(|(at, _)| Some((at, *marks.iter().find(|mark| text[at..].starts_with(**mark))?)));
    found.map_or((text, "", ""), |(at, mark)| (&text[..at], mark, &text[at + mark.len()..]))
}

/// Reads a turn. A call ends the reasoning even if that is still open, and later closing tags of reasoning are dropped.
pub(crate) fn read(text: &str, tools: &[ToolSpec]) -> Parts {
    let (reasoning, rest) = match text.trim_start().strip_prefix("<think>") {
        Some(opened) => {
            let (reasoning, ..) = split_at_first(opened, &[THINK_CLOSE, CALL_OPEN]);
            (Some(reasoning.trim().to_owned()), &opened[reasoning.len()..])
        }
        None => (None, text),
    };
    let (content, calls) = read_calls(&rest.replace(THINK_CLOSE, ""), tools);
    Parts { reasoning, content, calls }
}

/// The text outside the calls, with the malformed ones, and every attempt at a call.
fn read_calls(text: &str, tools: &[ToolSpec]) -> (String, Calls) {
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
    (Ok(typed(ToolCall { name: name.to_owned(), arguments: arguments(body) }, tools)), mark, rest)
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
fn arguments(body: &str) -> Record {
    // Every tag ends on `>`, so past the last there is none to search for.
    let body = &body[..body.rfind('>').map_or(0, |last| last + 1)];
    let mut arguments = Record::new();
    let mut open: Option<(&str, usize)> = None;
    for (at, _) in body.match_indices('<') {
        if open.is_some_and(|(_, start)| at < start) {
            continue;
        }
        let Some((tag, length)) = tag(&body[at..]) else { continue };
        if let Some((name, start)) = open.take() {
            // The template puts a value on a line of its own.
            let value = &body[start..at];
            let value = value.strip_prefix('\n').unwrap_or(value);
            arguments.insert(name.to_owned(), value.strip_suffix('\n').unwrap_or(value).into());
        }
        if let Tag::Open(name) = tag {
            open = Some((name, at + length));
        }
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    /// The text, and each call's name and arguments or the cause of its fault.
    fn parse(text: &str) -> (String, Value) {
        let (content, calls) = read_calls(text, &[]);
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
