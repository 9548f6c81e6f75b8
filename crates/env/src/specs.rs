//! What the model is told about tools.

use anyhow::Result;
use rollbook_core::{ToolSpec, refuse};
use serde_json::{Value, json};

use crate::Rows;
use crate::settings::ToolSettings;

/// The tools in the rows of a file of definitions.
pub fn read_specs(rows: Rows) -> Result<Vec<ToolSpec>> {
    let specs = rows.into_iter().map(|(place, record)| {
        let record = Value::from(record);
        let tool = ["function", "toolSpec"].iter().find_map(|key| record.get(key)).unwrap_or(&record);
        let schema = ["parameters", "input_schema", "inputSchema"].iter().find_map(|key| tool.get(key));
        let Some(name) = tool["name"].as_str() else { refuse!("{place}: the tool has no `name`") };
        Ok(ToolSpec {
            name: name.to_owned(),
            description: tool["description"].as_str().unwrap_or_default().to_owned(),
            parameters: schema.map_or_else(no_parameters, |schema| schema.get("json").unwrap_or(schema).clone()),
        })
    });
    specs.collect()
}

/// What the settings say wins over what is `known` from elsewhere.
pub(crate) fn declare(name: &str, tool: &ToolSettings, known: Option<&ToolSpec>) -> Result<ToolSpec> {
    let Some(description) = tool.description.clone().or(known.map(|known| known.description.clone())) else {
        refuse!("it needs a `description`, since no server and no file of specs has a tool of that name");
    };
    let of_language = tool.run.map(|language| {
        json!({"type": "object", "properties": {language.argument(): {"type": "string"}}, "required": [language.argument()]})
    });
    let parameters = tool.parameters.clone().or(of_language).or(known.map(|known| known.parameters.clone()));
    Ok(ToolSpec { name: name.to_owned(), description, parameters: parameters.unwrap_or_else(no_parameters) })
}

/// The names of its arguments.
pub(crate) fn arguments(spec: &ToolSpec) -> Vec<&str> {
    spec.parameters["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str()).collect()
}

fn no_parameters() -> Value {
    json!({"type": "object", "properties": {}})
}
