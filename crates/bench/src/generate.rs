//! A store of a large run that never happened, to measure the store on.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use rollbook_core::{Episode, Phase, Progress, Record, Rng, Split, StopReason, refuse};
use rollbook_journal::{Event, Journal, Limits, Pins, PolicyId, RolloutSet, Round};
use rollbook_query::{Script, ScriptKind};
use rollbook_reward::{Reward, Scoring, Terms};
use rollbook_store::rows::{RewardKind, RolloutRow, Source, TaskRow};
use rollbook_store::{Draft, EpisodeRows, Store};
use serde_json::json;

use crate::episodes::Language;

const RUN: &str = "generated";
const TASKS: usize = 10_000;
const GROUP_SIZE: usize = 8;

/// Writes the run `generated`, of `[steps, groups]`. Every step is scored by `strict`, has advantages and counts as trained,
/// except the last, which is only sampled. `jsonl` gets the same rollouts, with their tokens.
pub fn generate(
    store: &Store,
    [steps, groups]: [usize; 2],
    mut jsonl: Option<&mut dyn Write>,
    progress: &dyn Progress,
) -> Result<()> {
    let mut journal = Journal::open(store, RUN)?;
    let language = Language::new();
    let limits = Limits { steps, eval_every: usize::MAX, diagnose_every: steps, ..Limits::default() };
    let tasks = Vec::from_iter((0..TASKS).map(|task| language.task(RUN, task)));
    let mut draft = Event::Prepare { pins: Pins::new(), has_warm_up: false, origin: None, limits }.draft()?;
    draft.add_rows(&tasks)?;
    if !journal.commit(&draft)? {
        refuse!("the store already has a run `{RUN}`");
    }
    let reward = Reward::read(
        "strict",
        Path::new(""),
        Terms::new(RewardKind::Training, &[StopReason::TimeLimit], false, &Record::new()),
    )?;
    let method = Script::find(ScriptKind::Advantage, "grpo", Path::new(""))?;
    let mut order = Rng::epochs(0, "tasks", TASKS);
    let draws = Vec::from_iter((1..=steps).map(|step| (step, Vec::from_iter(order.by_ref().take(groups)))));
    for some in draws.chunks(8) {
        let maker = Maker { language: &language, tasks: &tasks, steps };
        let has_lines = jsonl.is_some();
        let made: Vec<_> =
            some.par_iter().map(|(step, drawn)| maker.step(*step, drawn, has_lines)).collect::<Result<_>>()?;
        for (&(step, ref drawn), (rollouts, lines)) in some.iter().zip(made) {
            let drawn = Vec::from_iter(drawn.iter().map(|&task| (tasks[task].task_id.clone(), None)));
            journal.commit(&journal.draw_draft(step, &drawn, limits, false)?)?;
            journal.commit(&rollouts)?;
            jsonl.iter_mut().try_for_each(|file| file.write_all(lines.as_bytes()))?;
            if step < steps {
                let mut scoring = Scoring::new(&mut journal, RolloutSet::Round(Round::of_step(step)), progress);
                let scores = scoring.scores(&reward)?;
                let advantages = scoring.advantages(&scores, &method)?;
                scoring.keep(|scoring, pending| pending.add_scores(scoring, &scores))?;
                scoring.keep(|scoring, pending| pending.add_advantages(scoring, &reward, &method, &advantages))?;
                journal.commit(
                    &Event::Train {
                        step,
                        made_policy: false,
                        reward: reward.label(),
                        limits,
                        revisions: 0,
                        settings: None,
                    }
                    .draft()?,
                )?;
            }
            progress.advance("steps", step as u64, steps as u64);
        }
    }
    Ok(())
}

struct Maker<'a> {
    language: &'a Language,
    tasks: &'a [TaskRow],
    steps: usize,
}

impl Maker<'_> {
    fn step(&self, step: usize, drawn: &[usize], has_lines: bool) -> Result<(Draft, String)> {
        let round = Round::of_step(step);
        let mut rng = Rng::new(step as u64, "episodes");
        let mut rows = EpisodeRows::default();
        let mut lines = String::new();
        for (group, sample) in (0..drawn.len()).flat_map(|group| (0..GROUP_SIZE).map(move |sample| (group, sample))) {
            let task = &self.tasks[drawn[group]];
            let group_id = round.group_id(RUN, group);
            let episode = self.language.episode(drawn[group], 0.35 - 0.25 * step as f64 / self.steps as f64, &mut rng);
            let row = RolloutRow {
                split: Some(Split::Train),
                phase: Some(Phase::Rl),
                step: Some(step),
                policy_version: Some(format!("{RUN}/{}", PolicyId::BASE)),
                temperature: Some(1.0),
                seed: Some(format!("{:016x}", rng.bits())),
                ..RolloutRow::new(
                    RUN,
                    [task.task_id.clone(), group_id.clone(), format!("{group_id}/{sample}")],
                    Source::Sampled,
                    &episode,
                )
            };
            if has_lines {
                lines += &line(&row, task, &episode)?;
            }
            rows.push(row, episode);
        }
        let mut draft =
            Event::Rollout { round, policy: PolicyId::BASE, groups: (0..drawn.len()).collect(), of: drawn.len() }
                .draft()?;
        rows.write(&mut draft)?;
        Ok((draft, lines))
    }
}

/// As short as JSON allows: no spaces, each token once, and log-probabilities with only the digits of an f32.
fn line(row: &RolloutRow, task: &TaskRow, episode: &Episode) -> Result<String> {
    #[derive(serde::Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        fields: serde_json::Value,
        tokens: Vec<(&'a [u32], &'a [u32], &'a [f32])>,
    }
    let fields = json!({
        "rollout_id": row.rollout_id,
        "group_id": row.group_id,
        "task_id": row.task_id,
        "step": row.step,
        "seed": row.seed,
        "seconds": row.seconds,
        "stop_reason": row.stop_reason,
        "expected": task.expected.as_deref().map(str::parse::<serde_json::Value>).transpose()?,
        "messages": episode.openai_messages(),
    });
    let tokens = episode.turns.iter().map(|turn| (&*turn.context_ids, &*turn.sampled_ids, &*turn.logprobs)).collect();
    Ok(serde_json::to_string(&Line { fields, tokens })? + "\n")
}
