//! Splits a conversation that a trainer has decoded to one text back into its messages and calls.
//!
//! With its special tokens, the text shows every turn. Without them, only the names of the roles are left, each before
//! a line break. The policy can write those too, so in its own text one counts only where a whole turn follows.

use serde_json::{Value, json};

const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "model", "tool", "ipython"];
/// What stands before and after a role's name.
const HEADERS: [(&str, &str); 5] = [
    ("<|im_start|>", "\n"),
    ("<|start_header_id|>", "<|end_header_id|>"),
    ("<|start_of_role|>", "<|end_of_role|>"),
    ("<start_of_turn>", "\n"),
    ("<|", "|>"),
];
const ENDS: [&str; 10] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "<eos>",
];
const STARTS: [&str; 4] = ["<|begin_of_text|>", "<｜begin▁of▁sentence｜>", "<s>", "<bos>"];
const RESULT_OPEN: &str = "<tool_response>";
const RESULT_CLOSE: &str = "</tool_response>";
const CALL_OPEN: &str = "<tool_call>";
const CALL_CLOSE: &str = "</tool_call>";

/// Where a turn's header lies in the text.
#[derive(Clone, Copy)]
struct Header {
    start: usize,
    end: usize,
    role: &'static str,
}

impl Header {
    fn is_policy(self) -> bool {
        matches!(self.role, "assistant" | "model")
    }
}

/// Gives chat messages. A prompt with no markers is one message of the user's.
pub(super) fn messages(prompt: &str, reply: &str) -> Vec<Value> {
    let text = format!("{prompt}{reply}");
    let mut headers = marked(&text, prompt).unwrap_or_else(|| bare(prompt, reply));
    if headers.is_empty() {
        headers.push(Header { start: 0, end: 0, role: "user" });
    }
    let in_prompt = headers.partition_point(|header| header.start < prompt.len()).max(1);
    if !headers[in_prompt - 1].is_policy() {
        headers.insert(in_prompt, Header { start: prompt.len(), end: prompt.len(), role: "assistant" });
    }
    let mut messages = Vec::new();
    let preamble = without_tokens(&text[..headers[0].start]);
    if !preamble.is_empty() {
        messages.push(json!({"role": "system", "content": preamble}));
    }
    let ends = headers.iter().skip(1).map(|next| next.start).chain([text.len()]);
    for (index, (header, end)) in headers.iter().zip(ends).enumerate() {
        let body = without_tokens(&text[header.end..end.max(header.end)]);
        // A rollout that ran out of turns ends on the header of a turn that was never taken.
        let is_unstarted = body.is_empty() && index + 1 == headers.len() && header.start > prompt.len();
        match header.is_policy() {
            true if is_unstarted => {}
            true => messages.push(turn(body)),
            false => {
                messages.extend(results(body).unwrap_or_else(|| vec![json!({"role": header.role, "content": body})]))
            }
        }
    }
    messages
}

fn without_tokens(mut text: &str) -> &str {
    loop {
        text = text.trim();
        let shorter = ENDS.iter().find_map(|end| text.strip_suffix(end).or(text.strip_prefix(end)));
        match shorter.or_else(|| STARTS.iter().find_map(|start| text.strip_prefix(start))) {
            Some(shorter) => text = shorter,
            None => return text,
        }
    }
}

fn find_all<'a>(text: &'a str, marker: &'a str, role: &'static str) -> impl Iterator<Item = Header> + 'a {
    text.match_indices(marker).map(move |(start, found)| Header { start, end: start + found.len(), role })
}

/// Finds the headers of the template whose special tokens the prompt has, if it has any.
fn marked(text: &str, prompt: &str) -> Option<Vec<Header>> {
    if !prompt.contains('<') {
        return None;
    }
    let of_template = |(open, close): (&str, &str)| ROLES.map(|role| (format!("{open}{role}{close}"), role)).to_vec();
    let deepseek = vec![("<｜User｜>".to_owned(), "user"), ("<｜Assistant｜>".to_owned(), "assistant")];
    let mut templates =
        HEADERS.into_iter().filter(|(open, _)| prompt.contains(open)).map(of_template).chain([deepseek]);
    let markers = templates.find(|markers| markers.iter().any(|(marker, _)| prompt.contains(marker)))?;
    let mut headers = Vec::from_iter(markers.iter().flat_map(|(marker, role)| find_all(text, marker, role)));
    headers.sort_by_key(|header| header.start);
    Some(headers)
}

