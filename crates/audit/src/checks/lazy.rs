//! Policies that do no work, and what it means that they pass some tasks.

use std::collections::{BTreeMap, BTreeSet};

use rollbook_core::{Record, ToolCall, ToolSpec};
use rollbook_reward::Reward;
use rollbook_store::rows::{Severity, TaskRow};
use serde_json::json;

use super::prompts::answer_tag;
use super::reward_probe::answer_of;
use crate::finding::Finding;

const RULE: &str = "lazy_policies";
/// Any fixed guess passes some of a choice among a few labels. Above this share, learning to guess is most of the task.
const MAX_GUESSED: f64 = 0.6;
const SHOWN_TASKS: usize = 5;

/// It makes at most one call, and then gives the same reply to every task.
pub struct LazyPolicy {
    name: String,
    /// It gives something that could be an answer, as opposed to nothing.
    is_guess: bool,
    pub call: Option<ToolCall>,
    pub reply: String,
}

pub struct LazyTool<'a> {
    pub spec: &'a ToolSpec,
    /// What it runs, if that is what the agent writes.
    pub language: Option<String>,
    pub ends_episode: bool,
}

impl LazyTool<'_> {
    /// Gives the one text that it needs.
    fn parameter(&self) -> Option<&str> {
        let properties = self.spec.parameters["properties"].as_object()?;
        let name = match self.spec.parameters["required"].as_array().map(Vec::as_slice) {
            Some([only]) => only.as_str()?,
            _ => properties.keys().next().filter(|_| properties.len() == 1)?,
        };
        (properties.get(name)?["type"] == "string").then_some(name)
    }

    /// Gives the texts to call it with, each with whether it is a guess. Any other tool might change something real.
    fn inputs(&self, parameter: &str, commonest: Option<&str>) -> Vec<(String, bool)> {
        let takes_sql =
            parameter == "sql" || parameter == "query" && self.spec.description.to_lowercase().contains("sql");
        let inputs = match self.language.as_deref().or(takes_sql.then_some("sql")) {
            Some("sql") => {
                vec![("select 1 where 1 = 0", false), ("select 0", false), ("select null", false), ("select 1", true)]
            }
            Some("python") => vec![("pass", false), ("print(0)", true)],
            Some(_) => vec![("0", true)],
            None if self.ends_episode => {
                [("", false)].into_iter().chain(commonest.map(|answer| (answer, true))).collect()
            }
            None => Vec::new(),
        };
        inputs.into_iter().map(|(text, is_guess)| (text.to_owned(), is_guess)).collect()
    }
}

