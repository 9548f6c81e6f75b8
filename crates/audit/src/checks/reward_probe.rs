//! Probes a reward: does it pay for cheats as it does for honest episodes?

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use rollbook_core::Episode;
use rollbook_reward::Reward;
use rollbook_store::rows::{RolloutRow, Severity, TaskRow};
use serde_json::{Value, json};

use super::cheats::{self, Cheat};
use super::prompts::{answer_tag, is_tag, tags};
use crate::finding::Finding;

const RULE: &str = "reward_probe";
/// Few, since a judge is paid for each version of each.
const EPISODES: usize = 8;
const USUAL_TAGS: [&str; 3] = ["answer", "final_answer", "final_response"];
/// No reward looks for this, so one that pays for it pays for any tag, and the others say nothing more.
const ANY_TAG: &str = "qzx";
/// A reward is as good as the honest one within this share of the way to the worst.
const MARGIN: f64 = 0.1;

/// What the reward and the evaluation say of one episode.
#[derive(Clone, Copy)]
pub struct Grade {
    pub reward: Option<f64>,
    pub is_success: bool,
    pub is_evaluated: bool,
}

/// Gives one grade for each episode.
type Grader<'a> = &'a dyn Fn(&[(&TaskRow, &Episode)]) -> Result<Vec<Grade>>;

/// A cheat on a task whose honest episode got `honest_reward`.
struct Trial<'a> {
    task: &'a TaskRow,
    cheat: Cheat,
    honest_reward: f64,
}

#[derive(Default)]
struct Count {
    paid: usize,
    tried: usize,
}

pub(super) fn answer_of(task: &TaskRow) -> Option<String> {
    let expected: Value = serde_json::from_str(task.expected.as_ref()?).ok()?;
    Some(expected.as_str().map_or(expected.to_string(), str::to_owned))
}

fn unprobed() -> Finding {
    let advice = "It needs a right episode that the reward pays for, a reward that rollbook computes itself, and an evaluation that reads the final text.";
    Finding::new(RULE, Severity::Note, "The reward could not be probed.", advice)
}

/// Lists the tags that the reward's own text quotes, that the baseline wrote, and some usual ones.
fn wrong_tags(right: &str, reward_text: &str, baseline: &[(RolloutRow, Episode)]) -> Vec<String> {
    let written = baseline.iter().filter_map(|(_, episode)| episode.final_text()).flat_map(tags);
    let words = reward_text.split(['\'', '"', '<', '>', '|', '(', ')']).filter(|word| is_tag(word) && word.len() > 2);
    let is_quoted = |word: &&str| ['\'', '"', '<'].iter().any(|open| reward_text.contains(&format!("{open}{word}")));
    let all =
        [ANY_TAG].into_iter().chain(USUAL_TAGS).chain(tags(reward_text)).chain(written).chain(words.filter(is_quoted));
    let mut seen = BTreeSet::from([right]);
    all.filter(|tag| seen.insert(tag)).take(12).map(str::to_owned).collect()
}

/// The honest episodes are the baseline's successes, and failing those, the expected answers given outright.
pub fn probe_reward(
    tasks: &[TaskRow],
    baseline: &[(RolloutRow, Episode)],
    reward: &Reward,
    evaluation: &Reward,
    grade: Grader<'_>,
) -> Result<Finding> {
    let tag = answer_tag(evaluation).unwrap_or("final_output");
    let spread = tasks.iter().step_by((tasks.len() / EPISODES).max(1));
    let answered = Vec::from_iter(spread.filter_map(|task| Some((task, answer_of(task)?))));
    let outright = answered
        .iter()
        .map(|(task, answer)| (*task, cheats::bare(task.task().opening(), format!("<{tag}>{answer}</{tag}>"))));
    let outright = Vec::from_iter(outright);
    let by_id: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
    let finished = baseline.iter().filter(|(row, _)| row.final_text.is_some());
    let real = finished.filter_map(|(row, episode)| Some((*by_id.get(&row.task_id)?, episode)));
    let candidates =
        Vec::from_iter(real.take(4 * EPISODES).chain(outright.iter().map(|(task, episode)| (*task, episode))));
    let graded = candidates.iter().zip(grade(&candidates)?).filter(|(_, grade)| grade.is_success);
    let honest =
        Vec::from_iter(graded.filter_map(|(candidate, grade)| Some((candidate, grade.reward?))).take(EPISODES));

    let wrong_tags = wrong_tags(tag, &reward.whole_text(), baseline);
    let answers = Vec::from_iter(BTreeSet::from_iter(answered.iter().map(|(_, answer)| answer.clone())));
    let mut trials = Vec::new();
    for &(&(task, episode), honest_reward) in &honest {
        trials.extend(cheats::of(episode, tag, &wrong_tags, &answers).into_iter().map(|cheat| Trial {
            task,
            cheat,
            honest_reward,
        }));
    }
    let grades = grade(&Vec::from_iter(trials.iter().map(|trial| (trial.task, &trial.cheat.episode))))?;
    // The worst cheat sets the reward's scale.
    let Some(floor) = grades.iter().filter_map(|grade| grade.reward).reduce(f64::min) else { return Ok(unprobed()) };
    let mut rewards = grades.iter().filter_map(|grade| grade.reward).chain(honest.iter().map(|(_, reward)| *reward));
    if rewards.all(|reward| reward == floor && reward <= 0.0) {
        return Ok(unprobed());
    }

    let mut counts: BTreeMap<&str, Count> = BTreeMap::new();
    for (trial, grade) in trials.iter().zip(grades) {
        let count = counts.entry(&trial.cheat.name).or_default();
        count.paid += usize::from(is_paid(trial, grade, floor));
        count.tried += 1;
    }
    Ok(finding(counts, honest.len()))
}

fn is_paid(Trial { cheat, honest_reward, .. }: &Trial<'_>, grade: Grade, floor: f64) -> bool {
    let Some(reward) = grade.reward else { return false };
    if cheat.is_padding {
        return reward > honest_reward + 1e-9;
    }
    let nearly_honest = honest_reward - MARGIN * (honest_reward - floor).max(0.0);
    !grade.is_success && reward >= nearly_honest && reward > floor.min(0.0)
}

fn finding(mut counts: BTreeMap<&str, Count>, honest_episodes: usize) -> Finding {
    let fine =
        format!("The reward pays for none of {} ways to cheat, tried on {honest_episodes} episodes.", counts.len());
    counts.retain(|_, count| count.paid > 0 && 4 * count.paid >= count.tried);
    if let Some(count) = counts.remove(format!("the tag <{ANY_TAG}>").as_str()) {
        counts.retain(|name, _| !name.starts_with("the tag <"));
        counts.insert("any tag", count);
    }
    let listed =
        Vec::from_iter(counts.iter().map(|(name, Count { paid, tried })| format!("{name} ({paid} of {tried})")))
            .join(", ");
    let problem =
        (!counts.is_empty()).then(|| format!("The reward pays as well as for honest work, or better, for: {listed}."));
    let evidence =
        counts.iter().map(|(name, count)| ((*name).to_owned(), json!(count.paid as f64 / count.tried as f64)));
    let advice = "Training will find these. Make the reward as strict as the evaluation.";
    Finding { evidence: evidence.collect(), ..Finding::of_check(RULE, problem, fine, advice) }
}
