//! Gives a call's arguments the types of its tool's schema, as vLLM does for Qwen3.5 and Granite 3.
//!
//! A value that fits no allowed type is left as it is, for validation to refuse.

use rollbook_core::{ToolCall, ToolSpec};
use serde_json::Value;

/// Below this, an f64 holds every whole number.
const EXACT_WHOLES: f64 = 9e15;

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Null,
    Integer,
    Number,
    Boolean,
    /// An object or an array.
    Json,
    String,
    Unknown,
}

impl Type {
    fn named(name: &str) -> Self {
        match &*name.trim().to_lowercase() {
            "null" => Self::Null,
            "integer" | "int" | "int32" | "int64" | "uint" | "uint32" | "uint64" | "long" | "short" | "unsigned" => {
                Self::Integer
            }
            "number" | "float" | "float32" | "float64" | "double" => Self::Number,
            "boolean" | "bool" => Self::Boolean,
            "object" | "dict" | "array" | "arr" | "list" | "sequence" => Self::Json,
            "string" | "str" | "text" | "varchar" | "char" | "enum" => Self::String,
            _ => Self::Unknown,
        }
    }

    fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.is_f64() => Self::Number,
            Value::Number(_) => Self::Integer,
            Value::String(_) => Self::String,
            Value::Array(_) | Value::Object(_) => Self::Json,
        }
    }

    /// A schema that names none allows strings.
    fn allowed_by(schema: &Value) -> Vec<Self> {
        let listed = |key: &str| schema[key].as_array().into_iter().flatten();
        let mut types =
            Vec::from_iter(listed("type").chain([&schema["type"]]).filter_map(Value::as_str).map(Self::named));
        types.extend(listed("enum").map(Self::of));
        types.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed).flat_map(Self::allowed_by));
        if types.is_empty() { vec![Self::String] } else { types }
    }

    fn read(self, text: &str) -> Option<Value> {
        let word = text.trim().to_lowercase();
        match self {
            Self::Null => text.eq_ignore_ascii_case("null").then_some(Value::Null),
            Self::Integer => digits(&word)?.parse::<i64>().ok().map(Value::from),
            Self::Number => Self::Integer.read(text).or_else(|| {
                let real = digits(&word)?.parse::<f64>().ok().filter(|real| real.is_finite())?;
                Some(if real.fract() == 0.0 && real.abs() < EXACT_WHOLES {
                    Value::from(real as i64)
                } else {
                    Value::from(real)
                })
            }),
            Self::Boolean if word == "true" || word == "1" => Some(true.into()),
            Self::Boolean => (word == "false" || word == "0").then_some(false.into()),
            Self::Json | Self::Unknown => serde_json::from_str(text).ok(),
            Self::String => Some(text.into()),
        }
    }
}

/// Python reads a number with `_` between its digits.
fn digits(word: &str) -> Option<String> {
    let is_digit = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_digit);
    let bytes = word.as_bytes();
    let is_between = |(at, _)| is_digit(bytes[..at].last()) && is_digit(bytes.get(at + 1));
    word.match_indices('_').all(is_between).then(|| word.replace('_', ""))
}

/// The first reading that the schema allows, from the narrowest.
fn read(text: &str, schema: &Value) -> Value {
    let allowed = Type::allowed_by(schema);
    let in_order = [Type::Null, Type::Integer, Type::Number, Type::Boolean, Type::Json, Type::String];
    let mut readings = in_order.into_iter().filter(|kind| allowed.contains(kind)).chain([Type::Unknown]);
    readings.find_map(|kind| kind.read(text)).unwrap_or_else(|| text.into())
}

fn convert(value: &mut Value, schema: &Value) {
    match value {
        _ if !schema.is_object() => {}
        Value::String(text) => *value = read(text, schema),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(name, field)| convert(field, &schema["properties"][name]))
        }
        Value::Array(items) => items.iter_mut().for_each(|item| convert(item, &schema["items"])),
        _ => *value = read(&value.to_string(), schema),
    }
}

pub(crate) fn typed(mut call: ToolCall, tools: &[ToolSpec]) -> ToolCall {
    if let Some(tool) = tools.iter().find(|tool| tool.name == call.name) {
        call.arguments.iter_mut().for_each(|(name, value)| convert(value, &tool.parameters["properties"][name]));
    }
    call
}
