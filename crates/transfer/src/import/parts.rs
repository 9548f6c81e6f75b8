//! The rows of one import, written out in parts so that a large log is never held whole.

use std::collections::HashSet;

use anyhow::Result;
use rollbook_core::Split;
use rollbook_ingest::{Imported, Logged, Position};
use rollbook_journal::{Event, IMPORTED, Journal, RolloutSet};
use rollbook_reward::Reward;
use rollbook_store::rows::{AdvantageRow, ImportRow, RewardRow, RolloutRow, Source, TaskRow, to_json_column};
use rollbook_store::{Draft, EpisodeRows};

use super::ImportCounts;
use super::notices::Notices;
use super::tasks::Tasks;

/// Roughly the memory that rows may take before they are written.
const PART_BYTES: usize = 64 << 20;
const BYTES_PER_ROW: usize = 256;

pub(super) struct Parts<'a> {
    pub number: usize,
    pub counts: ImportCounts,
    pub has_expected: bool,
    pub tasks: Tasks,
    pub notices: Notices,
    journal: &'a Journal,
    draft: Draft,
    reward: Reward,
    rollout_ids: HashSet<String>,
    /// The rollouts whose trainer's advantage the run has.
    with_advantage: HashSet<String>,
    stored_groups: HashSet<String>,
    task_ids: HashSet<String>,
    part: Part,
}

#[derive(Default)]
struct Part {
    episodes: EpisodeRows,
    rewards: Vec<RewardRow>,
    advantages: Vec<AdvantageRow>,
    files: Vec<ImportRow>,
    bytes: usize,
}

impl<'a> Parts<'a> {
    pub(super) fn new(journal: &'a Journal) -> Result<Self> {
        let number = journal.sets().len() + 1;
        let mut parts = Self {
            number,
            counts: ImportCounts::default(),
            has_expected: false,
            tasks: Tasks::default(),
            notices: Notices::default(),
            journal,
            draft: Event::Import { number, rollouts: 0, with_logprobs: 0 }.draft()?,
            reward: Reward::imported(),
            rollout_ids: HashSet::new(),
            with_advantage: HashSet::new(),
            stored_groups: HashSet::new(),
            task_ids: HashSet::new(),
            part: Part::default(),
        };
        let store = journal.store();
        for file in journal.files(|event| event.set().is_some()).chunks(1) {
            for (rollout_id, group_id) in store.columns(file, "rollouts", &["rollout_id", "group_id"], |_| true)? {
                parts.rollout_ids.insert(rollout_id);
                parts.stored_groups.insert(group_id);
            }
            let advantages: Vec<(String,)> = store.columns(file, "advantages", &["rollout_id"], |_| true)?;
            parts.with_advantage.extend(advantages.into_iter().map(|(rollout_id,)| rollout_id));
            store.rows::<TaskRow>(file)?.iter().for_each(|task| parts.tasks.add_stored(task));
        }
        Ok(parts)
    }

