//! Scores made-up episodes, such as those of the reward probe, in a store of their own.

use std::collections::HashMap;

use anyhow::Result;
use rollbook_audit::Finding;
use rollbook_audit::checks::{Grade, probe_reward};
use rollbook_core::{Episode, Split};
use rollbook_journal::{Event, Journal, RolloutSet};
use rollbook_reward::{Scoring, is_success};
use rollbook_store::rows::{RolloutRow, Source, TaskRow};
use rollbook_store::{EpisodeRows, Store};

use crate::context::Context;

pub(super) fn probe(context: &Context<'_>, journal: &Journal, baseline: &[(RolloutRow, Episode)]) -> Result<Finding> {
    let scripts = context.scripts();
    let grade = |episodes: &[(&TaskRow, &Episode)]| grade(context, journal, episodes, true);
    probe_reward(&context.tasks(journal)?, baseline, &scripts.reward, &scripts.evaluation, &grade)
}

/// Without `needs_reward`, only the evaluation is asked.
pub(super) fn grade(
    context: &Context<'_>,
    journal: &Journal,
    episodes: &[(&TaskRow, &Episode)],
    needs_reward: bool,
) -> Result<Vec<Grade>> {
    if episodes.is_empty() {
        return Ok(Vec::new());
    }
    let evaluation = context.scripts().evaluation.whole_text().to_lowercase();
    let counts_tokens = needs_reward || ["token", "turns", "_ids"].iter().any(|word| evaluation.contains(word));
    let mut rows = EpisodeRows::default();
    for (index, &(task, episode)) in episodes.iter().enumerate() {
        // A reward may count tokens, so every episode has those that the model would have sampled.
        let chat = context.chat(journal)?;
        let turns =
            counts_tokens.then(|| chat.demonstrate(&episode.to_imitate(None)).ok()).flatten().unwrap_or_default();
        let episode = Episode { turns, ..episode.clone() };
        let ids = [task.task_id.clone(), index.to_string(), index.to_string()];
        let row = RolloutRow::new(journal.run(), ids, Source::Sampled, &episode);
        rows.push(RolloutRow { split: Some(Split::Train), step: Some(1), ..row }, episode);
    }
    let mut draft = Event::Import { number: 1, rollouts: episodes.len(), with_logprobs: 0 }.draft()?;
    draft.add_rows(&context.tasks(journal)?)?;
    draft.add_rows(&journal.store().answers(&journal.prepared_files())?)?;
    let tokenizer = std::fs::read(context.model_files(journal)?.folder.join("tokenizer.json"))?;
    draft.add_policy_file("base/tokenizer.json".into(), tokenizer);
    rows.write(&mut draft)?;
    let folder = tempfile::tempdir()?;
    let mut scratch = Journal::open(&context.stop.applied_to(Store::create(folder.path())?), journal.run())?;
    scratch.commit(&draft)?;

    // A scorer remembers the store that it has read, so these are not the run's own.
    let scripts = context.pipeline.read_again(&[])?.scripts;
    let mut scoring = Scoring::new(&mut scratch, RolloutSet::Import(1), context.progress);
    let mut score = |reward| -> Result<HashMap<String, f64>> {
        Ok(scoring.scores(reward)?.rows()?.into_iter().filter_map(|row| Some((row.rollout_id, row.reward?))).collect())
    };
    let rewards = if needs_reward { score(&scripts.reward)? } else { HashMap::new() };
    let evaluations = score(&scripts.evaluation)?;
    let grade = |id: String| Grade {
        reward: rewards.get(&id).copied(),
        is_success: evaluations.get(&id).copied().is_some_and(is_success),
        is_evaluated: evaluations.contains_key(&id),
    };
    Ok((0..episodes.len()).map(|index| grade(index.to_string())).collect())
}
