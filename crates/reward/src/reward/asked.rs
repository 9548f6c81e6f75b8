//! A program or a model: what it is shown of a rollout, and what it is known to have said.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use rollbook_chat::Vocabulary;
use rollbook_core::{Damaged, Episode, Missing, fingerprint};
use rollbook_scorer::{Form, Pool, Scorer, Verdict};
use rollbook_store::rows::{RolloutRow, TaskRow, VerdictRow, to_json_column};
use rollbook_store::{File, Store};
use serde_json::{Value, json};

use super::input;
use super::trainer_input::TrainerInputs;

/// A program or a model, with what it has been asked.
pub(super) struct Asked {
    pub scorer: Box<dyn Scorer>,
    pub version: String,
    pub pool: Mutex<Pool>,
    /// By input hash; `None` until the store has been read.
    pub known: Mutex<Option<HashMap<String, VerdictRow>>>,
    /// The tokenizer that was last needed, after the path of its file.
    pub vocabulary: Mutex<Option<(String, Arc<Vocabulary>)>>,
}

/// Makes a scorer's inputs from the rollouts of one run.
pub(super) struct Inputs<'a> {
    scorer: &'a dyn Scorer,
    pub form: Form,
    tasks: HashMap<String, TaskRow>,
    for_trainers: Option<TrainerInputs>,
}

impl Inputs<'_> {
    pub(super) fn of(&self, rollout: &RolloutRow, episode: &Episode) -> Result<Value> {
        let task = self.tasks.get(&rollout.task_id);
        match &self.for_trainers {
            Some(inputs) => inputs.of(rollout, task, episode),
            None => self.scorer.input(input::of(rollout, task, episode)?),
        }
    }
}

/// From the hash of an input of `count` rollouts, the hash that each one's verdict is kept by.
pub(super) fn subject_hashes(hash: &str, count: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |place| if count > 1 { fingerprint(json!([hash, place])) } else { hash.to_owned() })
}

/// A model that says nothing is likelier to be overloaded than to have judged, so that answer is never kept.
pub(super) fn is_blank(verdict: &VerdictRow) -> bool {
    verdict.missing_reason == Some(Missing::Unreadable)
        && verdict.reason.as_ref().is_some_and(|text| text.trim().is_empty())
}

pub(super) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Asked {
    pub(super) fn key(&self) -> String {
        format!("verdict-{}", self.version)
    }

    /// Reads what it has said in any run, by input hash. What has been lost is simply asked again.
    fn stored_verdicts(&self, store: &Store) -> Result<HashMap<String, VerdictRow>> {
        let key = self.key();
        let mut known = HashMap::new();
        for file in store.survey()?.logs.iter().flat_map(|log| log.files()).filter(|file| file.path.contains(&key)) {
            let rows = store.rows_where(std::slice::from_ref(file), |row| !is_blank(row));
            let rows = rows.or_else(|error| error.downcast::<Damaged>().map(|_| Vec::new()))?;
            known.extend(rows.into_iter().map(|row| (row.input_hash.clone(), row)));
        }
        Ok(known)
    }

    /// The tokenizer among `files`, if there is one.
    fn vocabulary(&self, store: &Store, files: &[File]) -> Result<Option<Arc<Vocabulary>>> {
        let Some(file) = files.iter().find(|file| file.tokenizer_of().is_some()) else { return Ok(None) };
        let mut last = lock(&self.vocabulary);
        if last.as_ref().is_none_or(|(path, _)| *path != file.path) {
            *last = Some((file.path.clone(), Arc::new(Vocabulary::from_json(&store.read(file)?)?)));
        }
        Ok(last.as_ref().map(|(_, vocabulary)| vocabulary.clone()))
    }

    /// Reads the stored verdicts, the first time.
    pub(super) fn recall(&self, store: &Store) -> Result<()> {
        if lock(&self.known).is_none() {
            *lock(&self.known) = Some(self.stored_verdicts(store)?);
        }
        Ok(())
    }

    /// `files` hold the tasks and the tokenizer.
    pub(super) fn inputs(&self, store: &Store, files: &[File]) -> Result<Inputs<'_>> {
        let tasks = store.tasks(files)?;
        let form = self.scorer.form()?;
        let for_trainers = match form {
            Form::Rollbook => None,
            _ => Some(TrainerInputs::new(&tasks, store.answers(files)?, self.vocabulary(store, files)?)?),
        };
        let tasks = tasks.into_iter().map(|task| (task.task_id.clone(), task)).collect();
        Ok(Inputs { scorer: &*self.scorer, form, tasks, for_trainers })
    }

    pub(super) fn row(&self, hash: &str, Verdict { score, reason }: Verdict) -> VerdictRow {
        VerdictRow {
            run_id: String::new(),
            rollout_id: String::new(),
            reward_name: String::new(),
            scorer_version: self.version.clone(),
            input_hash: hash.to_owned(),
            reward: score.reward.ok(),
            missing_reason: score.reward.err(),
            turn_rewards: score.turn_rewards,
            components: to_json_column(score.components),
            reason,
        }
    }
}
