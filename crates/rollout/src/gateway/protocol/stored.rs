//! The responses that one key has had, which a later request can name in place of sending its history.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::list;
use crate::gateway::call::Refusal;

/// Past this much JSON, the oldest are forgotten.
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct StoredResponses {
    by_id: HashMap<String, Stored>,
    /// Gives the response that has an item as its output, by the item's id.
    of_items: HashMap<String, String>,
    oldest_first: VecDeque<String>,
    bytes: usize,
}

struct Stored {
    previous: Option<String>,
    /// The input of its own request, and then its output.
    items: Vec<Value>,
    bytes: usize,
}

impl StoredResponses {
    /// Gives every item of the conversation that `request` continues, and then its own.
    pub(super) fn input_of(&self, request: &Value) -> Result<Vec<Value>, Refusal> {
        let mut latest_first = Vec::new();
        let mut previous = request["previous_response_id"].as_str();
        while let Some(id) = previous {
            let stored = self.by_id.get(id).ok_or_else(|| {
                Refusal::new(400, "previous_response_not_found", format_args!("no response `{id:.80}` is stored"))
            })?;
            latest_first.push(&stored.items);
            previous = stored.previous.as_deref();
        }
        Ok(latest_first.into_iter().rev().flatten().cloned().chain(self.own_input(request)?).collect())
    }

    fn own_input(&self, request: &Value) -> Result<Vec<Value>, Refusal> {
        if let Some(text) = request["input"].as_str() {
            return Ok(vec![json!({"role": "user", "content": text})]);
        }
        let mut room = MAX_BYTES;
        let mut resolve = |item: &Value| {
            let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
            let Some(id) = item["id"].as_str().filter(|_| is_reference) else { return Ok(item.clone()) };
            let items = self.of_items.get(id).and_then(|response| self.by_id.get(response)).map(|stored| &stored.items);
            let found = items.and_then(|items| items.iter().rfind(|item| item["id"] == id));
            let found = found.ok_or_else(|| Refusal::invalid(format_args!("no item `{id:.80}` is stored")))?;
            room = room.checked_sub(found.to_string().len()).ok_or_else(|| {
                Refusal::invalid(format_args!("the items that `input` names have over {MAX_BYTES} bytes"))
            })?;
            Ok(found.clone())
        };
        list(&request["input"]).iter().map(&mut resolve).collect()
    }

    pub(super) fn keep(&mut self, request: &Value, response: &Value) {
        let Some(id) = response["id"].as_str().filter(|_| request["store"] != false) else { return };
        let Ok(mut items) = self.own_input(request) else { return };
        let output = list(&response["output"]);
        self.of_items.extend(output.iter().filter_map(|item| Some((item["id"].as_str()?.to_owned(), id.to_owned()))));
        items.extend_from_slice(output);
        let bytes = items.iter().map(|item| item.to_string().len()).sum();
        let previous = request["previous_response_id"].as_str().map(str::to_owned);
        self.by_id.insert(id.to_owned(), Stored { previous, items, bytes });
        self.oldest_first.push_back(id.to_owned());
        self.bytes += bytes;
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.forget(&oldest);
        }
    }

    fn forget(&mut self, id: &str) {
        let Some(stored) = self.by_id.remove(id) else { return };
        self.bytes -= stored.bytes;
        for item in stored.items.iter().filter_map(|item| item["id"].as_str()) {
            self.of_items.remove(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversation_whose_start_was_forgotten_is_refused_and_not_shortened() {
        let mut stored = StoredResponses::default();
        let long = "x".repeat(MAX_BYTES / 2);
        stored.keep(&json!({"input": long}), &json!({"id": "a"}));
        stored.keep(&json!({"input": "b", "previous_response_id": "a"}), &json!({"id": "b"}));
        let next = json!({"input": "c", "previous_response_id": "b"});
        assert_eq!(stored.input_of(&next).ok().map(|items| items.len()), Some(3));
        stored.keep(&json!({"input": long}), &json!({"id": "other"}));
        assert_eq!(stored.input_of(&next).err().map(|refusal| refusal.code), Some("previous_response_not_found"));
    }
}
