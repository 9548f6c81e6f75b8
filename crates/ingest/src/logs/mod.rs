//! Other tools' logs, read as a stream of episodes.
//!
//! A file yields records. A record's [`Format`] splits it into one item for each rollout, and says what an item states.
//! `record` then makes an episode of that.

mod archive;
mod ending;
mod files;
mod flat_text;
mod format;
mod formats;
mod lexer;
mod model_calls;
mod path_hints;
mod payload;
mod reader;
mod record;
mod scan;

use anyhow::Result;
use rollbook_core::Record;

pub use files::LogFile;
pub use format::Format;
pub use record::{Imported, Logged, Position};

/// Where things are in a file. What is not set is found from the content.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// The format of every record.
    pub format: Option<Format>,
    /// The path of the list of records, within the file's object.
    pub records_at: Option<String>,
    /// The path of the list of messages, within a record. So are the rest.
    pub messages_at: Option<String>,
    /// The task's id.
    pub task_id_at: Option<String>,
    /// The expected answer.
    pub expected_at: Option<String>,
    /// The reward.
    pub reward_at: Option<String>,
    /// What to divide the reward by.
    pub max_reward_at: Option<String>,
    /// The training step.
    pub step_at: Option<String>,
    /// The group's id.
    pub group_at: Option<String>,
}

/// A record that cannot be imported.
#[derive(Debug)]
pub struct Unreadable {
    /// It names the file, the line and the cause.
    pub error: anyhow::Error,
    /// It is JSON, but nothing in it looks like a conversation.
    pub is_foreign: bool,
}

/// One record of a log.
pub type Entry = Result<Imported, Unreadable>;

/// What a file holds besides its rollouts.
pub struct Contents {
    /// The fields that surround its list of records.
    pub envelope: Record,
    /// What was left out of it, in words for the user.
    pub left_out: Vec<String>,
}

impl LogFile {
    /// Calls `visit` with each record, and returns the fields that surround the list of records. An error
    /// from `visit` ends the reading.
    pub fn read(&self, layout: &Layout, visit: &mut dyn FnMut(Entry) -> Result<()>) -> Result<Record> {
        Ok(self.read_run(layout, &mut |entry| visit(entry.map(|logged| logged.imported)))?.envelope)
    }

    /// Does the same, and gives each rollout's place in its training run too.
    #[doc(hidden)]
    pub fn read_run(&self, layout: &Layout, visit: &mut reader::Visit<'_>) -> Result<Contents> {
        reader::read(self, layout, visit)
    }
}
