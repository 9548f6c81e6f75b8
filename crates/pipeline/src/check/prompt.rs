//! Checks of the tasks and their prompts.

use std::collections::BTreeSet;

use anyhow::Result;
use rollbook_core::{Record, Split};
use rollbook_store::rows::Severity;

use super::verdict;
use crate::diagnosis::Finding;
use crate::run::Run;

/// With fewer, an interval is wider than 35 points.
const FEW_TASKS: usize = 30;

/// The names of the closing tags in `text`.
pub(super) fn tags(text: &str) -> impl Iterator<Item = &str> {
    text.split("</").skip(1).filter_map(|rest| Some(rest.split_once('>')?.0)).filter(|name| is_tag(name))
}

pub(super) fn is_tag(name: &str) -> bool {
    (1..=40).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// What `text` shows or asks for that the evaluation would reject.
fn objection(text: &str, tag: &str, expected: Option<&str>) -> Option<String> {
    let (open, shown) = (format!("<{tag}>"), BTreeSet::from_iter(tags(text)));
    if !text.contains(&open) {
        return shown.first().map(|other| format!("The prompt shows <{other}>, and the evaluation reads <{tag}>."));
    }
    let fields: Record = serde_json::from_str(expected?).ok()?;
    let examples = text
        .split(&open)
        .skip(1)
        .filter_map(|rest| Some(rest.split_once("</")?.0))
        .filter(|example| example.contains('{'));
    let lacking =
        examples.flat_map(|example| fields.keys().filter(move |field| !example.contains(field.as_str()))).next()?;
    Some(format!("The prompt's example has no `{lacking}`, which the evaluation scores."))
}

impl Run<'_> {
    /// `prepare` has already refused any overlap.
    pub(super) fn splits(&self) -> Result<Finding> {
        let tasks = self.tasks()?;
        let [train, val, test] = [Split::Train, Split::Val, Split::Test]
            .map(|split| tasks.iter().filter(|task| task.split == Some(split)).count());
        let severity = if val.min(test) < FEW_TASKS { Severity::Note } else { Severity::Ok };
        let summary = format!("{train} train, {val} val and {test} test tasks, with no id or prompt in common.");
        Ok(Finding::new(
            "splits",
            severity,
            summary,
            "So few held-out tasks tell only large differences apart; add tasks, or raise their share.",
        ))
    }

    pub(super) fn prompt_example(&self) -> Result<Finding> {
        let Some(tag) = self.answer_tag() else {
            return Ok(verdict(
                "prompt_example",
                None,
                "The evaluation has no parameter `tag` to hold the prompt to.",
                "",
            ));
        };
        let found = self.tasks()?.iter().find_map(|task| {
            let text = format!("{}\n{}", task.system.as_deref().unwrap_or_default(), task.prompt);
            objection(&text, tag, task.expected.as_deref())
                .map(|objection| format!("{objection} See the task `{}`.", task.task_id))
        });
        let advice = "Make the example in tasks.system or tasks.prompt one that the evaluation accepts.";
        Ok(verdict(
            "prompt_example",
            found,
            "No prompt shows another tag than the evaluation's, or leaves a scored field out.",
            advice,
        ))
    }
}
