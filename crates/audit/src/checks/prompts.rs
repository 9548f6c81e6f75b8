//! Checks of the tasks and their prompts.

use std::collections::BTreeSet;

use rollbook_core::{Episode, Record, Split};
use rollbook_reward::Reward;
use rollbook_store::rows::{RolloutRow, Severity, TaskRow};

use crate::finding::Finding;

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
    let open = format!("<{tag}>");
    let shown = BTreeSet::from_iter(tags(text));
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

/// Gives the tag that the evaluation reads, if it says.
pub(super) fn answer_tag(evaluation: &Reward) -> Option<&str> {
    evaluation.terms.params.get("tag")?.as_str()
}

/// `prepare` has already refused any overlap.
pub fn splits(tasks: &[TaskRow]) -> Finding {
    let count = |split| tasks.iter().filter(|task| task.split == Some(split)).count();
    let val = count(Split::Val);
    let test = count(Split::Test);
    let severity = if val.min(test) < FEW_TASKS { Severity::Note } else { Severity::Ok };
    let summary =
        format!("{} train, {val} val and {test} test tasks, with no id or prompt in common.", count(Split::Train));
    let advice = "So few held-out tasks tell only large differences apart; add tasks, or raise their share.";
    Finding::new("splits", severity, summary, advice)
}

/// Finds fault if the default evaluation reads a tag that neither the reward, nor a prompt, nor the baseline has.
pub fn evaluation_misfit(
    tasks: &[TaskRow],
    baseline: &[(RolloutRow, Episode)],
    reward: &Reward,
    evaluation: &Reward,
) -> Option<Finding> {
    let tag = answer_tag(evaluation).filter(|_| evaluation.is_shipped() && evaluation.name == "exact_match")?;
    let is_asked_for = tasks.iter().flat_map(|task| task.task().opening()).any(|message| message.content.contains(tag));
    let is_written =
        baseline.iter().flat_map(|(_, episode)| &episode.messages).any(|message| message.content.contains(tag));
    if is_asked_for || is_written || reward.whole_text().contains(tag) {
        return None;
    }
    let summary = format!(
        "The evaluation `exact_match` reads <{tag}>, which no prompt asks for and the reward `{}` does not read, so success will stay at 0.",
        reward.name
    );
    let advice = "Set eval.evaluation to what decides success, such as `math`, `gold_rows` or a function of yours, and pass --accept-evaluation.";
    Some(Finding::new("evaluation_fit", Severity::Warning, summary, advice))
}

pub fn prompt_example(tasks: &[TaskRow], evaluation: &Reward) -> Finding {
    const RULE: &str = "prompt_example";
    let Some(tag) = answer_tag(evaluation) else {
        return Finding::new(RULE, Severity::Ok, "The evaluation has no parameter `tag` to hold the prompt to.", "");
    };
    let problem = tasks.iter().find_map(|task| {
        let text = format!("{}\n{}", task.system.as_deref().unwrap_or_default(), task.prompt);
        let objection = objection(&text, tag, task.expected.as_deref())?;
        Some(format!("{objection} See the task `{}`.", task.task_id))
    });
    let fine = "No prompt shows another tag than the evaluation's, or leaves a scored field out.";
    let advice = "Make the example in tasks.system or tasks.prompt one that the evaluation accepts.";
    Finding::of_check(RULE, problem, fine, advice)
}
