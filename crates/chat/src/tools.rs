//! How tools, calls and results are written for a template.

use anyhow::Result;
use rollbook_core::{Message, Role, ToolSpec, refuse};
use serde_json::{Value, json};

use crate::harmony;
use crate::python_json::dumps;
use crate::template::Template;

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";

/// The way that a model calls tools.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Syntax {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, written by the template.
    Hermes,
    /// The same, as vLLM's `granite4` parser reads it.
    Granite,
    /// `<tool_call>[{"name": …, "arguments": …}]`, as in Granite 3. The template shows tools, and we write the calls.
    GraniteList,
    /// `<tool_call><function=f><parameter=p>…`, written by the template.
    FunctionTags,
    /// A message to `functions.f`, written by the template.
    Harmony,
    /// A whole message of `{"name": …, "parameters": …}`, written by the template.
    LlamaJson,
    /// The template knows no tools, so we describe them and write Hermes calls as plain text.
    Prompted,
}

impl Syntax {
    /// Asks the template itself, by rendering a call. Its source would only hint at the answer.
    pub(crate) fn of(template: &Template) -> Result<Self> {
        let spec = ToolSpec {
            name: "probe_tool".into(),
            description: "A probe.".into(),
            parameters: json!({"type": "object", "properties": {}}),
        };
        let call = json!({"type": "function", "function": {"name": "probe_call", "arguments": {"a": 1}}});
        let messages = vec![
            json!({"role": "user", "content": "?"}),
            json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        ];
        let text = template.render(messages, Some(vec![function(&spec)]), false)?;
        let dense: String = text.split_whitespace().collect();
        if !text.contains("probe_tool") {
            Ok(Self::Prompted)
        } else if dense.contains(r#"<tool_call>{"name":"probe_call","arguments":{"a":1}}</tool_call>"#) {
            Ok(if text.contains("<|start_of_role|>") { Self::Granite } else { Self::Hermes })
        } else if dense.contains(r#"{"name":"probe_call","parameters":{"a":1}}"#) {
            Ok(Self::LlamaJson)
        } else if dense.contains("<tool_call><function=probe_call><parameter=a>1</parameter></function></tool_call>") {
            Ok(Self::FunctionTags)
        } else if text.contains("functions.probe_call") && text.contains(harmony::CALL) {
            Ok(Self::Harmony)
        } else if text.contains("<|start_of_role|>") && !text.contains("probe_call") {
            Ok(Self::GraniteList)
        } else {
            refuse!(
                "the template writes tool calls in neither the Hermes nor the Llama JSON syntax, nor as `<function=…>` or in harmony"
            )
        }
    }

    /// The `messages` and `tools` to give the template.
    pub(crate) fn write(self, messages: &[Message], tools: &[ToolSpec]) -> Result<(Vec<Value>, Option<Vec<Value>>)> {
        let has_calls = messages.iter().any(|message| !message.tool_calls.is_empty());
        let mut written = match self {
            Self::Prompted if has_calls || !tools.is_empty() => prompted(messages, tools)?.iter().map(native).collect(),
            Self::Harmony => harmony::write(messages),
            _ => messages.iter().map(native).collect(),
        };
        if self == Self::GraniteList {
            written.iter_mut().try_for_each(list_calls)?;
        }
        let offered = (self != Self::Prompted && !tools.is_empty()).then(|| Vec::from_iter(tools.iter().map(function)));
        Ok((written, offered))
    }
}

/// Writes a message's calls after its text. Granite 3.1 never learned its own `<|tool_call|>`, and with a frozen head it cannot,
/// so they follow the plain tag, which its server reads too.
fn list_calls(message: &mut Value) -> Result<()> {
    if let Some(calls) = message["tool_calls"].as_array() {
        let list = dumps(&Vec::from_iter(calls.iter().map(|call| &call["function"])), None)?;
        message["content"] = format!("{}{CALL_OPEN}{list}", message["content"].as_str().unwrap_or_default()).into();
    }
    Ok(())
}

fn function(spec: &ToolSpec) -> Value {
    json!({"type": "function", "function": spec})
}

/// Keys that do not apply are left out, because templates test for their presence.
fn native(message: &Message) -> Value {
    let mut value = json!({"role": message.role, "content": message.content});
    if let Some(reasoning) = &message.reasoning {
        value["reasoning_content"] = reasoning.as_str().into();
    }
    if !message.tool_calls.is_empty() {
        value["tool_calls"] =
            message.tool_calls.iter().map(|call| json!({"type": "function", "function": call})).collect();
    }
    value
}

/// The same conversation in plain system, user and assistant messages. `docs/models.md` shows the result.
fn prompted(messages: &[Message], tools: &[ToolSpec]) -> Result<Vec<Message>> {
    let mut plain: Vec<Message> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let mut parts = Vec::from_iter(message.reasoning.iter().map(|text| format!("<think>{text}</think>")));
        match message.role {
            Role::Tool => parts.push(format!("<tool_response>{}</tool_response>", message.content)),
            _ if message.content.is_empty() => {}
            _ => parts.push(message.content.clone()),
        }
        for call in &message.tool_calls {
            parts.push(format!("{CALL_OPEN}{}{CALL_CLOSE}", dumps(call, None)?));
        }
        let text = parts.join("\n");
        match (message.role, plain.last_mut()) {
            (Role::Tool, Some(results)) if messages[index - 1].role == Role::Tool => {
                results.content += &format!("\n{text}")
            }
            (Role::Tool, _) => plain.push(Message::new(Role::User, text)),
            (role, _) => plain.push(Message::new(role, text)),
        }
    }
    if let Some(prompt) = tool_prompt(tools)? {
        match plain.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.content += &format!("\n\n{prompt}"),
            None => plain.insert(0, Message::new(Role::System, prompt)),
        }
    }
    Ok(plain)
}

/// What is added to the system message for a template that knows no tools.
pub(crate) fn tool_prompt(tools: &[ToolSpec]) -> Result<Option<String>> {
    let specs = tools.iter().map(|spec| dumps(spec, None)).collect::<Result<Vec<_>>>()?.join("\n");
    Ok((!tools.is_empty()).then(|| {
        format!("Tools:\n{specs}\nTo call one, write {CALL_OPEN}{{\"name\": ..., \"arguments\": {{...}}}}{CALL_CLOSE}")
    }))
}
