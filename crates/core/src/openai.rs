//! An episode in OpenAI's chat format, as exports and reward programs get it.

use serde_json::{Value, json};

use crate::Episode;

impl Episode {
    /// Calls get new ids, since a source's own can be missing or repeated. A call with no name has `""`.
    pub fn openai_messages(&self) -> Vec<Value> {
        let mut messages = Vec::new();
        for message in &self.messages {
            let mut written = json!({"role": message.role, "content": message.content});
            if let Some(reasoning) = &message.reasoning {
                written["reasoning_content"] = reasoning.as_str().into();
            }
            if message.role == crate::Role::Assistant && !message.is_imitated() {
                written["weight"] = 0.into();
            }
            messages.push(written);
        }
        for (number, call) in self.calls.iter().enumerate() {
            let id = format!("call_{number}");
            let function = json!({"name": call.name.as_deref().unwrap_or(""), "arguments": call.arguments});
            let written = json!({"id": id, "type": "function", "function": function});
            match &mut messages[call.message_index]["tool_calls"] {
                Value::Array(calls) => calls.push(written),
                none => *none = json!([written]),
            }
            if let Some(result) = call.result_index {
                messages[result]["tool_call_id"] = id.into();
            }
        }
        // Without an id, a result that answers no call would be read back as answering an open one.
        for orphan in
            messages.iter_mut().filter(|message| message["role"] == "tool" && message["tool_call_id"].is_null())
        {
            orphan["tool_call_id"] = "none".into();
        }
        messages
    }
}