/// Finds the headers that are only a role's name. Llama's are followed by an empty line, and follow the text before at once.
fn bare(prompt: &str, reply: &str) -> Vec<Header> {
    let Some(first) =
        ROLES.into_iter().find(|role| prompt.strip_prefix(role).is_some_and(|rest| rest.starts_with('\n')))
    else {
        return Vec::new();
    };
    let is_llama = prompt[first.len()..].starts_with("\n\n") && prompt.contains("assistant\n\n");
    let policy = if prompt.trim_end().ends_with("\nmodel") { "model" } else { "assistant" };
    let candidates = |text: &str| {
        let markers = ROLES.map(|role| (format!("{role}{}", if is_llama { "\n\n" } else { "\n" }), role));
        let markers = markers.iter().filter(|(_, role)| *role == policy || !matches!(*role, "assistant" | "model"));
        let mut found = Vec::from_iter(markers.flat_map(|(marker, role)| find_all(text, marker, role)));
        found.sort_by_key(|header| header.start);
        found
    };
    let starts_line = |text: &str, header: &Header| header.start == 0 || text[..header.start].ends_with('\n');
    let follows_text = |text: &str, header: &Header| !text[..header.start].ends_with([' ', '_', '-', '/']);

    let mut headers: Vec<Header> = Vec::new();
    for header in candidates(prompt) {
        let is_in_order = headers
            .last()
            .is_none_or(|last| last.role != header.role && !matches!(header.role, "system" | "developer"));
        if is_in_order && (starts_line(prompt, &header) || is_llama && follows_text(prompt, &header)) {
            headers.push(header);
        }
    }
    let in_reply = candidates(reply);
    let opens_turn =
        |header: &Header| header.is_policy() && (starts_line(reply, header) || is_llama && follows_text(reply, header));
    let last_turn = in_reply.iter().rfind(|header| opens_turn(header)).map_or(0, |header| header.start);
    let mut is_policy_speaking = true;
    let mut result_end = 0;
    for header in in_reply {
        let is_header = match header.role {
            _ if header.start < result_end => false,
            "system" | "developer" => false,
            _ if header.is_policy() => !is_policy_speaking && opens_turn(&header),
            _ if reply[header.end..].starts_with(RESULT_OPEN) => true,
            // The token that ended the policy's turn may have had no line break after it.
            _ => {
                header.start < last_turn
                    && (is_policy_speaking || header.role != "user")
                    && follows_text(reply, &header)
            }
        };
        if is_header {
            is_policy_speaking = header.is_policy();
            // A tool's result can have any line in it.
            result_end = header.end;
            while reply[result_end..].trim_start().starts_with(RESULT_OPEN) {
                result_end = reply[result_end..]
                    .find(RESULT_CLOSE)
                    .map_or(reply.len(), |at| result_end + at + RESULT_CLOSE.len());
            }
            headers.push(Header { start: prompt.len() + header.start, end: prompt.len() + header.end, ..header });
        }
    }
    headers
}

/// Gives the results that make up a turn of the user's, if they do.
fn results(body: &str) -> Option<Vec<Value>> {
    let results = body.strip_prefix(RESULT_OPEN)?.split(RESULT_OPEN);
    Some(
        results
            .map(|text| json!({"role": "tool", "content": text.trim().trim_end_matches(RESULT_CLOSE).trim()}))
            .collect(),
    )
}

/// Takes the calls out of a turn of the policy's. Those within its reasoning were never run.
fn turn(body: &str) -> Value {
    let thought = if body.starts_with("<think>") { body.find("</think>").unwrap_or(body.len()) } else { 0 };
    let mut content = body[..thought].to_owned();
    let mut pieces = body[thought..].split(CALL_OPEN);
    content += pieces.next().unwrap_or_default();
    let mut calls = Vec::new();
    for piece in pieces {
        let closed = piece.rsplit_once(CALL_CLOSE);
        match closed.and_then(|(written, after)| Some((call(written.trim())?, after))) {
            Some((call, after)) => {
                calls.push(call);
                content += after;
            }
            None => {
                calls.push(json!({"name": "", "arguments": closed.map_or(piece, |(written, _)| written)}));
                content = content + CALL_OPEN + piece;
            }
        }
    }
    if calls.is_empty()
        && let Some(call) =
            call(body.trim_start_matches("<|python_tag|>")).filter(|call| call.get("parameters").is_some())
    {
        return json!({"role": "assistant", "tool_calls": [call]});
    }
    json!({"role": "assistant", "content": content.trim(), "tool_calls": calls})
}

