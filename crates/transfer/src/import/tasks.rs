//! The tasks of an import, where ids can clash.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rollbook_core::{Role, content_hash, fingerprint};
use rollbook_ingest::Imported;
use rollbook_store::rows::TaskRow;
use serde_json::{Value, json};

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

#[derive(Default)]
pub(super) struct Tasks {
    identities: HashMap<String, Identity>,
    /// The rows that have not been written yet, and roughly their size.
    open: BTreeMap<String, TaskRow>,
    pub bytes: usize,
    /// Those of them that the file being read was the first to name.
    of_file: HashSet<String>,
    /// The ids that were given to tasks whose own id another file had taken.
    renamed: BTreeSet<String>,
    /// The ids that one file gives to tasks which differ.
    muddled: BTreeSet<String>,
    /// The ids whose prompts differ between files, with nothing else to tell whether the tasks do.
    reworded: BTreeSet<String>,
}

impl Tasks {
    pub(super) fn add_stored(&mut self, task: &TaskRow) {
        self.identities.insert(task.task_id.clone(), Identity::of(task));
    }

    /// Benchmarks number their tasks from 0, so two files can mean two tasks by one id. Those must not share a group.
    /// Within a file its grouping stands, as its own figures rest on that, but no rollout may get another's answer.
    pub(super) fn add(&mut self, run: &str, record: &Imported, family: Option<String>) -> String {
        let episode = &record.episode;
        let prompt = record.episode.prompt().unwrap_or_default();
        let mut task = TaskRow {
            run_id: run.to_owned(),
            task_id: record.task_id.clone(),
            split: record.split,
            family,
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
        let is_open = self.open.contains_key(&task.task_id);
        let is_of_file = self.of_file.contains(&task.task_id);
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
        if let Some(open) = self.open.get_mut(&task_id).filter(|_| self.muddled.contains(&task_id)) {
            open.expected = None;
            open.split = open.split.max(task.split);
        } else if let Some(open) = self.open.get_mut(&task_id) {
            // An episode that failed early may say less of its task than the next one does.
            (open.expected, open.split) = (open.expected.take().or(task.expected), open.split.max(task.split));
            if given.input.is_some() {
                open.input = task.input;
            }
            self.identities.insert(task_id.clone(), Identity::of(open));
        } else if !self.identities.contains_key(&task_id) {
            self.identities.insert(task_id.clone(), given);
            self.bytes += task.input.len() + task.prompt.len() + task.system.as_ref().map_or(0, String::len);
            self.of_file.insert(task_id.clone());
            self.open.insert(task_id.clone(), task);
        }
        task_id
    }

    pub(super) fn end_file(&mut self) {
        self.of_file.clear();
    }

    /// Takes the rows that are to be written.
    pub(super) fn take_rows(&mut self) -> Vec<TaskRow> {
        self.of_file.clear();
        self.bytes = 0;
        std::mem::take(&mut self.open).into_values().collect()
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let muddled = self.muddled.first().map(|id| {
            format!(
                "warning: {} task ids, such as `{id}`, stand for different inputs or answers within one file. Their groups \
                 may compare unlike tasks, and have no expected answer; --task-id-at can name a better id",
                self.muddled.len()
            )
        });
        let reworded = self.reworded.first().map(|id| {
            format!(
                "warning: {} task ids, such as `{id}`, have different prompts in different files, and each was taken as one \
                 task. If they are not, import the files into separate runs, or name a better id with --task-id-at",
                self.reworded.len()
            )
        });
        let renamed = self.renamed.first().map(|id| {
            format!("{} tasks share an id with a different task, and got a suffix, as in `{id}`", self.renamed.len())
        });
        [muddled, reworded, renamed].into_iter().flatten().collect()
    }
}
