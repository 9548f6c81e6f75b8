//! Holds the JSON Schema and the manual's list of keys to the settings.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Settings;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn check(path: &str, wanted: &str) {
    if std::env::var_os("ROLLBOOK_REGENERATE").is_some() {
        std::fs::write(in_repository(path), wanted).unwrap();
    }
    let is_current = std::fs::read_to_string(in_repository(path)).unwrap() == wanted;
    assert!(is_current, "{path} is out of date; run the tests with ROLLBOOK_REGENERATE=1");
}

/// A table of the section's own keys, followed by its subsections.
fn describe(schema: &Value, section: &Value, name: &str) -> String {
    let mut rows = String::new();
    let mut subsections = String::new();
    let target = |property: &Value| {
        schema.pointer(&property["$ref"].as_str()?[1..]).filter(|target| target["properties"].is_object())
    };
    for (key, property) in section["properties"].as_object().unwrap() {
        let path = format!("{name}{key}");
        if let Some(inner) = target(property) {
            subsections += &describe(schema, inner, &format!("{path}."));
        } else if let Some(inner) = target(&property["additionalProperties"]) {
            subsections += &describe(schema, inner, &format!("{path}.NAME."));
        } else {
            let default = match &property["default"] {
                _ if section["required"].as_array().is_some_and(|required| required.contains(&key.as_str().into())) => {
                    "required".into()
                }
                value if value.is_null() || value == "" => String::new(),
                value => format!("`{value}`"),
            };
            writeln!(rows, "| `{key}` | {default} | {} |", property["description"].as_str().unwrap()).unwrap();
        }
    }
    if rows.is_empty() {
        return subsections;
    }
    let heading = name
        .strip_suffix('.')
        .map(|name| format!("\n### `[{name}]`\n\n{}\n", section["description"].as_str().unwrap()));
    format!("{}\n| Key | Default | Meaning |\n|---|---|---|\n{rows}{subsections}", heading.unwrap_or_default())
}

#[test]
fn the_schema_and_the_manual_are_those_of_the_settings() {
    let schema = schemars::schema_for!(Settings).to_value();
    check("schemas/pipeline.json", &format!("{schema:#}\n"));
    let manual = std::fs::read_to_string(in_repository("docs/pipeline.md")).unwrap();
    let (prose, _) = manual.split_once("## Keys\n").unwrap();
    check("docs/pipeline.md", &format!("{prose}## Keys\n{}", describe(&schema, &schema, "")));
}
