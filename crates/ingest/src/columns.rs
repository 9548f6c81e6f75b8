//! Columns within columns, which a name reaches with dots, as in `reward_model.ground_truth`.

use rollbook_core::Record;
use serde_json::Value;

use crate::records::spelling;

/// The keys that lead to the column `name`, as the record spells them. A column whose own name has dots comes first.
fn keys(record: &Record, name: &str) -> Option<Vec<String>> {
    let own = |name: &str| record.get_key_value(name).map(|(key, _)| key.as_str()).or_else(|| spelling(record, name));
    if let Some(key) = own(name) {
        return Some(vec![key.to_owned()]);
    }
    let (outer, inner) = name.split_once('.')?;
    let outer = own(outer)?;
    Some([vec![outer.to_owned()], keys(record[outer].as_object()?, inner)?].concat())
}

pub(crate) fn get<'a>(record: &'a Record, name: &str) -> Option<&'a Value> {
    let keys = keys(record, name)?;
    keys[1..].iter().try_fold(record.get(&keys[0])?, |value, key| value.get(key))
}

pub(crate) fn remove(record: &mut Record, name: &str) -> Option<Value> {
    let mut keys = keys(record, name)?;
    let last = keys.pop()?;
    keys.iter().try_fold(record, |record, key| record.get_mut(key)?.as_object_mut())?.shift_remove(&last)
}

/// The name of each column, followed by those within it.
pub(crate) fn names(record: &Record) -> Vec<String> {
    let with_inner = |(name, value): (&String, &Value)| {
        let inner = value.as_object().map(names).unwrap_or_default();
        [vec![name.clone()], inner.into_iter().map(|inner| format!("{name}.{inner}")).collect()].concat()
    };
    record.iter().flat_map(with_inner).collect()
}