    /// `copy` counts the equal records before it in its file.
    pub(super) fn add(&mut self, Logged { imported: record, position }: Logged, copy: usize, file: &str) -> Result<()> {
        let run = self.journal.run();
        let Position { step, is_step_in_path, group, family, advantage } = position;
        let held_out = record.split.filter(|&split| split != Split::Train).map(|split| format!("-{split}"));
        let round = step.map(|step| format!("step-{step:04}{}", held_out.unwrap_or_default()));
        let mut rollout_id = format!("{run}/{}", record.fingerprint);
        if copy > 0 {
            rollout_id += &format!("-{copy}");
        }
        // Release d311aea read no step from a path, so the run may have the record under its hash alone.
        if let Some(round) = round.as_ref().filter(|_| is_step_in_path && !self.rollout_ids.contains(&rollout_id)) {
            rollout_id += &format!("-{round}");
        }
        // prime-rl writes an episode when it ends, and again once it has an advantage.
        self.add_advantage(&rollout_id, advantage);
        if !self.rollout_ids.insert(rollout_id.clone()) {
            self.counts.known += 1;
            return Ok(());
        }
        let task_id = self.tasks.add(run, &record, family);
        let round = round.unwrap_or_else(|| RolloutSet::Import(self.number).to_string());
        let group_id = format!("{run}/{round}/{}", group.as_ref().unwrap_or(&task_id));
        self.notices.add(&record, step, &group_id, advantage, self.stored_groups.contains(&group_id));
        self.has_expected |= record.expected.is_some();
        let Imported { line, episode, split, score, metadata, .. } = record;
        let counts = &mut self.counts;
        counts.rollouts += 1;
        counts.groups += usize::from(self.task_ids.insert(task_id.clone()));
        counts.messages += episode.messages.len();
        counts.calls += episode.calls.len();
        counts.rewarded += usize::from(score.reward.is_ok());
        counts.with_logprobs += usize::from(episode.turns.iter().any(|turn| !turn.logprobs.is_empty()));

        let rollout = RolloutRow {
            split,
            step,
            file: Some(file.to_owned()),
            line: Some(line),
            metadata: to_json_column(metadata),
            ..RolloutRow::new(run, [task_id.clone(), group_id, rollout_id.clone()], Source::Imported, &episode)
        };
        let first_message = self.part.episodes.messages.len();
        let part = &mut self.part;
        let tokens = rollout.context_tokens.unwrap_or(0) + 2 * rollout.sampled_tokens.unwrap_or(0);
        part.bytes += 4 * tokens + rollout.metadata.as_ref().map_or(0, String::len);
        part.bytes += episode
            .calls
            .iter()
            .map(|call| call.arguments.len() + call.result.as_ref().map_or(0, String::len))
            .sum::<usize>();
        part.rewards.push(self.reward.row(run, rollout_id, score));
        part.episodes.push(rollout, episode);
        let texts = part.episodes.messages[first_message..]
            .iter()
            .map(|row| [Some(&row.content), row.reasoning.as_ref(), row.metadata.as_ref()]);
        part.bytes += texts
            .map(|texts| BYTES_PER_ROW + texts.into_iter().flatten().map(String::len).sum::<usize>())
            .sum::<usize>();
        if part.bytes + self.tasks.bytes >= PART_BYTES {
            self.add_part_to_draft()?;
            self.journal.log().write_part(&mut self.draft)?;
        }
        Ok(())
    }

    fn add_advantage(&mut self, rollout_id: &str, advantage: Option<f64>) {
        if advantage.is_some() && self.with_advantage.insert(rollout_id.to_owned()) {
            self.notices.advantages += 1;
            self.part.advantages.push(AdvantageRow {
                run_id: self.journal.run().to_owned(),
                rollout_id: rollout_id.to_owned(),
                turn: None,
                reward_name: IMPORTED.into(),
                reward_version: self.reward.version.clone(),
                method: IMPORTED.into(),
                method_version: self.reward.version.clone(),
                advantage,
            });
        }
    }

    pub(super) fn add_file(&mut self, row: ImportRow) {
        self.part.files.push(row);
        self.tasks.end_file();
    }

    fn add_part_to_draft(&mut self) -> Result<()> {
        let Part { episodes, rewards, advantages, files, .. } = std::mem::take(&mut self.part);
        episodes.write(&mut self.draft)?;
        self.draft.add_rows(&self.tasks.take_rows())?;
        self.draft.add_rows(&advantages)?;
        self.draft.add_rows(&rewards)?;
        self.draft.add_rows(&files)
    }

    pub(super) fn finish(mut self) -> Result<(Draft, ImportCounts)> {
        self.add_part_to_draft()?;
        let number = self.number;
        let ImportCounts { rollouts, with_logprobs, .. } = self.counts.clone();
        if number == 1 {
            self.draft.add_rows(&[self.reward.definition(self.journal.run(), &[])])?;
        }
        self.draft.set_event(&Event::Import { number, rollouts, with_logprobs })?;
        Ok((self.draft, self.counts))
    }

    pub(super) fn abandon(self) -> Result<()> {
        self.journal.log().abandon(&self.draft)
    }
}
