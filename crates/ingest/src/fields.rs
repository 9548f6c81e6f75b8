//! Takes known fields out of a record, so that what remains is what was not understood.

use rollbook_core::Record;
use serde_json::Value;

use crate::records::spelling;

/// Fields whose names end in one of these hold a credential.
const SECRETS: &str = "apikey apikeys privatekey subscriptionkey secretkey accesskey authorization cookie password passwd secret \
    accesstoken apitoken authtoken bearertoken githubtoken hftoken hubtoken refreshtoken sessiontoken";

/// Removes the first of the fields `names` that is there and not null, in any letter case.
pub(crate) fn take(record: &mut Record, names: &[&str]) -> Option<Value> {
    names.iter().find_map(|name| {
        let found = record.shift_remove(*name).or_else(|| {
            let spelled = spelling(record, name)?.to_owned();
            record.shift_remove(&spelled)
        });
        found.filter(|value| !value.is_null())
    })
}

/// Removes the value at a path of keys and list indices. Null counts as absent.
pub(crate) fn take_at(record: &mut Record, path: &str) -> Option<Value> {
    let Some((first, rest)) = path.split_once('.').filter(|_| !record.contains_key(path)) else {
        return take(record, &[path]);
    };
    let key = spelling(record, first)?.to_owned();
    take_within(record.get_mut(&key)?, rest)
}

fn take_within(value: &mut Value, path: &str) -> Option<Value> {
    match (value, path.split_once('.')) {
        (Value::Object(fields), _) => take_at(fields, path),
        (Value::Array(items), Some((index, rest))) => take_within(items.get_mut(index.parse::<usize>().ok()?)?, rest),
        (Value::Array(items), None) => {
            Some(items.get_mut(path.parse::<usize>().ok()?)?.take()).filter(|v| !v.is_null())
        }
        _ => None,
    }
}

/// Text as it is, and anything else as JSON.
pub(crate) fn into_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// Logs, and CSV, often hold nested JSON as text.
pub(crate) fn unpack(value: Value) -> serde_json::Result<Value> {
    match value {
        Value::String(text) => serde_json::from_str(&text),
        other => Ok(other),
    }
}

/// Logs often hold the settings of a client, with its key.
pub(crate) fn without_secrets(mut record: Record) -> Record {
    fn redact(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(redact),
            Value::Object(fields) => *fields = without_secrets(std::mem::take(fields)),
            _ => {}
        }
    }
    for (key, value) in &mut record {
        let plain = key.to_lowercase().replace(['_', '-'], "");
        let is_text = value.is_string() || value.get(0).is_some_and(Value::is_string);
        if is_text && SECRETS.split(' ').any(|secret| plain.ends_with(secret)) {
            *value = "[redacted]".into();
        }
        redact(value);
    }
    record
}
