//! Places within JSON, as users name them.

use serde_json::Value;

/// The value at a path of keys and list indices, such as `choices.0.message`. Null counts as absent.
pub fn value_at<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    let step = |value: &'a Value, key: &str| match value {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => value.get(key),
    };
    value.get(path).or_else(|| path.split('.').try_fold(value, step)).filter(|found| !found.is_null())
}
