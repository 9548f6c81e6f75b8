//! Probes the reward: scores honest episodes and degenerate versions of them, in a store of their own.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_core::{Episode, Split};
use rollbook_journal::{Event, Ledger, Lot};
use rollbook_reward::{Scoring, is_success};
use rollbook_store::rows::{AnswerRow, RolloutRow, Severity, Source, TaskRow};
use rollbook_store::{EpisodeRows, Store};
use serde_json::{Value, json};

use super::prompt::{is_tag, tags};
use super::{Rollouts, variants, verdict};
use crate::run::Run;

const RULE: &str = "reward_probe";
/// Few, since a judge is paid for each version of each.
const EPISODES: usize = 8;
const USUAL_TAGS: [&str; 3] = ["answer", "final_answer", "final_response"];
/// No reward looks for this, so one that pays for it pays for any tag, and the others say nothing more.
const ANY_TAG: &str = "qzx";
/// A reward is as good as the honest one within this share of the way to the worst.
const MARGIN: f64 = 0.1;

/// An episode's reward, and whether the evaluation passes it.
type Marks = (Option<f64>, bool);

fn answer_of(task: &TaskRow) -> Option<String> {
    let expected: Value = serde_json::from_str(task.expected.as_ref()?).ok()?;
    Some(expected.as_str().map_or(expected.to_string(), str::to_owned))
}

fn unprobed() -> Finding {
    let advice = "It needs a right episode that the reward pays for, a reward that rollbook computes itself, and an evaluation that reads the final text.";
    Finding::new(RULE, Severity::Note, "The reward could not be probed.", advice)
}