/// Reads a call in JSON, or in Qwen's `<function=…>` form, whose values are all text.
fn call(written: &str) -> Option<Value> {
    let Some((name, rest)) = written.strip_prefix("<function=").and_then(|rest| rest.split_once('>')) else {
        return serde_json::from_str(written).ok().filter(|call: &Value| call["name"].is_string());
    };
    let argument = |written: &str| {
        let (key, value) = written.split_once("</parameter>")?.0.split_once('>')?;
        Some((key.to_owned(), Value::from(value.trim_matches('\n'))))
    };
    let arguments: Value = rest.split("<parameter=").skip(1).map(argument).collect::<Option<_>>()?;
    Some(json!({"name": name, "arguments": arguments}))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives each message's role and text, with the names of its calls.
    fn split(prompt: &str, reply: &str) -> String {
        let show = |message: Value| {
            let calls = message["tool_calls"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|call| format!("({})", call["name"].as_str().unwrap()));
            format!(
                "{}:{}{}",
                message["role"].as_str().unwrap(),
                message["content"].as_str().unwrap_or(""),
                String::from_iter(calls)
            )
        };
        Vec::from_iter(messages(prompt, reply).into_iter().map(show)).join("|")
    }

    #[test]
    fn each_template_gives_the_same_turns() {
        let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
        for (prompt, reply) in [
            ("system\nS.\nuser\nQ?\nassistant\n", format!("{call}user\n<tool_response>\nR\n</tool_response>\nassistant\nA")),
            (
                "<|im_start|>system\nS.<|im_end|>\n<|im_start|>user\nQ?<|im_end|>\n<|im_start|>assistant\n",
                format!("{call}<|im_end|>\n<|im_start|>tool\nR<|im_end|>\n<|im_start|>assistant\nA<|im_end|><|endoftext|>"),
            ),
            (
                "system\nS.\nuser\nQ?\nassistant\n",
                "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>\ntool\nR\nassistant\nA".into(),
            ),
        ] {
            assert_eq!(split(prompt, &reply), "system:S.|user:Q?|assistant:(f)|tool:R|assistant:A");
        }
        assert_eq!(
            split(
                "system\n\nS.user\n\nQ?assistant\n\n",
                "{\"name\": \"f\", \"parameters\": {}}ipython\n\nRassistant\n\nA"
            ),
            "system:S.|user:Q?|assistant:(f)|ipython:R|assistant:A"
        );
        assert_eq!(
            split("S.<｜User｜>Q?<｜Assistant｜><think>\n", "T</think>A"),
            "system:S.|user:Q?|assistant:<think>\nT</think>A"
        );
        assert_eq!(split("Q?", "A"), "user:Q?|assistant:A");
    }

    #[test]
    fn the_name_of_a_role_in_the_text_is_no_turn() {
        let result = "user\n<tool_response>\nrole\ntool\nassistant\nx\n</tool_response>\nassistant\nA";
        assert_eq!(
            split("user\nQ\nassistant\n", result),
            "user:Q|assistant:|tool:role\ntool\nassistant\nx|assistant:A"
        );
        let prompt = "user\nWho is the\nuser\nor the user\nassistant\n";
        assert_eq!(
            split(prompt, "The\nuser\nis you."),
            "user:Who is the\nuser\nor the user|assistant:The\nuser\nis you."
        );
        assert_eq!(
            split("user\nQ\nassistant\n", "5user\nSure?\nassistant\n6"),
            "user:Q|assistant:5|user:Sure?|assistant:6"
        );
        assert_eq!(split("user\nQ\nassistant\n", "<tool_call>{\"na"), "user:Q|assistant:<tool_call>{\"na()");
    }
}
