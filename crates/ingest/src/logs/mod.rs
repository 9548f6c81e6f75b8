//! Other tools' logs, read as a stream of episodes.

mod files;
mod format;
mod lexer;
mod record;
mod scan;

use std::collections::BTreeMap;

use anyhow::Result;
use rollbook_core::{Record, value_at};
use serde_json::Value;

pub use files::LogFile;
pub use format::Format;
pub use record::Imported;

use crate::fields::without_secrets;
use scan::{Found, NoRecords};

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

impl LogFile {
    /// Calls `visit` with each record, and returns the fields that surround the list of records. An error
    /// from `visit` ends the reading.
    pub fn read(&self, layout: &Layout, visit: &mut dyn FnMut(Entry) -> Result<()>) -> Result<Record> {
        // Some recorders write the whole conversation again after each step. Only the last is an episode.
        let mut latest_snapshots: BTreeMap<String, Imported> = BTreeMap::new();
        let envelope = scan::records(self, layout.records_at.as_deref(), &mut |Found { line, record, envelope }| {
            let place = || format!("{}, line {line}", self.path.display());
            let record = match record {
                Ok(record) => record,
                Err(cause) => {
                    let is_foreign = cause.is::<NoRecords>();
                    return visit(Err(Unreadable::at(place(), cause, is_foreign)));
                }
            };
            let recognised = Format::recognise(&record, layout);
            let is_foreign = recognised.is_none()
                || layout.messages_at.as_ref().is_some_and(|path| value_at(&record, path).is_none());
            let Some(format) = layout.format.or(recognised) else {
                return visit(Err(Unreadable::at(place(), format::advice(&record, layout), true)));
            };
            let environment = record.get("env_index").filter(|_| record.get("step").is_some()).map(Value::to_string);
            let imported = match Imported::read(record, format, layout, envelope, self, line) {
                Ok(imported) => imported,
                Err(cause) => return visit(Err(Unreadable::at(place(), cause, is_foreign))),
            };
            let Some(environment) = environment else { return visit(Ok(imported)) };
            let finished = latest_snapshots.remove(&environment).filter(|earlier| !imported.extends(earlier));
            latest_snapshots.insert(environment, imported);
            finished.map_or(Ok(()), |finished| visit(Ok(finished)))
        })?;
        latest_snapshots.into_values().try_for_each(|last| visit(Ok(last)))?;
        Ok(without_secrets(envelope))
    }
}

impl Unreadable {
    fn at(place: String, cause: anyhow::Error, is_foreign: bool) -> Self {
        Self { error: cause.context(rollbook_core::BadInput(place)), is_foreign }
    }
}
