//! Demonstrations: conversations in OpenAI's chat format, one to a record.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use rollbook_core::{BlameInput, Episode, Message, Role, content_hash, refuse};
use serde_json::Value;

use crate::conversation;
use crate::message::list;
use crate::records::{read_records, spelling};
use crate::tasks::text;

/// One conversation to imitate.
#[derive(Clone, Debug)]
pub struct Demonstration {
    /// The task that it says it attempts.
    pub task_id: Option<String>,
    /// Of its first user message, to compare with tasks.
    pub content_hash: String,
    /// The conversation. It has no tokens, since those depend on the model.
    pub episode: Episode,
    /// Where it stands in its file.
    pub place: String,
}

/// Reads a file of `{"messages": [...]}`.
pub fn read_demonstrations(path: &Path) -> Result<Vec<Demonstration>> {
    let records = read_records(path, &["messages"])?.into_iter().map(|(place, mut record)| {
        let episode = episode(record.shift_remove("messages").unwrap_or_default()).blame(&place)?;
        Ok(Demonstration {
            task_id: spelling(&record, "task_id").and_then(|column| text(&record, column).ok()),
            content_hash: content_hash(episode.prompt().unwrap_or_default()),
            episode,
            place,
        })
    });
    records.collect()
}

/// A log may hold anything, but a flaw in a demonstration would be learned.
fn episode(messages: Value) -> Result<Episode> {
    let episode = conversation::episode(list(messages).blame("`messages`")?)?;
    let Episode { messages, calls, .. } = &episode;
    if !messages.iter().any(Message::is_imitated) {
        refuse!("the conversation has no assistant message to learn from");
    }
    if messages.iter().find(|message| message.role != Role::System).is_some_and(|first| first.role != Role::User) {
        refuse!("the conversation must open with a user message");
    }
    if let Some(call) = calls.iter().find(|call| call.well_formed().is_none()) {
        refuse!("message {}: the arguments of a call are not a JSON object", call.message_index + 1);
    }
    let results: HashSet<_> = calls.iter().filter_map(|call| call.result_index).collect();
    match (0..messages.len()).find(|index| messages[*index].role == Role::Tool && !results.contains(index)) {
        Some(index) => refuse!("message {} is a tool result that answers no call", index + 1),
        None => Ok(episode),
    }
}
