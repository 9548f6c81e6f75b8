//! The answers that one key has had, which a later request can name in place of sending the conversation again.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

/// Past this much JSON, the oldest are forgotten.
pub(super) const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct History {
    /// They are held by the ids of their answers.
    exchanges: HashMap<String, Exchange>,
    /// Gives the latest exchange that has an item, by the item's id.
    of_items: HashMap<String, String>,
    oldest_first: VecDeque<String>,
    bytes: usize,
}

struct Exchange {
    previous: Option<String>,
    /// What its request added to the conversation, and then its answer, as their protocol writes them.
    items: Vec<Value>,
    bytes: usize,
}

impl History {
    /// Gives the conversation up to and with the answer `id`; `None` if any of it is not kept.
    pub(super) fn up_to(&self, id: &str) -> Option<Vec<Value>> {
        let mut latest_first = Vec::new();
        let mut previous = Some(id);
        while let Some(id) = previous {
            let exchange = self.exchanges.get(id)?;
            latest_first.push(&exchange.items);
            previous = exchange.previous.as_deref();
        }
        Some(latest_first.into_iter().rev().flatten().cloned().collect())
    }

    pub(super) fn item(&self, id: &str) -> Option<&Value> {
        self.exchanges.get(self.of_items.get(id)?)?.items.iter().rfind(|item| item["id"] == id)
    }

    pub(super) fn keep(&mut self, id: &str, previous: Option<&str>, items: Vec<Value>) {
        self.of_items.extend(items.iter().filter_map(|item| Some((item["id"].as_str()?.to_owned(), id.to_owned()))));
        let bytes = items.iter().map(|item| item.to_string().len()).sum();
        self.exchanges.insert(id.to_owned(), Exchange { previous: previous.map(str::to_owned), items, bytes });
        self.oldest_first.push_back(id.to_owned());
        self.bytes += bytes;
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.forget(&oldest);
        }
    }

    fn forget(&mut self, id: &str) {
        let Some(exchange) = self.exchanges.remove(id) else { return };
        self.bytes -= exchange.bytes;
        for item in exchange.items.iter().filter_map(|item| item["id"].as_str()) {
            if self.of_items.get(item).is_some_and(|latest| latest == id) {
                self.of_items.remove(item);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversation_whose_start_was_forgotten_is_missing_and_not_shortened() {
        let mut history = History::default();
        let long = Value::from("x".repeat(MAX_BYTES / 2));
        history.keep("a", None, vec![long.clone()]);
        history.keep("b", Some("a"), vec![Value::Null]);
        assert_eq!(history.up_to("b").map(|items| items.len()), Some(2));
        history.keep("other", None, vec![long]);
        assert!(history.up_to("b").is_none() && history.up_to("other").is_some());
    }
}
