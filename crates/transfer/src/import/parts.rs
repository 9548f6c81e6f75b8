//! The rows of one import, written out in parts so that a large log is never held whole.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::Result;
use rollbook_core::{Role, content_hash, fingerprint};
use rollbook_ingest::Imported;
use rollbook_journal::{Event, Journal, RolloutSet};
use rollbook_reward::Reward;
use rollbook_store::rows::{ImportRow, RewardRow, RolloutRow, Source, TaskRow, to_json_column};
use rollbook_store::{Draft, EpisodeRows};
use serde_json::{Value, json};

use super::ImportCounts;

/// Roughly the memory that rows may take before they are written.
const PART_BYTES: usize = 64 << 20;
const BYTES_PER_ROW: usize = 256;

/// Hashes of what tells two tasks with one id apart, as far as a task has it.
struct Identity {
    input: Option<String>,
    expected: Option<String>,
    prompt: Option<String>,
}

impl Identity {
    fn of(task: &TaskRow) -> Self {
        let hash = |json: &String| serde_json::from_str(json).ok().map(fingerprint);
        Self {
            input: Some(&task.input).filter(|input| *input != "{}").and_then(hash),
            expected: task.expected.as_ref().and_then(hash),
            prompt: (!task.prompt.is_empty()).then(|| task.content_hash.clone()),
        }
    }
}

pub(super) struct Parts<'a> {
    pub number: usize,
    pub counts: ImportCounts,
    pub has_expected: bool,
    /// The ids that were given to tasks whose own id another file had taken.
    pub renamed: BTreeSet<String>,
    /// The ids that one file gives to tasks which differ.
    pub muddled: BTreeSet<String>,
    /// The ids whose prompts differ between files, with nothing else to tell whether the tasks do.
    pub reworded: BTreeSet<String>,
    journal: &'a Journal,
    draft: Draft,
    reward: Reward,
    rollout_ids: HashSet<String>,
    identities: HashMap<String, Identity>,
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

impl<'a> Parts<'a> {
    pub(super) fn new(journal: &'a Journal) -> Result<Self> {
        let mut rollout_ids = HashSet::new();
        let mut identities = HashMap::new();
        let number = journal.sets().len() + 1;
        for file in journal.files(|event| event.set().is_some()).chunks(1) {
            rollout_ids.extend(journal.store().rows::<RolloutRow>(file)?.into_iter().map(|row| row.rollout_id));
            for task in journal.store().rows::<TaskRow>(file)? {
                identities.insert(task.task_id.clone(), Identity::of(&task));
            }
        }
        let draft = Event::Import { number, rollouts: 0, with_logprobs: 0 }.draft()?;
        Ok(Self {
            number,
            counts: ImportCounts::default(),
            has_expected: false,
            renamed: BTreeSet::new(),
            muddled: BTreeSet::new(),
            reworded: BTreeSet::new(),
            journal,
            draft,
            reward: Reward::imported(),
            rollout_ids,
            identities,
            groups: HashSet::new(),
            part: Part::default(),
        })
    }

    /// `copy` counts the equal records before it in its file.
    pub(super) fn add(&mut self, record: Imported, copy: usize, file: &str) -> Result<()> {
        let run = self.journal.run();
        let rollout_id =
            format!("{run}/{}{}", record.fingerprint, if copy > 0 { format!("-{copy}") } else { String::new() });
        if !self.rollout_ids.insert(rollout_id.clone()) {
            self.counts.known += 1;
            return Ok(());
        }
        let task_id = self.add_task(&record);
        self.has_expected |= record.expected.is_some();
        let Imported { line, episode, split, score, metadata, .. } = record;
        let group_id = format!("{run}/{}/{task_id}", RolloutSet::Import(self.number));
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
        if part.bytes >= PART_BYTES {
            self.add_part_to_draft()?;
            self.journal.log().write_part(&mut self.draft)?;
        }
        Ok(())
    }

    /// Benchmarks number their tasks from 0, so two files can mean two tasks by one id. Those must not share a group.
    /// Within a file its grouping stands, as its own figures rest on that, but no rollout may get another's answer.
    fn add_task(&mut self, record: &Imported) -> String {
        let episode = &record.episode;
        let prompt = record.episode.prompt().unwrap_or_default();
        let mut task = TaskRow {
            run_id: self.journal.run().to_owned(),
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
        let given = Identity::of(&task);
        let known = self.identities.get(&task.task_id);
        let is_open = self.part.tasks.contains_key(&task.task_id);
        let is_of_file = self.part.tasks_of_file.contains(&task.task_id);
        let clashes = |known: &Option<String>, given: &Option<String>| {
            given.is_some() && known != given && (known.is_some() || !is_open)
        };
        // A simulated user words one task in many ways, so prompts decide only whether an answer may cross files.
        let is_reworded = known.is_some_and(|known| {
            let prompts = known.prompt.as_ref().zip(given.prompt.as_ref());
            !is_of_file && known.input.is_none() && prompts.is_some_and(|(known, given)| known != given)
        });
        let differs = known.is_some_and(|known| {
            let would_lend_answer = is_reworded && known.expected.is_some() != given.expected.is_some();
            clashes(&known.input, &given.input) || clashes(&known.expected, &given.expected) || would_lend_answer
        });
        if differs && is_of_file {
            self.muddled.insert(task.task_id.clone());
        } else if differs {
            task.task_id = format!("{}~{}", task.task_id, &fingerprint(json!([given.input, given.expected]))[..6]);
            self.renamed.insert(task.task_id.clone());
        } else if is_reworded {
            self.reworded.insert(task.task_id.clone());
        }
        let task_id = task.task_id.clone();
        if let Some(open) = self.part.tasks.get_mut(&task_id).filter(|_| self.muddled.contains(&task_id)) {
            open.expected = None;
            open.split = open.split.max(task.split);
        } else if let Some(open) = self.part.tasks.get_mut(&task_id) {
            // An episode that failed early may say less of its task than the next one does.
            (open.expected, open.split) = (open.expected.take().or(task.expected), open.split.max(task.split));
            if given.input.is_some() {
                open.input = task.input;
            }
            self.identities.insert(task_id.clone(), Identity::of(open));
        } else if !self.identities.contains_key(&task_id) {
            self.identities.insert(task_id.clone(), given);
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
