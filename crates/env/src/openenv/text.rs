//! What the policy is shown of an OpenEnv environment: its observations as text, and its actions as tools.

use anyhow::Result;
use rollbook_core::{CallStatus, Record, ToolSpec, did_you_mean, refuse};
use rollbook_remote::without_secrets;
use serde_json::{Value, json};

use crate::Outcome;

/// The one tool of an environment that lists none of its own.
pub(super) const STEP_TOOL: &str = "step";
/// Every action and observation inherits this field, which is meant for the trainer.
const METADATA: &str = "metadata";

/// Writes the chosen `fields` of an observation, or else all that have a value. One text alone stands as it is.
pub(super) fn observation(observation: &Value, fields: Option<&[String]>) -> String {
    let mut shown = observation.as_object().cloned().unwrap_or_default();
    shown.retain(|name, value| {
        let is_chosen = fields.map_or(name != METADATA, |fields| fields.contains(name));
        is_chosen && !value.is_null() && value != ""
    });
    match Vec::from_iter(shown.values())[..] {
        [] => String::new(),
        [Value::String(only)] => only.clone(),
        _ => Value::from(shown).to_string(),
    }
}

/// Gives the answer of one of the environment's own tools; `None` if the observation is of another kind.
pub(super) fn tool_outcome(observation: &Value) -> Option<Result<Outcome>> {
    observation.get("tool_name")?;
    let error = &observation["error"];
    if let Some(message) = error["message"].as_str() {
        return Some(match error["error_type"].as_str() {
            Some("transport_error") => {
                Err(anyhow::anyhow!("the OpenEnv server could not reach its tool: {}", without_secrets(message)))
            }
            Some("invalid_args") => Ok(Outcome::error(CallStatus::InvalidArguments, message)),
            _ => Ok(Outcome::failed(message)),
        });
    }
    let result = &observation["result"];
    let text = match (result["content"].as_array(), result) {
        (Some(blocks), _) => {
            Vec::from_iter(blocks.iter().map(|block| block["text"].as_str().unwrap_or("[not text]"))).join("\n")
        }
        (None, Value::String(text)) => text.clone(),
        (None, other) => other.to_string(),
    };
    Some(Ok(if result["is_error"] == true { Outcome::failed(text) } else { Outcome::ok(text) }))
}

/// Whether an action of this schema is a call of one of the environment's own tools.
pub(super) fn is_tool_call(action: &Value) -> bool {
    matches!(action["title"].as_str(), Some("Action" | "CallToolAction" | "ListToolsAction"))
}

/// Describes the tool whose arguments are one action.
pub(super) fn step_tool(action: &Value) -> ToolSpec {
    let mut parameters = action.as_object().cloned().unwrap_or_default();
    let description = parameters.shift_remove("description");
    parameters.shift_remove("title");
    if let Some(properties) = parameters.get_mut("properties").and_then(Value::as_object_mut) {
        properties.shift_remove(METADATA);
        for property in properties.values_mut().filter_map(Value::as_object_mut) {
            property.shift_remove("title");
        }
    }
    let description = description.as_ref().and_then(Value::as_str).unwrap_or("Takes one action.");
    ToolSpec { name: STEP_TOOL.to_owned(), description: description.to_owned(), parameters: parameters.into() }
}

/// Reads the answer to the action `list_tools`.
pub(super) fn listed_tools(observation: &Value) -> Vec<ToolSpec> {
    let tools = observation["tools"].as_array().into_iter().flatten().map(|tool| ToolSpec {
        name: tool["name"].as_str().unwrap_or_default().to_owned(),
        description: tool["description"].as_str().unwrap_or_default().to_owned(),
        parameters: tool["input_schema"].clone(),
    });
    let mut tools = Vec::from_iter(tools);
    tools.sort_by(|a, b| a.name.cmp(&b.name));
    tools
}

/// Makes an action of a reply. A field that does not take text gets the reply as JSON, such as a number.
pub(super) fn action_from_reply(action: &Value, field: &str, reply: &str) -> Record {
    let takes_text = action["properties"][field].to_string().contains(r#""type":"string""#);
    let parsed = if takes_text { None } else { serde_json::from_str(reply).ok() };
    Record::from_iter([(field.to_owned(), parsed.unwrap_or(json!(reply.trim())))])
}

/// Fails unless `schema` has `field`, which `key` of the settings names.
pub(super) fn check_field(schema: &Value, field: &str, key: &str) -> Result<()> {
    let names = Vec::from_iter(schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str()));
    if !names.contains(&field) {
        let hint = did_you_mean(field, names.iter().copied());
        refuse!("`{key}` names the field `{field}`, and the server has {}{hint}", names.join(", "));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_observation_shows_what_has_a_value_and_never_metadata_unasked() {
        let seen = json!({"question": "2 + 2?", "score": null, "note": "", "metadata": {"answer": 4}});
        assert_eq!(observation(&seen, None), "2 + 2?");
        assert_eq!(observation(&json!({"board": [], "turn": 0}), None), r#"{"board":[],"turn":0}"#);
        assert_eq!(observation(&seen, Some(&["metadata".to_owned()])), r#"{"metadata":{"answer":4}}"#);
    }

    #[test]
    fn a_reply_is_a_number_only_where_the_action_takes_no_text() {
        let action = json!({"properties": {"column": {"type": "integer"}, "answer": {"anyOf": [{"type": "string"}]}}});
        assert_eq!(action_from_reply(&action, "column", " 3\n")["column"], 3);
        assert_eq!(action_from_reply(&action, "column", "three")["column"], "three");
        assert_eq!(action_from_reply(&action, "answer", " 3\n")["answer"], "3");
    }
}
