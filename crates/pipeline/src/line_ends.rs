//! A run that release d311aea began from a file with Windows line endings has them in its prompts and tools, and keeps them.

use anyhow::Result;
use rollbook_core::Progress;
use rollbook_journal::{Journal, Pin};
use rollbook_settings::LineEnds;
use rollbook_store::rows::TaskRow;
use serde_json::json;

use crate::context::Context;
use crate::file::Pipeline;
use crate::stop::Stop;

/// Reads the pipeline again with its line endings as they were saved, if that is how its run began.
pub(crate) fn as_begun(plain: Pipeline, journal: &Journal, progress: &dyn Progress) -> Result<Pipeline> {
    if !journal.is_prepared() || !std::fs::read(&plain.path).is_ok_and(|bytes| bytes.contains(&b'\r')) {
        return Ok(plain);
    }
    let saved =
        Context::new(Pipeline::read_with(&plain.path, &plain.overrides, LineEnds::AsSaved)?, Stop::default(), progress);
    let settings = saved.settings();
    let has_them = |text: &String| text.contains("\r\n");
    let began_so = if json!(settings.environment) != json!(plain.settings.environment) {
        journal.has_pinned(Pin::Environment, saved.new_environment(journal)?.verbatim_fingerprint())
    } else if json!(settings.tasks) != json!(plain.settings.tasks) {
        let task_has_them = |task: &TaskRow| has_them(&task.prompt) || task.system.as_ref().is_some_and(has_them);
        journal.first_tasks()?.iter().all(task_has_them)
    } else {
        false
    };
    Ok(if began_so { saved.pipeline } else { plain })
}
