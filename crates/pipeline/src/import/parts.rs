//! The rows of one import, written out in parts so that a large log is never held whole.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::Result;
use rollbook_core::{Role, content_hash, fingerprint};
use rollbook_ingest::Imported;
use rollbook_store::rows::{ImportRow, RewardRow, RolloutRow, Source, TaskRow, to_json_column};
use rollbook_store::{Draft, EpisodeRows};
use serde_json::{Value, json};

use super::ImportCounts;
use crate::event::Event;
use crate::ledger::Ledger;
use crate::reward::Reward;
use crate::round::Lot;

/// Roughly the memory that rows may take before they are written.
const PART_BYTES: usize = 64 << 20;
const BYTES_PER_ROW: usize = 256;

/// Hashes of a task's input and expected answer, where it has them.
type Identity = [Option<String>; 2];

pub(super) struct Parts<'a> {
    pub number: usize,
    pub counts: ImportCounts,
    pub has_expected: bool,
    /// The ids that were given to tasks whose own id another file had taken.
    pub renamed: BTreeSet<String>,
    /// The ids that one file gives to tasks which differ.
    pub muddled: BTreeSet<String>,
    ledger: &'a Ledger,
    draft: Draft,
    reward: Reward,
    rollout_ids: HashSet<String>,
    identities: HashMap<String, Identity>,
    /// The hash of each task's prompt, unless that is empty.
    prompts: HashMap<String, String>,
    groups: HashSet<String>,
    part: Part,
}

#[derive(Default)]
struct Part {
    episodes: EpisodeRows,
    tasks: BTreeMap<String, TaskRow>,
    /// Those of the tasks that the file being read was the first to name.
    tasks_of_file: HashSet<String>,
    rewards: Vec<RewardRow>,
    files: Vec<ImportRow>,
    bytes: usize,
}

fn identity(task: &TaskRow) -> Identity {
    let parts = [Some(&task.input).filter(|input| *input != "{}"), task.expected.as_ref()];
    parts.map(|json| serde_json::from_str(json?).ok().map(fingerprint))
}

impl<'a> Parts<'a> {
    pub(super) fn new(ledger: &'a Ledger) -> Result<Self> {
        let (mut rollout_ids, mut identities, number) = (HashSet::new(), HashMap::new(), ledger.lots().len() + 1);
        let mut prompts = HashMap::new();
        for file in ledger.files(|event| event.lot().is_some()).chunks(1) {
            rollout_ids.extend(ledger.store().rows::<RolloutRow>(file)?.into_iter().map(|row| row.rollout_id));
            for task in ledger.store().rows::<TaskRow>(file)? {
                identities.insert(task.task_id.clone(), identity(&task));
                prompts.extend((!task.prompt.is_empty()).then_some((task.task_id, task.content_hash)));
            }
        }
        let draft = Event::Import { number, rollouts: 0, with_logprobs: 0 }.draft(None)?;
        let (counts, has_expected, renamed, muddled, groups, part) = Default::default();
        Ok(Self {
            number,
            counts,
            has_expected,
            renamed,
            muddled,
            ledger,
            draft,
            reward: Reward::imported(),
            rollout_ids,
            identities,
            prompts,
            groups,
            part,
        })
    }

    /// `copy` counts the equal records before it in its file.
    pub(super) fn add(&mut self, record: Imported, copy: usize, file: &str) -> Result<()> {
        let run = self.ledger.run();
        let rollout_id =
            format!("{run}/{}{}", record.fingerprint, if copy > 0 { format!("-{copy}") } else { String::new() });
        if !self.rollout_ids.insert(rollout_id.clone()) {
            self.counts.known += 1;
            return Ok(());
        }
        let task_id = self.add_task(&record);
        self.has_expected |= record.expected.is_some();
        let Imported { line, episode, split, score, metadata, .. } = record;
        let group_id = format!("{run}/{}/{task_id}", Lot::Import(self.number));
        let counts = &mut self.counts;
        counts.rollouts += 1;
        counts.groups += usize::from(self.groups.insert(task_id.clone()));
        counts.messages += episode.messages.len();
        counts.calls += episode.calls.len();
        counts.rewarded += usize::from(score.reward.is_ok());
        counts.with_logprobs += usize::from(episode.turns.iter().any(|turn| !turn.logprobs.is_empty()));

        let rollout = RolloutRow {
            split,
            file: Some(file.to_owned()),
            line: Some(line),
            metadata: to_json_column(metadata),
            ..RolloutRow::new(run, [task_id.clone(), group_id, rollout_id.clone()], Source::Imported, &episode)
        };
        let (first_message, part) = (self.part.episodes.messages.len(), &mut self.part);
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
        if part.bytes >= PART_BYTES {
            self.add_part_to_draft()?;
            self.ledger.log().write_part(&mut self.draft)?;
        }
        Ok(())
    }

