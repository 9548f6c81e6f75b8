//! Takes known fields out of a record, so that what remains is what was not understood.

use rollbook_core::{Record, value_at};
use serde_json::Value;

use crate::records::spelling;
use crate::{json, python_literal};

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

/// Reads a list or an object that a log has as text, in JSON or as Python prints it. Anything else stays as it is.
pub(crate) fn nested(value: Value) -> Value {
    let Some(text) = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{'])) else { return value };
    let read = |text: &str| {
        let mut inner = json::record(text.as_bytes(), 1).ok()?;
        json::unpack_lists(&mut inner).ok().map(|()| inner)
    };
    read(text).or_else(|| read(&python_literal::as_json(text)?)).unwrap_or(value)
}

/// Gives the first of some fields that has a value. Empty text is none.
pub(crate) fn first<'a>(record: &'a Record, paths: &[&str]) -> Option<&'a Value> {
    paths.iter().find_map(|path| {
        let (key, rest) = path.split_once('.').filter(|_| !record.contains_key(*path)).unwrap_or((path, ""));
        let field = record.get(key).or_else(|| record.get(spelling(record, key)?))?;
        let found = if rest.is_empty() { field } else { value_at(field, rest)? };
        (!found.is_null() && found != "").then_some(found)
    })
}

/// Whether a field that holds an error has one.
pub(crate) fn is_error(value: &Value) -> bool {
    match value {
        Value::String(text) => !["", "none", "null", "nan", "false"].contains(&text.trim().to_lowercase().as_str()),
        Value::Object(fields) => fields.values().any(|field| !field.is_null()),
        other => other == true,
    }
}

/// Logs often hold the settings of a client, with its key.
pub(crate) fn without_secrets(mut record: Record) -> Record {
    redact_fields(&mut record);
    record
}

/// Gives whether there was a secret in it. That may be within JSON that is saved as text.
pub(crate) fn redact(value: &mut Value) -> bool {
    match value {
        Value::Array(items) => items.iter_mut().fold(false, |had, item| redact(item) | had),
        Value::Object(fields) => redact_fields(fields),
        Value::String(text) if text.trim_start().starts_with(['{', '[', '"']) => {
            let inner =
                if text.starts_with('"') { text.parse().unwrap_or_default() } else { nested(text.as_str().into()) };
            let mut inner = Some(inner).filter(|inner: &Value| inner != text.as_str()).unwrap_or_default();
            let had_secret = redact(&mut inner);
            if had_secret {
                *text = inner.to_string();
            }
            had_secret
        }
        _ => false,
    }
}

fn redact_fields(record: &mut Record) -> bool {
    let mut had_secret = false;
    for (key, value) in record {
        let plain = key.to_lowercase().replace(['_', '-'], "");
        let is_text = value.is_string() || value.get(0).is_some_and(Value::is_string);
        if is_text && SECRETS.split(' ').any(|secret| plain.ends_with(secret)) {
            *value = "[redacted]".into();
            had_secret = true;
        }
        had_secret |= redact(value);
    }
    had_secret
}
