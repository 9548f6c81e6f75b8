//! An episode as a conversation to learn from.

use std::collections::HashSet;

use crate::{Episode, Message, Role};

impl Episode {
    /// What the policy saw and wrote, for a chat template. The user's own calls are left out, with their
    /// results. Templates drop call ids, so the results of a message stand in the order of its calls.
    /// A conversation with no system message is given `system`.
    pub fn to_imitate(&self, system: Option<&str>) -> Vec<Message> {
        let results: HashSet<_> = self.calls.iter().filter_map(|call| call.result_index).collect();
        let lacks_system = self.messages.first().is_some_and(|first| first.role != Role::System);
        let mut seen = Vec::from_iter(system.filter(|_| lacks_system).map(|text| Message::new(Role::System, text)));
        for (index, message) in self.messages.iter().enumerate().filter(|(index, _)| !results.contains(index)) {
            let calls = self.calls_of(index);
            if message.role == Role::Assistant {
                let tool_calls = calls.iter().filter_map(|call| call.well_formed()).collect();
                seen.push(Message { tool_calls, ..message.clone() });
                seen.extend(calls.iter().filter_map(|call| self.messages.get(call.result_index?).cloned()));
            } else if calls.is_empty() || !message.content.is_empty() {
                seen.push(message.clone());
            }
        }
        seen
    }
}