    /// Benchmarks number their tasks from 0, so two files can mean two tasks by one id. Those must not share a group.
    /// Within a file its grouping stands, as its own figures rest on that, but no rollout may get another's answer.
    fn add_task(&mut self, record: &Imported) -> String {
        let (episode, prompt) = (&record.episode, record.episode.prompt().unwrap_or_default());
        let mut task = TaskRow {
            run_id: self.ledger.run().to_owned(),
            task_id: record.task_id.clone(),
            split: record.split,
            family: None,
            system: episode
                .messages
                .first()
                .filter(|first| first.role == Role::System)
                .map(|first| first.content.clone()),
            prompt: prompt.to_owned(),
            input: Value::from(record.input.clone()).to_string(),
            expected: record.expected.as_ref().map(Value::to_string),
            content_hash: content_hash(prompt),
        };
        let own = identity(&task);
        let is_open = self.part.tasks.contains_key(&task.task_id);
        let clashes = |(known, own): (&Option<String>, &Option<String>)| {
            own.is_some() && known != own && (known.is_some() || !is_open)
        };
        // A simulated user words one task in many ways, so prompts decide only whether an answer may cross files.
        let would_lend_answer = |known: &Identity| {
            known[0].is_none()
                && known[1].is_some() != own[1].is_some()
                && !prompt.is_empty()
                && !self.part.tasks_of_file.contains(&task.task_id)
                && self.prompts.get(&task.task_id).is_some_and(|hash| *hash != task.content_hash)
        };
        let known = self.identities.get(&task.task_id);
        if known.is_some_and(|known| known.iter().zip(&own).any(clashes) || would_lend_answer(known)) {
            if self.part.tasks_of_file.contains(&task.task_id) {
                self.muddled.insert(task.task_id.clone());
            } else {
                task.task_id = format!("{}~{}", task.task_id, &fingerprint(json!(own))[..6]);
                self.renamed.insert(task.task_id.clone());
            }
        }
        let task_id = task.task_id.clone();
        if let Some(open) = self.part.tasks.get_mut(&task_id).filter(|_| self.muddled.contains(&task_id)) {
            (open.expected, open.split) = (None, open.split.max(task.split));
        } else if let Some(open) = self.part.tasks.get_mut(&task_id) {
            // An episode that failed early may say less of its task than the next one does.
            (open.expected, open.split) = (open.expected.take().or(task.expected), open.split.max(task.split));
            if own[0].is_some() {
                open.input = task.input;
            }
            self.identities.insert(task_id.clone(), identity(open));
        } else if !self.identities.contains_key(&task_id) {
            self.identities.insert(task_id.clone(), own);
            self.prompts.extend((!prompt.is_empty()).then(|| (task_id.clone(), task.content_hash.clone())));
            self.part.bytes += task.input.len() + task.prompt.len() + task.system.as_ref().map_or(0, String::len);
            self.part.tasks_of_file.insert(task_id.clone());
            self.part.tasks.insert(task_id.clone(), task);
        }
        task_id
    }

    pub(super) fn add_file(&mut self, row: ImportRow) {
        self.part.files.push(row);
        self.part.tasks_of_file.clear();
    }

    fn add_part_to_draft(&mut self) -> Result<()> {
        let Part { episodes, tasks, rewards, files, .. } = std::mem::take(&mut self.part);
        episodes.write(&mut self.draft)?;
        self.draft.add_rows(&tasks.into_values().collect::<Vec<_>>())?;
        self.draft.add_rows(&rewards)?;
        self.draft.add_rows(&files)
    }

    pub(super) fn finish(mut self) -> Result<(Draft, ImportCounts)> {
        self.add_part_to_draft()?;
        let (number, ImportCounts { rollouts, with_logprobs, .. }) = (self.number, self.counts.clone());
        if number == 1 {
            self.draft.add_rows(&[self.reward.definition(self.ledger.run(), &[])])?;
        }
        self.draft.set_event(&Event::Import { number, rollouts, with_logprobs })?;
        Ok((self.draft, self.counts))
    }

    pub(super) fn abandon(self) -> Result<()> {
        self.ledger.log().abandon(&self.draft)
    }
}