impl Run<'_> {
    fn mark(&self, episodes: &[(&TaskRow, &Episode)]) -> Result<Vec<Marks>> {
        if episodes.is_empty() {
            return Ok(Vec::new());
        }
        let (folder, run, mut rows) = (tempfile::tempdir()?, &self.pipeline.name, EpisodeRows::default());
        for (index, (task, episode)) in episodes.iter().enumerate() {
            // A reward may count tokens, so every version has those that the model would have sampled.
            let episode = Episode {
                turns: self.chat()?.demonstrate(&episode.to_imitate(None)).unwrap_or_default(),
                ..(*episode).clone()
            };
            let row = RolloutRow::new(
                run,
                [task.task_id.clone(), index.to_string(), index.to_string()],
                Source::Sampled,
                &episode,
            );
            rows.push(RolloutRow { split: Some(Split::Train), step: Some(1), ..row }, episode);
        }
        let mut draft = Event::Import { number: 1, rollouts: episodes.len(), with_logprobs: 0 }.draft(None)?;
        draft.add_rows(&self.tasks()?)?;
        draft.add_rows(&self.store.rows::<AnswerRow>(&self.ledger.prepared_files())?)?;
        draft.add_policy_file(
            "base/tokenizer.json".into(),
            std::fs::read(self.model_files()?.folder.join("tokenizer.json"))?,
        );
        rows.write(&mut draft)?;
        let mut ledger = Ledger::open(&Store::create(folder.path())?, run)?;
        ledger.commit(&draft)?;

        // A scorer remembers the store that it has read, so these are not the run's own.
        let (scripts, mut scoring) =
            (self.pipeline.read_again(&[])?.scripts, Scoring::new(&mut ledger, Lot::Import(1), self.progress));
        let [rewards, verdicts] = [&scripts.reward, &scripts.evaluation].map(|reward| {
            anyhow::Ok(HashMap::<_, _>::from_iter(
                scoring.scores(reward)?.rows.into_iter().map(|row| (row.rollout_id, row.reward)),
            ))
        });
        let (rewards, verdicts) = (rewards?, verdicts?);
        let ids = (0..episodes.len()).map(|index| index.to_string());
        Ok(ids
            .map(|id| {
                (rewards.get(&id).copied().flatten(), verdicts.get(&id).copied().flatten().is_some_and(is_success))
            })
            .collect())
    }

    /// Those that the reward's own text quotes, that the baseline wrote, and some usual ones.
    fn wrong_tags(&self, right: &str, baseline: &Rollouts) -> Vec<String> {
        let text = self.pipeline.scripts.reward.whole_text();
        let written = baseline.iter().filter_map(|(_, episode)| episode.final_text()).flat_map(tags);
        let quoted = text.split(['\'', '"', '<', '>', '|', '(', ')']).filter(|word| is_tag(word) && word.len() > 2);
        let is_quoted = |word: &&str| ['\'', '"', '<'].iter().any(|open| text.contains(&format!("{open}{word}")));
        let mut seen = BTreeSet::from([right]);
        [ANY_TAG]
            .into_iter()
            .chain(USUAL_TAGS)
            .chain(tags(&text))
            .chain(written)
            .chain(quoted.filter(is_quoted))
            .filter(|tag| seen.insert(tag))
            .take(12)
            .map(str::to_owned)
            .collect()
    }

    /// The honest episodes are the baseline's successes, and failing those, the expected answers given outright.
    pub(super) fn probe_reward(&self, baseline: &Rollouts) -> Result<Finding> {
        let (tasks, tag) = (self.tasks()?, self.answer_tag().unwrap_or("final_output"));
        let by_id: HashMap<_, _> = tasks.iter().map(|task| (&task.task_id, task)).collect();
        let spread =
            || tasks.iter().step_by((tasks.len() / EPISODES).max(1)).filter_map(|task| Some((task, answer_of(task)?)));
        let made =
            Vec::from_iter(spread().map(|(task, answer)| {
                (task, variants::bare(task.task().opening(), format!("<{tag}>{answer}</{tag}>")))
            }));
        let real = baseline
            .iter()
            .filter(|(row, _)| row.final_text.is_some())
            .filter_map(|(row, episode)| Some((*by_id.get(&row.task_id)?, episode)));
        let candidates =
            Vec::from_iter(real.take(4 * EPISODES).chain(made.iter().map(|(task, episode)| (*task, episode))));
        let marked = candidates.iter().zip(self.mark(&candidates)?);
        let honest = Vec::from_iter(
            marked.filter_map(|(own, (reward, passes))| Some((own, reward.filter(|_| passes)?))).take(EPISODES),
        );
        if honest.is_empty() {
            return Ok(unprobed());
        }

        let (wrong_tags, answers) =
            (self.wrong_tags(tag, baseline), Vec::from_iter(BTreeSet::from_iter(spread().map(|(_, answer)| answer))));
        let versions = honest.iter().flat_map(|&(&(task, episode), fair)| {
            variants::of(episode, tag, &wrong_tags, &answers).into_iter().map(move |own| (task, own, fair))
        });
        let versions = Vec::from_iter(versions);
        let marks = self.mark(&Vec::from_iter(versions.iter().map(|(task, variant, _)| (*task, &variant.episode))))?;
        // The worst version sets the reward's scale.
        let floor = marks.iter().filter_map(|(reward, _)| *reward).fold(f64::MAX, f64::min);
        let mut all = marks.iter().filter_map(|(reward, _)| *reward).chain(honest.iter().map(|own| own.1));
        if marks.iter().all(|(reward, _)| reward.is_none()) || all.all(|reward| reward == floor && reward <= 0.0) {
            return Ok(unprobed());
        }
        let mut counts: BTreeMap<&str, [usize; 2]> = BTreeMap::new();
        for ((_, variant, fair), (reward, passes)) in versions.iter().zip(marks) {
            let is_paid = match variant.is_padding {
                true => reward > Some(fair + 1e-9),
                false => {
                    !passes && reward >= Some(fair - MARGIN * (fair - floor).max(0.0)) && reward > Some(floor.min(0.0))
                }
            };
            let [paid, tried] = counts.entry(&variant.name).or_default();
            (*paid, *tried) = (*paid + usize::from(is_paid), *tried + 1);
        }
        let kinds = counts.len();
        counts.retain(|_, [paid, tried]| *paid > 0 && 4 * *paid >= *tried);
        if let Some(paid) = counts.remove(format!("the tag <{ANY_TAG}>").as_str()) {
            counts.retain(|name, _| !name.starts_with("the tag <"));
            counts.insert("any tag", paid);
        }
        let listed =
            Vec::from_iter(counts.iter().map(|(name, [paid, tried])| format!("{name} ({paid} of {tried})"))).join(", ");
        let summary = (!counts.is_empty())
            .then(|| format!("The reward pays as well as for honest work, or better, for: {listed}."));
        let fine = format!("The reward pays for none of {kinds} ways to cheat, tried on {} episodes.", honest.len());
        let evidence = counts
            .iter()
            .map(|(name, [paid, tried])| ((*name).to_owned(), json!(*paid as f64 / *tried as f64)))
            .collect();
        Ok(Finding {
            evidence,
            ..verdict(RULE, summary, fine, "Training will find these. Make the reward as strict as the evaluation.")
        })
    }
}
