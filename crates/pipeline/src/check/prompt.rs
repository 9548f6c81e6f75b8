//! Checks of the tasks and their prompts.

use std::collections::BTreeSet;

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_core::{Record, Split};
use rollbook_store::rows::Severity;

use super::{Rollouts, verdict};
use crate::run::Run;
use crate::scripts::Scripts;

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

    /// A finding, if the default evaluation reads a tag that neither the reward, nor a prompt, nor the baseline has.
    pub(super) fn evaluation_misfit(&self, baseline: &Rollouts) -> Result<Option<Finding>> {
        let Scripts { reward, evaluation, .. } = &self.pipeline.scripts;
        let Some(tag) = self.answer_tag().filter(|_| evaluation.is_shipped() && evaluation.name == "exact_match")
        else {
            return Ok(None);
        };
        let is_asked_for =
            self.tasks()?.iter().flat_map(|task| task.task().opening()).any(|message| message.content.contains(tag));
        let is_written =
            baseline.iter().flat_map(|(_, episode)| &episode.messages).any(|message| message.content.contains(tag));
        if is_asked_for || is_written || reward.whole_text().contains(tag) {
            return Ok(None);
        }
        let summary = format!(
            "The evaluation `exact_match` reads <{tag}>, which no prompt asks for and the reward `{}` does not read, so success will stay at 0.",
            reward.name
        );
        let advice = "Set eval.evaluation to what decides success, such as `math`, `gold_rows` or a function of yours, in a new run.";
        Ok(Some(Finding::new("evaluation_fit", Severity::Warning, summary, advice)))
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