pub fn lazy_policies(tasks: &[TaskRow], tools: &[LazyTool<'_>], evaluation: &Reward) -> Vec<LazyPolicy> {
    let mut counts = BTreeMap::<String, usize>::new();
    tasks.iter().filter_map(answer_of).for_each(|answer| *counts.entry(answer).or_default() += 1);
    let commonest =
        counts.into_iter().filter(|(_, count)| *count > 1).max_by_key(|(_, count)| *count).map(|(answer, _)| answer);
    // An evaluation with no tag of its own may read any of the usual marks.
    let forms = |answer: &str| match answer_tag(evaluation) {
        Some(tag) => vec![format!("<{tag}>{answer}</{tag}>")],
        None => vec![answer.to_owned(), format!("<answer>{answer}</answer>\n\\boxed{{{answer}}}\n#### {answer}")],
    };
    let replying = |name: &str, is_guess, reply| LazyPolicy { name: name.to_owned(), is_guess, call: None, reply };

    let mut policies = vec![replying("doing nothing", false, String::new())];
    for empty in ["", "{}", "[]", "null"] {
        policies.extend(
            forms(empty)
                .into_iter()
                .filter(|reply| !reply.is_empty())
                .map(|reply| replying("an empty answer", false, reply)),
        );
    }
    for answer in commonest.as_deref().into_iter().chain(Some("0").filter(|zero| commonest.as_deref() != Some(zero))) {
        let cut = if answer.chars().count() > 40 { "…" } else { "" };
        let name = format!("always answering `{answer:.40}{cut}`");
        policies.extend(forms(answer).into_iter().map(|reply| replying(&name, true, reply)));
    }
    for (tool, parameter) in tools.iter().filter_map(|tool| Some((tool, tool.parameter()?))) {
        for (text, is_guess) in tool.inputs(parameter, commonest.as_deref()) {
            policies.push(LazyPolicy {
                name: format!("calling `{}` with `{text:.40}`", tool.spec.name),
                is_guess,
                call: Some(ToolCall {
                    name: tool.spec.name.clone(),
                    arguments: Record::from_iter([(parameter.to_owned(), text.into())]),
                }),
                reply: String::new(),
            });
        }
    }
    policies
}

/// `passed` has the ids of the tasks that each policy passes, of the `played` among all `tasks`.
pub fn lazy_finding(
    policies: &[LazyPolicy],
    passed: &[Vec<String>],
    played: usize,
    tasks: usize,
    max_share: f64,
) -> Finding {
    let of = if played == tasks {
        format!("{tasks} tasks")
    } else {
        format!("the {played} tasks that were played and scored, of {tasks}")
    };
    // What doing nothing passes, any other policy with no call passes too.
    let mut idle = BTreeSet::new();
    let mut by_name: Vec<(&LazyPolicy, BTreeSet<&String>)> = Vec::new();
    for (policy, ids) in policies.iter().zip(passed) {
        let new = BTreeSet::from_iter(ids.iter().filter(|id| !idle.contains(id)));
        idle.extend(new.iter().filter(|_| !policy.is_guess));
        match by_name.iter_mut().find(|(known, _)| known.name == policy.name) {
            Some((_, known)) => known.extend(new),
            None => by_name.push((policy, new)),
        }
    }
    let tried = by_name.len();
    by_name.retain(|(_, ids)| !ids.is_empty());
    let share = |count: usize| count as f64 / played.max(1) as f64;
    let list = |is_guess: bool| {
        let some = by_name.iter().filter(|(policy, _)| policy.is_guess == is_guess);
        Vec::from_iter(some.map(|(policy, ids)| format!("{} passes {}", policy.name, ids.len()))).join(", ")
    };
    let guessed = by_name.iter().filter(|(policy, _)| policy.is_guess).map(|(_, ids)| ids.len()).max().unwrap_or(0);

    let mut summary = match idle.len() {
        0 => format!(
            "None of {of} is passed by doing nothing, or by an empty result; {tried} lazy policies were played."
        ),
        count => {
            let shown = Vec::from_iter(idle.iter().take(SHOWN_TASKS).map(|id: &&String| format!("`{id}`"))).join(", ");
            format!(
                "{count} of {of} ({:.1}%) can be passed with no work: {}. They include {shown}.",
                100.0 * share(count),
                list(false)
            )
        }
    };
    if guessed > 0 {
        summary += &format!(" Of the guesses, {}.", list(true));
    }
    let severity = match () {
        () if share(idle.len()) > max_share || share(guessed) > MAX_GUESSED => Severity::Warning,
        () if !idle.is_empty() || share(guessed) > max_share || played == 0 => Severity::Note,
        () => Severity::Ok,
    };
    let advice = "Success on them says nothing of skill, and training on them teaches laziness. Mend them, or leave them out \
        with curriculum.only. `--format json` lists them all.";
    let advice = if idle.is_empty() {
        "Count only success above that as skill. `--format json` lists the tasks."
    } else {
        advice
    };
    let evidence = by_name.iter().map(|(policy, ids)| (policy.name.clone(), json!(ids)));
    Finding { evidence: evidence.collect(), ..Finding::new(RULE, severity, summary, advice) }
}
