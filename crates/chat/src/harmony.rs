//! Harmony, the format of GPT-OSS.
//!
//! A turn is several messages, each with a header that names its channel and, for a call, its recipient. The turn ends on
//! `<|call|>` or on `<|return|>`. Once an answer is history, the template drops the analysis before it and closes it with
//! `<|end|>`, so the next turn starts a branch.

use rollbook_core::{Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::parts::{Malformed, NOT_AN_OBJECT, Parts};

pub(crate) const CALL: &str = "<|call|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const END: &str = "<|end|>";
const MESSAGE: &str = "<|message|>";
const OPENING: &str = "<|start|>assistant";
/// The assistant itself, and the tools that the model was built with, which no pipeline offers.
const NO_FUNCTIONS: [&str; 4] = ["assistant", "browser", "python", "container"];

/// What precedes a message's text.
struct Header {
    channel: String,
    recipient: Option<String>,
}

impl Header {
    /// Beside the channel, it may have a recipient and then a content type. With anything more, it gives `None`.
    fn read(text: &str) -> Option<Self> {
        let (before, after) = text.split_once(CHANNEL).unwrap_or((text, ""));
        let (channel, after) =
            after.split_at(after.find(|c: char| c.is_whitespace() || c == '<').unwrap_or(after.len()));
        let rest = format!("{before}{after}").replace(CONSTRAIN, &format!(" {CONSTRAIN}"));
        let recipient = match Vec::from_iter(rest.split_whitespace())[..] {
            [] => None,
            [recipient] => Some(recipient),
            [recipient, content_type] if !content_type.starts_with("to=") => Some(recipient),
            _ => return None,
        };
        let recipient = recipient.filter(|recipient| !recipient.starts_with(CONSTRAIN));
        let recipient = recipient.map(|recipient| recipient.strip_prefix("to=").unwrap_or(recipient).to_owned());
        Some(Self { channel: channel.to_owned(), recipient })
    }
}

/// Reads a turn as vLLM does. With no tools on offer, a call is text.
pub(crate) fn read(text: &str, has_tools: bool) -> Parts {
    let mut thoughts = Vec::new();
    let mut contents = Vec::new();
    let mut calls = Vec::new();
    // The prompt has opened the first message. One that does not open as the assistant's is passed over.
    let mut pieces = text.split(END).flat_map(|piece| piece.split(CALL));
    let first = pieces.next();
    for piece in first.into_iter().chain(pieces.filter_map(|piece| Some(piece.split_once(OPENING)?.1))) {
        let Some((header, body)) = piece.split_once(MESSAGE) else {
            contents.push(piece.to_owned());
            continue;
        };
        let (recipient, call) = match Header::read(header) {
            Some(Header { recipient: None, channel }) => {
                match &*channel {
                    "analysis" => thoughts.push(body),
                    "final" | "commentary" => contents.push(body.to_owned()),
                    _ => {}
                }
                continue;
            }
            Some(Header { recipient: Some(recipient), .. }) => (recipient.clone(), read_call(&recipient, body)),
            None => {
                (String::new(), Err(Malformed { text: piece.to_owned(), cause: "its header cannot be read".into() }))
            }
        };
        if call.is_err() || !has_tools {
            contents.push(format!("to={recipient} {body}"));
        }
        calls.extend(has_tools.then_some(call));
    }
    contents.retain(|content| !content.is_empty());
    let reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n").trim().to_owned());
    Parts { reasoning, content: contents.join("\n"), calls }
}

fn read_call(recipient: &str, body: &str) -> Result<ToolCall, Malformed> {
    let malformed = |cause: String| Malformed { text: body.to_owned(), cause };
    let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
    if name.is_empty() || recipient.split('.').next().is_some_and(|space| NO_FUNCTIONS.contains(&space)) {
        return Err(malformed(format!("`{recipient}` is none of the functions")));
    }
    match serde_json::from_str(body) {
        Ok(Value::Object(arguments)) => Ok(ToolCall { name: name.to_owned(), arguments }),
        Ok(_) => Err(malformed(NOT_AN_OBJECT.into())),
        Err(error) => Err(malformed(format!("invalid JSON: {error}"))),
    }
}

/// The messages as the template takes them. It writes one call to a message and names each result after the last call,
/// so calls and results are made to alternate. A result that answers no call, as after a malformed one, is the user's.
pub(crate) fn write(messages: &[Message]) -> Vec<Value> {
    let mut written = Vec::new();
    let mut rest = messages.iter().peekable();
    while let Some(message) = rest.next() {
        if message.tool_calls.is_empty() {
            let role = if message.role == Role::Tool { Role::User } else { message.role };
            written.push(with_thinking(json!({"role": role, "content": message.content}), message.reasoning.clone()));
            continue;
        }
        // Beside a call it takes either reasoning or content, and writes both as analysis.
        let said = message.reasoning.iter().chain([&message.content]).filter(|text| !text.is_empty());
        let mut thinking = said.cloned().reduce(|all, next| all + "\n" + &next);
        for call in &message.tool_calls {
            let calling = json!({"role": "assistant", "tool_calls": [{"type": "function", "function": call}]});
            written.push(with_thinking(calling, thinking.take()));
            let result = rest.next_if(|next| next.role == Role::Tool);
            written.extend(result.map(|result| json!({"role": "tool", "content": result.content})));
        }
    }
    written
}

fn with_thinking(mut message: Value, thinking: Option<String>) -> Value {
    if let Some(thinking) = thinking {
        message["thinking"] = thinking.into();
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    const THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

    #[test]
    fn a_call_is_read_wherever_its_header_names_the_recipient() {
        for header in [
            "<|channel|>commentary to=functions.look <|constrain|>json",
            "<|channel|>commentary to=functions.look<|constrain|>json",
            " to=functions.look<|channel|>commentary json",
            "<|channel|>analysis to=look code",
        ] {
            let Parts { reasoning, content, calls } =
                read(&format!(r#"{THOUGHT}{header}<|message|>{{"at": 1}}"#), true);
            let call = calls[0].as_ref().unwrap();
            assert_eq!(
                (reasoning.as_deref(), &*content, &*call.name, &call.arguments["at"]),
                (Some("Hm."), "", "look", &json!(1))
            );
        }
    }

    #[test]
    fn analysis_is_never_the_answer_and_a_preamble_is_text() {
        let content = |text: &str| read(text, true).content;
        assert_eq!(content(&format!("{THOUGHT}<|channel|>final<|message|>Go.")), "Go.");
        assert_eq!(content("<|channel|>analysis<|message|>The answer is"), "");
        assert_eq!(
            content("<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant to=functions.a<|message|>{}"),
            "Looking."
        );
        assert_eq!(
            content("<|channel|>final<|message|>Go.<|end|><|start|>user<|channel|>final<|message|>Thanks."),
            "Go."
        );
    }

    #[test]
    fn a_call_that_cannot_be_made_keeps_its_text_and_names_its_cause() {
        for (recipient, body, cause) in [
            ("functions.a", "{", "invalid JSON"),
            ("functions.a", "[]", "JSON object"),
            ("browser.open", "{}", "none of"),
        ] {
            let Parts { content, calls, .. } =
                read(&format!("<|channel|>commentary to={recipient}<|message|>{body}"), true);
            assert!(content.ends_with(body) && calls[0].as_ref().unwrap_err().cause.contains(cause), "{calls:?}");
        }
    }
}
